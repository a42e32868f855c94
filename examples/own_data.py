"""Write synthetic data in each format that `data=files` reads, into the current directory.

python own_data.py
fedunlearn train dir=runs/a data=files data.path=hospitals data.label=outcome data.id=patient
fedunlearn train dir=runs/b data=files data.path=photos model=cnn
fedunlearn train dir=runs/c data=files data.function=own_data.partitions
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

CLIENTS = ("north", "south", "east")


def generate_patient_table(seed, row_count=1500):
    """Return `row_count` synthetic visits. Hospitals with consecutive seeds share 50 patients."""
    generator = np.random.default_rng(seed)
    age, smoker = generator.uniform(20, 90, row_count), generator.random(row_count) < 0.3
    risk = (age - 55) / 10 + 2 * smoker + generator.normal(0, 0.7, row_count)
    return pd.DataFrame(
        {
            "patient": [f"P{700 * seed + index // 2:04}" for index in range(row_count)],
            "age": age.round(1),
            "weight": np.where(
                generator.random(row_count) < 0.1, np.nan, generator.normal(75, 12, row_count)
            ),
            "smoker": np.where(smoker, "yes", "no"),
            "outcome": np.array(["home", "ward", "intensive"])[np.digitize(risk, [0, 2.5])],
        }
    )


def partitions():
    """Return each client's list of (x, label). Any `Dataset` works in place of a list."""
    digits = load_digits()
    items = list(zip(digits.data / 16, digits.target, strict=True))
    return {name: items[index::3] for index, name in enumerate(CLIENTS)}


def main():
    Path("hospitals").mkdir(exist_ok=True)
    for seed, name in enumerate(CLIENTS):
        generate_patient_table(seed).to_csv(f"hospitals/{name}.csv", index=False)
    generate_patient_table(9, 10).drop(columns="outcome").to_csv("new_patients.csv", index=False)
    for name, items in partitions().items():
        for index, (pixels, label) in enumerate(items):
            (directory := Path("photos", name, f"digit {label}")).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * pixels).astype("uint8").reshape(8, 8)).save(
                directory / f"{index}.png"
            )


if __name__ == "__main__":
    main()
