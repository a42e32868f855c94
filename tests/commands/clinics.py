"""Three small clients in memory, whose rows are numbered, and who share one patient."""

import numpy as np
import torch

import fedunlearn
from fedunlearn.storage.run_directory import RunDirectory
from tests.federations import make_blobs
from tests.models import RowTrackingModel

ROW_COUNT = 80
FIRST_NUMBERS = {"east": 1000, "north": 2000, "west": 3000, "late": 4000}
SHARED_ID, SHARED_ROWS = "007", {1000, 1001, 2000}
NO_RESAMPLING = {"min_samples": 1, "min_scored": 1}  # so that a round uses every retained row


def make_clinic(name):
    """Return `[x, y, ids]`. A row's id is its number, except in `SHARED_ROWS`."""
    first_number = FIRST_NUMBERS[name]
    x, y = make_blobs(ROW_COUNT, first_number, first_number)
    numbers = range(first_number, first_number + ROW_COUNT)
    ids = [SHARED_ID if number in SHARED_ROWS else f"p{number}" for number in numbers]
    return [x, y, np.array(ids, "U16")]


def make_clinics():
    """Return the data of the clients east, north and west."""
    return {name: make_clinic(name) for name in ("east", "north", "west")}


def open_run(directory, clinics, **settings):
    """Return the run in `directory`, on the current content of `clinics`."""
    clients = {name: tuple(arrays) for name, arrays in clinics.items()}
    settings = {"data": {"holdout": 0}, "train": {"marks": 0}} | settings
    settings["privacy"] = NO_RESAMPLING | settings.get("privacy", {})
    torch.manual_seed(0)  # the same initial weights for every run
    return fedunlearn.Run(RowTrackingModel(), clients, dir=directory, engine="inline", **settings)


def list_all_rows(clinics):
    """Return the numbers of all rows in `clinics`."""
    return {int(number) for x, *_ in clinics.values() for number in x[:, -1]}


def find_untrained_rows(directory, clinics, last_round=None, **settings):
    """Train up to `last_round`, by default one more, and return the rows that were left out."""
    run = open_run(directory, clinics, **settings)
    RowTrackingModel.trained_on.clear()
    run.train(rounds=last_round or len(RunDirectory(directory).read_manifest().rounds) + 1)
    return list_all_rows(clinics) - RowTrackingModel.trained_on
