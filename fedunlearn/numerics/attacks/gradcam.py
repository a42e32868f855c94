"""Grad-CAM (Selvaraju et al., 2017): the image regions that contribute to a class's logit."""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.errors import InputError
from fedunlearn.numerics.models.batching import BatchTransform, use_eval_mode_with_grad


def compute_gradcam(
    model: nn.Module, transform: BatchTransform, x: Tensor, labels: Tensor
) -> Tensor:
    """Return (samples, height, width) heatmaps from the last feature map larger than 1×1."""
    feature_maps: list[Tensor] = []

    def record_feature_map(_: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and min(output.shape[2:]) > 1:
            feature_maps[:] = [output]

    with ExitStack() as hooks, use_eval_mode_with_grad(model):
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record_feature_map))
        logits = model(transform(x).clone().requires_grad_())
    if not feature_maps:
        raise InputError(
            "Grad-CAM needs a model with feature maps, such as model=cnn.",
            code="gradcam-unsupported",
        )
    (gradients,) = torch.autograd.grad(
        logits.gather(1, labels[:, None].to(transform.device)).sum(), feature_maps
    )
    heatmaps = (
        (gradients.mean((2, 3), keepdim=True) * feature_maps[0].detach())
        .sum(1, keepdim=True)
        .relu()
    )
    return F.interpolate(heatmaps, x.shape[2:], mode="bilinear")[:, 0].cpu()
