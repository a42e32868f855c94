"""Selective synaptic dampening (Foster et al., 2024): shrink weights specific to forget rows."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Count, Positive
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from torch import Tensor

    from fedunlearn.federation.client.site import Site
    from fedunlearn.messages import Diagonals, MethodStep
    from fedunlearn.numerics.models.weights import Weights
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Ssd(Method):
    name: str = "ssd"
    threshold: Positive = 10.0
    dampening: Positive = 1.0
    batch_size: Count = 64
    uses_training_mode = False

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Dampen each entry whose forget importance exceeds `threshold` times its overall one."""
        from fedunlearn.federation.server.transport import ReplySpec
        from fedunlearn.messages import Diagonals

        clients, expected = job.federation.clients, ReplySpec(Diagonals, job.parameters)
        total = job.federation.aggregate_replies(
            job.create_step(self), clients.eligible_clients, expected
        )
        padded_forget_count = sum(
            max(clients[name].forget, clients[name].min_samples)
            for name in clients.target_clients
            if clients[name].forget
        )
        sample_count = clients.forget_rows + clients.retained_rows
        retained_sums = total.retain or {}
        weights, mask = dict(job.weights), {}
        for name, forget_sum in (total.forget or {}).items():
            forget_importance = forget_sum / padded_forget_count
            importance = (forget_sum + retained_sums.get(name, 0)) / sample_count
            mask[name] = forget_importance > self.threshold * importance
            factor = (self.dampening * importance / forget_importance).clamp(max=1)
            weights[name] = (weights[name] * factor.where(mask[name], 1.0)).to(weights[name].dtype)
        return MethodResult(weights, mask)

    def handle_step(self, site: Site, query: MethodStep) -> Diagonals:
        """Sum the squared gradients of the forget rows and of the retained rows."""
        import torch

        from fedunlearn.messages import Diagonals
        from fedunlearn.numerics.models.batching import use_eval_mode_with_grad
        from fedunlearn.numerics.models.weights import get_trainable_parameters
        from fedunlearn.numerics.training.local import iterate_shuffled_batches

        model = site.load(query.weights)
        parameters = get_trainable_parameters(model)

        def sum_squared_gradients(sample_indices: Tensor | None, keep_all: bool) -> Weights | None:
            """Sum the squared gradient of each batch's mean loss, weighted by the batch size."""
            if sample_indices is None:
                return None
            resampled_indices = site.resample_indices(sample_indices, keep_all=keep_all)
            scale = len(sample_indices) / len(resampled_indices)
            sums = {name: torch.zeros_like(tensor) for name, tensor in parameters.items()}
            for batch in iterate_shuffled_batches(resampled_indices, self.batch_size):
                loss, inputs = site.compute_loss(model, batch), list(parameters.values())
                gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
                for squares, gradient in zip(sums.values(), gradients, strict=True):
                    squares.addcmul_(gradient, gradient, value=scale * len(batch))
            return sums

        forget_indices, retained_indices = site.padded_split()
        with use_eval_mode_with_grad(model):
            return Diagonals(
                forget=sum_squared_gradients(forget_indices, keep_all=True),
                retain=sum_squared_gradients(retained_indices, keep_all=False),
            )
