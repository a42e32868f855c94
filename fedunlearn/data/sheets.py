"""Find the header in a CSV file or workbook, which may have title rows above it."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from python_calamine import CalamineError, CalamineWorkbook

from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import normalize_name

DELIMITERS, BOM = ",;\t|", "\ufeff"
MAX_HEADER_LINES, MAX_LINE_LENGTH = 100, 2**24

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


class Header(NamedTuple):
    """A table's normalized column names, and where its data starts."""

    line_count: int  # to skip: the header, and any titles above it
    delimiter: str
    names: list[str]


@contextmanager
def translate_read_errors(path: Path, encoding: str) -> Iterator[None]:
    """Turn the errors from reading the text file `path` into InputErrors."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}.", code="unreadable-file"
        ) from error
    except UnicodeError:
        raise build_encoding_error(path, encoding) from None
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}.", code="invalid-csv") from error


def build_encoding_error(source_name: object, encoding: str) -> InputError:
    """Build the error for a file that is not in `encoding`."""
    return InputError(
        f"{source_name} is not {encoding.upper()} text. Name its encoding, as in"
        " data.encoding=cp1252, or save it again.",
        code="wrong-encoding",
    )


def build_unclosed_quote_error(path: Path, location: str) -> InputError:
    """Build the error for a quoted cell that starts at `location` and contains further rows."""
    return InputError(
        f"{path}, {location}: a quote is not closed on its line, so the rows after it would be"
        " read as one cell. Close or remove the quote, or remove the line breaks in that cell.",
        code="unclosed-quote",
    )


def find_header(
    path: Path, required: Sequence[str], encoding: str, advice: str = "", min_column_count: int = 2
) -> Header:
    """Find the CSV header with the `required` columns, and the delimiter that produces it."""
    with path.open(encoding=encoding) as file:
        lines = islice(iter(lambda: file.readline(MAX_LINE_LENGTH), ""), MAX_HEADER_LINES)
        for line_number, line in enumerate((line.lstrip(BOM) for line in lines), start=1):
            for delimiter in DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if _is_header(
                    names := [normalize_name(cell) for cell in cells], required, min_column_count
                ):
                    return Header(line_number, delimiter, names)
    raise _build_header_error(path, required, advice)


def _is_header(names: list[str], required: Sequence[str], min_column_count: int) -> bool:
    return sum(map(bool, names)) >= min_column_count and all(
        names.count(name) == 1 for name in required
    )


def _build_header_error(path: Path, required: Sequence[str], advice: str) -> InputError:
    noun = "columns" if len(required) > 1 else "column"
    return InputError(
        f"{path} needs a header row that has the {noun}"
        f" {' and '.join(required)}, once each, among two or more.{advice}",
        code="header-not-found",
    )


def read_workbook(
    path: Path, required: Sequence[str], advice: str = "", min_column_count: int = 2
) -> tuple[Header, list[list[str]]]:
    """Return the header that has the `required` columns, and the rows below it."""
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        load_sheet = partial(book.get_sheet_by_name, load_merged_cells=False)
        sheets = {
            name: load_sheet(name).to_python(skip_empty_area=False) for name in book.sheet_names
        }
    except CalamineError:
        raise InputError(
            f"{path} is damaged, has a password, or is not a workbook.", code="damaged-workbook"
        ) from None
    headers = {
        name: header
        for name, rows in sheets.items()
        if (header := _find_sheet_header(rows, required, min_column_count))
    }
    if not headers:
        raise _build_header_error(path, required, advice)
    headers = {
        name: header
        for name, header in headers.items()
        if not any(
            _is_codebook(sheets[name], header, required, other) for other in headers.values()
        )
    } or headers
    if len(headers) > 1:
        raise InputError(
            f"{path} has a table in the sheets {format_list(headers)}. Keep only one.",
            code="multiple-data-sheets",
        )
    name, header = headers.popitem()
    return header, [list(map(_format_cell, row)) for row in sheets[name][header.line_count :]]


def _is_codebook(
    rows: Sequence[Sequence[object]], header: Header, required: Sequence[str], data_header: Header
) -> bool:
    """Return whether a sheet lists the columns of `data_header`, one in each row.

    Its row for the label column then looks like a header, and was found as `header`.
    """
    column_index = header.names.index(required[0])
    other_names = {*data_header.names} - {"", *required}
    if 2 * len(other_names & {*header.names}) >= len(other_names):
        return False
    return any(normalize_name(_format_cell(row[column_index])) in other_names for row in rows)


def _find_sheet_header(
    rows: Sequence[Sequence[object]], required: Sequence[str], min_column_count: int
) -> Header | None:
    for line_number, row in enumerate(rows[:MAX_HEADER_LINES], start=1):
        if _is_header(
            names := [normalize_name(_format_cell(cell)) for cell in row],
            required,
            min_column_count,
        ):
            return Header(line_number, "", names)
    return None


def _format_cell(cell: object) -> str:
    """Format a cell as text. Workbooks store integers, such as ids, as floats."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
