"""Write the heterogeneous federations of the file-based scenarios into `DATA/federations`.

    python -m benchmarks.federations data

`scanner` and `person` need Fashion-MNIST in `DATA`, and `airlines` needs `flights.csv.zip`.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.data import builtin

CLIENT_COUNT, REQUESTER_COUNT, SAMPLES_PER_PERSON = 10, 20, 5


def write_columns(data_root, directory):
    """Write 16,000 synthetic rows. At the client `odd`, a third of the columns are missing."""
    options = {"n_informative": 15, "n_redundant": 5, "n_classes": 3, "n_clusters_per_class": 3}
    x, y = make_classification(24_000, 30, **options, flip_y=0.1, class_sep=1.2, random_state=0)
    table = pd.DataFrame(x.round(4)).add_prefix("c").assign(label=y)
    table[18_000:].to_csv(directory / "test.csv", index=False)
    for index in range(CLIENT_COUNT):
        rows = table[index * 1600 : (index + 1) * 1600].assign(holdout=np.arange(1600) < 160)
        if index == 0:  # it has more held-out rows, on which the audit can measure
            rows = pd.concat([rows, table[16_000:18_000].assign(holdout=True)])
            rows.iloc[:, :10] = np.nan
        rows.to_csv(directory / f"{index or 'odd'}.csv", index=False)


def load_fashion_mnist(data_root):
    """Return 24,000 normalized training images, the test images, and the labels of both."""
    config = DataConfig(name="fashion_mnist", root=str(data_root))
    (x, y), (test_x, test_y) = builtin.load_pixels(config)
    x, test_x = (builtin.normalize_pixels(config.name, pixels) for pixels in (x[:24_000], test_x))
    return x, test_x, y[:24_000].astype(int), test_y


def write_scanner(data_root, directory):
    """Write 20,000 images. Those of the client `odd` are rotated by 90 degrees."""
    x, test_x, y, test_y = load_fashion_mnist(data_root)
    np.savez(directory / "test.npz", x=test_x, y=test_y)
    for client_index, indices in enumerate(np.split(np.arange(20_000), CLIENT_COUNT)):
        if client_index == 0:
            indices = np.r_[indices, 20_000:22_000]
            name, images = "odd", np.rot90(x[indices], axes=(2, 3))
        else:
            name, images = client_index, x[indices]
        holdout = (indices % 10 == 0) | (indices >= 20_000)
        np.savez(directory / f"{name}.npz", x=images, y=y[indices], holdout=holdout)


def write_person(data_root, directory):
    """Write 20,000 images, five per person. Each of 20 requesters has one that is mislabeled."""
    x, test_x, y, test_y = load_fashion_mnist(data_root)
    generator, person_ids = np.random.default_rng(0), np.arange(20_000) // SAMPLES_PER_PERSON
    wrong_labels = (y + generator.integers(1, 10, len(y))) % 10
    requester_ids = np.arange(REQUESTER_COUNT) * 200 + 1
    mislabeled_indices = requester_ids * SAMPLES_PER_PERSON
    y[mislabeled_indices] = wrong_labels[mislabeled_indices]
    np.savez(directory / "test.npz", x=test_x, y=test_y)
    for client_index, indices in enumerate(np.split(np.arange(20_000), CLIENT_COUNT)):
        ids, path = person_ids[indices], directory / f"{client_index}.npz"
        np.savez(path, x=x[indices], y=y[indices], id=ids, holdout=ids % 10 == 0)
    # Next to the directory: the requests, and the mislabeled samples with mislabeled non-members.
    clients = mislabeled_indices * CLIENT_COUNT // 20_000
    pd.DataFrame({"client": clients, "id": requester_ids}).to_csv(f"{directory}.csv", index=False)
    indices = np.r_[mislabeled_indices, 20_000:21_000]
    np.savez(f"{directory}.npz", x=x[indices], y=wrong_labels[indices], member=indices < 20_000)


def write_airlines(data_root, directory):
    """Write 40,000 flights from New York in 2013. The label is a delay of over 15 minutes."""
    flights = pd.read_csv(data_root / "flights.csv.zip").dropna(subset="arr_delay")
    features = ["month", "day", "sched_dep_time", "sched_arr_time", "distance", "origin", "dest"]
    labels = (flights.arr_delay > 15).astype(int)
    table = flights[features].assign(label=labels, client=flights.carrier)
    table = table.sample(50_000, random_state=0).reset_index(drop=True)
    table[40_000:].to_csv(directory / "test.csv", index=False)
    for name, rows in table[:40_000].groupby("client"):
        rows.to_csv(directory / f"{name}.csv", index=False)


WRITERS = {
    "columns": write_columns,
    "scanner": write_scanner,
    "person": write_person,
    "airlines": write_airlines,
}


def ensure_federation(data_root, name):
    """Write the federation `name` unless it exists, and return its directory."""
    if not (directory := data_root / "federations" / name).exists():
        directory.mkdir(parents=True)
        WRITERS[name](data_root, directory)
    return directory


if __name__ == "__main__":
    for name in sys.argv[2:] or WRITERS:
        print(ensure_federation(Path(sys.argv[1]), name))
