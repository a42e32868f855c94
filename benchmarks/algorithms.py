"""The scenario `client` with other optimizers and strategies than SGD and FedAvg."""

import pandas as pd

from benchmarks.auto import compare_over_seeds, format_costs, format_quality
from benchmarks.scenarios import format_markdown

ALGORITHMS = {
    "AdamW": ("train.optimizer=adamw", "train.lr=0.001"),
    "FedProx": ("train.strategy=fedprox",),
    "FedAdam": ("train.strategy=fedadam",),
}


def measure_algorithm(runner, name):
    """Return the table row of the algorithm `name`, on one seed."""
    overrides, run_name = [*ALGORITHMS[name], "audit.relapse_rounds=0"], f"client-{name.lower()}"
    results = compare_over_seeds(runner, "client", *overrides, run_name=run_name, seeds=(0,))
    costs = format_costs(results, ("Time", "Bytes", "Removal", "Quality"))
    return {"Algorithm": name} | format_quality(results) | costs


def main(runner):
    """Yield the table."""
    rows = [measure_algorithm(runner, name) for name in ALGORITHMS]
    yield "algorithms", format_markdown(pd.DataFrame(rows))
