"""The default method, which delegates to the cheapest method whose removal is exact or tested."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult
from fedunlearn.unlearning.methods.shrink_relearn.settings import ShrinkRelearnSettings

if TYPE_CHECKING:
    from fedunlearn.federation.server.federation import Federation
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Auto(ShrinkRelearnSettings, Method):
    """`budget` limits the total cost. The other settings apply if it selects `shrink_relearn`."""

    name: str = "auto"
    can_retrain = True
    removes_class_samples = True
    solves_convex_models = True
    supports_dp = True
    adapts_to_privacy_budget = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Select a method for the request, and run it."""
        from fedunlearn.unlearning.methods.auto.private_mode import run_private_auto
        from fedunlearn.unlearning.methods.auto.selection import run_auto

        if job.federation.privacy.has_budget:
            return run_private_auto(job)
        return run_auto(job, self)

    def get_private_round_count(self, federation: Federation) -> int:
        """Return the number of rounds of retraining or of fine-tuning that the request needs."""
        from fedunlearn.unlearning.methods.auto.private_mode import get_planned_round_count

        return get_planned_round_count(federation)
