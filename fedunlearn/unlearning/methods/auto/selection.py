"""How `auto` selects between an exact retraining and `shrink_relearn`.

Costs are in rounds with all clients. A retraining round costs `train.fraction` of one.
"""

import math
from dataclasses import asdict, replace

from fedunlearn.core.check_results import Status, get_blocking_failures
from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.numerics.models.validation import check_curvature, make_example_batch
from fedunlearn.unlearning.checks import evaluation
from fedunlearn.unlearning.checks.watermarks import MIN_DETECTABLE_Z_SCORE
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.fast_retrain import FastRetrain, run_fast_retraining
from fedunlearn.unlearning.methods.interface import MethodResult
from fedunlearn.unlearning.methods.newton import Newton
from fedunlearn.unlearning.methods.retrain import Retrain, run_retraining
from fedunlearn.unlearning.methods.shrink_relearn import ShrinkRelearn, attempts
from fedunlearn.unlearning.methods.shrink_relearn.settings import ShrinkRelearnSettings

EXACT_PREFERENCE = 2.0  # an exact method is preferred up to this multiple of an approximate one
MIN_FALLBACK_FRACTION = 0.5  # of `train.rounds`; a shorter fallback is not worth its cost
DIVERGENCE_CODES = ("non-finite-loss", "non-finite-reply")
UNUSED_SETTINGS_NOTE = (
    "The result is exact, so the settings of shrink_relearn had no effect. To use them, set"
    " method=shrink_relearn."
)


def run_auto(job: UnlearningContext, settings: ShrinkRelearnSettings) -> MethodResult:
    """Retrain, unless the budget rules that out or a testable approximation is much cheaper."""
    if job.federation.is_convex:
        steps = [f"Selected {Newton.name}, because it is exact, and the model is convex."]
        result = _label_result(Newton().unlearn(job), Newton.name, steps)
        return _note_unused_settings(result, settings)
    if job.federation.app_strategy:
        steps = [f"Selected {Retrain.name}, because it is exact, and runs the app's own strategy."]
        result = _label_result(Retrain().unlearn(job), Retrain.name, steps)
        return _note_unused_settings(result, settings)
    train = job.federation.train
    budget = settings.budget * train.rounds * train.fraction
    exact_name, exact_round_count = _select_exact_method(job)
    exact_cost = exact_round_count * train.fraction
    min_cost, max_cost = attempts.estimate_cost_range(job, settings)
    steps = [
        f"Estimated costs, in rounds with all clients: {exact_cost:.3g} for {exact_name}, and"
        f" {min_cost:.3g} to {max_cost:.3g} for shrink_relearn. The budget is {budget:.3g}."
    ]

    if job.forget_data_unavailable:
        reason = "some forget data is unavailable, so no check could test its removal"
    elif exact_cost > budget:
        is_affordable = min_cost <= budget or EXACT_PREFERENCE * min_cost < exact_cost
        if is_affordable and _supports_curvature(job):
            steps.append(f"Selected shrink_relearn, because {exact_name} exceeds method.budget.")
            return _label_result(attempts.run_attempts(job, settings), ShrinkRelearn.name, steps)
        reason = "it is exact, and no other method fits method.budget either"
    elif exact_cost <= EXACT_PREFERENCE * max_cost:
        reason = "it is exact, at no more than twice the cost of shrink_relearn"
    elif exact_cost + max_cost > budget:
        reason = "it is exact, and method.budget does not cover shrink_relearn with a fallback"
    elif not _can_test_removal(job, settings):
        reason = "it is exact, and the checks could not confirm an approximate result"
    else:
        steps.append("Selected shrink_relearn, because the watermarks can confirm its result.")
        result = _label_result(attempts.run_attempts(job, settings), ShrinkRelearn.name, steps)
        if _is_confirmed(job, result):
            return result
        steps, reason = result.details["steps"], "the checks did not confirm that result"

    steps.append(f"Selected {exact_name}, because {reason}.")
    result = _run_exact_method(job, exact_name, max(budget, exact_cost), steps)
    return _note_unused_settings(result, settings)


def _note_unused_settings(result: MethodResult, settings: ShrinkRelearnSettings) -> MethodResult:
    values = asdict(settings) | {"budget": None}  # type: ignore[call-overload]
    defaults = asdict(ShrinkRelearnSettings()) | {"budget": None}  # type: ignore[call-overload]
    if defaults.items() <= values.items():
        return result
    return replace(result, notes=[*result.notes, UNUSED_SETTINGS_NOTE])


def _select_exact_method(job: UnlearningContext) -> tuple[str, int]:
    """Return the name of the exact method to use, and its planned round count.

    `fast_retrain` needs room for a second cycle, in case its first one falls short.
    """
    fast_count, full_count = FastRetrain().plan_round_count(job), job.federation.train.rounds
    if 2 * fast_count <= full_count:
        return FastRetrain.name, fast_count
    return Retrain.name, full_count


def _run_exact_method(
    job: UnlearningContext, name: str, budget: float, steps: list[str]
) -> MethodResult:
    """Run the method `name`. If Muon diverges or collapses, fall back to the run's optimizer."""
    train, cost = job.federation.train, job.federation.transport.cost
    if name == Retrain.name:
        return _label_result(run_retraining(job, train.rounds), name, steps)
    max_total_count = math.floor((budget - cost.rounds) / train.fraction + 1e-9) + cost.rounds

    def count_remaining_rounds() -> int:
        return min(train.rounds, max_total_count - cost.rounds)

    def can_fall_back() -> bool:
        return count_remaining_rounds() >= MIN_FALLBACK_FRACTION * train.rounds

    try:
        result = _label_result(run_fast_retraining(job, count_remaining_rounds()), name, steps)
    except FedUnlearnError as error:
        if error.code not in DIVERGENCE_CODES or not can_fall_back():
            raise
        cause = "diverged"
    else:
        if not (result.checked and get_blocking_failures(result.checked[2]) and can_fall_back()):
            return result
        steps, cause = result.details["steps"], "did not fit its training rows"
    round_count = count_remaining_rounds()
    step = f"The model {cause}, so retrained for {round_count} rounds with the run's optimizer."
    return _label_result(run_retraining(job, round_count), Retrain.name, [*steps, step])


def _supports_curvature(job: UnlearningContext) -> bool:
    federation = job.federation
    try:
        check_curvature(federation.model, make_example_batch(federation.spec), federation.task)
    except InputError:
        return False
    return True


def _can_test_removal(job: UnlearningContext, settings: ShrinkRelearnSettings) -> bool:
    """Return whether the watermark test has power for this request. It may take one round trip."""
    federation, request = job.federation, job.federation.request
    if (
        not federation.train.marks
        or federation.has_custom_training
        or job.has_unavailable_clients
        or set(request.clients) - federation.clients.keys()
        or attempts.has_too_few_held_out_rows(job, settings)
        or not _supports_curvature(job)
    ):
        return False
    (by_client,) = evaluation.evaluate_models(federation, [job.original], training_classes=[])
    statistics = evaluation.sum_statistics(by_client.values())
    tests = (
        (request.names_rows, statistics.row_watermarks),
        (request.classes, statistics.class_watermarks),
    )
    return all(sums.z_score >= MIN_DETECTABLE_Z_SCORE for selection, sums in tests if selection)


def _is_confirmed(job: UnlearningContext, result: MethodResult) -> bool:
    """Return whether every watermark check of `result` passes, and no other check is unmet."""
    assert result.checked is not None
    checks = [*result.checked[2], *([job.probe(result.weights)] if job.probe else [])]
    return not any(map(attempts.is_unmet, checks)) and all(
        check.status is Status.PASS for check in checks if check.name == "marks"
    )


def _label_result(result: MethodResult, name: str, steps: list[str]) -> MethodResult:
    """Return `result` with the selected method's `name`, and with `steps` before its own."""
    all_steps = [*steps, *result.details.get("steps", [])]
    return replace(result, details=result.details | {"selected": name, "steps": all_steps})
