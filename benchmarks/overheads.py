"""The accuracy cost of watermarks, and the time of `shrink_relearn`'s curvature for wide layers."""

import time

import numpy as np
import pandas as pd

from benchmarks.federations import ensure_federation
from benchmarks.scenarios import SEEDS, format_markdown, open_federation
from benchmarks.sequences import compute_accuracy
from fedunlearn.commands.setup.preflight import resolve_request
from fedunlearn.commands.setup.unlearning_context import build_unlearning_context
from fedunlearn.commands.train import ensure_trained
from fedunlearn.unlearning.methods.shrink_relearn import ShrinkRelearn
from fedunlearn.unlearning.methods.shrink_relearn.curvature import estimate_retained_spectrum


def measure_watermark_cost(runner, scenario, seed):
    """Return a table row with the test accuracy with and without watermarks."""
    ensure_federation(runner.data_root, scenario)
    row = {"Scenario": scenario}
    for column, run_name, watermark_overrides in (
        ("Test, with marks", scenario, []),
        ("Test, without", f"unmarked-{scenario}", ["train.marks=0"]),
    ):
        run_directory = runner.get_run_directory(run_name, seed)
        overrides = runner.get_base_overrides(run_directory)
        overrides += [f"experiment={scenario}", f"seed={seed}", *watermark_overrides]
        with open_federation(overrides) as (context, federation):
            ensure_trained(context, federation)
            test = context.data.test.align_to_spec(federation.spec)
        row[column] = compute_accuracy(run_directory, test.select_batch(np.arange(len(test))))
    return row


def measure_wide_layers(runner):
    """Return a table row with the seconds of a round and of the curvature, at 4,096 units."""
    overrides = runner.get_base_overrides(runner.get_run_directory("wide", 0))
    overrides += ["experiment=samples", "model=mlp", "+model.hidden=[4096,4096]", "train.rounds=1"]
    with open_federation(overrides) as (context, federation):
        ensure_trained(context, federation)
        job = build_unlearning_context(context, resolve_request(context, federation, []))
        start_time = time.perf_counter()
        job.relearn(job.weights, 1)
        round_seconds = time.perf_counter() - start_time
        estimate_retained_spectrum(job, ShrinkRelearn())
        curvature_seconds = time.perf_counter() - start_time - round_seconds
    return {
        "A round, s": round_seconds,
        "Curvature, s": curvature_seconds,
        "In rounds": curvature_seconds / round_seconds,
    }


def main(runner):
    """Yield the tables."""
    yield "wide", format_markdown(pd.DataFrame([measure_wide_layers(runner)]).round(2))
    rows = pd.DataFrame(
        measure_watermark_cost(runner, scenario, seed)
        for scenario in ("columns", "scanner")
        for seed in SEEDS
    )
    yield "marks", format_markdown(rows.groupby("Scenario").mean().round(2).reset_index())
