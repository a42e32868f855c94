"""Hooks that standardize and one-hot encode a table's inputs, and unscale a model's outputs.

The statistics are buffers of the model, so they are saved with its weights, and an unlearned model
has statistics computed without the forgotten samples.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

MEAN, SCALE, CODES = "table_mean", "table_scale", "table_codes"
TARGET_MEAN, TARGET_SCALE = "target_mean", "target_scale"
STATISTICS = (MEAN, SCALE, CODES, TARGET_MEAN, TARGET_SCALE)
BYPASS_ATTRIBUTE = "table_is_encoded"
UNUSED = -1.0  # the code of a one-hot input that has no category
DISABLED_SCALE = 0.0  # the scale of a numeric column without statistics, whose input is always 0
MAX_ABS_Z_SCORE = 10.0  # scaled values are clipped at this many standard deviations


class Column(Protocol):
    is_numeric: bool
    has_missing_values: bool
    category_count: int


def get_encoded_width(columns: Sequence[Column]) -> int:
    """Return the number of model inputs after encoding `columns`."""
    return sum(
        column.is_numeric + column.has_missing_values + column.category_count for column in columns
    )


def get_table_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that `encode_table` uses, or {} if the model has no table encoder."""
    names = (MEAN, SCALE, CODES, "table_numbers", "table_gaps", "table_slots")
    return {name: model.get_buffer(name) for name in names if hasattr(model, name)}


def attach_table_encoder(model: nn.Module, columns: Sequence[Column]) -> None:
    """Make `model` take raw rows, encoded as scaled numbers, missing flags and one-hot inputs."""
    widths = torch.tensor(
        [
            [column.is_numeric, column.has_missing_values, column.category_count]
            for column in columns
        ]
    ).long()
    numeric_sources, missing_sources, one_hot_sources = map(
        torch.repeat_interleave, widths.T
    )  # source columns
    for name, source_columns in (
        ("numbers", numeric_sources),
        ("gaps", missing_sources),
        ("slots", one_hot_sources),
    ):
        model.register_buffer(f"table_{name}", source_columns, persistent=False)
    model.register_buffer(MEAN, torch.zeros(len(numeric_sources)))
    model.register_buffer(SCALE, torch.ones(len(numeric_sources)))
    model.register_buffer(CODES, torch.full((len(one_hot_sources),), UNUSED))
    model.register_forward_pre_hook(_encode_input, prepend=True)


def _encode_input(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0] if BYPASS_ATTRIBUTE in vars(model) else encode_table(model, inputs[0])


@contextmanager
def bypass_table_encoder(model: nn.Module) -> Iterator[None]:
    """Make `model` take the output of `encode_table` inside the block, and not raw rows."""
    vars(model)[BYPASS_ATTRIBUTE] = True
    try:
        yield
    finally:
        del vars(model)[BYPASS_ATTRIBUTE]


def encode_table(model: nn.Module, x: Tensor) -> Tensor:
    """Encode the raw rows `x` with the model's statistics, as (samples, encoded width)."""
    get_buffer = model.get_buffer
    scale = get_buffer(SCALE).masked_fill(get_buffer(SCALE) == DISABLED_SCALE, torch.inf)
    scaled = (x.index_select(1, get_buffer("table_numbers")) - get_buffer(MEAN)) / scale
    is_missing = x.index_select(1, get_buffer("table_gaps")).isnan()
    one_hot = x.index_select(1, get_buffer("table_slots")) == get_buffer(CODES)
    encoded = torch.cat(
        [scaled.nan_to_num().clamp(-MAX_ABS_Z_SCORE, MAX_ABS_Z_SCORE), is_missing, one_hot], 1
    )
    return encoded.to(next(model.parameters()).dtype)


def attach_target_scaler(model: nn.Module, target_count: int) -> None:
    """Make `model` learn standardized targets, and return outputs in the original units."""
    model.register_buffer(TARGET_MEAN, torch.zeros(target_count))
    model.register_buffer(TARGET_SCALE, torch.ones(target_count))
    model.register_forward_hook(_unscale_outputs)


def _unscale_outputs(model: nn.Module, _: object, outputs: Tensor) -> Tensor:
    scale, mean = model.get_buffer(TARGET_SCALE), model.get_buffer(TARGET_MEAN)
    return (outputs.reshape(outputs.shape[0], -1) * scale + mean).view(outputs.shape)
