"""Convert a table, batch by batch, into each client's rows over a memory-mapped matrix."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedunlearn.core.config.schema import MAX_CLIENT_COUNT, MAX_COLUMN_COUNT, DataConfig
from fedunlearn.core.errors import InputError, build_unknown_name_error, format_list
from fedunlearn.core.names import (
    MISSING,
    encode_labels,
    find_label_collision,
    normalize_name,
    normalize_unicode,
)
from fedunlearn.data import sheets
from fedunlearn.data.cells import CellConverter, cast_to_text
from fedunlearn.data.client_dataset import (
    NUMBER,
    ROW_NUMBER,
    Kinds,
    SourceDataset,
    compute_row_digests,
)
from fedunlearn.data.inputs import TableView
from fedunlearn.data.row_numbers import find_row_number_columns
from fedunlearn.data.sample_ids import build_id_array, validate_float_ids
from fedunlearn.data.summary_rows import SummaryRowDetector
from fedunlearn.data.table_formats import BLOCK_BYTES, BLOCK_ROWS, TableStream, open_table

HOLDOUT, LABEL = "holdout", "label"
LABEL_SEPARATOR = "\x1f"
BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", ""), False),
}

BOOLEAN_DIGITS = {word: str(int(value)) for word, value in BOOLEANS.items() if word}
THOUSANDS = r"[+-]?[1-9]\d{0,2}(,\d{3})+"


def read_table(
    source: Any, config: DataConfig, by_client: bool = False
) -> dict[str, SourceDataset]:
    """Read a file or a data frame, by client. Without `by_client`, the only key is ""."""
    source_name = source if isinstance(source, Path) else "The data frame"
    with translate_table_errors(source_name, config.encoding):
        return _convert_table(open_table(source, source_name, config), config, by_client)


@contextmanager
def translate_table_errors(source_name: object, encoding: str) -> Iterator[None]:
    """Turn the errors from reading a table, including Arrow's, into InputErrors."""
    try:
        with sheets.translate_read_errors(Path(str(source_name)), encoding):
            yield
    except pa.ArrowException as error:
        # Arrow's message is not passed on, since it quotes the row's data.
        if "UTF8" in str(error):
            raise sheets.build_encoding_error(source_name, encoding) from None
        raise InputError(
            f"{source_name} is damaged, or has a column of lists or mixed types.",
            code="damaged-table",
        ) from None


def _assign_column_roles(
    stream: TableStream, config: DataConfig, by_client: bool
) -> tuple[dict[str, str], list[str]]:
    """Return the label, id, client and holdout columns by role, and the feature columns."""
    source_name = stream.source_name
    names = [name for name in stream.names if name and not name.startswith("__index_level_")]
    if len(names) > MAX_COLUMN_COUNT:
        raise InputError(
            f"{source_name} has more than the limit of {MAX_COLUMN_COUNT} columns.",
            code="too-many-columns",
        )
    if duplicates := sorted(name for name, count in Counter(names).items() if count > 1):
        raise InputError(
            f"{source_name} has more than one column named {format_list(duplicates)}.",
            code="duplicate-columns",
        )
    labels = {
        f"{LABEL} {index}" if index else LABEL: name for index, name in enumerate(config.labels)
    }
    roles = labels | {"id": config.id or "id", "client": config.client}
    roles = {role: normalize_name(name) for role, name in roles.items()} | {HOLDOUT: HOLDOUT}
    required_roles = list(labels)
    if config.id:
        required_roles.append("id")
    if by_client:
        required_roles.append("client")
    for role in required_roles:
        if roles[role] not in names:
            raise build_unknown_name_error(
                f"column in {source_name} for data.{role.split()[0]}:", roles[role], names
            )
    ignored = set(map(normalize_name, config.ignore))
    non_features = {*roles.values(), *ignored}
    # Another client may have an ignored column, so only a likely typo is rejected.
    for name in sorted(ignored - set(names)):
        if get_close_matches(name, set(names) - non_features, cutoff=0.8):
            raise build_unknown_name_error(f"column in {source_name} for data.ignore:", name, names)
    if not (features := [name for name in names if name not in non_features]):
        raise InputError(f"{source_name} has no feature column.", code="no-feature-columns")
    present_roles = [role for role in (*required_roles, "id", HOLDOUT) if roles[role] in names]
    return {role: roles[role] for role in present_roles}, features


def _convert_table(
    stream: TableStream, config: DataConfig, by_client: bool
) -> dict[str, SourceDataset]:
    roles, features = _assign_column_roles(stream, config, by_client)
    converter = CellConverter(
        stream.source_name, features, set(map(normalize_name, config.categories)), stream.delimiter
    )
    texts, row_count = defaultdict(list), 0
    summary_detector = SummaryRowDetector(stream.source_name, roles.get("id"))
    with TemporaryFile() as matrix_file:
        for batch in stream.batches:
            named_columns = list(
                zip(stream.names, drop_non_data_rows(stream, batch, roles[LABEL]), strict=True)
            )
            columns = dict(named_columns)
            for role, name in roles.items():
                text = cast_role_column(stream.source_name, role, columns[name])
                if role != HOLDOUT and not (role.startswith(LABEL) and config.labels[1:]):
                    reject_empty_cells(stream.source_name, name, text, row_count)
                texts[role].append(text)
            block = np.stack(
                [converter.convert_batch(name, columns[name], row_count) for name in features], 1
            )
            for name, column in named_columns:
                if converter.kinds.get(name) != NUMBER:
                    summary_detector.scan_column(name, column, row_count)
            matrix_file.write(block.tobytes())
            row_count += len(block)
        if not row_count:
            raise InputError(
                f"{stream.source_name} has no rows below its header.", code="empty-table"
            )
        converter.validate_separators()
        matrix_file.flush()
        matrix = np.asarray(
            np.memmap(matrix_file, np.float32, "r", shape=(row_count, len(features)))
        )
    if matrix.nbytes <= BLOCK_BYTES // 8:
        matrix = matrix.copy()  # a memory map holds a file open, and clients may be many
    days = {
        features.index(name): converter.convert_dates(name, config.date_format)
        for name in converter.dates
    }
    inferred_order = frozenset(map(features.index, converter.inferred_date_order))
    table = TableView(
        matrix,
        np.arange(row_count),
        np.arange(len(features)),
        days,
        inferred_order,
        converter.category_names,
    )
    has_categorical_labels = {*map(normalize_name, config.labels)} <= {
        *map(normalize_name, config.categories)
    }
    label_names = [] if has_categorical_labels else config.labels
    return _build_datasets(
        stream.source_name, table, converter.kinds, texts, label_names, summary_detector
    )


def drop_non_data_rows(
    stream: TableStream, batch: pa.RecordBatch, probe_name: str
) -> list[pa.Array]:
    """Return the columns of `batch`, without empty rows or repeats of the header.

    The other columns are searched only if the column `probe_name` has such a cell.
    """
    cells = pc.utf8_lower(cast_to_text(batch.column(stream.names.index(probe_name))))
    if pc.any(pc.is_in(cells, pa.array(["", probe_name]))).as_py():
        texts = [pc.utf8_lower(cast_to_text(column)).to_numpy(False) for column in batch.columns]
        is_empty = np.all([text == "" for text in texts], axis=0)
        is_header = np.all(
            [text == name for text, name in zip(texts, stream.names, strict=True)], axis=0
        )
        batch = batch.filter(~(is_empty | is_header))
    return batch.columns


def cast_role_column(source_name: object, role: str, column: pa.Array) -> pa.Array:
    """Return a label, id, client or holdout column as text, without decimals on whole numbers."""
    if pa.types.is_floating(column.type):
        values = column.drop_null().to_numpy()
        if role == "id":
            validate_float_ids(source_name, values)
        if ((values == np.floor(values)) & (np.abs(values) < np.float64(2**63))).all():
            column = pc.cast(column, pa.int64(), safe=False)
    return cast_to_text(column)


def reject_empty_cells(source_name: object, name: str, text: pa.Array, first_row: int) -> None:
    """Raise InputError if `text`, the batch of column `name` at `first_row`, has an empty cell."""
    if (row := pc.index(text, "").as_py()) >= 0:
        raise InputError(
            f"{source_name}: column '{name}' is empty in data row {first_row + row + 1}.",
            code="empty-cell",
        )


def _build_datasets(
    source_name: object,
    table: TableView,
    kinds: Kinds,
    role_chunks: dict[str, list[pa.Array]],
    numeric_label_names: Sequence[str],
    summary_detector: SummaryRowDetector,
) -> dict[str, SourceDataset]:
    """Validate the labels, ids and holdout column of `table`, and split it by client.

    `role_chunks` has the text of the label, id, client and holdout columns, by role.
    `numeric_label_names` names the label columns, unless they are known to be categorical.
    """
    texts = {role: pa.concat_arrays(chunks) for role, chunks in role_chunks.items()}
    label_columns = [text for role, text in texts.items() if role.startswith(LABEL)]
    has_several_labels = len(label_columns) > 1
    separator = pa.scalar(LABEL_SEPARATOR, label_columns[0].type)
    y, labels = _encode_label_column(pc.binary_join_element_wise(*label_columns, separator))
    if has_several_labels:
        class_label_error = "Classes need one label column, and data.label names several."
    else:
        class_label_error = find_label_collision(label_columns[0].unique().to_pylist())

    numeric_labels, numeric_label_error, targets = [], "", None
    for name, column in zip(numeric_label_names, label_columns, strict=False):
        parsed = _parse_numeric_labels(name, column, allow_missing=has_several_labels)
        if isinstance(parsed, str):
            numeric_label_error = numeric_label_error or parsed
        else:
            numeric_labels.append(parsed)
    if numeric_labels and not numeric_label_error:
        targets = np.stack(numeric_labels, 1) if has_several_labels else numeric_labels[0]

    matrix, names = table.matrix, list(kinds)
    summary_detector.validate_rows(
        numeric_labels
        + [matrix[:, index] for index, name in enumerate(names) if kinds[name] == NUMBER]
    )
    holdout_mask = _parse_holdout_column(source_name, texts[HOLDOUT]) if HOLDOUT in texts else None
    if "id" in texts:
        ids = build_id_array(source_name, texts["id"].to_pylist())
    else:
        ids = _compute_row_ids(matrix, names, y, labels)

    datasets = {}
    table_row_numbers = find_row_number_columns(matrix, table.rows, names)
    for client, indices in _group_rows_by_client(source_name, texts.get("client"), len(y)).items():
        label_indices, client_y = np.unique(y[indices], return_inverse=True)
        row_numbers = table_row_numbers
        if client:  # the numbering may restart for each client
            row_numbers = row_numbers | find_row_number_columns(matrix, indices, names)
        datasets[client] = SourceDataset(
            replace(table, rows=indices),
            client_y,
            ids[indices],
            None if holdout_mask is None else holdout_mask[indices],
            has_ids="id" in texts,
            labels=tuple(labels[index] for index in label_indices),
            targets=None if targets is None else targets[indices],
            class_label_error=class_label_error,
            numeric_label_error=numeric_label_error,
            columns=kinds | {name: ROW_NUMBER for name in row_numbers if kinds[name] == NUMBER},
        )
    return datasets


def _parse_holdout_column(source_name: object, text: pa.Array) -> np.ndarray:
    indices, words = _encode_label_column(pc.utf8_lower(text))
    if not set(words) <= BOOLEANS.keys():
        raise InputError(
            f"{source_name}: column '{HOLDOUT}' must be true or false in each row.",
            code="invalid-holdout",
        )
    return np.array([BOOLEANS[word] for word in words])[indices]


def _compute_row_ids(
    matrix: np.ndarray, names: list[str], y: np.ndarray, labels: Sequence[str]
) -> np.ndarray:
    """Hash each row with its columns sorted by name, so that reordering them changes no id."""
    column_order, offsets = np.argsort(names), range(BLOCK_ROWS, len(y), BLOCK_ROWS)
    blocks = zip(np.split(matrix, offsets), np.split(y, offsets), strict=True)
    return np.concatenate(
        [compute_row_digests(x[:, column_order], block_y, labels) for x, block_y in blocks]
    )


def _parse_numeric_labels(name: str, column: pa.Array, *, allow_missing: bool) -> np.ndarray | str:
    """Return a label column as numbers with NaN for missing values, or else an error message."""
    text = pc.utf8_lower(pc.utf8_normalize(column, "NFKC")).dictionary_encode()
    words, indices = text.dictionary.to_pandas().replace(BOOLEAN_DIGITS), text.indices.to_numpy()
    values = pd.to_numeric(words.str.replace(",", ".").str.replace("−", "-"), errors="coerce")
    # A comma before exactly three digits, in every number, may separate thousands.
    has_comma = words.str.contains(",")
    is_ambiguous = has_comma & words[has_comma].str.fullmatch(THOUSANDS).all()
    is_valid = np.isfinite(values) | (words.isin(MISSING) & allow_missing)
    if (is_invalid := (is_ambiguous | ~is_valid).to_numpy()[indices]).any():
        return (
            f"Column '{name}' has no plain number in data row {is_invalid.argmax() + 1}. Remove"
            " missing values, units, brackets and thousands separators."
        )
    return values.to_numpy(np.float64)[indices]


def _encode_label_column(text: pa.Array) -> tuple[np.ndarray, tuple[str, ...]]:
    distinct = text.dictionary_encode()
    indices, names = encode_labels(distinct.dictionary.to_pylist())
    return indices[distinct.indices.to_numpy()], names


def _group_rows_by_client(
    source_name: object, text: pa.Array | None, row_count: int
) -> dict[str, np.ndarray]:
    if text is None:
        return {"": np.arange(row_count)}
    distinct = pc.utf8_normalize(text, "NFC").dictionary_encode()
    if len(distinct.dictionary) > MAX_CLIENT_COUNT:
        raise InputError(
            f"{source_name} names more than the limit of {MAX_CLIENT_COUNT} clients.",
            code="too-many-clients",
        )
    client_indices = distinct.indices.to_numpy()
    parts = np.split(
        np.argsort(client_indices, kind="stable"), np.cumsum(np.bincount(client_indices))[:-1]
    )
    return dict(
        sorted(zip(map(normalize_unicode, distinct.dictionary.to_pylist()), parts, strict=True))
    )
