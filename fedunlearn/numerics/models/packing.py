"""Packing several inputs per sample, and variable-length sequences, into one 2-D tensor.

A packed row contains the fixed-shape fields, and then the sequence fields interleaved by time step.
Padding therefore only appends zeros, and code that handles rows needs no special case.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.core.config.schema import ModelSpec

TOKENS, MASK = "input_ids", "attention_mask"


@dataclass(frozen=True)
class Field:
    """One input of a model. `name` is a keyword, or the index of a positional argument."""

    name: str
    shape: tuple[int, ...]  # of one sample, or of one time step if `sequence`
    kind: Literal["float", "integer", "boolean"]
    sequence: bool = False

    @property
    def width(self) -> int:
        """The number of values in `shape`."""
        return math.prod(self.shape)


def get_spec_fields(spec: ModelSpec) -> list[Field]:
    """Return the input fields of `spec`."""
    return [
        Field(field.name, tuple(field.shape), field.kind, field.sequence)  # type: ignore[arg-type]
        for field in spec.fields
    ]


def get_packed_widths(fields: Sequence[Field]) -> tuple[int, int]:
    """Return the width of a packed row's fixed part, and the width of each time step."""
    fixed_width = sum(field.width for field in fields if not field.sequence)
    step_width = sum(field.width for field in fields if field.sequence)
    return fixed_width, step_width


def pack_inputs(fields: Sequence[Field], values: Sequence[Tensor]) -> Tensor:
    """Pack one batch tensor for each field into a tensor of shape (samples, width).

    If any field is a float, the result is float64, which stores the integer fields exactly too.
    """
    dtype = torch.float64 if any(field.kind == "float" for field in fields) else torch.int64
    sample_count = values[0].shape[0]  # `len` would fix the batch size of an export
    parts, sequences = [], []
    for field, value in zip(fields, values, strict=True):
        if field.sequence:
            sequences.append(value.to(dtype).reshape(sample_count, -1, field.width))
        else:
            parts.append(value.to(dtype).reshape(sample_count, -1))
    if sequences:
        max_length = max(sequence.shape[1] for sequence in sequences)
        padded = [
            F.pad(sequence, (0, 0, 0, max_length - sequence.shape[1])) for sequence in sequences
        ]
        parts.append(torch.cat(padded, 2).flatten(1))
    return torch.cat(parts, 1)


def unpack_inputs(
    fields: Sequence[Field], x: Tensor, float_dtype: torch.dtype
) -> dict[str, Tensor]:
    """Invert `pack_inputs`: return each field's batch tensor, by name."""
    fixed_width, step_width = get_packed_widths(fields)
    steps = x[:, fixed_width:].unflatten(1, (-1, step_width)) if step_width else x
    dtypes = {"float": float_dtype, "integer": torch.int64, "boolean": torch.bool}
    fixed_offset = step_offset = 0
    values = {}
    for field in fields:
        if field.sequence:
            flat = steps.narrow(-1, step_offset, field.width)
            step_offset += field.width
        else:
            flat = x[:, :fixed_width].narrow(-1, fixed_offset, field.width)
            fixed_offset += field.width
        value = flat.reshape(*flat.shape[:-1], *field.shape)
        values[field.name] = value.to(dtypes[field.kind]).contiguous()
    return values


def make_dummy_inputs(
    fields: Sequence[Field], step_count: int, generator: torch.Generator
) -> Tensor:
    """Return two packed rows of random values in [0, 1], with `step_count` time steps."""
    values = []
    for field in fields:
        shape = (step_count, *field.shape) if field.sequence else field.shape
        noise = torch.rand(2, *shape, generator=generator)
        integers = torch.ones_like(noise) if field.name == MASK else noise.round()
        values.append(noise if field.kind == "float" else integers)
    return pack_inputs(fields, values)
