"""The rows and weights that a client's sums may use: minimum counts, and audited row sets."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.seeds import derive_seed
from fedunlearn.data.client_dataset import draw_uniform_by_id
from fedunlearn.federation.client import fingerprints, resampling
from fedunlearn.federation.client.differencing import (
    MAX_WEIGHT_SPREAD,
    RowSetAudit,
    Scope,
    compute_weight_spread,
)
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.numerics.tasks.base import Task

SCAN_BATCH_SIZE = 2**16
type RowSet = np.ndarray | Tensor  # a boolean mask, or row indices


@dataclass(eq=False)
class RowProtection:
    """Decides which rows a reply may be computed from, and with which weights.

    *The minimum* is `privacy.min_samples` distinct rows and `min_id_count` distinct ids. A
    privacy mechanism may install a subclass.

    Attributes:
        on_server: Whether the rows are the server's own, whose sums need no audit.
        variant: If positive, training draws secret batches, which differ for each value.
    """

    partition: RowPartition
    on_server: bool = False
    variant: int = 0

    @property
    def min_sample_count(self) -> int:
        """Return `privacy.min_samples`."""
        return self.partition.policy.privacy.min_samples

    @property
    def min_scored_count(self) -> int:
        """Return `privacy.min_scored`."""
        return self.partition.policy.privacy.min_scored

    @cached_property
    def min_id_count(self) -> int:
        """Return the number of distinct ids behind any per-parameter sum: `privacy.min_samples`.

        A client that retains fewer ids than that needs all of them, and `privacy.min_scored`.
        """
        retained_id_count = self.count_ids(self.partition.retained_mask)
        return min(self.min_sample_count, max(retained_id_count, self.min_scored_count))

    @cached_property
    def id_keys(self) -> np.ndarray:
        """Return a hash of each row's id. In data without ids, each row counts as one id."""
        hashes = self.partition.original_id_hashes
        if self.partition.dataset.has_ids:
            return hashes
        return fingerprints.disambiguate_duplicates(hashes)

    @cached_property
    def id_indices(self) -> np.ndarray:
        """Return a number from 0 for each row, which the rows of one id share."""
        return pd.factorize(self.id_keys)[0]

    def count_ids(self, rows: RowSet) -> int:
        """Count the distinct ids of `rows`."""
        return int(np.count_nonzero(np.bincount(self.id_indices[np.asarray(rows)])))

    def meets_minimum(self, rows: RowSet) -> bool:
        """Return whether `rows` have the minimum numbers of distinct rows and ids."""
        mask = self._to_mask(rows)
        has_enough_rows = bool(np.count_nonzero(mask) >= self.min_sample_count)
        return has_enough_rows and self.count_ids(mask) >= self.min_id_count

    def require_minimum(self, rows: RowSet, sum_count: int = 1) -> None:
        """Raise QueryDeclinedError unless `rows` suffice for `sum_count` disjoint sums."""
        mask = self._to_mask(rows)
        self.partition.policy.require_min_samples(int(np.count_nonzero(mask)), sum_count)
        if self.count_ids(mask) < self.min_id_count:
            raise QueryDeclinedError(
                f"Its rows have fewer than {self.min_id_count} distinct ids, the minimum that"
                " follows from privacy.min_samples and privacy.min_scored.",
                code="below-min-ids",
            )

    def count_min_rows(self, indices: Tensor) -> int:
        """Return how many entries of `indices` meet the minimum, whichever of them are chosen."""

        def count_entries(groups: np.ndarray, group_count: int) -> int:
            return int(np.sort(np.bincount(groups))[::-1][: group_count - 1].sum()) + 1

        count_for_rows = count_entries(indices.numpy(), self.min_sample_count)
        count_for_ids = count_entries(self.id_indices[indices.numpy()], self.min_id_count)
        return min(len(indices), max(count_for_rows, count_for_ids))

    def pad_forget_indices(
        self, forget: Tensor, *, pad_empty: bool = False
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return forget and retained rows that meet the minimum, or None for a part that cannot.

        A small `forget` is padded with the rows of retained ids, which are relearned afterwards.
        The ids are the same each time: two different paddings would reveal their common rows.
        An empty `forget` is padded only with `pad_empty`.
        """
        partition = self.partition
        retained = partition.retained_indices
        if (len(forget) or pad_empty) and not self.meets_minimum(forget):
            retained_ids = partition.dataset.ids[retained.numpy()]
            draws = draw_uniform_by_id(retained_ids, partition.query_context.seed, "padding")
            ordered = torch.cat([forget, retained[np.argsort(draws, kind="stable")]])
            id_ranks = pd.factorize(self.id_indices[ordered.numpy()])[0]
            if self.meets_minimum(ordered):
                last_rank = max(self.min_id_count - 1, id_ranks[: self.min_sample_count].max())
                is_padded = torch.from_numpy(id_ranks <= last_rank)
                forget, retained = ordered[is_padded], ordered[~is_padded]
        return (
            forget if self.meets_minimum(forget) else None,
            retained if self.meets_minimum(retained) else None,
        )

    def subsample_indices(self, indices: Tensor, fraction: float) -> Tensor:
        """Return a random `fraction` of `indices`, or all if either part could miss the minimum."""
        min_row_count = self.count_min_rows(indices)
        row_count = max(round(fraction * len(indices)), 2 * self.min_sample_count, min_row_count)
        if len(indices) - row_count < min_row_count:
            return indices
        return indices[torch.randperm(len(indices))[:row_count]]

    def cap_class_weights(self, task: Task) -> Task:
        """Return `task` with class weights under which no single row dominates an update."""
        labels = self.partition.dataset.y[self.partition.retained_mask]
        return task.cap_class_weights(labels, self.min_scored_count)

    @cached_property
    def audit(self) -> RowSetAudit:
        """Return the audit of this client's sums. In a simulation, its secret is seeded."""
        partition = self.partition
        row_keys = original_keys = fingerprints.disambiguate_duplicates(
            partition.original_id_hashes
        )
        if (record := partition.record) is not None:  # an edited row counts as a new row
            content = fingerprints.combine_hashes(record.feature_hashes, record.labels)
            current, original = content[record.current_versions], content[record.current_rows]
            edited_keys = fingerprints.combine_hashes(row_keys, current)
            row_keys = np.where(current == original, row_keys, edited_keys)
        secret = None
        if partition.policy.simulated:
            seed = partition.query_context.seed
            secret = derive_seed(seed, "client secret", partition.name).to_bytes(8)
        path = partition.policy.get_audit_path(partition.name)
        return RowSetAudit(path, row_keys, self.id_keys, secret, original_keys)

    def derive_query_seed(self, seed: int) -> int:
        """Return the seed of a query's batches, which under a `variant` is secret."""
        if not self.variant:
            return derive_seed(seed, self.partition.name)
        key = self.audit.derive_key(self.partition.retained_mask, "batches", self.variant)
        return derive_seed(seed, key)

    def get_row_weights(self, rows: RowSet) -> np.ndarray:
        """Return each row's weight in a sum over `rows`: 1, or a secret 1 ± δ, and 0 for others.

        All weights are 0 if `rows` are below the minimum.
        """
        mask = self._to_mask(rows)
        weights = np.zeros(len(mask))
        if self.meets_minimum(mask):
            spread, key = self.register_sum(mask), self.audit.derive_key(mask, "weights")
            weights[mask] = resampling.draw_weights(self.id_keys[mask], key, spread)
        return weights

    def resample_indices(
        self, indices: Tensor, seed: int | None = None, *, keep_all: bool = False
    ) -> Tensor:
        """Return `indices` if they may be summed exactly, or else with rows dropped and repeated.

        Args:
            indices: Distinct row indices. The result keeps their order.
            seed: That of a round of training, so that each round drops other rows. Under a
                `variant`, a round is resampled in any case.
            keep_all: Whether to drop no row. That also applies where the minimum requires all.
        """
        self.require_minimum(indices)
        mask, id_keys = self._to_mask(indices), self.id_keys[indices.numpy()]
        draws: list[tuple[float, tuple[object, ...]]] = []
        if spread := self.register_sum(mask):
            draws.append((spread, ("weights",)))
        if seed is not None and self.variant:
            draws.append((MAX_WEIGHT_SPREAD, ("round", seed, self.variant)))
        if not draws:
            return indices
        multiplicities = np.ones(len(indices), np.int64)
        for spread, labels in draws:
            key = self.audit.derive_key(mask, *labels)
            draw_key = self.audit.derive_key(mask, *labels, "draw", seed)
            factors = resampling.draw_multiplicities(id_keys, key, spread, draw_key)
            if keep_all or not self.meets_minimum(indices.numpy()[multiplicities * factors > 0]):
                key = self.audit.derive_key(mask, *labels, "repetitions")
                factors = resampling.draw_repetitions(id_keys, key, self.min_sample_count)
            multiplicities = multiplicities * factors
        return indices.repeat_interleave(torch.from_numpy(multiplicities))

    def select_scored_rows(self, mask: np.ndarray, *, always_drop: bool = False) -> np.ndarray:
        """Return the rows of `mask` whose scores may be summed, which may be none.

        If the audit allows no exact sum, `privacy.min_scored` secretly chosen ids are dropped.
        """
        min_id_count, id_count = self.min_scored_count, self.count_ids(mask)
        if id_count < min_id_count:
            return np.zeros_like(mask)
        if self.on_server or not (
            always_drop or self.audit.register_set(mask, Scope.SCORES, min_id_count)
        ):
            return mask
        selected, kept_id_count = np.zeros_like(mask), id_count - min_id_count
        if kept_id_count >= min_id_count:
            key = self.audit.derive_key(mask, "scores")
            selected[mask] = resampling.select_ids(self.id_keys[mask], key, kept_id_count)
        return selected

    def draw_score_weights(self, mask: np.ndarray) -> np.ndarray:
        """Return secret weights 1 ± δ for a sum of the losses of `mask`, and 0 for other rows.

        The sum is never exact, so it is not registered, and restricts no later set of rows. All
        weights are 0 below `privacy.min_scored` ids.
        """
        weights = np.zeros(len(mask))
        if (id_count := self.count_ids(mask)) >= self.min_scored_count:
            spread = compute_weight_spread(self.min_scored_count, id_count)
            key = self.audit.derive_key(mask, "score weights")
            weights[mask] = resampling.draw_weights(self.id_keys[mask], key, spread)
        return weights

    def can_score(self, mask: np.ndarray) -> bool:
        """Return whether `select_scored_rows` would select any rows, and register no set."""
        min_id_count, id_count = self.min_scored_count, self.count_ids(mask)
        return id_count >= 2 * min_id_count or (
            id_count >= min_id_count and self.audit.is_exact(mask, Scope.SCORES, min_id_count)
        )

    def register_sum(self, mask: np.ndarray) -> float:
        """Register a sum over `mask` with the audit, and return the spread of its row weights."""
        if self.on_server:
            return 0.0
        return self.audit.register_set(
            mask, Scope.SUMS, self.min_sample_count, self._count_sparsest_ids
        )

    def _count_sparsest_ids(self) -> int | None:
        """Count the retained ids with a value in the sparsest incomplete column or target."""
        dataset, retained = self.partition.dataset, self.partition.retained_indices
        if not len(retained):
            return None
        targets = dataset.targets
        matrices = [dataset.x] if dataset.columns else []
        if isinstance(targets, np.ndarray) and targets.ndim == 2 and targets.dtype.kind == "f":
            matrices.append(targets)
        batches, id_counts = retained.split(SCAN_BATCH_SIZE), []
        for matrix in matrices:
            observed = np.concatenate([~np.isnan(matrix[batch.numpy()]) for batch in batches])
            sparse_columns = observed[:, observed.any(0) & ~observed.all(0)].T
            id_counts += [self.count_ids(retained.numpy()[mask]) for mask in sparse_columns]
        return min(id_counts, default=None)

    def _to_mask(self, rows: RowSet) -> np.ndarray:
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            return rows
        mask = np.zeros(len(self.partition.dataset), bool)
        mask[np.asarray(rows)] = True
        return mask
