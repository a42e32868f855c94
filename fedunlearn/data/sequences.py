"""Samples with several inputs or of different lengths. A batch is padded to its longest one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedunlearn.core.errors import InputError
from fedunlearn.data.inputs import LazyArray
from fedunlearn.numerics.models import packing
from fedunlearn.numerics.models.packing import MASK, TOKENS, Field
from fedunlearn.numerics.tasks.base import IGNORED

PER_TOKEN_KEYS = (TOKENS, MASK, "token_type_ids", "position_ids")
FIELD_KINDS: dict[str, Any] = {"f": "float", "b": "boolean"}
SINGLE_INPUT_NAME = "0"  # a model's one positional input
MAX_TYPICAL_LENGTH = 32


@dataclass(frozen=True)
class RaggedArray(LazyArray):
    """Sequences of different lengths. Row `i` is `steps[starts[i] : starts[i + 1]]`."""

    steps: np.ndarray
    starts: np.ndarray
    padding: int = 0

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return len(self.lengths), int(self.lengths.max()), *self.steps.shape[1:]

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.steps.dtype

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        positions = np.arange(self.lengths[indices].max(initial=1))
        is_unpadded = positions < self.lengths[indices, None]
        batch = np.full((*is_unpadded.shape, *self.steps.shape[1:]), self.padding, self.dtype)
        batch[is_unpadded] = self.steps[(self.starts[:-1][indices, None] + positions)[is_unpadded]]
        return batch


def stack_rows(
    source_name: str, rows: Sequence[np.ndarray], padding: int = 0
) -> np.ndarray | RaggedArray:
    """Stack `rows` into one array. Sequences of numbers or of vectors may differ in length."""
    first_shape = rows[0].shape
    if (other_shape := next((row.shape for row in rows if row.shape != first_shape), None)) is None:
        return np.stack(rows)
    if len(first_shape) not in (1, 2) or any(
        (row.ndim, row.shape[1:]) != (len(first_shape), first_shape[1:]) for row in rows
    ):
        raise InputError(
            f"{source_name} has items of the shapes {first_shape} and {other_shape}.",
            code="item-shape-mismatch",
        )
    steps = np.concatenate(rows)
    signed = steps.astype(np.int64) if padding and steps.dtype.kind != "f" else steps
    return RaggedArray(signed, np.cumsum([0, *map(len, rows)]), padding)


@dataclass(frozen=True)
class PackedInputs(LazyArray):
    """A model's inputs by name. A batch has the form that `packing` describes."""

    inputs: Mapping[str, np.ndarray | LazyArray]
    fields: Sequence[Field]

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, np.ndarray | LazyArray]) -> PackedInputs:
        """Pack `inputs`, and add an attention mask if they have tokens without one."""
        if (tokens := inputs.get(TOKENS)) is not None and MASK not in inputs:
            if isinstance(tokens, RaggedArray):
                inputs = {
                    **inputs,
                    MASK: RaggedArray(np.ones(len(tokens.steps), np.int8), tokens.starts),
                }
            else:
                inputs = {**inputs, MASK: np.ones(tokens.shape[:2], np.int8)}
        fields = []
        for name, values in inputs.items():
            is_sequence = isinstance(values, RaggedArray) or name in PER_TOKEN_KEYS
            kind = (
                "integer"
                if name in PER_TOKEN_KEYS
                else FIELD_KINDS.get(values.dtype.kind, "integer")
            )
            fields.append(Field(name, values.shape[1 + is_sequence :], kind, is_sequence))  # type: ignore[arg-type]
        return cls(inputs, fields)

    @cached_property
    def lengths(self) -> np.ndarray | None:
        """The length of each sample, or None if all are equally long."""
        lengths = [
            values.lengths for values in self.inputs.values() if isinstance(values, RaggedArray)
        ]
        return np.max(lengths, 0) if lengths else None

    @cached_property
    def max_length(self) -> int:
        """The maximum length of any sequence input, or 0 if there is none."""
        return max(
            (self.inputs[field.name].shape[1] for field in self.fields if field.sequence), default=0
        )

    def compute_typical_length(self, sample_mask: np.ndarray) -> int:
        """Return a length that the model must accept, from the rows in `sample_mask` alone."""
        if self.lengths is None:
            return self.max_length
        lengths = self.lengths[sample_mask]
        return min(MAX_TYPICAL_LENGTH, int(np.median(lengths))) if len(lengths) else 1

    @cached_property
    def shape(self) -> tuple[int, ...]:
        fixed_width, step_width = packing.get_packed_widths(self.fields)
        return len(next(iter(self.inputs.values()))), fixed_width + step_width * self.max_length

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return np.dtype(
            np.float64 if any(field.kind == "float" for field in self.fields) else np.int64
        )

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        return all(getattr(values, "deterministic", True) for values in self.inputs.values())

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        if not len(indices):
            return np.zeros((0, self.shape[1]), self.dtype)
        values = [torch.from_numpy(self.inputs[field.name][indices]) for field in self.fields]
        return packing.pack_inputs(self.fields, values).numpy()


@dataclass(frozen=True)
class NextTokenTargets(LazyArray):
    """A language model's targets without labels: each token that follows an unpadded one."""

    x: PackedInputs
    dtype = np.dtype(np.int64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.inputs[TOKENS].shape

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        is_target = self.x.inputs[MASK][indices] > 0
        is_target[:, 1:] &= is_target[:, :-1].copy()
        return np.where(is_target, self.x.inputs[TOKENS][indices], IGNORED)


def coerce_to_sequence(actual: Field, expected: Field) -> Field:
    """Return the `actual` field as a sequence if `expected` is one: its rows are equally long."""
    if expected.sequence and not actual.sequence and actual.shape:
        return Field(actual.name, actual.shape[1:], actual.kind, True)
    return actual
