"""The cost of a request for 10,000 subjects among 1,000,000 rows, against `request.samples`."""

import shutil
import time
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fedunlearn
from benchmarks.scenarios import format_markdown

ROW_COUNT, CLIENT_COUNT, FEATURE_COUNT = 1_000_000, 10, 8
ROWS_PER_SUBJECT, ROWS_PER_REQUESTED_SUBJECT = 2, 100


def create_clients(row_count):
    """Return a table for each client. A subject's rows are at clients that are drawn at random."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(row_count, FEATURE_COUNT))).add_prefix("x")
    table["label"] = (table.x0 + generator.normal(size=row_count) > 0).astype(int)
    table["id"] = [f"p{index // ROWS_PER_SUBJECT}" for index in range(row_count)]
    owners = generator.integers(CLIENT_COUNT, size=row_count)
    return {f"site {index}": rows for index, rows in table.groupby(owners)}


def measure_requests(row_count, is_secure):
    """Return a table row for each way to name the same rows, each on a copy of one trained run."""
    clients = create_clients(row_count)
    subject_ids = [f"p{index}" for index in range(row_count // ROWS_PER_REQUESTED_SUBJECT)]
    samples = {name: rows.id[rows.id.isin(subject_ids)].unique() for name, rows in clients.items()}
    settings = {"engine": "inline", "privacy": {"secure": is_secure}}
    trained = fedunlearn.Run("linear", clients, **settings)
    trained.train()
    rows = []
    for setting, ids in {"samples": samples, "subject_ids": subject_ids}.items():
        with TemporaryDirectory() as directory:
            shutil.copytree(trained.dir, directory, dirs_exist_ok=True)
            run = fedunlearn.Run(clients=clients, dir=directory, **settings)
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            run.forget(**{setting: ids})
            seconds = time.perf_counter() - start_time
            cpu_seconds = time.process_time() - start_cpu_time
            (entry,) = run.ledger.to_dict("records")
        rows.append(
            {
                "Secure aggregation": "on" if is_secure else "off",
                "Request": f"`request.{setting}`",
                "Rows removed": f"{entry['row_count']:,}",
                "Seconds": f"{seconds:.1f}",
                "CPU seconds": f"{cpu_seconds:.1f}",
                "Round trips": entry["cost"]["round_trips"],
                "Traffic, MB": f"{entry['cost']['bytes'] / 1e6:.1f}",
            }
        )
    return rows


def main(runner):
    """Yield the table, after one unmeasured run that pays for the imports."""
    measure_requests(5000, is_secure=True)
    rows = [row for is_secure in (False, True) for row in measure_requests(ROW_COUNT, is_secure)]
    yield "subjects", format_markdown(pd.DataFrame(rows))
