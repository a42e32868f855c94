"""The checks and the audit, on models for which the expected results are known.

Labels are partly noise, so that a wide network has something to memorise.
"""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from fedunlearn.commands.experiments.audit_metrics import fill_result
from fedunlearn.commands.experiments.audit_sets import collect_audit_sets
from fedunlearn.commands.experiments.comparison import Comparison
from fedunlearn.commands.experiments.evaluator import ModelEvaluator
from fedunlearn.commands.experiments.references import reseed_context
from fedunlearn.core.check_results import get_worst_status
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.numerics.models.weights import copy_weights, load_weights
from fedunlearn.unlearning.checked_result import check_result
from fedunlearn.unlearning.checks import evaluation
from fedunlearn.unlearning.checks.utility import check_utility
from fedunlearn.unlearning.methods.interface import MethodResult
from fedunlearn.unlearning.methods.retrained_model import create_retraining_strategy
from tests.federations import open_unlearning_context, write_noisy_clients


class Auditor:
    """Runs the checks and the audit on any weights, against two retrained references."""

    def __init__(self, context, job):
        self.job, self.audit_sets = job, collect_audit_sets(context, job.federation)
        self.references = [self.retrain_model(seed) for seed in range(2)]

    def retrain_model(self, seed):
        job = reseed_context(self.job, seed)
        return create_retraining_strategy(job).run_rounds(job.initial, "")

    def __call__(self, weights, **changes):
        audit_sets = replace(self.audit_sets, **changes)
        evaluator = ModelEvaluator(replace(self.job, seed=0), audit_sets)
        result = check_result(self.job, MethodResult(weights), "candidate").result
        evaluations = [
            evaluator.evaluate_model(model_weights)
            for model_weights in (self.job.weights, *self.references, weights)
        ]
        fill_result(Comparison(audit_sets, *evaluations[:3]), result, evaluations[3])
        return result


@contextmanager
def open_auditor(directory, request, noise=0.15):
    with open_unlearning_context(
        directory / "run", *write_noisy_clients(directory, noise), request
    ) as (
        context,
        job,
    ):
        yield Auditor(context, job)


@pytest.fixture(scope="module")
def client_auditor(tmp_path_factory):
    with open_auditor(tmp_path_factory.mktemp("client"), "request.clients=[east]") as auditor:
        yield auditor


@pytest.fixture(scope="module")
def class_auditor(tmp_path_factory):
    with open_auditor(tmp_path_factory.mktemp("class"), "request.classes=[2]", noise=0) as auditor:
        yield auditor


def get_failed_names(checks):
    return {check.name for check in checks if check.status == "fail"}


@pytest.mark.integration
def test_original_model_fails(client_auditor, class_auditor):
    result = client_auditor(client_auditor.job.weights)
    assert get_failed_names(result.checks) == {"membership", "marks"}
    assert get_failed_names(result.audit) == {"forget_accuracy", "hard_auc"}
    result = class_auditor(class_auditor.job.weights)
    assert get_failed_names(result.checks) == {"class"} and "forget_accuracy" in get_failed_names(
        result.audit
    )


@pytest.mark.integration
def test_collapsed_model_fails_despite_zero_forget_accuracy(class_auditor):
    result = class_auditor(
        {name: torch.zeros_like(tensor) for name, tensor in class_auditor.job.weights.items()}
    )
    assert result.metrics["forget_train_accuracy"] == 0
    expected = {"utility", "worst_client", "worst_class", "discrimination", "log_loss"}
    assert get_failed_names(result.checks) == expected
    assert get_failed_names(result.audit) == {"utility", "recall", "discrimination"}


@pytest.mark.integration
def test_over_forgetting_model_fails(client_auditor):
    """It is trained on wrong labels for a fifth of the forget rows, and keeps the retained ones."""
    model = client_auditor.job.federation.model
    forget = client_auditor.audit_sets.forget
    retain = client_auditor.audit_sets.retain
    load_weights(model, client_auditor.references[0])
    mislabeled = forget.take(torch.arange(len(forget) // 5))
    x, y = torch.cat([retain.x, mislabeled.x]), torch.cat([retain.y, (mislabeled.y + 1) % 4])
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    result = client_auditor(copy_weights(model))
    assert {"membership"} <= get_failed_names(result.checks) and result.checks[-1].value < 0
    assert "forget_accuracy" in get_failed_names(result.audit) and result.audit[1].value < 0


@pytest.mark.integration
def test_suppressed_logit_passes_on_predictions_and_fails_on_traces(class_auditor):
    weights = {name: tensor.clone() for name, tensor in class_auditor.job.weights.items()}
    weights[list(weights)[-1]][2] -= 100
    result = class_auditor(weights)
    assert not get_failed_names(result.checks) and not get_failed_names(result.audit)
    assert "trace_auc" in get_failed_names(result.traces)


@pytest.mark.integration
def test_retrained_model_passes(client_auditor, class_auditor):
    for auditor in (client_auditor, class_auditor):
        results = [auditor(auditor.retrain_model(seed)) for seed in (2, 3, 4)]
        assert not any(
            get_failed_names(result.checks + result.audit + result.traces) for result in results
        )
        assert sum(get_worst_status(result.audit) == "pass" for result in results) >= 2


@pytest.mark.integration
def test_backdoor_check_is_inconclusive_if_original_has_no_backdoor(client_auditor):
    noise = client_auditor.audit_sets.test.take(client_auditor.audit_sets.test.y != 3)
    triggered = replace(noise, y=torch.full_like(noise.y, 3))
    audit = client_auditor(client_auditor.references[0], triggered=triggered).audit
    (check,) = (check for check in audit if check.name == "backdoor")
    assert check.status == "inconclusive" and "had not learned" in check.note


@pytest.mark.integration
def test_checks_reject_at_most_one_retrained_model_in_twenty(tmp_path):
    requests = ["request.clients=[0]", "request.fraction=0.2", "request.classes=[3]"]
    rejected_count = 0
    for seed in range(20):
        settings = f"seed={seed}", "partition.clients=4", "train.rounds=15", "data.holdout=0.2"
        with open_unlearning_context(tmp_path / str(seed), *settings, requests[seed % 3]) as (
            _,
            job,
        ):
            retrained = create_retraining_strategy(job).run_rounds(job.initial, "")
            rejected_count += bool(
                get_failed_names(check_result(job, MethodResult(retrained), "").result.checks)
            )
    assert rejected_count <= 1


@pytest.mark.parametrize(
    ("error_count", "expected_status"), [(0, "pass"), (6, "inconclusive"), (9, "fail")]
)
def test_large_degradation_fails_despite_few_holdout_rows(error_count, expected_status):
    config = ChecksConfig(utility=6.5)
    check = check_utility(
        EvaluationStatistics(holdout_count=40, newly_incorrect_count=error_count),
        config,
        evaluation.compute_z_score(config),
    )
    assert check.low < check.upper_limit and check.status == expected_status
