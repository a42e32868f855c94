"""Solve a convex model again on the retained rows, from its last optimum: exact, in few rounds."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Newton(Method):
    name: str = "newton"
    can_retrain = True
    always_exact = True
    uses_training_mode = False
    solves_convex_models = True
    needs_convex_model = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Take Newton steps from the run's model to the one optimum on the retained rows."""
        from fedunlearn.unlearning.methods.convex_solution import solve_convex_model

        return solve_convex_model(job, is_warm=True)
