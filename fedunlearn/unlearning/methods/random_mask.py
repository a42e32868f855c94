"""The control for `reset`: reset as many parameters, selected at random."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Natural, PositiveFraction
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class RandomMask(Method):
    name: str = "random"
    alpha: PositiveFraction = 0.3
    rounds: Natural = 1

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Reset a random fraction `alpha` of each tensor, and relearn those entries."""
        import torch

        from fedunlearn.numerics.generators import create_generator
        from fedunlearn.numerics.training import masks

        generator = create_generator(job.seed, "mask")
        scores = {
            name: 1 + torch.rand(tensor.shape, generator=generator)
            for name, tensor in job.parameters.items()
        }
        mask = masks.select_top_entries(scores, self.alpha)
        reset_weights = masks.reset_masked_entries(job.weights, mask, job.initial)
        return MethodResult(job.relearn(reset_weights, self.rounds, mask), mask)
