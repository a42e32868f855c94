"""Segmentation: a class for each pixel or voxel, with logits of (rows, classes, *positions)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.core.config.schema import ModelSpec, TargetForm
from fedunlearn.core.discrimination import FOREGROUND_DICE
from fedunlearn.core.metrics import DICE
from fedunlearn.numerics.tasks.base import (
    IGNORED,
    HessianRoot,
    Task,
    flatten_rows,
    promote_to_float32,
    require_finite_targets,
)
from fedunlearn.numerics.tasks.derivatives import build_softmax_root
from fedunlearn.numerics.tasks.multilabel import Multilabel, compute_dice_errors

VOID = 255  # the conventional value of an unlabeled pixel
BOUNDARY_PIXELS_PER_LABEL = 4


class Segmentation(Task):
    """Cross-entropy, averaged over the labeled pixels.

    A mask holds class indices, of which 0 is the background. If it has as many values as the
    logits, each channel is a binary label instead.
    """

    metric = DICE
    discrimination = FOREGROUND_DICE
    target_description = "a mask of class indices for each image"
    has_mask_targets = True
    has_tabular_outputs = False

    @classmethod
    def describe_targets(
        cls, values: np.ndarray, shape: list[int], is_sequence: bool
    ) -> TargetForm | None:
        """Accept whole numbers with at least two axes, and count their classes."""
        require_finite_targets(values)
        if len(shape) < 2 or (values != np.floor(values)).any():
            return None
        return TargetForm(shape=shape, classes=int(values[values != VOID].max(initial=0)) + 1)

    @classmethod
    def count_outputs(cls, form: TargetForm, input_shape: Sequence[int]) -> int:
        """Return the number of mask channels if there are several, or else of classes."""
        if len(form.shape) == len(input_shape) and form.shape[0] > 1:
            return form.shape[0]
        return max(2, form.classes)

    @classmethod
    def find_output_mismatch(cls, shape: tuple[int, ...], spec: ModelSpec) -> str | None:
        """Require a logit for each class and pixel, or one for each value of a binary mask."""
        form = spec.targets or TargetForm(shape=[])
        mask_size = math.prod(form.shape)
        if len(shape) > 2:
            fits_classes = math.prod(shape[1:]) == mask_size and shape[0] >= form.classes
            fits_channels = math.prod(shape) == mask_size and form.classes <= 2
            if fits_classes or fits_channels:
                return None
        return (
            f"logits of (rows, classes, ...) for {form.classes} classes, and masks of"
            f" {tuple(form.shape)}"
        )

    @classmethod
    def record_output_shape(cls, shape: tuple[int, ...], spec: ModelSpec) -> ModelSpec:
        """Record the number of output channels."""
        return replace(spec, outputs=shape[0])

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's mean cross-entropy."""
        if _has_binary_channels(outputs, targets):
            return Multilabel().compute_losses(outputs, _get_channel_labels(outputs, targets))
        classes = _get_pixel_classes(outputs, targets)
        pixel_losses = F.cross_entropy(promote_to_float32(outputs), classes, reduction="none")
        return flatten_rows(pixel_losses * _compute_pixel_weights(classes)).sum(1)

    def estimate_label_count(self, targets: Tensor) -> float:
        """Return a count proportional to a mask's side length: only boundaries are informative."""
        return len(targets) * targets[0].numel() ** 0.5 / BOUNDARY_PIXELS_PER_LABEL

    def compute_errors(
        self, outputs: Tensor, targets: Tensor, losses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each row's 1 − Dice."""
        errors = _compute_mask_errors(outputs, targets)
        return errors, errors

    def compute_sample_weights(self, targets: Tensor) -> Tensor:
        """Return 1 for a row with a labeled pixel, and otherwise 0."""
        return flatten_rows((targets >= 0) & (targets != VOID)).any(1).float()

    def summarize_outputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's Dice, and whether its mask has any foreground."""
        background_logits = outputs.new_full((), -1).expand_as(outputs)
        has_foreground = _compute_mask_errors(background_logits, targets) > 0
        return 1 - _compute_mask_errors(outputs, targets), has_foreground

    def compute_ranking(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two results of `summarize_outputs` as columns."""
        return outputs.double()[:, None], targets.float()[:, None]

    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return the root of the Hessian, which has one block for each pixel."""
        if _has_binary_channels(outputs, targets):
            return Multilabel().build_hessian_root(outputs, _get_channel_labels(outputs, targets))
        pixel_weights = _compute_pixel_weights(_get_pixel_classes(outputs, targets))
        return build_softmax_root(outputs, 1, pixel_weights.to(outputs.dtype))


def _compute_mask_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each row's 1 − Dice over the foreground classes."""
    if _has_binary_channels(outputs, targets):
        labels = _get_channel_labels(outputs, targets)
        predicted, true = (outputs > 0) & ~labels.isnan(), labels > 0.5
    else:
        classes = _get_pixel_classes(outputs, targets)[:, None]
        predicted_classes = outputs.argmax(1, keepdim=True).masked_fill(classes == IGNORED, 0)
        foreground_classes = torch.arange(1, outputs.shape[1], device=outputs.device)
        foreground_classes = foreground_classes.view(-1, *[1] * (outputs.ndim - 2))
        predicted, true = predicted_classes == foreground_classes, classes == foreground_classes
    return compute_dice_errors(predicted.flatten(2), true.flatten(2))


def _has_binary_channels(outputs: Tensor, targets: Tensor) -> bool:
    return outputs.numel() == targets.numel()


def _get_channel_labels(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return a label from 0 to 1 for each output, and NaN for an ignored pixel."""
    values = targets.reshape(outputs.shape).to(promote_to_float32(outputs[:0]))
    return values.clamp(max=1).masked_fill((values < 0) | (values == VOID), torch.nan)


def _get_pixel_classes(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each pixel's class index, and IGNORED for an unlabeled pixel."""
    classes = targets.reshape(outputs[:, 0].shape).long()
    is_unlabeled = (classes < 0) | ((classes == VOID) & (outputs.shape[1] <= VOID))
    return classes.masked_fill(is_unlabeled, IGNORED)


def _compute_pixel_weights(classes: Tensor) -> Tensor:
    """Return weights that average over each row's labeled pixels."""
    is_labeled = classes != IGNORED
    return is_labeled / is_labeled.sum(list(range(1, classes.ndim)), keepdim=True).clamp(min=1)
