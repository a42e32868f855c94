"""Helpers that several test modules of the commands share."""

from contextlib import contextmanager

import numpy as np
import pandas as pd

from fedunlearn.core.progress import Progress
from tests.federations import CLIENT_NAMES
from tests.models import RowTrackingModel

RESET = ("method=reset", "accept=true")


class CallbackProgress(Progress):
    """Calls `callback` after each step of the stage named `title`."""

    def __init__(self, title, callback):
        self.title, self.callback = title, callback

    @contextmanager
    def stage(self, title, total=None):
        yield self.callback if title == self.title else lambda: None


def train_one_round(run):
    """Train one more round, and return the numbers of the rows that it used."""
    RowTrackingModel.trained_on.clear()
    run("train", f"train.rounds={len(run.manifest['rounds']) + 1}")
    return set(RowTrackingModel.trained_on)


def select_rows(arrays, index):
    """Return the rows `index` of each array in the dict `arrays`."""
    return {name: array[index] for name, array in arrays.items()}


def write_tables(directory):
    """Write CSV clients with one unique town and label each. Only north has values in `dose`."""
    (directory / "clients").mkdir()
    for seed, name in enumerate(CLIENT_NAMES):
        values = np.random.default_rng(seed).normal(size=200)
        table = {"a": values, "town": np.where(values > 0, name, "capital")}
        table["dose"] = 500 + 9 * values if name == "north" else np.nan
        table["label"] = np.where(values > 1, f"only {name}", np.where(values > 0, "ill", "well"))
        pd.DataFrame(table).to_csv(directory / "clients" / f"{name}.csv", index=False)
    return "data=files", f"data.path={directory / 'clients'}", "model=mlp"
