"""The fraction of the exact mask's score that the default estimator's mask captures."""

import time

import pandas as pd

from benchmarks.scenarios import SCENARIOS, SEEDS, format_markdown, open_federation
from fedunlearn.commands.setup.preflight import resolve_request
from fedunlearn.commands.setup.unlearning_context import build_unlearning_context
from fedunlearn.commands.train import ensure_trained
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import Curvature, Diagonals
from fedunlearn.numerics.training.masks import compute_information_scores, select_top_entries

MASK_FRACTION = 0.3


def sum_masked_scores(scores, mask):
    """Return the sum of the entries of `scores` that `mask` selects."""
    return sum(float(scores[name][selected].sum()) for name, selected in mask.items())


def measure_scenario(runner, scenario):
    """Return the table row of `scenario`."""
    overrides = runner.get_base_overrides(runner.get_run_directory(scenario, SEEDS[0]))
    overrides += [f"experiment={scenario}", f"seed={SEEDS[0]}", "train.history=2"]
    scores, milliseconds = {}, {}
    with open_federation(overrides) as (context, federation):
        ensure_trained(context, federation)
        job = build_unlearning_context(context, resolve_request(context, federation, []))
        clients, expected = job.federation.clients, ReplySpec(Diagonals, job.parameters)
        sample_count = clients.forget_rows + clients.retained_rows
        for estimator in ("exact", "importance"):
            start_time = time.perf_counter()
            query = Curvature(weights=job.weights, estimator=estimator, seed=0)
            total = job.federation.aggregate_replies(query, clients.eligible_clients, expected)
            milliseconds[estimator] = 1e3 * (time.perf_counter() - start_time) / sample_count
            scores[estimator] = compute_information_scores(total.forget, total.retain)
    default_score, exact_score = (
        sum_masked_scores(scores["exact"], select_top_entries(scores[estimator], MASK_FRACTION))
        for estimator in ("importance", "exact")
    )
    return {
        "Scenario": scenario,
        "Score held": f"{default_score / exact_score:.1%}",
        "Default, ms a row": f"{milliseconds['importance']:.3f}",
        "`exact`, ms a row": f"{milliseconds['exact']:.2f}",
    }


def main(runner):
    """Yield the table."""
    rows = [measure_scenario(runner, scenario) for scenario in SCENARIOS]
    yield "masks", format_markdown(pd.DataFrame(rows))
