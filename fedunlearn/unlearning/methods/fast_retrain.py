"""Train anew on the retained rows with Muon, in few rounds: exact, at a fraction of the cost."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from fedunlearn.core.config.method_registry import register_method
from fedunlearn.core.metrics import PERCENT, POINTS
from fedunlearn.core.results import Guarantee
from fedunlearn.core.seeds import derive_seed
from fedunlearn.unlearning.methods.interface import Method, MethodResult
from fedunlearn.unlearning.methods.retrain import Retrain

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext
    from fedunlearn.unlearning.methods.retrained_model import RetrainedModel

ROUNDS_PER_SQRT_ROUND = 1.1  # 8 rounds replace 50, and 16 replace 200
RECURRENT_ROUNDS_PER_SQRT_ROUND = 1.4
MIN_ROUND_COUNT = 6
CONTINUATION_LR_FACTOR = 0.5
TOLERATED_DEGRADATION = {POINTS: 1.0, PERCENT: 2.0}


@register_method
class FastRetrain(Method):
    name: str = "fast_retrain"
    can_retrain = True
    always_exact = True
    solves_convex_models = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Train anew with Muon, for at most the run's own number of rounds."""
        if job.federation.is_convex:  # Newton's method is faster than Muon
            return Retrain().unlearn(job)
        return run_fast_retraining(job, job.federation.train.rounds)

    def plan_round_count(self, job: UnlearningContext) -> int:
        """Return the number of rounds that it takes unless its quality falls short."""
        from fedunlearn.federation.server.muon_training import is_recurrent

        max_round_count = job.federation.train.rounds
        if job.federation.has_custom_training:
            return max_round_count
        factor = (
            RECURRENT_ROUNDS_PER_SQRT_ROUND
            if is_recurrent(job.federation.model)
            else ROUNDS_PER_SQRT_ROUND
        )
        round_count = max(MIN_ROUND_COUNT, math.ceil(factor * math.sqrt(max_round_count)))
        return min(max_round_count, round_count)


def run_fast_retraining(job: UnlearningContext, max_round_count: int) -> MethodResult:
    """Train in cycles until the holdout score is near the original's, or stops improving.

    The first cycle always runs. Further ones must fit `max_round_count`.
    """
    from fedunlearn.federation.server.muon_training import MuonTraining
    from fedunlearn.numerics.training.initialization import is_pretrained
    from fedunlearn.unlearning.methods.retrained_model import initialize_model

    if job.federation.has_custom_training:
        step = "Repeated the run's training, because an app's own step or strategy cannot use Muon."
        return replace(Retrain().unlearn(job), details={"steps": [step]})
    round_count, model = FastRetrain().plan_round_count(job), initialize_model(job)
    has_pretrained_start = is_pretrained(model.federation.select_parameters(model.weights))
    steps, best_result, best_shortfall = [], None, math.inf
    for cycle in range(max(1, max_round_count // round_count)):
        seed = derive_seed(job.training_seed, FastRetrain.name, cycle)
        lr_factor = CONTINUATION_LR_FACTOR if cycle else 1.0
        model = model.run_training(
            MuonTraining(model.federation, round_count, seed, lr_factor, has_pretrained_start)
        )
        result, shortfall = _evaluate_model(job, model)
        steps.append(
            f"The score fell short of the original's, so trained for {round_count} more rounds."
            if cycle
            else f"Trained anew on the retained rows, for {round_count} rounds with Muon."
        )
        if best_result and shortfall >= best_shortfall:
            steps.append("Discarded those rounds, because they did not improve the score.")
            break
        best_result, best_shortfall = result, shortfall
        if shortfall <= 0:
            break
    assert best_result is not None
    return replace(best_result, details={"steps": steps})


def _evaluate_model(job: UnlearningContext, model: RetrainedModel) -> tuple[MethodResult, float]:
    """Return the checked result, and by how much its degradation exceeds the tolerance.

    The shortfall is on the holdout rows, less one standard error, or else on the training rows.
    With class weights it is that of the AUROC.
    """
    from fedunlearn.numerics.models.weights import compress_matrices
    from fedunlearn.unlearning.checks import evaluation, retraining, utility

    federation, weights = job.federation, model.pad_to_layout(job)
    compressed_original, compressed = (
        tensors | compress_matrices(federation.select_parameters(tensors))
        for tensors in (job.original, weights)
    )
    before, after, checks = retraining.check_retrained_model(
        federation, compressed_original, compressed, job.checks, job.trained_elsewhere
    )
    result = MethodResult(
        weights, guarantee=Guarantee.EXACT, checked=(before, after, checks), retrained_model=model
    )
    statistics, metric = evaluation.sum_statistics(after.values()), federation.task.metric
    if federation.spec.task.class_weights is not None:  # they lower accuracy on purpose
        decrease = statistics.discrimination.compute_decrease(1.0)
        return result, decrease.low - TOLERATED_DEGRADATION[POINTS] if decrease else 0.0
    if not statistics.holdout_count:
        return result, utility.check_training_fit(federation, statistics, job.checks, 0.0).excess
    config = replace(job.checks, utility=TOLERATED_DEGRADATION[metric.unit])
    check = utility.check_utility(statistics, config, 1.0, metric)
    if check.low is None or check.upper_limit is None:
        return result, 0.0
    return result, check.low - check.upper_limit
