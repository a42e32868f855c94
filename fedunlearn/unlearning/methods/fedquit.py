"""FedQUIT (Mora et al.): self-distillation, with the true class's logit set to the minimum."""

from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Count, Natural, Positive
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.core.config.task_settings import CLASSIFICATION
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.federation.client.site import Site
    from fedunlearn.messages import MethodStep, Update
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class FedQuit(Method):
    name: str = "fedquit"
    lr: Positive = 1e-4
    batch_size: Count = 32
    epochs: Positive = 1.0
    rounds: Natural = 3
    tasks = (CLASSIFICATION,)

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Average the target clients' distilled models, and relearn."""
        return MethodResult(job.relearn(job.average_updates(job.create_step(self)), self.rounds))

    def handle_step(self, site: Site, query: MethodStep) -> Update:
        """Distill the model on the forget rows, from a teacher with the true class suppressed."""
        import torch

        from fedunlearn.messages import Update
        from fedunlearn.numerics.models.batching import (
            compute_outputs,
            select_rows,
            use_eval_mode_with_grad,
        )
        from fedunlearn.numerics.models.weights import get_trainable_parameters
        from fedunlearn.numerics.training.local import iterate_shuffled_batches
        from fedunlearn.numerics.training.optimizers import create_fused_optimizer, step_optimizer

        sample_indices, model = site.padded_forget(), site.load(query.weights)
        positions = torch.arange(len(sample_indices))
        teacher_logits = compute_outputs(model, site.transform, site.inputs, sample_indices)
        teacher_logits[positions, select_rows(site.targets, sample_indices)] = teacher_logits.amin(
            1
        )
        targets = teacher_logits.softmax(1)
        optimizer = create_fused_optimizer(torch.optim.Adam, model.parameters(), lr=self.lr)
        min_sample_count = site.protection.count_min_rows(sample_indices)
        batches = iterate_shuffled_batches(
            positions, self.batch_size, self.epochs, min_sample_count=min_sample_count
        )
        with use_eval_mode_with_grad(model):
            for batch in batches:
                site.compute_loss(model, sample_indices[batch], targets[batch]).backward()
                step_optimizer(optimizer)
        return Update(values=get_trainable_parameters(model), weight=len(site.forget))
