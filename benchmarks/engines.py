"""The time of a round of 1,000 small clients on Ray and inline, without the startup."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.measurement import run_in_new_process
from benchmarks.scenarios import format_markdown, open_federation
from fedunlearn.commands.train import ensure_trained
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.record_index import RecordIndex
from fedunlearn.federation.server.training import Training
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.runtime.engines.simulation import start_engine

CLIENT_COUNT, SAMPLES_PER_CLIENT, ROUND_COUNT = 1000, 60, 5
FEATURE_COUNTS = {"An MLP of 5,000 weights": 64, "An MLP of 50,000 weights": 784}


def write_clients(directory, feature_count):
    """Write a file of random samples for each client."""
    generator = np.random.default_rng(0)
    directory.mkdir()
    for index in range(CLIENT_COUNT):
        x = generator.normal(size=(SAMPLES_PER_CLIENT, feature_count)).astype("float32")
        np.savez(directory / f"{index}.npz", x=x, y=x[:, :10].argmax(1))


def time_rounds(federation: Federation, round_count):
    """Return the seconds of `round_count` training rounds, after one round of warm-up."""
    start_engine(federation)
    strategy = Training(federation, replace(federation.train, rounds=round_count + 1), 0)
    rounds = strategy.iterate_rounds(copy_weights(federation.model))
    return np.diff([time.perf_counter() for _ in rounds])


def time_engine(root, engine):
    """Return the median seconds of a round on `engine`, with the clients in `root`."""
    overrides = ["data=files", f"data.path={root / 'clients'}", "+model.hidden=[64]"]
    overrides += [f"dir={root / engine}", f"engine={engine}", "train.rounds=1"]
    with open_federation(overrides) as (context, federation):
        ensure_trained(context, federation)
        records = RecordIndex.from_directory(context.run.directory)
        return median(time_rounds(federation.with_scope(records=records), ROUND_COUNT))


def main(runner):
    """Yield the table."""
    rows = []
    for title, feature_count in FEATURE_COUNTS.items():
        with TemporaryDirectory() as directory:
            write_clients(Path(directory, "clients"), feature_count)
            inline_seconds = run_in_new_process(time_engine, Path(directory), "inline")
            ray_seconds = run_in_new_process(time_engine, Path(directory), "ray")
        rows.append(
            {
                "Model": title,
                "`inline`, s": f"{inline_seconds:.2f}",
                "`ray`, s": f"{ray_seconds:.2f} ({inline_seconds / ray_seconds:.1f}×)",
            }
        )
    yield "small_clients", format_markdown(pd.DataFrame(rows))
