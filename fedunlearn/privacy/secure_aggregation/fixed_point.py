"""Encode any reply as one vector of integers, and decode a sum of such vectors as their total.

Every client's vector has the same layout, so one with nothing to add sends zeros. The vector also
counts the clients that contribute to each field, and those for which a tensor was out of range.
"""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedunlearn.core.errors import DivergenceError
from fedunlearn.messages import Layout, Masking, Query, Reply, Train, Update, serialization
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.training import masks
from fedunlearn.privacy.secure_aggregation.flattening import (
    build_unmaskable_error,
    flatten_numbers,
    get_field_name,
    unflatten_numbers,
)
from fedunlearn.privacy.secure_aggregation.ring import CHUNK_WORDS, WORD, Number, Vector

RANGE_BITS = 9  # initially, a total may reach 512 for each row of the federation
CONSTANT_PATH = "constant"  # 1 in each vector, so that a total shows whether the masks cancelled
CONTRIBUTORS_PREFIX, OVERFLOWS_PREFIX = "contributors:", "overflows:"


@dataclass(frozen=True)
class DecodedTotal[R: Reply]:
    """The sum of the clients' replies, with what the counters in their vectors show."""

    total: R
    single_contributor_fields: list[str]  # by their names in the ledger
    overflowed_paths: list[str]  # the tensors whose totals are noise, and need a wider range


def get_word_size(reply_type: type[Reply]) -> int:
    """Return the bytes per tensor entry. Curvature spans a wider range than an update does."""
    return 7 if issubclass(reply_type, Update) else 8


def encode_reply(reply: Reply, query: Query, masking: Masking) -> tuple[Layout, Vector]:
    """Return the layout of `reply`, and its unmasked vector. Tensors are scaled by its weight."""
    reply_type = type(reply)
    numbers = _flatten_scalars(reply, masking)
    tensors, base_weights = _collect_tensors(reply, masking), _get_base_weights(reply_type, query)
    word_size = get_word_size(reply_type)
    limit = 2.0 ** (8 * word_size - 1) / (len(masking.public_keys) + 1)
    words, offset = np.empty(sum(tensor.numel() for tensor in tensors.values()), WORD), 0
    for path, tensor in tensors.items():
        name, tensor_words = path.partition("/")[2], words[offset : offset + tensor.numel()]
        offset += tensor.numel()
        scale = reply.weight / _compute_step_size(reply_type, masking, path)
        max_magnitude = _quantize(tensor, base_weights.get(name), scale, tensor_words.view("<i8"))
        if not math.isfinite(max_magnitude):
            raise DivergenceError(f"got NaN or infinite values in {name}", code="non-finite-reply")
        numbers[OVERFLOWS_PREFIX + path] = [int(max_magnitude >= limit)]
        if max_magnitude >= limit:  # with zeros, the next total minus this one would reveal them
            tensor_words[:] = np.frombuffer(os.urandom(tensor_words.nbytes), WORD)

    layout = Layout(
        tensors={path: list(tensor.shape) for path, tensor in tensors.items()},
        numbers={path: len(values) for path, values in numbers.items()},
    )
    scalars = [value for values in numbers.values() for value in values]
    try:
        return layout, Vector.from_values(words, word_size, scalars)
    except OverflowError, ValueError:
        raise DivergenceError(
            "got a sum that is NaN, infinite or too large to mask", code="non-finite-reply"
        ) from None


def decode_total[R: Reply](
    vector: Vector, layout: Layout, reply_type: type[R], query: Query, masking: Masking
) -> DecodedTotal[R]:
    """Decode the sum `vector`. Raise ValueError if masks remain in it."""
    client_count = len(masking.public_keys)
    scalars = iter(vector.decode_scalars(client_count))
    numbers = {path: [next(scalars) for _ in range(size)] for path, size in layout.numbers.items()}
    if numbers.pop(CONSTANT_PATH, None) != [client_count]:
        raise ValueError("The masks did not cancel.")

    def pop_counters(prefix: str) -> dict[str, Number]:
        paths = [path for path in numbers if path.startswith(prefix)]
        return {path.removeprefix(prefix): numbers.pop(path)[0] for path in paths}

    contributor_counts = pop_counters(CONTRIBUTORS_PREFIX)
    overflow_counts = pop_counters(OVERFLOWS_PREFIX)
    values: dict[str, Any] = unflatten_numbers(numbers)
    values |= {name: {} for name in serialization.get_tensor_fields(reply_type)}
    base_weights, total_weight = _get_base_weights(reply_type, query), float(values["weight"])
    sizes = [math.prod(shape) for shape in layout.tensors.values()]
    parts = torch.from_numpy(vector.decode_words()).split(sizes) if sizes else ()
    for (path, shape), part in zip(layout.tensors.items(), parts, strict=True):
        field, _, name = path.partition("/")
        if contributor_counts[field]:
            delta = part.double().mul_(_compute_step_size(reply_type, masking, path)).view(shape)
            values[field][name] = _add_base(delta, base_weights.get(name), total_weight)
    return DecodedTotal(
        total=reply_type(**values),
        single_contributor_fields=[
            reply_type.get_ledger_field_name(name)
            for name, count in contributor_counts.items()
            if count == 1
        ],
        overflowed_paths=[path for path, count in overflow_counts.items() if count],
    )


def _flatten_scalars(reply: Reply, masking: Masking) -> dict[str, list[Number]]:
    """Return by path the numbers outside tensors, the constant, and the contribution flags."""
    tensor_fields = serialization.get_tensor_fields(type(reply))
    numbers: dict[str, list[Number]] = {CONSTANT_PATH: [1]}
    contributes = {name: getattr(reply, name) is not None for name in tensor_fields}
    for name, value in vars(reply).items():
        if name in tensor_fields:
            continue
        for path, values in flatten_numbers(value, masking.list_length, name):
            numbers[path] = values
            field = get_field_name(path)
            contributes[field] = contributes.get(field, False) or any(values)
    if masking.hides_contributors:
        contributes = dict.fromkeys(contributes, True)
    return numbers | {CONTRIBUTORS_PREFIX + name: [int(flag)] for name, flag in contributes.items()}


def _collect_tensors(reply: Reply, masking: Masking) -> dict[str, Tensor]:
    """Return the tensors of `reply` under `field/name`, with zeros for a field that is None."""
    tensors: dict[str, Tensor] = {}
    for field in serialization.get_tensor_fields(type(reply)):
        weights = getattr(reply, field)
        if isinstance(weights, list):
            raise build_unmaskable_error(field)
        if weights is None:
            weights = {name: torch.zeros(shape) for name, shape in masking.shapes.items()}
        tensors |= {f"{field}/{name}": weights[name] for name in sorted(weights)}
    return tensors


def _compute_step_size(reply_type: type[Reply], masking: Masking, path: str) -> float:
    """Return the value of one unit of a word. It is a power of two, so scaling is exact."""
    extra_bits = masking.extra_range_bits.get(path, 0)
    range_bits = masking.sample_count.bit_length() + RANGE_BITS + extra_bits
    return 2.0 ** (range_bits - 8 * get_word_size(reply_type) + 1)


def _get_base_weights(reply_type: type[Reply], query: Query) -> Weights:
    """Return the weights that an update is encoded relative to, so that constants stay exact."""
    weights = getattr(query, "weights", {}) if issubclass(reply_type, Update) else {}
    if isinstance(query, Train):
        return weights | masks.gather_masked_entries(weights, query.mask)
    return weights


@np.errstate(invalid="ignore", over="ignore")
def _quantize(tensor: Tensor, base: Tensor | None, scale: float, out: np.ndarray) -> float:
    """Write `scale * (tensor - base)` to `out` in chunks, and return its largest magnitude."""
    values, base_values = _to_flat_array(tensor), None if base is None else _to_flat_array(base)
    max_magnitude, buffer = 0.0, np.empty(min(CHUNK_WORDS, len(values)))
    for start in range(0, len(values), CHUNK_WORDS):
        chunk = slice(start, start + CHUNK_WORDS)
        delta = buffer[: len(out[chunk])]
        base_chunk = 0 if base_values is None else base_values[chunk]
        np.subtract(values[chunk], base_chunk, out=delta, dtype=np.float64)
        delta *= scale
        if math.isnan(max_delta := delta.max()) and base_values is not None:
            delta[values[chunk] == base_chunk] = 0  # a constant attention mask may be -inf
            max_delta = delta.max()
        if math.isnan(max_delta):
            return math.nan
        max_magnitude = max(max_magnitude, max_delta, -delta.min())
        out[chunk] = np.rint(delta, out=delta)
    return float(max_magnitude)


def _to_flat_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().ravel()


def _add_base(delta: Tensor, base: Tensor | None, total_weight: float) -> Tensor:
    """Return the weighted sum of the clients' values, from that of their changes from `base`."""
    if base is None:
        return delta
    if base.is_floating_point():
        return delta.add_(base, alpha=total_weight)
    # A sum cannot give the maximum of the clients' counters, so they advance by their mean.
    return (base.long() + (delta / (total_weight or 1)).round().long()).to(base.dtype)
