"""Run an unlearning method on a request, and check its result."""

import time
from dataclasses import dataclass, replace

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.quality import classify_quality
from fedunlearn.core.removal import classify_removal
from fedunlearn.core.results import Guarantee, ModelResult, RoundRecord, build_loss_curves
from fedunlearn.federation.server.transport import find_tensor_error
from fedunlearn.numerics.models.encoding import STATISTICS
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.privacy.differential_privacy.budget_checks import explain_unmeasured_checks
from fedunlearn.unlearning.checks import evaluation, retraining, suite
from fedunlearn.unlearning.checks.discrimination import detect_collapse
from fedunlearn.unlearning.checks.forgetting import CLASS_WATERMARK_CODE
from fedunlearn.unlearning.checks.utility import check_utility
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.execution import run_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult


@dataclass(frozen=True)
class CheckedResult:
    """A method's result, with the clients' evaluation statistics and the outcome of the checks."""

    method_result: MethodResult
    before: evaluation.StatisticsByClient  # of the original model
    after: evaluation.StatisticsByClient
    result: ModelResult  # the metrics and checks to report
    settings: Method | None = None


def run_and_check_method(
    job: UnlearningContext, method: Method, name: str | None = None
) -> CheckedResult:
    """Run `method`, and check its result. The reported cost includes the checks."""
    records: list[RoundRecord] = []
    federation = job.federation.reset_cost().with_round_callback(records.append)
    job, start_time = replace(job, federation=federation), time.perf_counter()
    method_result = run_method(job, method)
    if error := find_tensor_error(method_result.weights, job.weights):
        raise FedUnlearnError(
            f"method={method.name} {error}. Nothing was changed.", code="invalid-method-weights"
        )
    if method_result.retrained_model is None:
        # A method that replays stored models would restore their table statistics.
        statistics = {key: job.weights[key] for key in STATISTICS if key in job.weights}
        method_result = replace(method_result, weights=method_result.weights | statistics)
    checked = check_result(job, method_result, name or method.name)
    checked.result.curves = build_loss_curves(records)
    checked.result.settings = method.to_values()
    checked.result.checks = set_blocking_checks(checked.result.checks, method.name)
    seconds = time.perf_counter() - start_time
    checked.result.cost = replace(job.federation.transport.cost, seconds=seconds)
    return replace(checked, settings=method)


def check_result(job: UnlearningContext, method_result: MethodResult, name: str) -> CheckedResult:
    """Evaluate the weights of `method_result` on the clients, and run every applicable check."""
    federation, weights = job.federation, method_result.weights
    is_exact = method_result.guarantee is Guarantee.EXACT
    if method_result.checked:
        before, after, checks = method_result.checked
    elif is_exact:
        before, after, checks = retraining.check_retrained_model(
            federation, job.original, weights, job.checks, job.trained_elsewhere
        )
    else:
        before, after = evaluation.evaluate_models(federation, [job.original, weights])
        checks = suite.run_checks(federation, before, after, job.checks, job.mark_pool)
    for failure in _find_test_data_failures(job, weights, checks):
        checks = suite.replace_check(
            checks, retraining.downgrade_failure(failure) if is_exact else failure
        )
    if job.probe:
        probe = job.probe(weights)
        if not is_exact or probe.status is Status.PASS:
            checks = [*checks, probe]
        elif probe.excess > 0:
            notes = [*method_result.notes, retraining.describe_finding(probe)]
            method_result = replace(method_result, notes=notes)
    masks = method_result.mask or {}
    result = ModelResult(
        name=name,
        removal=classify_removal(
            federation.request, checks, is_exact=is_exact, has_epsilon=federation.privacy.has_budget
        ),
        quality=classify_quality(checks),
        details=method_result.guarantee.write_details(method_result.details),
        checks=explain_unmeasured_checks(checks, federation),
        metrics=evaluation.compute_metrics(federation, after),
        by_client=evaluation.compute_client_scores(federation, after),
        mask_by_layer={layer: 100 * float(mask.double().mean()) for layer, mask in masks.items()},
    )
    return CheckedResult(method_result, before, after, result)


def set_blocking_checks(checks: list[Check], method_name: str) -> list[Check]:
    """Let the check on a class's watermarks block only a method that claims to remove its rows."""
    removes_samples = get_method_classes().get(method_name, Method).removes_class_samples
    return [
        replace(check, blocks=check.code != CLASS_WATERMARK_CODE or removes_samples)
        for check in checks
    ]


def _find_test_data_failures(
    job: UnlearningContext, weights: Weights, checks: list[Check]
) -> list[Check]:
    """Repeat undecided checks on the test data. It may be shifted, so only failures count."""
    federation, checks_by_name = job.federation, {check.name: check for check in checks}
    utility, discrimination = checks_by_name["utility"], checks_by_name.get("discrimination")
    needs_utility = utility.status is not Status.FAIL and (
        utility.excess > 0 or not federation.clients.can_score
    )
    needs_discrimination = federation.task.discrimination and (
        discrimination is None or discrimination.status is Status.INCONCLUSIVE
    )
    if job.on_test_data is None or not (needs_utility or needs_discrimination):
        return []
    statistics, task, failures = job.on_test_data(weights), federation.task, []
    z = evaluation.compute_z_score(job.checks)
    utility = check_utility(statistics, job.checks, z, task.metric)
    if needs_utility and utility.status is Status.FAIL:
        title = f"{task.metric.degradation_label} on the test data"
        failures.append(replace(utility, code="utility.test", title=title))
    if needs_discrimination and task.discrimination:
        sums, min_skill = statistics.discrimination, job.checks.resolution
        if collapse := detect_collapse(sums, task.discrimination, z, min_skill, "test"):
            failures.append(collapse)
    return failures
