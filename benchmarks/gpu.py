"""Run everything that needs a GPU: its tests, the timed rounds, and the full-size experiments.

Each step's table goes to `OUTPUT/STEP.md`. A failed step does not stop the later ones, and a second
run reuses the finished experiments. CIFAR-10 is downloaded unless it is in `DATA`.
"""

import argparse
import subprocess
import sys
import traceback
from pathlib import Path

import pandas as pd
import torch

from benchmarks import salsa
from benchmarks.methods import format_method_table
from benchmarks.scenarios import CONFIG_DIRECTORY, SEEDS, BenchmarkRunner, format_markdown
from benchmarks.simulators import STREAM_COUNT
from fedunlearn.reporting.table import STD

PROTOCOL_METRICS = ("retain_test_accuracy", "forget_train_accuracy", "hard_auc", "speed_up")


def run_module(*arguments):
    """Run `python -m` with `arguments` in the repository's root, and return its standard output."""
    command = [sys.executable, "-m", *arguments]
    process = subprocess.run(
        command, cwd=CONFIG_DIRECTORY.parent, stdout=subprocess.PIPE, text=True, check=False
    )
    if process.returncode:
        sys.exit(f"{process.stdout}\n{arguments[0]} exited with the code {process.returncode}.")
    return process.stdout


def run_tests(runner, arguments):
    """Run the GPU tests, and return pytest's output."""
    return run_module("pytest", "tests/test_gpu.py", "tests/engines/test_replicas.py")


def time_rounds(runner, arguments):
    """Return the table of a round's time in fedunlearn, pfl and stock Flower."""
    options = ["--device", arguments.device, "--cases", *arguments.cases, "--memory-clients"]
    return run_module("benchmarks.simulators", *options)


def run_protocol(runner, arguments):
    """Return the table of the FedQUIT protocol: means and standard deviations over the seeds."""
    results = pd.concat(
        runner.run_comparison("protocol", "fedquit_cifar10", seed, *list_overrides(arguments))
        for seed in arguments.seeds
    )
    return format_method_table(results, PROTOCOL_METRICS, ("removal", "quality"), STD)


def run_salsa(runner, arguments):
    """Return the CIFAR-10 table of the SALSA paper, beside its published discrepancies."""
    rows = salsa.measure_cifar_experiments(runner, arguments.seeds, list_overrides(arguments))
    return format_markdown(pd.DataFrame(rows))


def list_overrides(arguments):
    """Return the overrides of every experiment."""
    engine_overrides = [f"engine.device={arguments.device}", f"engine.streams={STREAM_COUNT}"]
    return [*engine_overrides, "data.download=true", *arguments.overrides]


STEPS = {"tests": run_tests, "rounds": time_rounds, "protocol": run_protocol, "salsa": run_salsa}


def parse_arguments(texts):
    """Parse the command line `texts`. The defaults run every step at full size."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--data", type=Path, default="data", help="the datasets' root directory")
    parser.add_argument("--output", type=Path, default="runs/gpu")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--cases", nargs="+", default=["cnn10", "cnn100", "resnet10"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a trial")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE")
    return parser.parse_args(texts)


def run_command_line(texts=None):
    """Run the selected steps. Exit with an error if there is no GPU, or if a step has failed."""
    arguments = parse_arguments(texts)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"This needs a CUDA GPU, and PyTorch {torch.__version__} finds none.")
    runner = BenchmarkRunner(arguments.data.absolute(), arguments.output.absolute())
    arguments.output.mkdir(parents=True, exist_ok=True)
    device_name = torch.cuda.get_device_name() if arguments.device == "cuda" else "the CPU"
    failed_steps = []
    for name in arguments.steps:
        print(f"\nStep {name}", flush=True)
        try:
            text = f"On {device_name}:\n\n{STEPS[name](runner, arguments)}\n"
        except Exception, SystemExit:
            traceback.print_exc()
            failed_steps.append(name)
        else:
            print(text, flush=True)
            (arguments.output / f"{name}.md").write_text(text)
    if failed_steps:
        sys.exit(f"These steps failed: {', '.join(failed_steps)}.")


if __name__ == "__main__":
    run_command_line()
