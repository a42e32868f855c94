"""Run `fedunlearn compare` on the standard scenarios, and cache each result."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedunlearn.commands.cli.compose import compose_config
from fedunlearn.commands.cli.main import main as run_cli
from fedunlearn.commands.context import Context, Invocation, open_context
from fedunlearn.commands.experiments import EXPERIMENT_OPTIONS
from fedunlearn.commands.setup.preflight import prepare_federation
from fedunlearn.core.results import Results
from fedunlearn.federation.server.federation import Federation
from fedunlearn.reporting.table import build_results_table

CONFIG_DIRECTORY = Path(__file__).parents[1] / "conf"
SCENARIOS = ("class", "backdoor", "client", "samples")
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class BenchmarkRunner:
    """Runs commands on the datasets in `data_root`, and caches their runs and results."""

    data_root: Path
    cache_directory: Path

    def get_run_directory(self, run_name, seed):
        """Return the directory of a cached run."""
        return self.cache_directory / "runs" / f"{run_name}-{seed}"

    def get_base_overrides(self, run_directory):
        """Return the overrides of every run. One thread keeps times comparable across machines."""
        paths = [f"dir={run_directory}", f"data.root={self.data_root}"]
        return [*paths, "engine=inline", "engine.threads=1"]

    def run_command(self, command, run_directory, *overrides):
        """Run `command` in this process, and exit if it fails."""
        overrides = [*self.get_base_overrides(run_directory), *overrides]
        if run_cli([command, "--config-dir", str(CONFIG_DIRECTORY), *overrides]):
            raise SystemExit(f"fedunlearn {command} failed in {run_directory}")

    def run_comparison(self, cache_key, scenario, seed, *overrides, run_name=None):
        """Return a row for each model. Comparisons with one `run_name` share a trained model."""
        run_directory = self.get_run_directory(run_name or scenario, seed)
        cache_path = self.cache_directory / "results" / f"{run_directory.name}-{cache_key}.json"
        if not cache_path.exists():
            overrides = [f"experiment={scenario}", f"seed={seed}", *overrides]
            self.run_command("compare", run_directory, *overrides)
            cache_results(run_directory, cache_path)
        return read_results_table(cache_path).assign(scenario=scenario, seed=seed)


def cache_results(run_directory, cache_path):
    """Copy the run's metrics.json to `cache_path`."""
    cache_path.parent.mkdir(exist_ok=True)
    cache_path.write_bytes((run_directory / "metrics.json").read_bytes())


def read_results_table(path):
    """Return a row for each model in the metrics file at `path`."""
    return build_results_table(Results(**json.loads(path.read_text())))


@contextmanager
def open_federation(overrides) -> Iterator[tuple[Context, Federation]]:
    """Yield a context and its federation, ready to train."""
    invocation = Invocation("compare", *compose_config(overrides, str(CONFIG_DIRECTORY)))
    with open_context(invocation, EXPERIMENT_OPTIONS) as context:
        yield context, prepare_federation(context, [])


def format_markdown(rows: pd.DataFrame):
    """Return `rows` as a Markdown table, without the index."""
    lines = [list(rows.columns), ["---"] * len(rows.columns), *rows.astype(str).values.tolist()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
