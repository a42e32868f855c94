"""The audit of row sets: two exact sums over sets that differ by one row would reveal that row.

The sets that a client has summed exactly partition its rows into cells. Any linear combination of
those sums has one coefficient for each cell. A new set is therefore summed exactly only if each
cell that it touches keeps the minimum number of distinct ids on both sides. Any other set gets
secret row weights: see `resampling`.
"""

import hmac
import math
import secrets
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path

import numpy as np
import pandas as pd

from fedunlearn.storage.client_state import read_arrays, write_arrays

MAX_WEIGHT_SPREAD = 0.5
UNCOVERED = 0  # the cell of the rows that are in no exact sum


class Scope(StrEnum):
    """The kinds of answer that share a partition."""

    SUMS = "sums"  # updates, curvature, factors, column and target sums, class counts
    SCORES = "scores"  # separate, or the groups that forgotten labels select would affect training
    WATERMARKS = "marks"


class RowSetAudit:
    """A client's partitions and its decision on each set, stored in `path` across runs.

    Args:
        path: The state file.
        row_keys: A unique hash for each current row.
        id_keys: A hash for each current row, which the rows of one id share.
        secret: The key of all secret draws. If None, a random one is created and stored.
        original_keys: Each row's key before any edit. An edited row is a new row for a sum that
            reads the edited cell, and the same row for any other, so both views must allow a sum.
    """

    def __init__(
        self,
        path: Path,
        row_keys: np.ndarray,
        id_keys: np.ndarray,
        secret: bytes | None = None,
        original_keys: np.ndarray | None = None,
    ) -> None:
        self.original_keys = row_keys if original_keys is None else original_keys
        self.path, self.row_keys, self.id_keys = path, row_keys, id_keys
        self.state: dict[str, np.ndarray] = {
            "digests": np.zeros(0, np.uint64),
            "spreads": np.zeros(0),
        }
        self.state |= read_arrays(path)
        if secret is None and "secret" not in self.state:
            self.state["secret"] = np.frombuffer(secrets.token_bytes(32), np.uint8)
            write_arrays(path, self.state)
        self.secret = secret or self.state["secret"].tobytes()

    def derive_key(self, mask: np.ndarray, *labels: object) -> int:
        """Return a secret 128-bit key that depends only on the rows in `mask` and on `labels`."""
        message = repr(labels).encode() + np.sort(self.row_keys[mask]).tobytes()
        return int.from_bytes(hmac.digest(self.secret, message, "sha256")[:16])

    def register_set(
        self,
        mask: np.ndarray,
        scope: Scope,
        min_id_count: int,
        count_sparsest_ids: Callable[[], int | None] = lambda: None,
    ) -> float:
        """Return the spread δ of the weights 1 ± δ for the rows in `mask`: 0 for an exact sum.

        The decision is stored, so a set always gets the same spread. δ² times the set's number of
        ids reaches `min_id_count`, unless δ would exceed `MAX_WEIGHT_SPREAD`.

        `count_sparsest_ids` returns the number of ids with a value in the sparsest column, or None
        without missing values. With missing values no cell is split, since a part of any size
        could hold just one value of a column.
        """
        digest = self._compute_digest(mask, scope)
        if (stored_spread := self._find_spread(digest)) is not None:
            return stored_spread
        views, sparsest_id_count, spread = (
            self._expand_views(mask, scope),
            count_sparsest_ids(),
            0.0,
        )
        if self._can_refine_views(views, min_id_count, may_split=sparsest_id_count is None):
            for name, inside in views.items():
                self.state[name] = _refine_cells(self.state[name], inside)
        else:
            id_count = min(len(pd.unique(self.id_keys[mask])), sparsest_id_count or len(mask))
            spread = compute_weight_spread(min_id_count, id_count)
        self.state["digests"] = np.append(self.state["digests"], digest)
        self.state["spreads"] = np.append(self.state["spreads"], spread)
        write_arrays(self.path, self.state)
        return spread

    def is_exact(self, mask: np.ndarray, scope: Scope, min_id_count: int) -> bool:
        """Return whether `register_set` would allow an exact sum, and store nothing."""
        if (spread := self._find_spread(self._compute_digest(mask, scope))) is not None:
            return spread == 0
        return self._can_refine_views(self._expand_views(mask, scope), min_id_count, may_split=True)

    def _compute_digest(self, mask: np.ndarray, scope: Scope) -> np.uint64:
        return np.uint64(self.derive_key(mask, scope.value) >> 64)

    def _find_spread(self, digest: np.uint64) -> float | None:
        spreads = self.state["spreads"][self.state["digests"] == digest]
        return float(spreads[0]) if len(spreads) else None

    def _expand_views(self, mask: np.ndarray, scope: Scope) -> dict[str, np.ndarray]:
        """Return `mask` over all known rows, by the name of each partition that it must refine."""
        views, name = {scope.value: self._expand_mask(mask)}, f"{scope.value}_ignoring_edits"
        if name in self.state or not np.array_equal(self.row_keys, self.original_keys):
            keys = pd.Index(self.state["keys"])
            cells = self.state.get(name, self.state[scope.value])  # equal until the first edit
            self.state[name] = np.pad(cells, (0, len(keys) - len(cells)))
            views[name] = keys.isin(self.original_keys[mask])
        return views

    def _can_refine_views(
        self, views: dict[str, np.ndarray], min_id_count: int, may_split: bool
    ) -> bool:
        return all(
            self._can_refine(self.state[name], inside, min_id_count, may_split)
            for name, inside in views.items()
        )

    def _expand_mask(self, mask: np.ndarray) -> np.ndarray:
        """Add new rows to the state, and return `mask` over all rows that the client ever had."""
        known_keys = self.state.get("keys", self.row_keys[:0])
        indices = np.arange(len(self.row_keys))
        if not np.array_equal(known_keys, self.row_keys):
            indices = pd.Index(known_keys).get_indexer(self.row_keys)
        is_new = indices < 0
        keys = np.concatenate([known_keys, self.row_keys[is_new]])
        indices[is_new] = np.arange(len(known_keys), len(keys))
        id_keys = np.concatenate([self.state.get("id_keys", known_keys), keys[len(known_keys) :]])
        id_keys[indices] = self.id_keys
        # Release 0.3 stored each answered set as a bit mask, and no partition.
        initial_cells = np.full(len(known_keys), UNCOVERED)
        for bits in self.state.pop("sets", ()):
            answered = np.unpackbits(bits, count=len(known_keys)).view(bool)
            initial_cells = _refine_cells(initial_cells, answered)
        for scope in Scope:
            cells = self.state.get(scope.value, initial_cells)
            self.state[scope.value] = np.pad(cells, (0, len(keys) - len(cells)))
        self.state |= {"keys": keys, "id_keys": id_keys}
        inside = np.zeros(len(keys), bool)
        inside[indices] = mask
        return inside

    def _can_refine(
        self, cells: np.ndarray, inside: np.ndarray, min_id_count: int, may_split: bool
    ) -> bool:
        """Return whether each part of the cells that `inside` touches has `min_id_count` ids."""
        touched = np.isin(cells, cells[inside]) & (cells != UNCOVERED)
        if not touched.any():  # there is no earlier sum to subtract
            return True
        if not may_split and (touched != inside).any():
            return False
        affected = touched | inside
        parts = (2 * cells + inside)[affected]
        id_counts = pd.Series(self.state["id_keys"][affected]).groupby(parts).nunique()
        return bool(id_counts.min() >= min_id_count)


def compute_weight_spread(min_id_count: int, id_count: int) -> float:
    """Return the δ at which weights 1 ± δ on `id_count` ids hide as much as `min_id_count` ids."""
    return min(MAX_WEIGHT_SPREAD, math.sqrt(min_id_count / id_count))


def _refine_cells(cells: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Split each cell by `inside`. Uncovered rows outside of it stay `UNCOVERED`."""
    parts = 2 * cells + inside
    is_used = np.bincount(np.append(parts, UNCOVERED)) > 0
    return (is_used.cumsum() - 1)[parts]
