"""A result reports the model's quality apart from the removal, and claims neither without power."""

import numpy as np
import pandas as pd
import pytest

import fedunlearn
from fedunlearn.core.check_results import evaluate_threshold
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.intervals import Interval
from fedunlearn.core.quality import classify_quality
from fedunlearn.core.requests import Request
from fedunlearn.unlearning.checks.forgetting import run_forgetting_checks

UNCHANGED, IMPRECISE, WORSE = Interval(0, -1, 1), Interval(1, -9, 11), Interval(6, 2, 10)


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ({}, None),
        ({"utility": UNCHANGED, "worst_client": IMPRECISE}, "preserved"),
        ({"utility": UNCHANGED, "membership": WORSE, "leaver": WORSE}, "preserved"),
        ({"utility": IMPRECISE}, "unconfirmed"),
        ({"utility": None}, "unconfirmed"),
        ({"utility": UNCHANGED, "discrimination": Interval(6, -2, 14)}, "unconfirmed"),
        ({"utility": WORSE}, "degraded"),
        ({"utility": UNCHANGED, "worst_class": WORSE}, "degraded"),
    ],
)
def test_quality_follows_the_utility_checks_on_retained_data(intervals, expected):
    checks = [
        evaluate_threshold(name, "", interval, (None, 3), 5) for name, interval in intervals.items()
    ]
    assert classify_quality(checks) == expected


def get_first_status(request, before, after):
    return run_forgetting_checks(request, before, after, ChecksConfig(), (), False)[0].status


@pytest.mark.parametrize(
    ("gap_before", "gap_after", "expected"),
    [(5, 5, "fail"), (10, 5, "inconclusive"), (3, 3, "inconclusive"), (5, 0, "pass")],
)
def test_significant_membership_gap_must_shrink(gap_before, gap_after, expected):
    before, after = (
        EvaluationStatistics(
            matched_count=100,
            forget_correct_count=80 + gap,
            expected_correct_count=80,
            gap_variance=2.5,  # the confidence interval is ± 4.1 points
        )
        for gap in (gap_before, gap_after)
    )
    assert get_first_status(Request(clients=["a"]), before, after) == expected


@pytest.mark.parametrize(("correct_count", "expected"), [(0, "inconclusive"), (300, "pass")])
def test_class_check_passes_only_if_the_original_predicted_the_class(correct_count, expected):
    before = EvaluationStatistics(class_sample_count=400, class_correct_count=correct_count)
    after = EvaluationStatistics(class_sample_count=400)
    assert get_first_status(Request(classes=[1]), before, after) == expected


@pytest.mark.integration
def test_exact_result_with_lower_quality_is_committed_and_says_so():
    def make_client(seed, center, holdout_center):
        """Return rows whose label is the sign of feature `center`, or of another if held out."""
        x = np.random.default_rng(seed).normal(size=(600, 2)).astype("float32")
        x[:300, 1 - center], x[300:, 1 - holdout_center] = 0, 0
        y = (x.sum(1) > 0).astype(int)
        return pd.DataFrame(
            {"u": x[:, 0], "v": x[:, 1], "label": y, "holdout": np.arange(600) >= 300}
        )

    # Only client a teaches the feature on which client b is evaluated.
    clients = {"a": make_client(0, 1, 1), "b": make_client(1, 0, 1)}
    run = fedunlearn.Run({"name": "mlp", "hidden": [8]}, clients, engine="inline")
    run.train(rounds=6)
    result = run.forget(clients=["a"])
    assert (result.removal, result.quality) == ("exact", "degraded")
    assert "Removal: exact. Quality: degraded. The request is honoured" in str(result)
    assert "Is the model still good? <strong>Degraded." in result.report.read_text()
    for table in (result.table, run.ledger, run.audit().table):
        assert table[["removal", "quality"]].iloc[-1].tolist() == ["exact", "degraded"]
