"""Convert the cells of a table to floats.

A number keeps its value, a date becomes days since 1970 in UTC, a category becomes its code, and a
missing value becomes NaN.
"""

import warnings
from collections.abc import Collection
from hashlib import blake2b

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from fedunlearn.core.errors import InputError
from fedunlearn.core.names import IS_NUMBER, normalize_label, normalize_name
from fedunlearn.data.client_dataset import (
    CATEGORY,
    DATE,
    EMPTY,
    GROUPED,
    NUMBER,
    UNCLEAR_DATE,
    Kinds,
)

MISSING_CELLS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")
MISSING_SPELLINGS = pa.array(
    {"NaN", *MISSING_CELLS, *map(str.upper, MISSING_CELLS), *map(str.title, MISSING_CELLS)}
)
LOOKS_NUMERIC = r"^[<>~($€£]? ?[+−-]?[\d.,' ]*\d[\d.,' ]*([eE][+-]?\d+)? ?[%)$€£-]?$"
LOOKS_GROUPED = r"^[+−-]?\d{1,3}([\pZ\x{2019}]\d{3})*([.,]\d+)?$"  # by any kind of space
THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"

_DAY, _YEAR = r"[0-3]?\d", r"(\d\d)?\d\d"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERNS = (
    rf"\d{{4}}[-/.][01]?\d[-/.]{_DAY}",
    rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}",
    rf"{_DAY}\.?[- /]?{_MONTH}[- /]?{_YEAR}",
    rf"{_MONTH} {_DAY},? {_YEAR}",
)
LOOKS_LIKE_DATE = rf"(?i)^([a-z]+, )?({'|'.join(_DATE_PATTERNS)})(,?[ T]\d\d?:.*)?$"
NUMERIC_DAY_AND_MONTH = rf"(?i)^([a-z]+, )?{_DAY}[-/.]{_DAY}[-/.]"
DATE_EXAMPLE_COUNT = 8  # how many of a column's dates its format is guessed from
PLAIN_PROBE_ROW_COUNT = 1000
MAX_NAMED_CATEGORIES = 1000  # of one column in one batch: the most frequent


def cast_to_text(column: pa.Array) -> pa.Array:
    """Cast `column` to text, without surrounding whitespace or quotes left by a CSV parser."""
    return pc.utf8_trim(pc.cast(column, pa.string()), ' \t\r\n\0\u00a0"').fill_null("")


def normalize_category(text: str) -> str:
    """Return the spelling that all variants of a category share."""
    return normalize_name(normalize_label(text))


def compute_category_code(text: str) -> float:
    """Return a 24-bit hash of a category, which is exact as a float32 and replaces its text."""
    digest = blake2b(normalize_category(text).encode(), digest_size=3).digest()
    return float(int.from_bytes(digest))


def _matches_majority(text: pa.Array, pattern: str) -> bool:
    return pc.mean(pc.match_substring_regex(text.drop_null()[:2000], pattern)).as_py() >= 0.5


class CellConverter:
    """Converts one file batch by batch. A column's first values determine its kind."""

    def __init__(
        self,
        source_name: object,
        names: Collection[str],
        categories: Collection[str],
        delimiter: str,
    ) -> None:
        self.source_name, self.delimiter = source_name, delimiter
        self.kinds: Kinds = {name: CATEGORY if name in categories else EMPTY for name in names}
        # Dates are kept as text, since their format is inferred from the whole column.
        self.dates: dict[str, list[pa.Array]] = {}
        # The name of a column with a decimal point, one with a comma, and one with a comma that
        # cannot separate thousands. Each is empty until such a column is seen.
        self.point_column = self.comma_column = self.decimal_comma_column = ""
        self.inferred_date_order: set[str] = set()  # columns whose day-month order was inferred
        self.category_names: dict[str, dict[int, str]] = {}  # by column, and then by code

    def convert_batch(self, name: str, column: pa.Array, first_row: int) -> np.ndarray:
        """Return one batch of the column `name` as floats. `first_row` is the batch's offset."""
        has_numeric_type = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if has_numeric_type and self.kinds[name] != CATEGORY:
            if column.null_count < len(column):
                self.kinds[name] = NUMBER
            return self._convert_to_float32(
                name, pc.cast(column, pa.float64(), safe=False), first_row
            )
        if self.kinds[name] == NUMBER and (numbers := self._parse_plain_numbers(column)):
            return self._convert_to_float32(name, numbers, first_row)
        text = cast_to_text(column)
        text = pc.if_else(pc.is_in(text, MISSING_SPELLINGS), None, text)
        if self.kinds[name] == EMPTY and text.null_count < len(text):
            if _matches_majority(text, LOOKS_LIKE_DATE):
                self.kinds[name], self.dates[name] = DATE, [pa.nulls(first_row, pa.string())]
            elif _matches_majority(text, LOOKS_NUMERIC):
                self.kinds[name] = NUMBER
            else:
                self.kinds[name] = GROUPED if _matches_majority(text, LOOKS_GROUPED) else CATEGORY
        if name in self.dates:
            self.dates[name].append(text)
        if self.kinds[name] == NUMBER:
            return self._convert_to_float32(
                name, self._parse_numbers(name, text, first_row), first_row
            )
        encoded = text.dictionary_encode()
        categories = encoded.dictionary.to_pylist()
        codes = list(map(compute_category_code, categories))
        if self.kinds[name] == CATEGORY:
            counts = np.bincount(encoded.indices.drop_null().to_numpy())
            names = self.category_names.setdefault(name, {})
            for index in np.argsort(-counts)[:MAX_NAMED_CATEGORIES]:
                if counts[index] > 1 or len(names) < MAX_NAMED_CATEGORIES:
                    names[int(codes[index])] = normalize_category(categories[index])
        return pa.array(codes, pa.float32()).take(encoded.indices).to_numpy(zero_copy_only=False)

    def convert_dates(self, name: str, date_format: str | None) -> np.ndarray:
        """Return the whole date column `name` as days since 1970.

        `convert_batch` returns dates as category codes, since their format is not yet known.
        """
        text = pa.concat_arrays(self.dates[name])
        if (values := _compute_days(text, date_format)) is None:
            self.kinds[name] = UNCLEAR_DATE
            return np.full(len(text), np.nan, np.float32)
        if pc.any(pc.match_substring_regex(text, NUMERIC_DAY_AND_MONTH)).as_py():
            dates = text.drop_null().unique().to_pylist()
            if not (date_format and _parse_dates(dates, [date_format])):
                self.inferred_date_order.add(name)
        return values

    def validate_separators(self) -> None:
        """Raise InputError if the file's commas could separate either decimals or thousands."""
        if self.comma_column and self.point_column:
            raise InputError(
                f"{self.source_name} has a comma in the numbers of column '{self.comma_column}',"
                f" and a point in those of '{self.point_column}'. One of them may separate"
                " thousands: save the numbers without that separator.",
                code="mixed-decimal-separators",
            )
        if self.comma_column and not self.decimal_comma_column and self.delimiter != ";":
            raise InputError(
                f"{self.source_name}: the commas in column '{self.comma_column}' may separate"
                " decimals or thousands. Save the numbers with a decimal point only.",
                code="ambiguous-comma",
            )

    def _parse_plain_numbers(self, column: pa.Array) -> pa.Array | None:
        """Return the numbers of a column that needs no cleaning, and adds no kind of separator."""
        if not pa.types.is_string(column.type):
            return None
        try:
            if not self.point_column and pc.any(pc.match_substring(column, ".")).as_py():
                return None
            column[:PLAIN_PROBE_ROW_COUNT].cast(pa.float64())  # a failing cast is slow
            return column.cast(pa.float64())
        except pa.ArrowInvalid:
            return None

    def _parse_numbers(self, name: str, text: pa.Array, first_row: int) -> pa.Array:
        text = pc.replace_substring(text, "−", "-")
        has_comma = pc.match_substring(text, ",")
        if not self.point_column and pc.any(pc.match_substring(text, ".")).as_py():
            self.point_column = name
        if pc.any(has_comma).as_py():
            self.comma_column = self.comma_column or name
            if not pc.all(pc.match_substring_regex(text.filter(has_comma), THOUSANDS)).as_py():
                self.decimal_comma_column = name
        try:
            with_points = pc.replace_substring(text, ",", ".") if self.comma_column else text
            return pc.cast(with_points, pa.float64())
        except pa.ArrowInvalid:
            row = first_row + pc.index(pc.match_substring_regex(text, IS_NUMBER), False).as_py()
            raise InputError(
                f"{self.source_name}: column '{name}' looks numeric, but data row {row + 1} is not"
                " a number. Correct it, or name the column in data.categories or data.ignore.",
                code="non-numeric-cell",
            ) from None

    def _convert_to_float32(self, name: str, column: pa.Array, first_row: int) -> np.ndarray:
        values = column.to_numpy(zero_copy_only=False)
        if (is_overflow := np.abs(values) > np.finfo(np.float32).max).any():
            raise InputError(
                f"{self.source_name}: column '{name}' is infinite in data row"
                f" {first_row + is_overflow.argmax() + 1}. Leave a missing value empty.",
                code="infinite-cell",
            )
        return values.astype(np.float32)


def _compute_days(text: pa.Array, date_format: str | None) -> np.ndarray | None:
    """Return days since 1970, or None if no format parses all dates, or if several disagree.

    `date_format` is tried first, then ISO 8601, and then formats guessed from the dates.
    """
    distinct = text.dictionary_encode()
    dates = distinct.dictionary.to_pylist()
    candidates = _parse_dates(dates, [*filter(None, [date_format]), "ISO8601"])[:1]
    candidates = candidates or _parse_dates(dates, _guess_date_formats(dates))
    if not candidates or not all(np.array_equal(candidates[0], other) for other in candidates):
        return None
    return pa.array(candidates[0]).take(distinct.indices).to_numpy(zero_copy_only=False)


def _guess_date_formats(dates: list[str]) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when only the other order fits
        formats = {
            guess_datetime_format(date, dayfirst)
            for date in dates[:: len(dates) // DATE_EXAMPLE_COUNT + 1]
            for dayfirst in (False, True)
        }
    return [
        date_format
        for date_format in formats
        if date_format and not date_format.startswith(("%Y-%d", "%Y/%d", "%Y.%d"))
    ]


def _parse_dates(dates: list[str], formats: list[str]) -> list[np.ndarray]:
    parsed = (
        pd.to_datetime(dates, format=date_format, utc=True, errors="coerce")
        for date_format in formats
    )
    seconds = [times.as_unit("s").asi8 for times in parsed if not times.hasnans]
    return [(values / 86_400).astype(np.float32) for values in seconds]
