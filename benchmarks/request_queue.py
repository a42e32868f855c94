"""The time and the ledger size for 100 and for 1,000 pending requests."""

import time

import numpy as np
import pandas as pd

import fedunlearn
from benchmarks.scenarios import format_markdown

REQUEST_COUNTS = (100, 1000)
CLIENT_COUNT, ROW_COUNT = 4, 5000


def create_clients():
    """Return arrays with ids for each client."""
    generator, ids = np.random.default_rng(0), np.arange(ROW_COUNT).astype(str)
    features = generator.normal(size=(CLIENT_COUNT, ROW_COUNT, 16)).astype("float32")
    return {str(index): (x, (x[:, 0] > 0).astype(int), ids) for index, x in enumerate(features)}


def measure_commands(request_count):
    """Return a table row with the seconds of each command, for requests of one id each."""
    run = fedunlearn.Run({"name": "mlp", "hidden": [16]}, create_clients(), engine="inline")
    run.train(rounds=3)

    def submit_requests():
        for index in range(request_count):
            run.submit(samples={index % CLIENT_COUNT: [index]})

    commands = {
        "All `submit` calls": submit_requests,
        "`forget`": lambda: run.forget(method="retrain", accept=True),
        "`status`": run.status,
        "`audit`": run.audit,
    }
    row = {"Requests": f"{request_count:,}"}
    for title, run_command in commands.items():
        start_time = time.perf_counter()
        run_command()
        row[title] = f"{time.perf_counter() - start_time:.2f}"
    return row | {"Ledger, MB": f"{(run.dir / 'ledger.jsonl').stat().st_size / 1e6:.2f}"}


def main(runner):
    """Yield the table, after one unmeasured run that pays for the imports."""
    measure_commands(2)
    yield "request_queue", format_markdown(pd.DataFrame(map(measure_commands, REQUEST_COUNTS)))
