"""Rows of tokens: their padding, and the keys that say which tokens count in the loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedunlearn.core.errors import InputError, QueryDeclinedError
from fedunlearn.data.inputs import LazyArray
from fedunlearn.data.sequences import NextTokenTargets, PackedInputs, RaggedArray
from fedunlearn.numerics.models.packing import MASK, TOKENS
from fedunlearn.numerics.tasks.base import IGNORED

LOSS_MASK_KEYS = ("completion_mask", "assistant_masks", "loss_mask")
TOKENIZER_METADATA_KEYS = ("special_tokens_mask", "offset_mapping", "word_ids", "length")
Column = np.ndarray | LazyArray


def apply_loss_masks(
    source_name: str, tokens: np.ndarray, labels: Any, masks: Mapping[str, np.ndarray]
) -> Any:
    """Return an item's `labels`, or else its `tokens`, with IGNORED where any mask is 0.

    Labels that are not one for each token are returned unchanged.
    """
    labels = tokens if labels is None else labels
    if np.shape(labels) != tokens.shape:
        return labels
    for key, mask in masks.items():
        if mask.shape != tokens.shape or not np.isin(mask, (0, 1)).all():
            raise InputError(
                f"{source_name}: {key} must have a 0 or 1 for each token of its item.",
                code="invalid-loss-mask",
            )
        labels = np.where(mask, labels, np.int64(IGNORED))
    return labels


def move_padding_right(x: PackedInputs) -> PackedInputs:
    """Rotate each row so that its first real token has position 0, as in the unpadded row."""
    if (order := _compute_token_order(x.inputs[MASK])) is None:
        return x
    inputs, lengths = dict(x.inputs), get_lengths(x.inputs[TOKENS])
    for field in x.fields:
        column = inputs[field.name]
        if len(column.shape) < 2 or not np.array_equal(get_lengths(column), lengths):
            continue
        if not (field.sequence and isinstance(column, np.ndarray | RaggedArray)):
            raise QueryDeclinedError(
                f"Its rows are padded on the left, and its input {field.name} cannot be moved with"
                " the tokens. Pad on the right, or leave the rows unpadded.",
                code="left-padding-unsupported",
            )
        inputs[field.name] = _replace_steps(column, get_steps(column)[order])
    return PackedInputs(inputs, x.fields)


def align_token_labels(x: PackedInputs, labels: Column) -> Column:
    """Return the labels for `move_padding_right(x)`, with IGNORED on padding."""
    if isinstance(labels, NextTokenTargets):
        return NextTokenTargets(move_padding_right(x))
    mask = x.inputs[MASK]
    if not np.array_equal(get_lengths(labels), get_lengths(mask)):
        return labels  # `get_target_form` rejects them
    if (is_real := get_steps(mask) != 0).all():
        return labels
    steps, order = np.where(is_real, get_steps(labels), IGNORED), _compute_token_order(mask)
    return _replace_steps(labels, steps if order is None else steps[order])


def require_usable_labels(x: PackedInputs, labels: Column, predicts_next_token: bool) -> None:
    """Raise QueryDeclinedError if the labels belong to the other kind of language model."""
    tokens = get_steps(x.inputs[TOKENS])
    values = tokens if isinstance(labels, NextTokenTargets) else get_steps(labels)
    equals_token = (values == tokens)[values != IGNORED]
    if not len(equals_token):
        return
    if predicts_next_token and equals_token.mean() < 0.5:
        raise QueryDeclinedError(
            "The model predicts the next token, but most labels differ from their input_ids. Give"
            " labels that are not shifted by one token already, or none. For other labels of each"
            " token, use task=custom.",
            code="shifted-labels",
        )
    if not predicts_next_token and equals_token.all():
        raise QueryDeclinedError(
            "The model predicts the label at the same position, as a masked language model does,"
            " but the labels are missing or equal to input_ids. Mask some tokens and give labels,"
            " or use a causal model.",
            code="masked-labels-required",
        )


def get_lengths(column: Column) -> np.ndarray:
    """Return the number of steps in each row."""
    return (
        column.lengths if isinstance(column, RaggedArray) else np.full(len(column), column.shape[1])
    )


def get_steps(column: Column) -> np.ndarray:
    """Return the steps of all rows, concatenated."""
    if isinstance(column, RaggedArray):
        return column.steps
    rows = column if isinstance(column, np.ndarray) else column[np.arange(len(column))]
    return rows.reshape(-1, *column.shape[2:])


def _replace_steps(column: Column, steps: np.ndarray) -> Column:
    if isinstance(column, RaggedArray):
        return RaggedArray(steps, column.starts, column.padding)
    return steps.reshape(column.shape)


def _compute_token_order(mask: Column) -> np.ndarray | None:
    """Return the permutation of steps that moves left padding to the right, or None without any."""
    lengths, is_real = get_lengths(mask), get_steps(mask) != 0
    starts = np.cumsum(lengths) - lengths
    if is_real[starts[lengths > 0]].all():
        return None
    real_indices = np.append(np.flatnonzero(is_real), len(is_real))
    pad_counts = real_indices[np.searchsorted(real_indices, starts)] - starts
    starts, pad_counts, lengths = np.repeat([starts, pad_counts, lengths], lengths, axis=1)
    return starts + (np.arange(len(is_real)) - starts + pad_counts) % lengths
