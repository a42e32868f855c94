"""The CSV file or workbook that names the samples of a request."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from fedunlearn.core.errors import InputError
from fedunlearn.core.names import normalize_name, normalize_unicode
from fedunlearn.core.requests import Request
from fedunlearn.data.sample_ids import find_id_error
from fedunlearn.data.sheets import (
    WORKBOOK_SUFFIXES,
    Header,
    build_unclosed_quote_error,
    find_header,
    read_workbook,
    translate_read_errors,
)

CLIENT_COLUMN, ID_COLUMN, SUBJECT_COLUMN = "client", "id", "subject_id"
MAX_FILE_BYTES = 256 * 2**20
SAMPLE_LIST_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)

type NumberedRows = Iterable[tuple[int, list[str]]]


def read_sample_list(path: Path, encoding: str = "utf-8", id_column: str | None = None) -> Request:
    """Read the ids to forget: by client, or as subject ids if the list has no client column.

    They stay text: `007` is not `7`. `id_column` is a further name for the column of ids.
    """
    id_columns = dict.fromkeys([ID_COLUMN, SUBJECT_COLUMN, normalize_name(id_column or ID_COLUMN)])
    layouts = [*((CLIENT_COLUMN, name) for name in id_columns), *((name,) for name in id_columns)]
    with translate_read_errors(path, encoding):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MB.",
                code="file-too-large",
            )
        for columns in layouts:
            try:
                header, rows = _read_rows(path, columns, encoding)
            except InputError as error:
                if error.code != "header-not-found":
                    raise
                continue
            # A misspelled client column would forget other people, who have the same ids elsewhere.
            if len(columns) > 1 or not any(
                CLIENT_COLUMN in name for name in header.names if name not in columns
            ):
                return _parse_samples(path, rows, header.names, columns)
    raise InputError(
        f"{path} needs a header row that has the columns client and id, once each, or the column id"
        " without a client column.",
        code="header-not-found",
    )


def _read_rows(path: Path, columns: Sequence[str], encoding: str) -> tuple[Header, NumberedRows]:
    """Return the header that has `columns`, and the line number and cells of each row below it."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        header, rows = read_workbook(path, columns, min_column_count=1)
        return header, enumerate(rows, header.line_count + 1)
    header = find_header(path, columns, encoding, min_column_count=1)
    return header, _read_csv_rows(path, encoding, header)


def _read_csv_rows(path: Path, encoding: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row, and reject a cell that may contain rows."""
    with path.open(encoding=encoding) as file:
        lines = islice(file, header.line_count, None)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
        line_number = header.line_count + 1
        try:
            for row in reader:
                for cell in row:
                    if "\n" in cell and (header.delimiter in cell or '"' in cell):
                        raise build_unclosed_quote_error(path, f"line {line_number}")
                yield line_number, row
                line_number = header.line_count + reader.line_num + 1
        except csv.Error:  # a cell is longer than csv.field_size_limit()
            if header.line_count + reader.line_num == line_number:
                raise
            raise build_unclosed_quote_error(path, f"line {line_number}") from None


def _parse_samples(
    path: Path, rows: NumberedRows, header: list[str], columns: tuple[str, ...]
) -> Request:
    """Return the ids in the last of `columns`, by the client in the first if there are two."""
    column_indices, has_clients = [header.index(name) for name in columns], len(columns) > 1
    samples: dict[str, dict[str, None]] = {}
    for line_number, row in rows:
        cells = [cell.replace("\0", "").strip() for cell in row] + [""] * len(header)
        values = [cells[index] for index in column_indices]
        if not any(cells) or tuple(map(str.lower, values)) == columns:
            continue
        if not all(values) or any(cells[len(header) :]):
            expected = "one client and one id" if has_clients else "one id"
            raise InputError(
                f"{path}, line {line_number}: each row needs {expected}.",
                code="invalid-sample-row",
            )
        if error := find_id_error(values[-1]):
            raise InputError(f"{path}, line {line_number}: the id {error}.", code="invalid-id")
        samples.setdefault(normalize_unicode(values[0]) if has_clients else "", {})[values[-1]] = (
            None
        )
    if not samples:
        raise InputError(f"{path} names no samples.", code="empty-sample-list")
    if not has_clients:
        return Request(subject_ids=list(samples[""]))
    return Request(samples={client: list(ids) for client, ids in samples.items()})
