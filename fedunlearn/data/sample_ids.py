"""Validation of sample ids, shared by all readers and by requests."""

import re
from collections.abc import Iterable

import numpy as np

from fedunlearn.core.errors import InputError

MAX_ID_LENGTH = 512
# What Python, pandas, databases and spreadsheets write for a missing value.
MISSING_IDS = frozenset({"", "nan", "NaN", "None", "<NA>", "null", "NULL", "N/A", "#N/A"})
SCIENTIFIC_NOTATION = re.compile(r"-?\d([.,]\d+)?[eE]\+\d+")
ROUNDED = "is a rounded number, so different ids may have become equal. Store the ids as text"


def find_id_error(sample_id: str) -> str | None:
    """Return why `sample_id` is invalid, without quoting it, or None if it is valid."""
    if len(sample_id) > MAX_ID_LENGTH:
        return f"has {len(sample_id)} characters, over the limit of {MAX_ID_LENGTH}"
    if "\n" in sample_id or "\r" in sample_id:
        return "contains a line break"
    if "+" in sample_id and SCIENTIFIC_NOTATION.fullmatch(sample_id):
        return ROUNDED
    return None


def build_id_array(source_name: object, ids: Iterable[str]) -> np.ndarray:
    """Validate the ids of a client's rows, and return them as a fixed-width string array.

    Validation comes first, since the longest id sets the memory used by every row.
    """
    ids = list(ids)
    # Few columns need the slow search for the invalid id.
    is_suspect = (
        max(map(len, ids), default=0) > MAX_ID_LENGTH
        or not MISSING_IDS.isdisjoint(ids)
        or any(map("".join(ids).__contains__, "\n\r+"))
    )
    for row_number, sample_id in enumerate(ids if is_suspect else (), start=1):
        if error := "is missing" if sample_id in MISSING_IDS else find_id_error(sample_id):
            raise InputError(
                f"{source_name}: the id in data row {row_number} {error}.", code="invalid-id"
            )
    return np.array(ids, str)


def validate_float_ids(source_name: object, ids: np.ndarray) -> None:
    """Reject floating-point ids so large that their type cannot hold consecutive integers."""
    if ids.dtype.kind == "f" and (np.abs(ids) >= 2.0 ** (np.finfo(ids.dtype).nmant + 1)).any():
        raise InputError(
            f"{source_name}: an id of type {ids.dtype.name} {ROUNDED} or integers.",
            code="invalid-id",
        )
