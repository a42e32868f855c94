"""The wall time of each command through each interface, on small and large inputs.

The times of the command line include the start of its process. Those of Python do not.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fedunlearn
from benchmarks.deployment import run_local_deployment
from benchmarks.measurement import measure_call_seconds
from benchmarks.scenarios import format_markdown
from fedunlearn.core.config.stored_settings import flatten_settings
from fedunlearn.runtime.deployment.registry import Deployment

CLIENT_COUNT, REQUEST = 3, "request.clients=[1]"
DIGITS, TABLE, LARGE_TABLE = "digits, 20 rounds", "100,000 rows", "1,000,000 rows, `linear`"


def time_command(*arguments):
    """Return the seconds of `fedunlearn ARGUMENTS`, or exit if it fails."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "fedunlearn", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stdout + process.stderr)
    return time.perf_counter() - start_time


def ensure_tables(cache_directory, row_count):
    """Write a CSV file with 16 numeric and 4 categorical columns for each client.

    Returns the settings that name the files.
    """
    if not (directory := cache_directory / f"tables-{row_count}").exists():
        generator = np.random.default_rng(0)
        table = pd.DataFrame(generator.normal(size=(row_count, 16)).round(3)).add_prefix("x")
        for index in range(4):
            table[f"c{index}"] = generator.choice(list("abcdefgh"), row_count)
        class_indices = np.digitize(table.x0 + table.x1 * table.x2, [-1, 1])
        table["label"] = np.array(["low", "middle", "high"])[class_indices]
        directory.mkdir(parents=True)
        for index in range(CLIENT_COUNT):
            table[index::CLIENT_COUNT].to_csv(directory / f"{index}.csv", index_label="id")
    return {"data": {"name": "files", "path": str(directory)}}


def format_overrides(settings):
    """Return nested `settings` as arguments of the command line."""
    return [f"{key}={value}" for key, value in flatten_settings(settings).items()]


def time_command_line(directory, settings, engine_overrides=()):
    """Return the seconds of `train`, `forget` and `audit`, each in a new process."""
    run = f"dir={directory}", *engine_overrides
    return (
        time_command("train", *run, *format_overrides(settings)),
        time_command("forget", *run, REQUEST),
        time_command("audit", *run),
    )


def time_python(directory, settings):
    """Return the seconds of `train`, `forget` and `audit` through `Run`."""
    run = fedunlearn.Run(dir=directory, **settings)
    return [*map(measure_call_seconds, (run.train, partial(run.forget, clients=[1]), run.audit))]


def time_deployment(directory, settings):
    """Return the seconds of `time_command_line` on a running deployment with secure aggregation."""
    settings = settings | {"privacy": {"secure": True}}
    with ExitStack() as stack:
        deployment = Deployment(Path(stack.enter_context(TemporaryDirectory()), "deployment"))
        stack.enter_context(run_local_deployment(deployment, format_overrides(settings)))
        engine_overrides = "engine=superlink", f"engine.deployment={deployment.path}"
        return time_command_line(directory, settings, engine_overrides)


INTERFACES = {
    "Command line": time_command_line,
    "Python": time_python,
    "Ray": partial(time_command_line, engine_overrides=["engine=ray"]),
    "Deployment": time_deployment,
}


def measure_main_commands(directory, settings, interface):
    """Return the cells of `train`, `forget` and `audit`, and the traffic of `forget`."""
    seconds = INTERFACES[interface](directory, settings)
    cost = json.loads((directory / "ledger.jsonl").read_text())["cost"]
    return dict(zip(("`train`, s", "`forget`, s", "`audit`, s"), seconds, strict=True)) | {
        "`forget`, MB": cost["bytes"] / 1e6,
        "Round trips": cost["round_trips"],
    }


def time_other_commands(directory, input_path):
    """Return the seconds of each other command, on a run that has forgotten a client."""
    run, ticket = f"dir={directory}", "request.ticket=a"
    weights = f"weights={directory}/model.safetensors"
    receipt = f"receipt={directory}/receipt-1.json", f"public_key={directory}/receipt-key.pub"
    arguments_by_command = {
        "verify": [*receipt, weights],
        "status": [run],
        "submit": [run, "request.clients=[2]", ticket],
        "cancel": [run, ticket],
        "predict": [run, f"input={input_path}", f"output={directory}.csv"],
        "export": [run, f"output={directory}.onnx"],
        "admit": [run, REQUEST],
    }
    return {
        f"`{command}`": time_command(command, *arguments)
        for command, arguments in arguments_by_command.items()
    }


def main(runner):
    """Yield the table of the main commands, and that of the others."""
    inputs = {
        DIGITS: {"partition": {"clients": CLIENT_COUNT}, "train": {"rounds": 20}},
        TABLE: ensure_tables(runner.cache_directory, 100_000),
        LARGE_TABLE: ensure_tables(runner.cache_directory, 1_000_000) | {"model": "linear"},
    }
    cases = [(title, interface) for title in (DIGITS, TABLE) for interface in INTERFACES]
    fedunlearn.Run(train={"rounds": 1}).train()  # pays for the imports of this process
    with TemporaryDirectory() as root:
        rows, directories = [], {}
        for title, interface in [*cases, (LARGE_TABLE, "Command line")]:
            directory = Path(root, str(len(rows)))
            directories.setdefault(title, directory)
            cells = measure_main_commands(directory, inputs[title], interface)
            rows.append({"Input": title, "Interface": interface} | cells)
        yield "commands", format_markdown(pd.DataFrame(rows).round(1))

        np.savez(images_path := Path(root, "images.npz"), x=np.zeros((360, 1, 8, 8), np.float32))
        rows = [
            {"Input": title} | time_other_commands(directories[title], path)
            for title, path in {DIGITS: images_path, TABLE: inputs[TABLE]["data"]["path"]}.items()
        ]
        weights = f"weights={directories[DIGITS]}/model.safetensors"
        rows[0]["`adopt`"] = time_command("adopt", f"dir={root}/adopted", weights)
        rows[0]["`run`"] = time_command("run", f"dir={root}/demo", "request.classes=[7]")
        rows[0]["`compare`"] = time_command(
            "compare", f"dir={root}/demo", REQUEST, "methods=[auto]"
        )
    yield "other_commands", format_markdown(pd.DataFrame(rows).round(1).fillna(""))
