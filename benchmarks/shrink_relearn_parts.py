"""Ablations of `shrink_relearn` on *columns*. The budget allows one attempt."""

import pandas as pd

from benchmarks.auto import compare_over_seeds, format_means
from benchmarks.scenarios import format_markdown
from fedunlearn.core.results import RETRAINED

METHOD = "shrink_relearn"
ABLATIONS = {
    "nothing": "shrinkings=2",
    "shrinking": "shrinkings=0",
    "the second shrinking": "shrinkings=1",
    "the factor `kept`": "kept=1",
    "the Newton steps": "trust=0",
    "their momentum": "momentum=0",
}
METRIC_FORMATS = {"retain_test_accuracy": ".1f", "marks_z": ".1f", "hard_auc": ".3f"}


def format_metrics(results, model_name):
    """Return the model's mean of each metric, in one cell."""
    return " / ".join(
        format_means(results, metric, [model_name], format_spec)
        for metric, format_spec in METRIC_FORMATS.items()
    )


def measure_ablations(runner, scenario):
    """Return a cell for each ablation, and one for the retrained model."""
    cells = {}
    for title, setting in ABLATIONS.items():
        overrides = [f"+settings.{METHOD}.{setting}", f"+settings.{METHOD}.budget=0.2"]
        overrides += ["audit.relapse_rounds=0"]
        results = compare_over_seeds(runner, scenario, *overrides, method=METHOD, cache_key=setting)
        results["name"] = results.name.str.replace(f"^{METHOD} .*", METHOD, regex=True)
        cells[title] = format_metrics(results, METHOD)
    return cells | {"(retrained)": format_metrics(results, RETRAINED)}


def main(runner):
    """Yield the table."""
    columns = {"Test / marks / hard AUC": measure_ablations(runner, "columns")}
    yield "parts", format_markdown(pd.DataFrame(columns).rename_axis("Without").reset_index())
