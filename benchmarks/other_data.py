"""`auto`'s defaults on other data and models."""

import pandas as pd

from benchmarks.auto import (
    compare_over_seeds,
    format_costs,
    format_quality,
)
from benchmarks.scenarios import SEEDS, format_markdown

MNIST_OVERRIDES = ["data=mnist", "model=mlp"]
CIFAR_OVERRIDES = ["data=cifar10", "model=cnn_bn", "data.limit=6000"]
CASES = {
    "MNIST, MLP": ("mnist", "client", MNIST_OVERRIDES),
    "6,000 of CIFAR-10, `cnn_bn`": ("cifar", "samples", CIFAR_OVERRIDES),
}
COLUMNS = ("Test", "Marks", "Hard AUC", "Time", "Bytes")


def measure_cases(runner):
    """Yield a table row for each case."""
    for title, (dataset, scenario, overrides) in CASES.items():
        results = compare_over_seeds(
            runner, scenario, *overrides, run_name=f"{dataset}-{scenario}", seeds=SEEDS[:1]
        )
        cells = format_quality(results) | format_costs(results)
        yield {"Data": title, "Request": scenario} | {column: cells[column] for column in COLUMNS}


def main(runner):
    """Yield the table."""
    yield "other_data", format_markdown(pd.DataFrame(measure_cases(runner)))
