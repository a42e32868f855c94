"""SALSA: unlearn from the inputs of the forget rows alone, without labels or retained rows."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.method_registry import register_method
from fedunlearn.core.config.task_settings import CLASSIFICATION
from fedunlearn.unlearning.methods.interface import Method, MethodResult, QueryHandlers
from fedunlearn.unlearning.methods.salsa.settings import SalsaSettings

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Salsa(SalsaSettings, Method):
    name: str = "salsa"
    tasks = (CLASSIFICATION,)
    needs_labels = False
    uses_training_mode = False

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Run SALSA on the clients that have forget rows."""
        from fedunlearn.unlearning.methods.salsa.protocol import run_salsa

        return run_salsa(job, self)

    @classmethod
    def get_query_handlers(cls) -> QueryHandlers:
        """Return the handlers of SALSA's update query and of its counting query."""
        from fedunlearn.unlearning.methods.salsa.protocol import QUERY_HANDLERS

        return QUERY_HANDLERS
