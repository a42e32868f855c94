"""Train again from the initial weights, on the retained rows: exact, at the full cost."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.method_registry import register_method
from fedunlearn.core.results import Guarantee
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Retrain(Method):
    name: str = "retrain"
    can_retrain = True
    always_exact = True
    repeats_training = True
    solves_convex_models = True
    supports_dp = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Repeat the run's training on the retained rows."""
        from fedunlearn.unlearning.methods.convex_solution import solve_convex_model

        if job.federation.is_convex:
            return solve_convex_model(job, is_warm=False)
        return run_retraining(job, job.federation.train.rounds)


def run_retraining(job: UnlearningContext, round_count: int) -> MethodResult:
    """Train anew on the retained rows for `round_count` rounds, and return the exact result."""
    from fedunlearn.unlearning.methods.retrained_model import retrain_model

    model = retrain_model(job, round_count)
    return MethodResult(model.pad_to_layout(job), guarantee=Guarantee.EXACT, retrained_model=model)
