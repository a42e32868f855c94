"""Reset the parameters with the most information on the forget rows (Balordi et al.)."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult
from fedunlearn.unlearning.methods.reset_settings import ResetSettings

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Reset(ResetSettings, Method):
    name: str = "reset"
    needs_curvature = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Run the `ResetRelearn` strategy, with `rounds` rounds of relearning."""
        from fedunlearn.unlearning.methods.reset_relearn import ResetRelearn

        federation, reset_values = job.federation, job.initial
        if self.reset_to == "zero":
            reset_values = {name: t.new_zeros(t.shape) for name, t in reset_values.items()}
        strategy = ResetRelearn(
            federation.with_train(rounds=1 + self.rounds),
            federation.select_parameters(reset_values),
            alpha=self.alpha,
            select=self.select,
            estimator=self.estimator,
            seed=job.seed,
            stored=job.stored() if job.stored else (),
        )
        return MethodResult(
            strategy.run_rounds(job.original, "Resetting and relearning"), strategy.mask
        )
