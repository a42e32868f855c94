"""Reject a table that has a row of totals or means, which would be trained on as a sample.

The row is never dropped: that would lose a real sample whenever the detection is wrong.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedunlearn.core.errors import InputError
from fedunlearn.data.cells import cast_to_text

CAPTIONS = {
    "total": r"(?i)^((.* )?(sub-?)?totals?([ :].*)?|(sum|summe|gesamt|somme|suma|totale):?)$",
    "mean": r"(?i)^((.* )?average([ :].*)?|(mean|avg\.?|mittelwert|moyenne):?)$",
}
MAX_COMPARED_COLUMNS = 20
# The fewest nonzero values whose sum or mean counts as a match, with a caption and without.
MIN_VALUES_WITH_CAPTION, MIN_VALUES_WITHOUT_CAPTION = 3, 10
RELATIVE_TOLERANCE = 1e-4


class SummaryRowDetector:
    """Collects captions such as "Total" batch by batch, and then checks those rows' numbers.

    In the id column a caption suffices. Elsewhere it may be a category, as in "total" or "partial"
    hip replacement, so most rows that have it must equal the statistic of other rows.
    """

    def __init__(self, source_name: object, id_column: str | None) -> None:
        self.source_name, self.id_column = source_name, id_column
        self.caption_rows: dict[tuple[str, str], list[int]] = defaultdict(list)

    def scan_column(self, name: str, column: pa.Array, first_row_index: int) -> None:
        """Record the rows of one batch in which the column `name` has a caption."""
        if pa.types.is_primitive(column.type) or pa.types.is_nested(column.type):
            return
        if pa.types.is_binary(column.type) or isinstance(column.type, pa.BaseExtensionType):
            return
        text = cast_to_text(column).dictionary_encode()
        for statistic, pattern in CAPTIONS.items():
            is_caption = pc.match_substring_regex(text.dictionary, pattern).take(text.indices)
            if indices := (np.flatnonzero(is_caption) + first_row_index).tolist():
                if name == self.id_column:
                    raise self._build_error(indices[0], statistic, "its id says so")
                self.caption_rows[name, statistic] += indices

    def validate_rows(self, numeric_columns: Sequence[np.ndarray]) -> None:
        """Raise InputError if a row with a caption, or the last row, summarizes other rows."""
        if not (columns := numeric_columns[:MAX_COMPARED_COLUMNS]):
            return
        all_captions = [index for indices in self.caption_rows.values() for index in indices]
        for (name, statistic), indices in self.caption_rows.items():
            matches = _match_statistic(columns, indices, all_captions, statistic)
            if 2 * matches.sum() > len(indices):
                reason = f"column '{name}' says so, and its numbers agree"
                raise self._build_error(indices[matches.argmax()], statistic, reason)
        if _is_last_row_total(columns):
            raise self._build_error(len(columns[0]) - 1, "total", "it equals their sum")

    def _build_error(self, row_index: int, statistic: str, reason: str) -> InputError:
        return InputError(
            f"{self.source_name}: data row {row_index + 1} is a {statistic} of other rows"
            f" ({reason}). Delete all such summary rows. If it is a sample, rename or move it.",
            code="summary-row",
        )


def _match_statistic(
    columns: Sequence[np.ndarray], row_indices: list[int], excluded_rows: list[int], statistic: str
) -> np.ndarray:
    """Return whether each row equals the statistic of all rows, or of its group above or below."""
    rows, row_count = np.array(row_indices), len(columns[0])
    previous_rows, next_rows = np.r_[0, rows[:-1]], np.r_[rows[1:], row_count]
    starts = np.stack([np.zeros_like(rows), previous_rows, rows])
    ends = np.stack([np.full_like(rows, row_count), rows, next_rows])

    def sum_ranges(values: np.ndarray) -> np.ndarray:
        cumulative = np.r_[0, np.cumsum(values)]
        return cumulative[ends] - cumulative[starts]

    match_counts, value_counts = np.zeros(starts.shape, int), np.zeros(len(rows), int)
    for column in columns:
        values = column.astype(np.float64)
        stated, values[excluded_rows] = values[rows], np.nan
        expected = [sum_ranges(np.nan_to_num(values))]
        if statistic == "mean":
            mean = expected[0] / sum_ranges(~np.isnan(values)).clip(1)
            expected = [mean, *(mean.round(decimals) for decimals in (1, 2, 3))]
        is_equal = np.isclose(stated, expected, RELATIVE_TOLERANCE, 0).any(0)
        match_counts += is_equal & (sum_ranges(np.abs(values) > 0) >= MIN_VALUES_WITH_CAPTION)
        value_counts += ~np.isnan(stated)
    # A real sample can be near the mean in one column, but hardly equal to the sum.
    return (2 * match_counts > (value_counts if statistic == "mean" else 0)).any(0)


def _is_last_row_total(columns: Sequence[np.ndarray]) -> bool:
    """Return whether most numbers in the last row equal the sum of the rows above."""

    def matches_sum(column: np.ndarray) -> bool:
        last_value = abs(column[-1])
        if (np.abs(column[:-1][:MIN_VALUES_WITHOUT_CAPTION]) >= last_value).any():
            return False  # avoids reading the whole column
        values = np.nan_to_num(column[:-1].astype(np.float64))
        is_equal = np.isclose(column[-1], values.sum(), RELATIVE_TOLERANCE, 0)
        return bool(is_equal and np.count_nonzero(values) >= MIN_VALUES_WITHOUT_CAPTION)

    filled_columns = [column for column in columns if not np.isnan(column[-1])]
    return 2 * sum(map(matches_sum, filled_columns)) > len(filled_columns)
