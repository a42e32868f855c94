"""Shrink the weights' low-curvature directions, and relearn: approximate, in few rounds."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult, QueryHandlers
from fedunlearn.unlearning.methods.shrink_relearn.settings import ShrinkRelearnSettings

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class ShrinkRelearn(ShrinkRelearnSettings, Method):
    name: str = "shrink_relearn"
    needs_curvature = True
    removes_class_samples = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Shrink and relearn, and make a second attempt if a check is not met."""
        from fedunlearn.unlearning.methods.shrink_relearn.attempts import run_attempts

        return run_attempts(job, self)

    @classmethod
    def get_query_handlers(cls) -> QueryHandlers:
        """Return the handler of the query for Kronecker factors."""
        from fedunlearn.unlearning.methods.shrink_relearn import curvature

        return {curvature.Factorize: curvature.handle_factorize}
