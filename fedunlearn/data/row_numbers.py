"""Detect columns that only number the rows, from which a model would learn the file's order."""

import re
from collections.abc import Sequence

import numpy as np

INDEX_NAME = r"unnamed: \d+(\.\d+)?|\.\.\.\d+|index|level_0|#|row[ _.]?(names?|num|number|no|id)?"
MIN_ROW_COUNT = 20  # in fewer rows, a real feature may count up by chance
MIN_CONSECUTIVE_FRACTION = 0.9  # of the differences between sorted values: rows get deleted


def find_row_number_columns(
    matrix: np.ndarray, row_indices: np.ndarray, names: Sequence[str]
) -> set[str]:
    """Return the columns of distinct integers that are consecutive or have an index's name."""
    if len(row_indices) < MIN_ROW_COUNT:
        return set()
    row_number_columns = set()
    first_indices = row_indices[:MIN_ROW_COUNT]  # they rule out most columns
    first_rows = matrix[first_indices]
    first_rows = np.sort(first_rows, axis=0)
    for index in np.flatnonzero(_are_distinct_integers(first_rows)).tolist():
        values = np.sort(matrix[row_indices, index])
        is_consecutive = np.mean(np.diff(values) == 1) >= MIN_CONSECUTIVE_FRACTION
        has_index_name = re.fullmatch(INDEX_NAME, names[index])
        if _are_distinct_integers(values) and (is_consecutive or has_index_name):
            row_number_columns.add(names[index])
    return row_number_columns


def _are_distinct_integers(sorted_values: np.ndarray) -> np.ndarray:
    are_integers = (sorted_values == np.floor(sorted_values)).all(0)
    return are_integers & (np.diff(sorted_values, axis=0) > 0).all(0)
