"""Data frames given in Python: combine their parts into one table."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import normalize_name
from fedunlearn.data.tables import HOLDOUT


def join_frames(source: Any, config: DataConfig, source_name: str) -> pd.DataFrame:
    """Combine `(features, labels)`, `(features, labels, ids)` or `(training, held out)`."""
    if isinstance(source, pd.DataFrame):
        return source.rename(columns=lambda name: normalize_name(str(name)))
    if not isinstance(source, tuple) or len(source) not in (2, 3):
        raise InputError(
            f"{source_name} must be a data frame, (features, labels), or a pair of these.",
            code="invalid-frame",
        )
    first, second = join_frames(source[0], config, source_name), source[1]
    has_columns = isinstance(second, pd.DataFrame) and second.shape[1] > 1
    second_names = {normalize_name(str(name)) for name in second} if has_columns else set()
    if has_columns and second_names == set(map(normalize_name, config.labels)):
        for name in second:
            first = join_frames(
                (first, second[name], *source[2:]), replace(config, label=str(name)), source_name
            )
        return first
    if has_columns and second_names.isdisjoint(first.columns):
        raise InputError(
            f"{source_name}: name its several targets, as data.label=[{format_list(second)}].",
            code="target-names-required",
        )
    if isinstance(second, tuple) or has_columns:
        parts = [first, *(join_frames(part, config, source_name) for part in source[1:])]
        return _concatenate_splits(parts, source_name)
    for name, values in zip((config.labels[0], config.id or "id"), source[1:], strict=False):
        if np.shape(values) not in ((len(first),), (len(first), 1)):
            raise InputError(
                f"{source_name} needs one {name} for each of its {len(first)} rows.",
                code="row-count-mismatch",
            )
        column = pd.DataFrame(values).iloc[:, 0]
        reordered = not column.index.equals(first.index) and set(column.index) == set(first.index)
        if reordered and isinstance(values, pd.Series | pd.DataFrame):
            raise InputError(
                f"{source_name} has its rows and their {name} in different orders.",
                code="row-order-mismatch",
            )
        first[normalize_name(name)] = column.array
    return first


def _concatenate_splits(parts: list[pd.DataFrame], source_name: str) -> pd.DataFrame:
    if len(parts) > 2 or any(HOLDOUT in part or part.columns.has_duplicates for part in parts):
        raise InputError(
            f"{source_name} must be two data frames, to train on and to hold out, with no"
            f" column named '{HOLDOUT}' and none named twice.",
            code="invalid-frame-pair",
        )
    if differing := set(parts[0]) ^ set(parts[1]):
        raise InputError(
            f"{source_name}: the data frames differ in the columns"
            f" {format_list(sorted(differing))}.",
            code="column-mismatch",
        )
    return pd.concat([part.assign(**{HOLDOUT: bool(index)}) for index, part in enumerate(parts)])
