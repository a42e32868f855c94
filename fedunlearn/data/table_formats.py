"""Open a CSV file, Parquet file, workbook or data frame as a stream of Arrow record batches."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.core.names import normalize_name
from fedunlearn.data import sheets

BLOCK_BYTES, BLOCK_ROWS = 2**23, 2**16
LABEL_ADVICE = " data.label names another label column."


class TableStream(NamedTuple):
    """A table's normalized column names and its rows. `source_name` is for error messages."""

    source_name: object
    names: list[str]
    batches: Iterable[pa.RecordBatch]
    delimiter: str = ""


def open_table(
    source: Any, source_name: object, config: DataConfig, advice: str = LABEL_ADVICE
) -> TableStream:
    """Open `source`, a path or a data frame, below the header that has the label columns.

    `advice` ends the error message if there is no such header.
    """
    if not isinstance(source, Path):
        table = pa.Table.from_pandas(source, preserve_index=None)
        names = list(map(normalize_name, table.column_names))
        return TableStream(source_name, names, table.to_batches(BLOCK_ROWS))
    if source.suffix.lower() == ".parquet":
        file = parquet.ParquetFile(source)
        names = list(map(normalize_name, file.schema_arrow.names))
        return TableStream(source_name, names, file.iter_batches(BLOCK_ROWS))
    required = list(map(normalize_name, config.labels))
    if source.suffix.lower() in sheets.WORKBOOK_SUFFIXES:
        header, rows = sheets.read_workbook(source, required, advice)
        columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
        batches = [pa.record_batch(columns, header.names)] if rows else []
        return TableStream(source_name, header.names, batches)
    header = sheets.find_header(source, required, config.encoding, advice)
    csv_batches = _read_csv_batches(source, config.encoding, header)
    return TableStream(source_name, header.names, csv_batches, header.delimiter)


def _read_csv_batches(path: Path, encoding: str, header: sheets.Header) -> Iterator[pa.RecordBatch]:
    column_keys = [str(index) for index in range(len(header.names))]
    invalid_rows, row_count = [], 0

    def record_invalid_row(row: Any) -> str:
        if row.text.strip(sheets.DELIMITERS + " \x1a"):
            invalid_rows.append(row)
        return "skip"

    def open_as_utf8() -> pa.NativeFile:
        return pa.transcoding_input_stream(pa.OSFile(str(path)), encoding, "utf-8")

    # Arrow starts below the header: it would take a lone quote in a title for the start of a cell.
    with open_as_utf8() as file:
        lines = file.read(BLOCK_BYTES).splitlines(keepends=True)
    if len(lines) <= header.line_count:
        return
    with open_as_utf8() as file:
        file.read(sum(map(len, lines[: header.line_count])))
        try:
            for batch in csv.open_csv(
                file,
                csv.ReadOptions(
                    column_names=column_keys, block_size=BLOCK_BYTES, use_threads=False
                ),
                csv.ParseOptions(
                    delimiter=header.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=record_invalid_row,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(column_keys, pa.string())),
            ):
                if invalid_rows:
                    break
                if (row_index := _find_unclosed_quote(batch, header.delimiter)) is not None:
                    raise sheets.build_unclosed_quote_error(
                        path, f"data row {row_count + row_index + 1}"
                    )
                row_count += len(batch)
                yield batch
        except pa.ArrowInvalid as error:
            if "straddl" not in str(error):  # Arrow's term for a row longer than a block
                raise
            raise sheets.build_unclosed_quote_error(path, f"data row {row_count + 1}") from None
    for row in invalid_rows:
        if "\n" in row.text.strip() and row.text.count('"') % 2:
            raise sheets.build_unclosed_quote_error(path, f"data row {row.number}")
        raise InputError(
            f"{path}: data row {row.number} has {row.actual_columns} cells, and the header"
            f" {len(column_keys)}. Remove notes below the data, close any open quote, and quote"
            f" cells that contain '{header.delimiter}'.",
            code="ragged-row",
        )


def _find_unclosed_quote(batch: pa.RecordBatch, delimiter: str) -> int | None:
    """Return the index of a row in which a quoted cell contains the following rows, if any.

    Such a cell is valid CSV, so it is recognized by the delimiter count of each of its lines.
    Free text can match by chance, so most multi-line cells of the column must match.
    """
    row_delimiter_count = batch.num_columns - 1

    def contains_rows(cell: str, column_index: int) -> bool:
        first, *others = (
            line.count(delimiter) for line in cell.rstrip("\r\n").splitlines() or [""]
        )
        counts = [count for count in others if count]
        ends_in_same_column = bool(others) and others[-1] == column_index
        complete_rows = counts[:-1] if ends_in_same_column and column_index else counts
        return (
            first == row_delimiter_count - column_index
            and (ends_in_same_column or bool(counts))
            and all(count == row_delimiter_count for count in complete_rows)
        )

    for column_index, column in enumerate(batch.columns):
        text = column.buffers()[2].to_pybytes()  # far faster to search than cell by cell
        if b"\n" not in text and b"\r" not in text:
            continue
        row_indices = pc.indices_nonzero(pc.match_substring_regex(column, r"[\r\n]")).to_pylist()
        matches = [i for i in row_indices if contains_rows(column[i].as_py(), column_index)]
        if matches and 2 * len(matches) >= len(row_indices):
            return matches[0]
    return None
