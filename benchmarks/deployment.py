"""A local deployment of digits: a round against Flower's stock SuperNodes, and every method."""

import json
import os
import shutil
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.scenarios import format_markdown
from fedunlearn.commands.cli.main import main as run_cli
from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.runtime.deployment.bundle import CA_CERTIFICATE_FILE, NODE_KEY_FILE
from fedunlearn.runtime.deployment.coordinator import run_coordinator
from fedunlearn.runtime.deployment.processes import find_free_port, run_process
from fedunlearn.runtime.deployment.registry import Deployment

NODE_COUNT, BIN_DIRECTORY = 2, Path(sys.executable).parent
METHODS = [
    name
    for name, method_class in get_method_classes().items()
    if "classification" in method_class.tasks and not method_class.runs_user_code()
    if name != "newton"  # it needs a convex model
]
OVERRIDES = ["data=digits", f"partition.clients={NODE_COUNT}", "privacy.secure=true"]
OVERRIDES += ["privacy.reveal=[history]"]  # for pga and federaser


@contextmanager
def run_local_deployment(deployment: Deployment, overrides):
    """Run `fedunlearn deploy local` during the block, and yield its process once it is ready."""
    log_path = deployment.path.parent / "local.log"
    command = [BIN_DIRECTORY / "fedunlearn", "deploy", "local", "--dir", deployment.path]
    with run_process([*map(str, command), *overrides], log_path) as process:
        while "Ready" not in log_path.read_text() and process.poll() is None:
            time.sleep(0.2)
        yield process


@contextmanager
def run_stock_supernodes(deployment: Deployment):
    """Run Flower's SuperNodes during the block, on the bundles of `run_local_deployment`."""
    search_path = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    address = deployment.read_registry().address
    with run_coordinator(deployment), ExitStack() as stack:
        for bundle in deployment.bundles_directory.iterdir():
            command = [BIN_DIRECTORY / "flower-supernode", "--superlink", address]
            command += ["--root-certificates", bundle / CA_CERTIFICATE_FILE]
            command += ["--port", str(find_free_port())]
            command += ["--auth-supernode-private-key", bundle / NODE_KEY_FILE]
            command += ["--node-config", f"data='{bundle / 'data.npz'}'"]
            environment = {"PATH": search_path, "OMP_NUM_THREADS": "1", "FLWR_HOME": str(bundle)}
            stack.enter_context(
                run_process([*map(str, command)], bundle / "stock.log", environment)
            )
        yield


def run_command(*arguments):
    """Run a command in this process, and exit if it fails."""
    if run_cli(arguments):
        raise SystemExit(f"fedunlearn {' '.join(arguments)} failed")


def time_round(run_directory, round_count, engine_overrides):
    """Train a new run, and return the mean seconds of a round."""
    overrides = [f"train.rounds={round_count}", "train.history=2", *OVERRIDES, *engine_overrides]
    run_command("train", f"dir={run_directory}", *overrides)
    return json.loads((run_directory / "run.json").read_text())["cost"]["seconds"] / round_count


def time_method(run_directory, method):
    """Return the seconds in which `method` forgets a class, in a copy of the run."""
    copy = shutil.copytree(run_directory, run_directory.with_name(f"{run_directory.name}-{method}"))
    run_command("forget", f"dir={copy}", "request.classes=[7]", f"method={method}", "accept=true")
    return json.loads((copy / "ledger.jsonl").read_text())["cost"]["seconds"]


def main(runner):
    """Yield the tables."""
    with TemporaryDirectory() as directory:
        root = Path(directory)
        deployment = Deployment(root / "deployment")
        superlink = ["engine=superlink", f"engine.deployment={deployment.path}"]
        with run_local_deployment(deployment, OVERRIDES):
            join_seconds = time_round(root / "superlink", 10, superlink)
            seconds = {"`superlink`": [time_method(root / "superlink", name) for name in METHODS]}
        with run_stock_supernodes(deployment):
            stock_seconds = time_round(root / "stock", 3, superlink)
        for engine in ("inline", "ray"):
            time_round(root / engine, 10, [f"engine={engine}"])
            seconds[f"`{engine}`"] = [time_method(root / engine, name) for name in METHODS]
    row = {
        "Stock SuperNodes, s": f"{stock_seconds:.2f}",
        "`deploy join`, s": f"{join_seconds:.2f} ({stock_seconds / join_seconds:.0f}×)",
    }
    yield "deployed_round", format_markdown(pd.DataFrame([row]))
    rows = pd.DataFrame(seconds, METHODS).round(2).T.rename_axis("Engine").reset_index()
    yield "engines", format_markdown(rows)
