"""Classification: one label for each row, and one logit for each class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.config.task_settings import TaskSpec
from fedunlearn.core.metrics import ACCURACY
from fedunlearn.numerics.curvature import softmax_hessian
from fedunlearn.numerics.tasks.base import (
    ABSENT_CLASS_LOGIT,
    MAX_LOG_LOSS,
    HessianRoot,
    Task,
    compute_entropy,
)
from fedunlearn.numerics.tasks.derivatives import (
    LossDerivatives,
    build_softmax_root,
    differentiate_row_losses,
)

# With fewer classes than this, the softmax of many rows is four times as fast across the rows.
SIMD_WIDTH, MIN_TRANSPOSED_ROW_COUNT = 16, 512


@dataclass(frozen=True)
class Classification(Task):
    """Cross-entropy, multiplied by the weight of the row's class."""

    metric = ACCURACY
    target_description = "one class for each row"
    is_classifier = True
    has_class_statistics = True
    has_convex_loss = True
    curvature_follows_loss = True

    class_weights: tuple[float, ...] = ()
    label_smoothing: float = 0.0

    @classmethod
    def from_spec(cls, spec: TaskSpec, search_path: str | None = None) -> Self:
        """Return the task. Class weights apply once the server has resolved them to a list."""
        weights = spec.class_weights if isinstance(spec.class_weights, list) else ()
        return cls(tuple(weights), spec.label_smoothing)

    @classmethod
    def find_output_mismatch(cls, shape: tuple[int, ...], spec: ModelSpec) -> str | None:
        """Require one axis of logits."""
        return None if len(shape) == 1 else "one logit for each class, or one for a binary label"

    @classmethod
    def record_output_shape(cls, shape: tuple[int, ...], spec: ModelSpec) -> ModelSpec:
        """Record the number of logits as the number of classes."""
        return replace(spec, classes=shape[0])

    @classmethod
    def compute_predictions(cls, outputs: Tensor) -> Tensor:
        """Return each class's probability."""
        return outputs.softmax(1)

    @classmethod
    def get_prediction_names(
        cls, spec: ModelSpec, label_columns: Sequence[str], column_count: int
    ) -> list[Any]:
        """Return each class's label, or its index if it has none."""
        labels = dict(enumerate(spec.labels or ()))
        return [labels.get(index) or index for index in range(spec.classes)]

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's weighted cross-entropy."""
        targets, smoothing = targets.to(outputs.device), self.label_smoothing
        compute = partial(F.cross_entropy, reduction="none", label_smoothing=smoothing)
        is_narrow = outputs.ndim == 2 and outputs.shape[1] < SIMD_WIDTH
        if is_narrow and len(outputs) >= MIN_TRANSPOSED_ROW_COUNT and targets.ndim == 1:
            losses = compute(outputs.T[None], targets[None])[0]
        else:
            losses = compute(outputs, targets)
        return losses * self._get_row_weights(losses, targets) if self.class_weights else losses

    def cap_class_weights(self, classes: np.ndarray, min_row_count: int) -> Self:
        """Lower the largest class weights, since an update would otherwise reveal their rows."""
        if not self.class_weights:
            return self
        weights = np.array(self.class_weights)
        row_counts = np.bincount(classes, minlength=len(weights))[: len(weights)]
        for threshold in np.sort(weights[row_counts > 0])[::-1]:
            is_capped = weights > threshold
            if (remaining_count := min_row_count - row_counts[is_capped].sum()) <= 0:
                break
            max_weight = row_counts[~is_capped] @ weights[~is_capped] / remaining_count
            if max_weight >= threshold:
                return replace(self, class_weights=tuple(np.minimum(weights, max_weight).tolist()))
        return self

    def predict_classes(self, outputs: Tensor) -> Tensor:
        """Return each row's most probable class, or -1 where its outputs are not finite."""
        return torch.where(outputs.isfinite().all(1), outputs.argmax(1), -1)

    def compute_correct_mask(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return whether each row is classified correctly."""
        return self.predict_classes(outputs) == targets

    def compute_errors(
        self, outputs: Tensor, targets: Tensor, losses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return whether each row is misclassified."""
        is_incorrect = ~self.compute_correct_mask(outputs, targets)
        return is_incorrect, is_incorrect

    def compute_ranking(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Rank each class against the rest by its probability."""
        has_class = self.decide_classes(outputs, targets)[0]
        return outputs.double().log_softmax(1), has_class.float()

    def compute_log_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's cross-entropy without class weights or label smoothing."""
        losses = F.cross_entropy(outputs.double(), targets, reduction="none")
        return losses.nan_to_num(MAX_LOG_LOSS).clamp(max=MAX_LOG_LOSS)

    def compute_constant_log_loss(self, class_counts: np.ndarray, row_count: int) -> float:
        """Return the entropy of the class frequencies."""
        return compute_entropy(class_counts / max(class_counts.sum(), 1))

    def decide_classes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the true and the predicted classes as one-hot masks."""
        classes = torch.arange(outputs.shape[1], device=outputs.device)
        return targets[:, None] == classes, self.predict_classes(outputs)[:, None] == classes

    def compute_derivatives(
        self, outputs: Tensor, targets: Tensor, row_weights: Tensor
    ) -> LossDerivatives:
        """Differentiate the loss. A single output is the log odds of class 1."""
        return differentiate_row_losses(
            lambda logits: self.compute_losses(expand_binary_logit(logits), targets),
            outputs,
            row_weights,
        )

    def compute_null_outputs(
        self, class_counts: Tensor, row_count: int, output_count: int
    ) -> Tensor:
        """Return the centered logarithms of the weighted, smoothed class frequencies."""
        counts = class_counts * class_counts.new_tensor(self.class_weights or 1.0)
        counts = counts.lerp(counts.mean(), self.label_smoothing)
        logits = (counts.log() - counts[counts > 0].log().mean()).clamp(min=ABSENT_CLASS_LOGIT)
        return logits.diff() if output_count == 1 else logits

    def get_hessian_rank(self, outputs: Tensor) -> int:
        """Return one less than the number of classes, since a softmax is invariant to a shift."""
        return outputs.shape[1] - 1

    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return the root of the softmax's Hessian, times each row's weight."""
        return build_softmax_root(outputs, 1, self._get_row_weights(outputs, targets))

    def compute_hessian_traces(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the exact trace of each row's Hessian."""
        return softmax_hessian.compute_traces(outputs) * self._get_row_weights(outputs, targets)

    def sample_hessian_columns(
        self, outputs: Tensor, targets: Tensor, count: int, generator: torch.Generator
    ) -> Iterator[Tensor]:
        """Yield columns from `softmax_hessian`, of which a few hold most of the curvature."""
        scale = self._get_row_weights(outputs.double(), targets).sqrt()[:, None]
        columns = softmax_hessian.iterate_columns(outputs, count, generator)
        return (scale * column for column in columns)

    def _get_row_weights(self, reference: Tensor, targets: Tensor) -> Tensor:
        """Return each row's class weight, with the dtype and device of `reference`."""
        if not self.class_weights:
            return reference.new_ones(len(reference))
        weights = reference.new_tensor(self.class_weights)
        # Soft targets have a probability for each class.
        return weights[targets] if targets.ndim == 1 else targets.to(weights) @ weights


CROSS_ENTROPY = Classification()


def expand_binary_logit(outputs: Tensor) -> Tensor:
    """Return a single logit `z` as the equivalent pair `0, z`, and other outputs unchanged."""
    has_one_logit = outputs.ndim == 1 or (outputs.ndim == 2 and outputs.shape[1] == 1)
    return F.pad(outputs.reshape(-1, 1), (1, 0)) if has_one_logit else outputs
