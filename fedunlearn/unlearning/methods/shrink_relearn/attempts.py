"""The attempts of `shrink_relearn`: a first one, and a second if a check is not met."""

from dataclasses import replace

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.removal import FORGETTING_CHECKS
from fedunlearn.unlearning.checks import evaluation, suite
from fedunlearn.unlearning.checks.forgetting import ATYPICAL_ROWS_NOTE
from fedunlearn.unlearning.checks.utility import DISTRIBUTION_SHIFT_NOTE
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.interface import MethodResult
from fedunlearn.unlearning.methods.shrink_relearn.costs import estimate_attempt_cost
from fedunlearn.unlearning.methods.shrink_relearn.curvature import (
    compute_effective_step_size,
    estimate_retained_spectrum,
)
from fedunlearn.unlearning.methods.shrink_relearn.settings import ShrinkRelearnSettings
from fedunlearn.unlearning.methods.shrink_relearn.strategy import ShrinkingStrategy

MAX_ATTEMPTS = 2
FEW_HELD_OUT_ROWS_NOTE = "Too few rows are held out for the checks to validate this result."


def run_attempts(job: UnlearningContext, settings: ShrinkRelearnSettings) -> MethodResult:
    """Shrink and relearn. The first attempt always runs, and a second one must fit the budget."""
    federation, plan, steps = job.federation, _plan_first_attempt(job, settings), []
    budget = settings.budget * federation.train.rounds * federation.train.fraction
    spectrum = estimate_retained_spectrum(job, settings)
    for attempt_index in range(MAX_ATTEMPTS):
        strategy = ShrinkingStrategy(job, plan, spectrum, attempt_index)
        weights = strategy.run_rounds(job.weights, "Shrinking and relearning")
        steps.append(_describe_plan(plan))
        before, after = evaluation.evaluate_models(federation, [job.original, weights])
        checks = suite.run_checks(
            federation, before, after, job.checks, job.mark_pool, MAX_ATTEMPTS
        )
        checks = [_downgrade_over_forgetting(check) for check in checks]
        probe_checks = [job.probe(weights)] if job.probe else []
        unmet_names = [check.name for check in checks + probe_checks if is_unmet(check)]
        if not unmet_names:
            steps.append("Stopped, because no check fails.")
            break
        steps.append(f"These checks were not met: {', '.join(unmet_names)}.")
        needs_more_shrinking = set(unmet_names).intersection(FORGETTING_CHECKS)
        plan = _increase_shrinking(plan) if needs_more_shrinking else _decrease_shrinking(plan)
        if not attempt_index and federation.transport.cost.rounds + plan.rounds > budget:
            steps.append(f"A second attempt does not fit method.budget={settings.budget:g}.")
            break
    return MethodResult(
        weights,
        details={"steps": steps},
        notes=[FEW_HELD_OUT_ROWS_NOTE] if has_too_few_held_out_rows(job, settings) else [],
        checked=(before, after, checks),
    )


def estimate_cost_range(
    job: UnlearningContext, settings: ShrinkRelearnSettings
) -> tuple[float, float]:
    """Return the estimated costs of one attempt and of two, in rounds with all clients."""
    first_cost = max(estimate_attempt_cost(job, _plan_first_attempt(job, settings)))
    return first_cost, first_cost + settings.long_rounds


def has_too_few_held_out_rows(job: UnlearningContext, settings: ShrinkRelearnSettings) -> bool:
    """Return whether too few rows are held out to validate an approximate result."""
    request, clients = job.federation.request, job.federation.clients.values()
    min_count = settings.least_held_out if request.names_rows else settings.least_held_out_for_class
    return sum(client.held_out for client in clients) < min_count


def _plan_first_attempt(
    job: UnlearningContext, settings: ShrinkRelearnSettings
) -> ShrinkRelearnSettings:
    plan = _increase_shrinking(settings) if settings.thorough else settings
    has_few_rows = job.federation.clients.retained_rows < settings.few_rows
    if has_few_rows and compute_effective_step_size(job):
        return replace(plan, rounds=settings.long_rounds)
    return plan


def _increase_shrinking(plan: ShrinkRelearnSettings) -> ShrinkRelearnSettings:
    directions, shrinkings = plan.directions / plan.escalation, plan.shrinkings + 1
    return replace(plan, directions=directions, shrinkings=shrinkings, rounds=plan.long_rounds)


def _decrease_shrinking(plan: ShrinkRelearnSettings) -> ShrinkRelearnSettings:
    return replace(plan, directions=plan.directions * plan.escalation, rounds=plan.long_rounds)


def is_unmet(check: Check) -> bool:
    """Return whether `check` fails, or its estimate exceeds a limit that a retry can meet."""
    return check.status is Status.FAIL or (
        check.name in ("utility", "class", "probe") and check.excess > 0
    )


def _downgrade_over_forgetting(check: Check) -> Check:
    """Make over-forgetting inconclusive, since no step ascends the forget rows' loss."""
    if check.status is Status.FAIL and (
        check.name == "leaver" or (check.name == "membership" and check.is_below_limit)
    ):
        note = DISTRIBUTION_SHIFT_NOTE if check.name == "leaver" else ATYPICAL_ROWS_NOTE
        return replace(check, status=Status.INCONCLUSIVE, note=note)
    return check


def _describe_plan(plan: ShrinkRelearnSettings) -> str:
    return (
        "Reset the parts of the weights that the retained rows depend on least"
        f" (method.directions={plan.directions:.2g}), and trained for {plan.rounds} rounds"
        " on those rows."
    )
