"""Further rounds on the retained rows, and nothing else."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Count
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Finetune(Method):
    name: str = "finetune"
    rounds: Count = 3
    supports_dp = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Train the current model on the retained rows."""
        return MethodResult(job.relearn(job.weights, self.rounds))
