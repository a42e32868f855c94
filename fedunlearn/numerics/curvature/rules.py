"""Per-sample gradient rules. Each takes the arguments of its layer's function, by name.

A rule returns a `Term` for "weight" and for "bias", and omits those that it cannot handle. Rules
attach to functions, not modules, so they also cover subclasses and direct calls of `F.linear`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.numerics.curvature.terms import Direct, Lookup, Product, Term

Terms = dict[str, Term]
Sizes = int | Sequence[int]


@dataclass(frozen=True)
class Layout:
    """Along `axis`, a layer's input and output have an equal contiguous slice for each sample."""

    sample_count: int
    axis: int

    def reshape_by_position(self, tensor: Tensor, feature_count: int) -> Tensor:
        """Reshape to (samples, positions, features), where features are the trailing axes."""
        return tensor.movedim(self.axis, 0).reshape(self.sample_count, -1, feature_count)

    def reshape_by_pixel(self, tensor: Tensor) -> Tensor:
        """Reshape to (samples, positions, channels), where channels are axis 1."""
        return tensor.movedim(1, -1).reshape(self.sample_count, -1, tensor.shape[1])


def build_linear_terms(layout: Layout, input: Tensor, weight: Tensor, bias: Any = None) -> Terms:
    """Return the terms of `F.linear`, whose weight has the shape (outputs, inputs)."""
    if weight.ndim != 2 or layout.axis >= input.ndim - 1:
        return {}
    outputs, inputs = weight.shape
    return {
        "weight": Product(
            lambda g: layout.reshape_by_position(g, outputs)[:, None],
            layout.reshape_by_position(input, inputs)[:, None],
        ),
        "bias": Direct(lambda g: _sum_over_positions(layout.reshape_by_position(g, outputs))),
    }


def build_addmm_terms(
    layout: Layout, bias: Any, input: Tensor, weight: Tensor, **scales: Any
) -> Terms:
    """Return the terms of `torch.addmm` (GPT-2's `Conv1D`), with a weight of (inputs, outputs)."""
    if scales or not (terms := build_linear_terms(layout, input, weight.T)):
        return {}
    weight_terms: Terms = {"weight": replace(terms["weight"], transposed=True)}  # type: ignore[arg-type]
    return weight_terms | ({"bias": terms["bias"]} if bias.shape == weight.shape[1:] else {})


def build_transposed_convolution_terms(
    layout: Layout,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Terms:
    """Return the terms of a transposed convolution, with a weight of (inputs, outputs, *taps).

    The weight's gradient multiplies each input pixel by a patch of the output gradient.
    """
    if layout.axis != 0 or input.ndim != weight.ndim or groups != 1:
        return {}
    rank, outputs = weight.ndim - 2, weight[0].numel()
    sizes = (_expand_sizes(setting, rank) for setting in (stride, padding, dilation))
    by_axis = list(zip(input.shape[2:], weight.shape[2:], *sizes, strict=True))

    def unfold_gradient(gradient: Tensor) -> Tensor:
        view = gradient.movedim(1, -1)
        view = F.pad(
            view, [0, 0, *(axis_sizes[3] for axis_sizes in reversed(by_axis) for _ in range(2))]
        )
        for axis, (pixels, taps, axis_stride, _, axis_dilation) in enumerate(by_axis, start=1):
            view = view.unfold(axis, axis_dilation * (taps - 1) + 1, axis_stride)[
                ..., ::axis_dilation
            ].narrow(axis, 0, pixels)
        return view.reshape(layout.sample_count, 1, -1, outputs)

    return {
        "weight": Product(
            unfold_gradient, layout.reshape_by_pixel(input)[:, None], transposed=True
        ),
        "bias": Direct(lambda g: _sum_over_positions(layout.reshape_by_pixel(g))),
    }


def build_convolution_terms(
    layout: Layout,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Terms:
    """Return the terms of a convolution, with a weight of (outputs, inputs / groups, *taps)."""
    if layout.axis != 0 or input.ndim != weight.ndim:
        return {}
    patches, taps = _extract_patches(input, weight.shape[2:], stride, padding, dilation)
    rank = len(taps)
    patches = patches.unflatten(1 + rank, (groups, -1))
    patches = patches.unflatten(0, (layout.sample_count, -1)).movedim(2 + rank, 1)
    # Now (samples, groups, images, *pixels, channels, *taps). Copy along the longest runs.
    position_axes, channel, tap_axes = range(2, 3 + rank), 3 + rank, range(4 + rank, patches.ndim)
    inputs = math.prod(patches.shape[channel:])
    if weight.shape[1] >= 4:
        right = patches.permute(0, 1, *position_axes, *tap_axes, channel)
        right, axes = (
            right.reshape(layout.sample_count, groups, -1, inputs),
            (*range(2, 2 + rank), 1),
        )
    else:
        right = patches.permute(0, 1, channel, *tap_axes, *position_axes)
        right, axes = (
            right.reshape(layout.sample_count, groups, inputs, -1).mT,
            (*range(1, 2 + rank),),
        )
    return {
        "weight": Product(
            lambda g: layout.reshape_by_pixel(g).unflatten(2, (groups, -1)).transpose(1, 2),
            right,
            (slice(None), slice(None), *taps),
            (0, *axes),
        ),
        "bias": Direct(lambda g: _sum_over_positions(layout.reshape_by_pixel(g))),
    }


def _extract_patches(
    input: Tensor, kernel: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[Tensor, list[slice]]:
    """Return a view of (images, *pixels, channels, *taps), and each kernel axis's tap slice.

    Taps that cover only padding are left out.
    """
    rank = len(kernel)
    strides, dilations = _expand_sizes(stride, rank), _expand_sizes(dilation, rank)
    spans = [
        axis_dilation * (size - 1) for axis_dilation, size in zip(dilations, kernel, strict=True)
    ]
    if isinstance(padding, str):
        paddings = [(s // 2, s - s // 2) if padding == "same" else (0, 0) for s in spans]
    else:
        paddings = [(axis_padding, axis_padding) for axis_padding in _expand_sizes(padding, rank)]
    view = input.movedim(1, -1)
    if any(sum(axis_padding) for axis_padding in paddings):
        view = F.pad(
            view, [0, 0, *(side for axis_padding in reversed(paddings) for side in axis_padding)]
        )
    taps = []
    by_axis = zip(spans, strides, dilations, paddings, strict=True)
    for axis, (span, axis_stride, axis_dilation, (leading_padding, _)) in enumerate(
        by_axis, start=1
    ):
        view = view.unfold(axis, span + 1, axis_stride)[..., ::axis_dilation]
        last_start = (view.shape[axis] - 1) * axis_stride
        last = min(
            (leading_padding + input.shape[axis + 1] - 1) // axis_dilation, view.shape[-1] - 1
        )
        first = min(max(0, math.ceil((leading_padding - last_start) / axis_dilation)), last)
        taps.append(slice(first, last + 1))
        view = view[..., taps[-1]]
    return view, taps


def _expand_sizes(sizes: Sizes, rank: int) -> list[int]:
    """Return one size for each of `rank` spatial axes, from a scalar or a sequence."""
    return torch.tensor(sizes).expand(rank).tolist()


def _sum_over_positions(tensor: Tensor) -> Tensor:
    return tensor[:, 0] if tensor.shape[1] == 1 else tensor.sum(1)


def _build_affine_terms(reshape_tensor: Callable[[Tensor], Tensor], normalized: Tensor) -> Terms:
    inputs = reshape_tensor(normalized)
    return {
        "weight": Direct(lambda g: _sum_over_positions(reshape_tensor(g) * inputs)),
        "bias": Direct(lambda g: _sum_over_positions(reshape_tensor(g))),
    }


def build_batch_norm_terms(
    layout: Layout, input: Tensor, training: bool, eps: float, **others: Any
) -> Terms:
    """Return the terms of `F.batch_norm` in eval mode, with parameters of shape (channels,)."""
    if training or layout.axis != 0:
        return {}
    normalized = F.batch_norm(input, others["running_mean"], others["running_var"], eps=eps)
    return _build_affine_terms(layout.reshape_by_pixel, normalized)


def build_group_norm_terms(
    layout: Layout, input: Tensor, num_groups: int, eps: float, **_: Any
) -> Terms:
    """Return the terms of `F.group_norm`, with parameters of shape (channels,)."""
    if layout.axis != 0:
        return {}
    return _build_affine_terms(layout.reshape_by_pixel, F.group_norm(input, num_groups, eps=eps))


def build_layer_norm_terms(
    layout: Layout, input: Tensor, normalized_shape: Any, eps: float, **_: Any
) -> Terms:
    """Return the terms of `F.layer_norm`, with parameters of shape `normalized_shape`."""
    if layout.axis >= input.ndim - len(normalized_shape):
        return {}
    features = math.prod(normalized_shape)
    normalized = F.layer_norm(input, normalized_shape, eps=eps)
    return _build_affine_terms(
        lambda tensor: layout.reshape_by_position(tensor, features), normalized
    )


def build_embedding_terms(
    layout: Layout, input: Tensor, weight: Tensor, padding_idx: Any, **_: Any
) -> Terms:
    """Return the term of `F.embedding`, with a weight of shape (vocabulary, features)."""
    if layout.axis >= input.ndim:
        return {}
    indices = layout.reshape_by_position(input, 1)
    is_trained = indices != (-1 if padding_idx is None else padding_idx % len(weight))
    return {
        "weight": Lookup(
            lambda g: layout.reshape_by_position(g, weight.shape[1]) * is_trained, indices[..., 0]
        )
    }


RULES: dict[Callable[..., Tensor], Callable[..., Terms]] = {
    F.linear: build_linear_terms,
    torch.conv1d: build_convolution_terms,
    torch.conv2d: build_convolution_terms,
    torch.conv3d: build_convolution_terms,
    torch.addmm: build_addmm_terms,
    torch.conv_transpose1d: build_transposed_convolution_terms,
    torch.conv_transpose2d: build_transposed_convolution_terms,
    torch.conv_transpose3d: build_transposed_convolution_terms,
    F.batch_norm: build_batch_norm_terms,
    F.group_norm: build_group_norm_terms,
    F.layer_norm: build_layer_norm_terms,
    F.embedding: build_embedding_terms,
}
