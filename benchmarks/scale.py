"""Time and server memory as the number of clients grows."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.measurement import measure_added_megabytes, run_in_new_process
from benchmarks.scenarios import format_markdown, open_federation
from fedunlearn.federation.server.training import Training
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.runtime.engines.simulation import start_engine

SAMPLES_PER_CLIENT = 60


def measure_server_memory(data_root, client_count):
    """Return a table row for one round of ResNet-18. On Ray, clients use other processes."""
    overrides = ["model=resnet18", "+model.small_stem=false", "engine=ray", "privacy.min_samples=2"]
    overrides += ["data=cifar10", f"data.root={data_root}", f"data.limit={2 * client_count}"]
    overrides += ["data.holdout=0", f"partition.clients={client_count}"]
    with (
        TemporaryDirectory() as directory,
        open_federation([f"dir={directory}", *overrides]) as (_, federation),
    ):
        start_engine(federation)
        strategy = Training(federation, replace(federation.train, rounds=1), 0)
        weights = copy_weights(federation.model)
        megabytes = measure_added_megabytes(lambda: strategy.run_rounds(weights, ""))
    return {"Clients": client_count, "Server's added memory, MB": f"{megabytes:.0f}"}


def measure_times(runner, client_count):
    """Return a table row with the seconds of a training round and of `reset`."""
    overrides = ["model=cnn", "data=fashion_mnist", f"partition.clients={client_count}"]
    overrides += [f"data.limit={SAMPLES_PER_CLIENT * client_count}", "train.rounds=2"]
    request = ["request.classes=[7]", "method=reset", "accept=true"]
    with TemporaryDirectory() as directory:
        runner.run_command("train", directory, "engine=ray", *overrides)
        train_seconds = json.loads(Path(directory, "run.json").read_text())["cost"]["seconds"]
        runner.run_command("forget", directory, "engine=ray", *request)
        forget_seconds = json.loads(Path(directory, "ledger.jsonl").read_text())["cost"]["seconds"]
    return {
        "Clients": client_count,
        "A round, s": f"{train_seconds / 2:.1f}",
        "`reset`, s": f"{forget_seconds:.1f}",
    }


def main(runner):
    """Yield the tables."""
    rows = [
        run_in_new_process(measure_server_memory, runner.data_root, count) for count in (10, 100)
    ]
    yield "memory", format_markdown(pd.DataFrame(rows))
    rows = [measure_times(runner, count) for count in (100, 1000)]
    yield "clients", format_markdown(pd.DataFrame(rows))
