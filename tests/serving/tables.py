"""A made-up table of patients."""

import numpy as np
import pandas as pd


def make_table(row_count, seed):
    """Return numbers with missing values, text and numeric categories, a date and free text."""
    generator = np.random.default_rng(seed)
    age = generator.normal(60, 12, row_count).round(1)
    ward = generator.choice(["Intensive care", "Génétique", "Surgery"], row_count)
    days = pd.to_timedelta(generator.integers(0, 900, row_count), "D")
    risk = (age - 60) / 12 + (ward == "Surgery") + generator.normal(0, 0.5, row_count)
    return pd.DataFrame(
        {
            "Patient": [f"0{seed}{index:04}" for index in range(row_count)],
            "ward": ward,
            "age": np.where(generator.random(row_count) < 0.1, np.nan, age),
            "remark": [f"note {seed} of {index}" for index in range(row_count)],
            "admitted": (pd.Timestamp("2023-01-01") + days).strftime("%Y-%m-%d"),
            "grade": generator.integers(1, 4, row_count),
            "outcome": np.where(risk > 0.3, "=long", "short"),
        }
    )
