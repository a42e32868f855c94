"""The memory of a deployment's processes over many rounds and requests, with a client offline."""

import os
import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.deployment import run_command, run_local_deployment
from benchmarks.measurement import read_memory_megabytes, run_in_new_process
from benchmarks.scenarios import format_markdown
from fedunlearn.commands import train
from fedunlearn.federation.server.training import Training
from fedunlearn.runtime.deployment.registry import Deployment

OVERRIDES = ["data=digits", "partition.clients=3", "privacy.secure=false"]
CASES = {"5 MB": (1100, 200, 20), "50 MB": (3500, 10, 2)}  # hidden size, rounds, requests
IDLE_SECONDS = 10


def list_process_tree(pid):
    """Return `pid` and the ids of its descendants."""
    paths = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in paths for child in path.read_text().split()]
    return [pid, *(descendant for child in children for descendant in list_process_tree(child))]


def find_processes(argument, root_pid):
    """Return the ids in the process tree of `root_pid` whose command line has `argument`."""
    return [
        pid
        for pid in list_process_tree(root_pid)
        if f"\0{argument}\0" in Path(f"/proc/{pid}/cmdline").read_text()
    ]


def measure_memory_over_time(root, hidden_size, round_count, request_count):
    """Return rows of memory use. The last client is suspended from round 2 until training ends."""
    deployment, run, rows = Deployment(root / "deployment"), f"dir={root / 'run'}", []
    with run_local_deployment(deployment, OVERRIDES) as process:
        client_pids = find_processes("join", process.pid)
        pids_by_party = {
            "SuperLink": find_processes("superlink", process.pid),
            "`deploy join`": list_process_tree(client_pids[0]),
            "Coordinator": [os.getpid()],
        }

        def record_memory(title, field="VmRSS"):
            cells = {
                f"{party}, MB": int(sum(read_memory_megabytes(field, pid) for pid in pids))
                for party, pids in pids_by_party.items()
            }
            rows.append({"When": title} | cells)

        class MonitoredTraining(Training):
            def iterate_rounds(self, weights, first_round=1):
                rounds = super().iterate_rounds(weights, first_round)
                for server_round, round_weights in enumerate(rounds, first_round):
                    if server_round == 1:
                        os.kill(client_pids[-1], signal.SIGSTOP)
                    if server_round in (round_count // 10, round_count // 2, round_count):
                        record_memory(f"Round {server_round}")
                    yield round_weights

        record_memory("At the start")
        overrides = [*OVERRIDES, "engine=superlink", f"engine.deployment={deployment.path}"]
        overrides += [f"+model.hidden=[{hidden_size},{hidden_size}]", "train.quorum=0.5"]
        overrides += ["train.lr=0.005", f"train.rounds={round_count}"]
        try:
            with mock.patch.object(train, "Training", MonitoredTraining):
                run_command("train", run, *overrides)
        finally:
            os.kill(client_pids[-1], signal.SIGCONT)
        ids, ids_path = np.load(deployment.bundles_directory / "0/data.npz")["id"], root / "ids.csv"
        for number in range(1, request_count + 1):
            samples = pd.DataFrame({"client": 0, "id": ids[10 * number :][:10]})
            samples.to_csv(ids_path, index=False)
            run_command("forget", run, f"request.samples={ids_path}", "method=reset", "accept=true")
            if number in (1, request_count // 2, request_count):
                record_memory(f"Request {number}")
        time.sleep(IDLE_SECONDS)
        record_memory("At rest")
        record_memory("Peak", "VmHWM")
    return rows


def main(runner):
    """Yield the table."""
    rows = []
    for title, arguments in CASES.items():
        with TemporaryDirectory() as directory:
            case_rows = run_in_new_process(measure_memory_over_time, Path(directory), *arguments)
        rows += [{"Model": title} | row for row in case_rows]
    yield "longevity", format_markdown(pd.DataFrame(rows))
