"""Normalize the names of clients, columns and classes, and determine a new run's classes."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from unicodedata import normalize

import numpy as np

from fedunlearn.core.config.schema import MAX_CLASS_COUNT
from fedunlearn.core.errors import InputError, build_unknown_name_error

MAX_NUMBERED_CLASS_COUNT = (
    1000  # labels from here up are codes, and would leave most outputs unused
)
MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "."}
# Over 20 distinct numeric labels, with under 5 rows each, are measurements and not classes.
MAX_PLAIN_CLASS_COUNT, MIN_SAMPLES_PER_CLASS = 20, 5
IS_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode's composed form. macOS decomposes the accents in file names."""
    return normalize("NFC", text)


def normalize_name(text: str) -> str:
    """Normalize the case, whitespace and Unicode form of a column name or category."""
    return " ".join(normalize("NFKC", text).casefold().split())


def normalize_label(value: object) -> str:
    """Return a label as trimmed text, in which `1`, `1.0` and `1,0` are equal."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalize_unicode(str(value)).strip())


def encode_labels(values: Iterable[object]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each value's index among the distinct labels, and those labels."""
    indices: dict[str, int] = {}
    y = np.array(
        [indices.setdefault(normalize_label(value), len(indices)) for value in values], np.int64
    )
    return y, tuple(indices)


def find_label_collision(labels: Iterable[str]) -> str:
    """Return an error message if `normalize_label` would merge distinct labels, or else "".

    `1` and `1.0` are one class. `1` and `1,000`, or the codes `250.0` and `250.00`, need not be.
    """
    zero_counts: dict[str, set[int]] = {}
    for label in labels:
        if match := re.fullmatch(r"(-?\d+)(?:[.,](0+))?", label):
            zero_counts.setdefault(match[1], set()).add(len(match[2] or "0"))
    if any(len(counts) > 1 for counts in zero_counts.values()):
        return (
            "Two labels differ only in trailing zeros, like 250.0 and 250.00, and may be one class"
            " or two. Spell them identically, or add a letter to each."
        )
    return ""


def is_class_number(label: str) -> bool:
    """Return whether `label` is a non-negative integer without leading zeros."""
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,8}", label))


def strip_final_period(label: str) -> str:
    """Remove a final period from `label`. Some files end each line with one."""
    return label.removesuffix(".").rstrip() or label


def find_similar_names(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that differ only in case, separators, a final period or a number's zeros."""
    first_spellings: dict[str, str] = {}
    for name in names:
        key = normalize_name(normalize_label(strip_final_period(name)))
        key = re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", key)
        key = re.sub(r"^0+(?=\d+$)", "", key)
        if (first := first_spellings.setdefault(key, name)) != name:
            yield first, name


def resolve_class_index(
    value: object, labels: Sequence[str | None] | None, class_count: int
) -> int:
    """Return the index of the class `value`: one of `labels`, or without those a class number."""
    text = normalize_label(value)
    if labels is not None:
        indices = {
            normalize_name(label): index for index, label in enumerate(labels) if label is not None
        }
        for key in (normalize_name(text), normalize_name(strip_final_period(text))):
            if key in indices:
                return indices[key]
        raise build_unknown_name_error("class", text, filter(None, labels))
    if not (is_class_number(text) and int(text) < class_count):
        max_index = class_count - 1
        hint = f" The nearest is {min(max(value, 0), max_index)}:" if type(value) is int else ""
        raise InputError(
            f"Unknown class {text}.{hint} the model has the classes 0 to {max_index}.",
            code="unknown-class",
        )
    return int(text)


def merge_labels(labels: Iterable[str]) -> list[str] | None:
    """Return the federation's class labels in order, or None if they are class numbers."""
    distinct = set(labels)
    ordered = sorted(
        label
        for label in distinct
        if (stripped := strip_final_period(label)) == label or stripped not in distinct
    )
    if len(ordered) > MAX_CLASS_COUNT:
        raise InputError(
            f"The data has more than the limit of {MAX_CLASS_COUNT} classes.",
            code="too-many-classes",
        )
    if all(is_class_number(label) and int(label) < MAX_NUMBERED_CLASS_COUNT for label in ordered):
        return None
    if similar_pair := next(find_similar_names(ordered), None):
        first, second = similar_pair
        raise InputError(
            f"The labels '{first}' and '{second}' may be one class or two."
            " Spell them identically, or make them clearly distinct.",
            code="ambiguous-labels",
        )
    return ordered


def find_missing_value_labels(labels: Collection[str]) -> set[str]:
    """Return those of `labels` that denote a missing value.

    `-` is a class if `+` is one, and `none` is a class if other words are.
    """
    missing = MISSING if "+" in labels else MISSING | {"-"}
    words = {normalize_name(label) for label in labels if not re.fullmatch(IS_NUMBER, label)}
    if words - missing == {"none"}:
        missing = missing | {"none"}
    return {label for label in labels if normalize_name(label) in missing}


def is_continuous(labels: Collection[str], sample_count: int) -> bool:
    """Return whether the distinct `labels` of `sample_count` samples look like measurements."""
    if len(labels) <= MAX_PLAIN_CLASS_COUNT or not all(
        re.fullmatch(IS_NUMBER, label) for label in labels
    ):
        return False
    return sample_count < MIN_SAMPLES_PER_CLASS * len(labels) or any(
        "." in text or "," in text for text in labels
    )
