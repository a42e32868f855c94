"""Convert a table without labels to the raw rows that a model takes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fedunlearn.core.config.schema import Column, DataConfig
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import normalize_name
from fedunlearn.data import tables
from fedunlearn.data.cells import CellConverter
from fedunlearn.data.client_dataset import DATE, EMPTY, NUMBER
from fedunlearn.data.summary_rows import SummaryRowDetector
from fedunlearn.data.table_formats import TableStream, open_table
from fedunlearn.numerics.models.encoding import get_encoded_width


def read_table_inputs(
    source: Path | pd.DataFrame, columns: Sequence[Column], config: DataConfig
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the rows of `source` as (rows, `columns`), and a file's id and client columns.

    A column that gives the model no input may be absent. Other columns are not read.
    """
    used = {column.name: column for column in columns if get_encoded_width([column])}
    is_file = isinstance(source, Path)
    source_name = source if is_file else "The data frame"
    # Only in a sheet can a row be empty by accident, and not for lack of values.
    is_sheet = isinstance(source, Path) and source.suffix.lower() != ".parquet"
    header_name = next(iter(used))
    with tables.translate_table_errors(source_name, config.encoding):
        if isinstance(source, Path):
            stream = open_table(source, source_name, replace(config, label=header_name), advice="")
        else:
            stream = _open_frame(source, list(used), source_name)
        roles = {"client": config.client, "id": config.id or "id"} if is_file else {}
        roles = {role: name for role, name in roles.items() if normalize_name(name) in stream.names}
        _require_columns(stream.source_name, stream.names, [*used, *roles.values()])
        categories = {name for name, column in used.items() if not column.is_numeric}
        converter = CellConverter(source_name, used, categories, stream.delimiter)
        features, keys, row_count = defaultdict(list), defaultdict(list), 0
        for batch in stream.batches:
            arrays = batch.columns
            if is_sheet:
                arrays = tables.drop_non_data_rows(stream, batch, header_name)
            cells = dict(zip(stream.names, arrays, strict=True))
            for name in used:
                features[name].append(converter.convert_batch(name, cells[name], row_count))
            for role, name in roles.items():
                text = tables.cast_role_column(source_name, role, cells[normalize_name(name)])
                if role == "id":  # a row of units or of totals has no id of its own
                    tables.reject_empty_cells(source_name, name, text, row_count)
                    SummaryRowDetector(source_name, name).scan_column(name, text, row_count)
                keys[name].append(text)
            row_count += len(cells[header_name])
    if not row_count:
        raise InputError(f"{source_name} has no rows below its header.", code="empty-table")
    x = np.full((row_count, len(columns)), np.nan, np.float32)
    for index, column in enumerate(columns):
        if column.name in converter.dates:
            x[:, index] = converter.convert_dates(column.name, config.date_format)
        elif column.name in used:
            x[:, index] = np.concatenate(features.pop(column.name))
    for column in used.values():
        _require_kind(source_name, column, converter.kinds[column.name])
    converter.validate_separators()
    key_columns = {name: pa.concat_arrays(chunks).to_pandas() for name, chunks in keys.items()}
    return x, pd.DataFrame(key_columns, pd.RangeIndex(row_count))


def _open_frame(frame: pd.DataFrame, names: list[str], source_name: object) -> TableStream:
    """Open the columns `names` of `frame`, whose other columns may hold any objects."""
    frame = frame.rename(columns=lambda name: normalize_name(str(name)))
    _require_columns(source_name, list(frame), names)
    return open_table(frame[names].reset_index(drop=True), source_name, DataConfig())


def _require_columns(source_name: object, present: list[str], required: list[str]) -> None:
    counts = {name: present.count(normalize_name(name)) for name in required}
    if missing := [name for name, count in counts.items() if not count]:
        raise InputError(
            f"{source_name} lacks the columns {format_list(missing)}.", code="missing-columns"
        )
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise InputError(
            f"{source_name} has more than one column named {format_list(duplicates)}.",
            code="duplicate-columns",
        )


def _require_kind(source_name: object, column: Column, kind: str) -> None:
    if column.is_numeric and kind not in (EMPTY, DATE if column.is_date else NUMBER):
        expected = "numbers, without thousands separators"
        if column.is_date:
            expected = "dates, such as 2024-02-01 or as data.date_format=%d/%m/%Y describes them"
        raise InputError(
            f"{source_name}: the column {column.name} must hold {expected}.",
            code="column-type-mismatch",
        )
