"""NoT (Khalil et al., 2025): negate the first weight tensor, then train on retained rows."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Natural
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Negate(Method):
    name: str = "not"
    rounds: Natural = 3
    supports_dp = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Negate the first weight tensor, and relearn."""
        names = list(job.parameters)
        negated_name = next((name for name in names if name.endswith("weight")), names[0])
        weights = job.weights | {negated_name: -job.weights[negated_name]}
        return MethodResult(job.relearn(weights, self.rounds), details={"negated": negated_name})
