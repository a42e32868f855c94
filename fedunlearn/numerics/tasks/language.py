"""Language modeling: one target for each token, with logits of (rows, tokens, vocabulary)."""

from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.config.task_settings import TaskSpec
from fedunlearn.core.metrics import PERPLEXITY
from fedunlearn.numerics.tasks.base import (
    IGNORED,
    HessianRoot,
    Task,
    promote_to_float32,
)
from fedunlearn.numerics.tasks.derivatives import build_softmax_root

TOKENS_PER_LABEL = 3


@dataclass(frozen=True)
class Language(Task):
    """Cross-entropy over tokens. Targets align with the inputs, as Hugging Face's `labels` do.

    Attributes:
        predicts_next_token: the logits at position t predict target t + 1, as in a causal model.
            Otherwise they predict target t, as in a masked model or a token classifier.
        virtual_token_count: the logits that precede those of the input, as in prompt tuning.
    """

    metric = PERPLEXITY
    discrimination = None  # perplexity is a log loss, which a constant predictor cannot match
    target_description = (
        "items with input_ids, and optionally labels of the same length (an encoder-decoder model"
        " is not supported)"
    )
    has_token_targets = True
    has_tabular_outputs = False

    predicts_next_token: bool = True
    virtual_token_count: int = 0

    @classmethod
    def from_spec(cls, spec: TaskSpec, search_path: str | None = None) -> Self:
        """Return the task with the label alignment in `spec`."""
        return cls(spec.predicts_next_token, spec.virtual_token_count)

    @classmethod
    def find_output_mismatch(cls, shape: tuple[int, ...], spec: ModelSpec) -> str | None:
        """Require logits for each input token and each virtual token."""
        position_count = spec.shape[0] + spec.task.virtual_token_count
        return None if shape[:-1] == (position_count,) else "logits of (rows, tokens, vocabulary)"

    @classmethod
    def record_output_shape(cls, shape: tuple[int, ...], spec: ModelSpec) -> ModelSpec:
        """Record the size of the output vocabulary."""
        return replace(spec, outputs=shape[-1])

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's mean cross-entropy over its tokens."""
        aligned = self.align_targets(targets, outputs.shape[1])
        token_losses = F.cross_entropy(
            promote_to_float32(outputs).flatten(0, 1), aligned.flatten(), reduction="none"
        )
        token_counts = self.compute_sample_weights(targets)
        return token_losses.view_as(aligned).sum(1) / token_counts.clamp(min=1)

    def compute_batch_loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """Run `model` on a batch, and return its mean loss over all tokens."""
        outputs = model(inputs)
        targets = targets.to(outputs.device)
        losses = self.compute_losses(outputs, targets)
        token_counts = self.compute_sample_weights(targets)
        return (losses * token_counts).sum() / token_counts.sum().clamp(min=1)

    def estimate_label_count(self, targets: Tensor) -> float:
        """Return a count proportional to the number of predicted tokens."""
        return float(self.compute_sample_weights(targets).sum()) / TOKENS_PER_LABEL

    def compute_sample_weights(self, targets: Tensor) -> Tensor:
        """Return each row's number of predicted tokens."""
        position_count = self.virtual_token_count + targets.shape[1]
        return (self.align_targets(targets, position_count) != IGNORED).sum(1)

    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return the root of the Hessian, which has one block for each token."""
        has_target = (self.align_targets(targets, outputs.shape[1]) != IGNORED).to(outputs.dtype)
        token_weights = has_target / has_target.sum(1, keepdim=True).clamp(min=1)
        return build_softmax_root(outputs, 2, token_weights)

    def align_targets(self, targets: Tensor, position_count: int) -> Tensor:
        """Return the target of each of `position_count` logit positions, or IGNORED."""
        offset = self.virtual_token_count - self.predicts_next_token  # negative padding crops
        padding = offset, position_count - offset - targets.shape[1]
        return F.pad(targets.long(), padding, value=IGNORED)
