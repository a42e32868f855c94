"""Negative preference optimization (Zhang et al., 2024), the usual baseline for language models.

Clients lower each forget row's likelihood. The gradient decays as it falls below the original's.
"""

from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Natural, Positive
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.core.config.task_settings import LANGUAGE
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.federation.client.site import Site
    from fedunlearn.messages import MethodStep, Update
    from fedunlearn.unlearning.methods.context import UnlearningContext

DEFAULT_LR = 1e-3  # for a run that was trained with SGD, whose rate does not suit AdamW


@register_method
class Npo(Method):
    name: str = "npo"
    beta: Positive = 0.1
    lr: Positive | None = None  # None: train.lr if that is Adam's, or else DEFAULT_LR
    epochs: Positive = 2.0
    rounds: Natural = 3
    tasks = (LANGUAGE,)

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Average the target clients' NPO updates, and relearn."""
        return MethodResult(job.relearn(job.average_updates(job.create_step(self)), self.rounds))

    def handle_step(self, site: Site, query: MethodStep) -> Update:
        """Minimize the NPO loss on the forget rows, with the received model as the reference."""
        import torch

        from fedunlearn.core.metrics import ROW_LOSS, SIZE
        from fedunlearn.messages import Update
        from fedunlearn.numerics.models.batching import (
            compute_row_metrics,
            select_rows,
            use_eval_mode_with_grad,
        )
        from fedunlearn.numerics.models.weights import get_trainable_parameters
        from fedunlearn.numerics.training.local import iterate_shuffled_batches
        from fedunlearn.numerics.training.optimizers import create_fused_optimizer, step_optimizer

        sample_indices = site.padded_forget()
        model = site.load(query.weights)
        local_config = query.local_config
        original_scores = compute_row_metrics(
            model, site.transform, site.task, site.inputs, site.targets, sample_indices
        )
        lr = self.lr or (
            local_config.lr if local_config.optimizer in ("adam", "adamw") else DEFAULT_LR
        )
        optimizer = create_fused_optimizer(torch.optim.AdamW, model.parameters(), lr=lr)
        positions = torch.arange(len(sample_indices))
        min_sample_count = site.protection.count_min_rows(sample_indices)
        batches = iterate_shuffled_batches(
            positions, local_config.batch_size, self.epochs, min_sample_count=min_sample_count
        )
        with use_eval_mode_with_grad(model):
            for batch in batches:
                outputs = model(site.transform(select_rows(site.inputs, sample_indices[batch])))
                targets = select_rows(site.targets, sample_indices[batch]).to(site.device)
                losses = site.task.compute_losses(outputs, targets)
                reference = original_scores[batch].float().to(site.device)
                log_ratios = (reference[:, ROW_LOSS] - losses) * reference[:, SIZE]  # per sequence
                penalties = torch.nn.functional.softplus(self.beta * log_ratios)
                (2 / self.beta * penalties).mean().backward()
                step_optimizer(optimizer)
        return Update(values=get_trainable_parameters(model), weight=len(site.forget))
