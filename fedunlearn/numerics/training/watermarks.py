"""Watermarks: evidence that a model has forgotten samples, without a retrained reference.

A sample is always trained on as `x + ξ`, where the signs of `ξ` come from the sample's key. With

    d = √loss(x − ξ) − √loss(x + ξ)        z = Σd / √Σd²

`d` is symmetric about 0 for a model that was not trained on the sample, so `z` is approximately
standard normal. This is a paired, gradient-free form of Pawelczyk et al. (2025).
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.numerics.models import encoding, packing
from fedunlearn.numerics.models.adapter import get_input_fields

OFFSET_COUNT = 2**16  # possible start offsets of a window in the sign table
SCALE_SAMPLE_COUNT = 512  # samples used to estimate each feature's deviation
# Inputs with fewer features get weaker watermarks, because each feature carries more information.
FULL_STRENGTH_FEATURE_COUNT = 24
FULL_STRENGTH_ROUGHNESS = 0.45  # smoother inputs get weaker watermarks
ROUGHNESS_SAMPLE_COUNT = 16
MIN_ROUGHNESS_AXIS_LENGTH = 8


def derive_watermark_keys(hashes: np.ndarray, seed: int) -> Tensor:
    """Return an int64 key for each sample hash, mixed with `seed` by SplitMix64's finalizer."""
    keys = hashes + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(keys.view(np.int64))


def generate_signs(keys: Tensor, width: int) -> Tensor:
    """Return ±1 values of shape (keys, width). A greater `width` only appends values.

    Each row is the product of two windows of a fixed random sign table. One more bit of the key
    negates the whole row, which makes `d` exactly symmetric, and independent between samples.
    """
    windows = _build_sign_table(1 << width.bit_length(), keys.device).unfold(0, width, 1)
    first_offsets, second_offsets = keys % OFFSET_COUNT, (keys >> 16) % OFFSET_COUNT + OFFSET_COUNT
    row_signs = (1 - (keys >> 31 & 2)).to(torch.int8)
    return (
        windows.index_select(0, first_offsets)
        .mul_(windows.index_select(0, second_offsets))
        .mul_(row_signs[:, None])
    )


@lru_cache(maxsize=8)
def _build_sign_table(width: int, device: torch.device) -> Tensor:
    """Build the sign table from a hash, so that no device or PyTorch version changes it."""
    digest = hashlib.shake_128(b"marks").digest((2 * OFFSET_COUNT + width) // 8 + 1)
    bits = np.unpackbits(np.frombuffer(digest, np.uint8))
    return torch.from_numpy(bits.astype(np.int8) * 2 - 1).to(device)


@dataclass(frozen=True)
class Watermarker:
    """Adds watermarks to the input batches of one model."""

    model: nn.Module
    kind: Literal["image", "array", "table", "tokens", "packed"]
    amplitude: Tensor  # σ: one value, or for an array one for each feature
    lower_bounds: Tensor | None = None  # of an array's features, whose logarithm the model may take
    field_deviations: Sequence[Tensor] = ()  # of each field of packed rows; 0 for integers

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        sample: Tensor,
        strength: float,
        categorical_features: Sequence[int] = (),
    ) -> Self:
        """Return a watermarker for `model`, scaled to the first training inputs, `sample`.

        `categorical_features` are the indices of features that must stay exact. An array's scale is
        estimated from `sample` and never stored. It may drift as samples are added and removed,
        because the signs carry the signal.
        """
        amplitude = torch.tensor(strength)
        if hasattr(model, encoding.MEAN):
            feature_count = len(model.get_buffer(encoding.MEAN)) + len(
                model.get_buffer(encoding.CODES)
            )
            return cls(
                model, "table", amplitude * min(1, feature_count / FULL_STRENGTH_FEATURE_COUNT)
            )
        if any(field.kind == "float" for field in get_input_fields(model)):
            return cls(
                model,
                "packed",
                amplitude,
                field_deviations=_compute_field_deviations(get_input_fields(model), sample),
            )
        if not sample.is_floating_point():
            return cls(model, "tokens", amplitude)
        amplitude = (
            amplitude
            * min(1, _measure_roughness(sample[:ROUGHNESS_SAMPLE_COUNT]) / FULL_STRENGTH_ROUGHNESS)
            ** 2
        )
        if sample.ndim == 4:
            return cls(model, "image", amplitude)
        x = sample.flatten(1).float()
        deviations = 1.25 * (x - x.mean(0)).abs().mean(0)  # robust to outliers
        deviations[list(categorical_features)] = 0
        deviations *= (
            amplitude
            * min(1, x.shape[1] / FULL_STRENGTH_FEATURE_COUNT)
            * ~_find_counter_features(x)
        )
        lower_bounds = torch.where((minima := x.amin(0)) >= 0, minima, -torch.inf)
        return cls(
            model, "array", deviations.view(sample.shape[1:]), lower_bounds.view(sample.shape[1:])
        )

    @contextmanager
    def apply_watermarks(self, x: Tensor, keys: Tensor, sign: int = 1) -> Iterator[Tensor]:
        """Yield `x` with watermarks of the given `sign`. Call the model once inside the block.

        Tables and tokens are watermarked by hooks, after encoding and embedding.
        """
        amplitude = sign * self.amplitude
        with ExitStack() as hooks:
            if self.kind == "image":
                x = _watermark_images(x, keys, amplitude)
            elif self.lower_bounds is not None:
                # A time step of all zeros is padding, and must remain zero.
                amplitude = amplitude * x.any(-1, keepdim=True) if x.ndim == 3 else amplitude
                x = _add_signs(x, keys, amplitude).maximum(x.minimum(self.lower_bounds.to(x)))
            elif self.kind == "table":  # hooks run in order, so this one gets the encoded table
                hooks.enter_context(
                    self.model.register_forward_pre_hook(
                        lambda _, args: _add_signs(args[0], keys, amplitude)
                    )
                )
            else:
                x = self._watermark_packed_rows(x, keys, amplitude) if self.field_deviations else x
                hook = create_embedding_hook(x, keys, amplitude)
                for module in self.model.modules():
                    if isinstance(module, nn.Embedding):
                        hooks.enter_context(module.register_forward_hook(hook))
            yield x

    def add_to_inputs(self, x: Tensor, keys: Tensor) -> Tensor:
        """Return watermarked images, arrays or encoded table rows, which the caller may cache."""
        if self.kind == "table":
            return _add_signs(encoding.encode_table(self.model, x), keys, self.amplitude)
        with self.apply_watermarks(x, keys) as watermarked:
            return watermarked

    def _watermark_packed_rows(self, x: Tensor, keys: Tensor, amplitude: Tensor) -> Tensor:
        """Watermark the float fields of packed rows, except zeros, which may be padding."""
        fields = get_input_fields(self.model)
        values = packing.unpack_inputs(fields, x, x.dtype).values()
        deviations = [
            deviation.expand(value.shape)
            for deviation, value in zip(self.field_deviations, values, strict=True)
        ]
        return _add_signs(x, keys, amplitude * packing.pack_inputs(fields, deviations) * (x != 0))


def _compute_field_deviations(fields: Sequence[packing.Field], sample: Tensor) -> list[Tensor]:
    """Return the scale of each field's watermark: its attenuated robust deviation."""
    deviations = []
    values = packing.unpack_inputs(fields, sample, torch.float32).values()
    for field, field_values in zip(fields, values, strict=True):
        rows = field_values.reshape(-1, field.width).float()
        rows = rows[rows.any(1)] if field.sequence else rows
        deviation = 1.25 * (rows - rows.mean(0)).abs().mean(0).nan_to_num()
        attenuation = (
            min(
                1,
                _measure_roughness(field_values[:ROUGHNESS_SAMPLE_COUNT]) / FULL_STRENGTH_ROUGHNESS,
            )
            ** 2
        )
        attenuation *= min(1, sample.shape[1] / FULL_STRENGTH_FEATURE_COUNT) * (
            field.kind == "float"
        )
        deviations.append(attenuation * deviation.view(field.shape))
    return deviations


def _measure_roughness(x: Tensor) -> float:
    """Return the RMS second difference along the smoothest axis, in standard deviations.

    White noise has 2.4. Smooth inputs, such as upscaled images or signals, get weaker watermarks,
    because a model trained only on noisy versions would fail on the clean ones.
    """
    centered = x.float() - x.float().mean(0)
    axes = [axis for axis in range(1, x.ndim) if x.shape[axis] >= MIN_ROUGHNESS_AXIS_LENGTH]
    if not (axes and (deviation := centered.square().mean().sqrt())):
        return math.inf
    return min(float(centered.diff(2, axis).square().mean().sqrt() / deviation) for axis in axes)


def _find_counter_features(x: Tensor) -> Tensor:
    """Return a mask of the features that increase by whole multiples of a step in every row.

    These are counters, not measurements.
    """
    steps = x.diff(dim=0)
    if len(steps) < 2:
        return torch.zeros(x.shape[1], dtype=torch.bool)
    is_increasing = (steps > 0).all(0)
    multiples = steps[:, is_increasing] / steps[:, is_increasing].amin(0)
    return is_increasing.masked_scatter(
        is_increasing, ((multiples - multiples.round()).abs() < 0.05).all(0)
    )


def _add_signs(x: Tensor, keys: Tensor, amplitude: Tensor) -> Tensor:
    pattern = generate_signs(keys.to(x.device), x[0].numel()).view(x.shape)
    return x + (amplitude.to(x.device) * pattern).to(x.dtype)


def _watermark_images(images: Tensor, keys: Tensor, amplitude: Tensor) -> Tensor:
    """Watermark images with one sign for each pixel block, so that pooling preserves the signs."""
    image_count, channels, height, width = images.shape
    side = min(height, width)
    block_size = max(2, side // 32) if side >= 16 else 1
    block_rows, block_columns = math.ceil(height / block_size), math.ceil(width / block_size)
    pattern = generate_signs(keys, channels * block_rows * block_columns).view(
        image_count, channels, block_rows, block_columns
    )
    centered = images - images.mean((2, 3), keepdim=True)
    deviation = centered.square_().mean((2, 3), keepdim=True).sqrt_()  # faster than `std`
    signs, scale = pattern.to(images.dtype), (amplitude * deviation).to(images.dtype)
    if block_size == 1:
        return images + signs * scale
    # A matrix product repeats the columns, and broadcasting the rows: `interpolate` is far slower.
    expansion = _build_expansion_matrix(width, block_size, images.dtype, images.device)
    offsets = (signs @ expansion).to(images.dtype).mul_(scale)
    if height % block_size:
        return images + offsets.repeat_interleave(block_size, 2)[:, :, :height]
    return (images.unflatten(2, (block_rows, block_size)) + offsets.unsqueeze(3)).flatten(2, 3)


@lru_cache(maxsize=8)
def _build_expansion_matrix(
    width: int, block_size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the matrix (blocks, width) that is 1 where a column lies in a block."""
    return F.one_hot(torch.arange(width) // block_size).T.contiguous().to(device, dtype)


def create_embedding_hook(
    x: Tensor, keys: Tensor, amplitude: Tensor
) -> Callable[..., Tensor | None]:
    """Return a hook that watermarks the first per-sample embedding, relative to its RMS."""
    is_applied = False

    def watermark_embedding(
        _: nn.Module, inputs: tuple[Tensor, ...], vectors: Tensor
    ) -> Tensor | None:
        nonlocal is_applied
        token_ids = inputs[0] if inputs else vectors[..., 0]
        is_time_first = (
            x.ndim == 2 and token_ids.shape == x.T.shape and torch.equal(token_ids.cpu(), x.T)
        )
        if is_applied or not (is_time_first or token_ids.shape[:1] == x.shape[:1]):
            return None
        is_applied = True
        batch_first = vectors.transpose(0, 1) if is_time_first else vectors
        scale = float(amplitude) * batch_first.detach().square().mean(-1, keepdim=True).sqrt()
        batch_first = _add_signs(batch_first, keys, scale)
        return batch_first.transpose(0, 1) if is_time_first else batch_first

    return watermark_embedding
