"""The `removal` of a ledger entry claims no more than the checks show."""

import pytest

import fedunlearn
from fedunlearn.core.check_results import Check
from fedunlearn.core.removal import classify_removal
from fedunlearn.core.requests import Request
from tests.federations import make_blobs

CLIENT, CLASS, SAMPLE = Request(clients=["a"]), Request(classes=[1]), Request(samples={"a": ["7"]})


@pytest.mark.parametrize(
    ("unlearning_request", "statuses", "has_epsilon", "expected"),
    [
        (CLIENT, {"utility.held_out": "pass", "marks.rows": "inconclusive"}, False, "unverified"),
        (CLIENT, {"utility.held_out": "fail", "marks.rows": "pass"}, False, "tested"),
        (CLIENT, {"membership": "pass", "marks.rows": "fail"}, False, "unverified"),
        (CLIENT, {"probe": "pass"}, False, "unverified"),
        (CLASS, {"class": "pass", "marks.class": "inconclusive"}, False, "tested"),
        (CLASS, {"class": "pass", "marks.class": "fail"}, False, "unverified"),
        (CLASS | SAMPLE, {"class": "pass", "marks.class": "pass"}, False, "unverified"),
        (SAMPLE, {"membership": "inconclusive"}, True, "bounded"),
        (CLIENT, {"membership": "inconclusive"}, True, "unverified"),
    ],
)
def test_approximate_removal_follows_the_forgetting_checks(
    unlearning_request, statuses, has_epsilon, expected
):
    checks = [
        Check(name=code.partition(".")[0], code=code, title="", status=status)
        for code, status in statuses.items()
    ]
    removal = classify_removal(unlearning_request, checks, is_exact=False, has_epsilon=has_epsilon)
    assert removal == expected


def test_unchanged_weights_are_unverified_until_a_retraining():
    clients = {name: make_blobs(200, seed) for seed, name in enumerate("abc")}
    run = fedunlearn.Run({"name": "mlp", "hidden": [8]}, clients, data={"holdout": 0})
    run.train(rounds=3)
    unchanged = run.forget(samples={"a": [0]}, method=lambda job: job.weights)
    assert "Unlearned" not in str(unchanged) + (run.dir / "receipt-1.html").read_text()
    assert str(run.forget(samples={"a": [0]}, method="retrain")).startswith("Unlearned")
    run.admit(samples={"a": [0]})
    assert run.ledger.removal.fillna("").tolist() == ["unverified", "exact", ""]
