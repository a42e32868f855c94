"""The built-in models. Each builder takes the shape of one sample and the number of outputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Shape = Sequence[int]


class FlattenToFloat(nn.Flatten):
    """`nn.Flatten` that also converts integer inputs to float."""

    def forward(self, input: Tensor) -> Tensor:
        """Flatten each sample of `input`."""
        return super().forward(input if input.is_floating_point() else input.float())


def mlp(shape: Shape, outputs: int, hidden: Sequence[int] = (256, 128)) -> nn.Module:
    """Build a ReLU network with the layer widths `hidden`."""
    layers: list[nn.Module] = [FlattenToFloat()]
    width = math.prod(shape)
    for size in hidden:
        layers += [nn.Linear(width, size), nn.ReLU()]
        width = size
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def cnn(
    shape: Shape,
    outputs: int,
    channels: Sequence[int] = (16, 32),
    kernel: int = 3,
    hidden: int = 128,
    padded: bool = True,
    batch_norm: bool = False,
) -> nn.Module:
    """Build a convolution and pooling stage for each of `channels`, and a two-layer head."""
    in_channels, height, width = _require_image_shape(shape)
    padding = kernel // 2 if padded else 0
    layers: list[nn.Module] = []
    for out_channels in channels:
        layers.append(
            nn.Conv2d(in_channels, out_channels, kernel, padding=padding, bias=not batch_norm)
        )
        if batch_norm:
            layers.append(nn.BatchNorm2d(out_channels))
        # ReLU commutes with max pooling, and processes a quarter of the values after it.
        layers += [nn.MaxPool2d(2), nn.ReLU()]
        height, width = ((side + 2 * padding - kernel + 1) // 2 for side in (height, width))
        in_channels = out_channels
    head = [nn.Linear(in_channels * height * width, hidden), nn.ReLU(), nn.Linear(hidden, outputs)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def cnn_bn(
    shape: Shape, outputs: int, channels: Sequence[int] = (16, 32, 64), hidden: int = 128
) -> nn.Module:
    """Build `cnn` with a BatchNorm layer after each convolution."""
    return cnn(shape, outputs, channels, hidden=hidden, batch_norm=True)


def resnet18(
    shape: Shape, outputs: int, small_stem: bool = True, norm_groups: int | None = None
) -> nn.Module:
    """Build torchvision's ResNet-18. `small_stem` selects the usual stem for 32×32 images.

    With `norm_groups`, GroupNorm with that many groups replaces BatchNorm.
    """
    from torchvision.models import resnet18 as build  # takes seconds to import

    in_channels = _require_image_shape(shape)[0]
    if norm_groups not in (None, 1, 2, 4, 8, 16, 32, 64):
        raise ValueError(f"norm_groups must divide its 64 channels, but is {norm_groups!r}.")
    norm_layer = partial(nn.GroupNorm, int(norm_groups)) if norm_groups else nn.BatchNorm2d
    model = build(num_classes=outputs, norm_layer=norm_layer)
    if small_stem:
        model.conv1, model.maxpool = (
            nn.Conv2d(in_channels, 64, 3, padding=1, bias=False),
            nn.Identity(),
        )
    else:
        model.conv1 = nn.Conv2d(in_channels, 64, 7, stride=2, padding=3, bias=False)
    return model


def swin_t(shape: Shape, outputs: int, pretrained: bool = False) -> nn.Module:
    """Build torchvision's Swin-T. `pretrained` downloads its ImageNet weights."""
    from torchvision.models import swin_t as build

    if (channel_count := _require_image_shape(shape)[0]) != 3:
        raise ValueError(f"it takes colour images with 3 channels, but these have {channel_count}.")
    model = build(weights="IMAGENET1K_V1" if pretrained else None)
    model.head = nn.Linear(model.head.in_features, outputs)
    return model


class UNet(nn.Module):
    """U-Net (Ronneberger et al., 2015) with padding and GroupNorm, for images of any size."""

    def __init__(self, in_channels: int, outputs: int, channels: Sequence[int]) -> None:
        super().__init__()
        widths, decoder_widths = [in_channels, *channels], list(pairwise(channels))[::-1]
        self.down = nn.ModuleList(_build_convolution_block(*pair) for pair in pairwise(widths))
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in decoder_widths
        )
        self.merge = nn.ModuleList(
            _build_convolution_block(2 * narrow, narrow) for narrow, _ in decoder_widths
        )
        self.head = nn.Conv2d(channels[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return logits of shape (samples, outputs, height, width)."""
        skip_features: list[Tensor] = []
        for block in self.down:
            skip_features.append(
                x := block(F.max_pool2d(x, 2, ceil_mode=True) if skip_features else x)
            )
        for up, merge, skip in zip(self.up, self.merge, skip_features[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)[..., : skip.shape[2], : skip.shape[3]]], 1))
        return self.head(x)


def _build_convolution_block(in_channels: int, out_channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (in_channels, out_channels):
        layers += [
            nn.Conv2d(width, out_channels, 3, padding=1),
            nn.GroupNorm(1, out_channels),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers)


def unet(shape: Shape, outputs: int, channels: Sequence[int] = (16, 32, 64)) -> nn.Module:
    """Build a `UNet` with one resolution level for each of `channels`."""
    return UNet(_require_image_shape(shape)[0], outputs, channels)


BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    build.__name__: build for build in (mlp, cnn, cnn_bn, resnet18, swin_t, unet)
}


def _require_image_shape(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise ValueError(
            f"it takes images as (channels, height, width), but a row has the shape {tuple(shape)}."
            " Reshape the data, or use model=mlp."
        )
    return shape
