"""Convert a record's numbers to named lists whose lengths reveal no value, and back."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.privacy.secure_aggregation.ring import Number

LIST_SUFFIX = "[]"


def flatten_numbers(
    value: Any, list_length: int, path: str = ""
) -> Iterator[tuple[str, list[Number]]]:
    """Yield the dotted path and the numbers of each leaf of `value`.

    A list of numbers is padded to `list_length`, after its own length and a flag that it is not
    empty. Anything but a number, a list or a dataclass raises QueryDeclinedError.
    """
    if isinstance(value, list) and not any(map(is_dataclass, value)):
        items = [_require_number(item, path) for item in value]
        padding = [0] * (list_length - len(items))
        yield path + LIST_SUFFIX, [len(items), int(bool(items)), *items, *padding]
    elif isinstance(value, list) or is_dataclass(value):
        for key, item in enumerate(value) if isinstance(value, list) else vars(value).items():
            yield from flatten_numbers(item, list_length, f"{path}.{key}")
    else:
        yield path, [_require_number(value, path)]


def unflatten_numbers(totals: Mapping[str, list[Number]]) -> dict[str, Any]:
    """Return a record's fields, from the sums of the results of `flatten_numbers`."""
    tree: dict[str, Any] = {}
    for path, values in totals.items():
        *parents, name = path.removesuffix(LIST_SUFFIX).split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = _strip_padding(*values) if path.endswith(LIST_SUFFIX) else values[0]
    return _restore_lists(tree)


def get_field_name(path: str) -> str:
    """Return `path` without list indices, so that all items of a list have the same name."""
    parts = path.removesuffix(LIST_SUFFIX).split(".")
    return ".".join(part for part in parts if not part.isdecimal())


def build_unmaskable_error(path: str) -> QueryDeclinedError:
    """Return the error for a field at `path` that cannot be summed."""
    return QueryDeclinedError(
        f"It cannot mask {get_field_name(path)}, which is not a sum, so it sent nothing.",
        code="unmaskable-field",
    )


def _require_number(value: Any, path: str) -> Number:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool) or not isinstance(value, int | float | Fraction):
        raise build_unmaskable_error(path)
    return value


def _strip_padding(total_length: Number, list_count: Number, *items: Number) -> list[Number]:
    """Cut `items` to the lists' mean length, or after the last nonzero item if that is later."""
    used_length = max((index + 1 for index, item in enumerate(items) if item), default=0)
    return list(items[: max(used_length, math.ceil(total_length / max(list_count, 1)))])


def _restore_lists(tree: Any) -> Any:
    """Replace each dictionary in `tree` whose keys are list indices by a list."""
    if not isinstance(tree, dict):
        return tree
    branches = {key: _restore_lists(branch) for key, branch in tree.items()}
    return list(branches.values()) if "0" in branches else branches
