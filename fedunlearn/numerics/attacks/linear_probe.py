"""A linear probe that recovers a class from a model's features, as an attacker could."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RIDGE = 0.1
MIN_OTHER_SAMPLE_COUNT = 10  # samples of other classes that Fisher's discriminant needs
EPSILON = 1e-12
TRAINED_MARGIN_MEAN, TRAINED_MARGIN_STD = 4.0, 3.0  # of the margins of a typical trained class


def compute_logits_and_features(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the input of the last linear layer that gets (samples, features).

    If the model has no such layer, the logits are also the features.
    """
    layer_inputs: list[Tensor] = []

    def record_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].ndim == 2 and len(inputs[0]) == len(x):
            layer_inputs[:] = inputs[:1]

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(record_input))
        logits = model(x)
    return logits, layer_inputs[0] if layer_inputs else logits


@dataclass(frozen=True)
class LinearProbe:
    """Replaces a forgotten class's output unit, which may be disabled while features remain.

    It must be fitted on inputs without watermarks. It is then independent of the watermark signs,
    and the watermark statistic `d` stays symmetric.
    """

    direction: Tensor
    retained_mask: Tensor  # over the classes
    margin_mean: Tensor
    margin_std: Tensor

    @classmethod
    def fit(
        cls, logits: Tensor, features: Tensor, other_features: Tensor, retained_mask: Tensor
    ) -> LinearProbe:
        """Fit a probe on two or more samples of the class, and any number from other classes."""
        features, other_features = features.double(), other_features.double()
        direction = features.mean(0)
        if len(other_features) >= MIN_OTHER_SAMPLE_COUNT:
            direction = _compute_discriminant(features, other_features)
        class_scores, retained_scores = (
            features @ direction,
            logits[:, retained_mask].double().logsumexp(1),
        )
        scale = (retained_scores.std() + EPSILON) / (class_scores.std() + EPSILON)
        margins = scale * class_scores - retained_scores
        return cls(scale * direction, retained_mask, margins.mean(), margins.std() + EPSILON)

    def compute_losses(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return per-sample losses, with margins rescaled to those of a trained class.

        After rescaling, only hard samples have a large loss.
        """
        margins = features.double() @ self.direction - logits[
            :, self.retained_mask
        ].double().logsumexp(1)
        return F.softplus(
            -TRAINED_MARGIN_MEAN
            - TRAINED_MARGIN_STD * (margins - self.margin_mean) / self.margin_std
        )


def _compute_discriminant(features: Tensor, other_features: Tensor) -> Tensor:
    """Return Fisher's discriminant with a ridge, in the dual form if samples < features."""
    centered = torch.cat(
        [(group - group.mean(0)) / len(group) ** 0.5 for group in (features, other_features)]
    )
    mean_difference = features.mean(0) - other_features.mean(0)
    sample_count, feature_count = centered.shape
    ridge = RIDGE * centered.square().sum() / feature_count + EPSILON
    if sample_count >= feature_count:
        gram = centered.T @ centered
        gram.diagonal().add_(ridge)
        return torch.linalg.solve(gram, mean_difference)
    gram = centered @ centered.T
    gram.diagonal().add_(ridge)
    return (
        mean_difference - centered.T @ torch.linalg.solve(gram, centered @ mean_difference)
    ) / ridge
