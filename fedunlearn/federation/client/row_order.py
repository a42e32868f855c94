"""The row orders that a run has seen in a file without ids, to resolve pinned row numbers."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedunlearn.core.requests import parse_row_reference

ARRAY_PREFIX = "row_order."


@dataclass
class RowOrderHistory:
    """Each order lists the file's rows by their `first_version` in the training record.

    Its key is the coordinator's time, in nanoseconds, at which the run first saw it.
    """

    orders: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def pop_from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Remove from `arrays` those that `to_arrays` made, and return their history."""
        names = [name for name in arrays if name.startswith(ARRAY_PREFIX)]
        return cls({int(name.removeprefix(ARRAY_PREFIX)): arrays.pop(name) for name in names})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the orders as named arrays for a state file."""
        return {f"{ARRAY_PREFIX}{timestamp}": order for timestamp, order in self.orders.items()}

    def add_order(self, order: np.ndarray, timestamp_ns: int) -> bool:
        """Record that the file has `order` at `timestamp_ns`. Return whether that is a change."""
        if self.orders:
            latest_ns = max(self.orders)
            latest_order = self.orders[latest_ns]
            if np.array_equal(order, latest_order):
                return False
            # Appending rows changes no row's number, so it extends the latest order.
            is_appended = np.array_equal(order[: len(latest_order)], latest_order)
            timestamp_ns = latest_ns if is_appended else max(timestamp_ns, latest_ns + 1)
        self.orders[timestamp_ns] = order.astype(np.int32)
        return True

    def resolve_references(self, names: Iterable[str]) -> dict[str, int]:
        """Return the row of each of `names` that is a valid row reference.

        A reference from before the first order is resolved in that order.
        """
        timestamps, rows = sorted(self.orders), {}
        for name in names if timestamps else ():
            if reference := parse_row_reference(name):
                row_number, timestamp_ns = reference
                order = self.orders[timestamps[max(0, bisect_right(timestamps, timestamp_ns) - 1)]]
                if row_number < len(order):
                    rows[name] = int(order[row_number])
        return rows
