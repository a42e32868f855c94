"""A client's weighted sums of classes, columns and targets. No rare category is included."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import pandas as pd

from fedunlearn.data.client_dataset import CATEGORY
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import ClientMetadata, ColumnSums, ColumnTotals
from fedunlearn.numerics.tasks.registry import get_task_class

MAX_CATEGORIES = 200  # of one column: the most frequent
MAX_SCALED_TARGETS = 1024
READ_BATCH_SIZE = 2**16
MAX_BLOCK_VALUES = 2**26  # of a table, in memory at a time


def compute_dataset_statistics(site: Site) -> ClientMetadata:
    """Return the fields of the metadata that are sums, which secure aggregation masks."""
    retained_weights = site.protection.get_row_weights(site.partition.retained_mask)
    forget_weights = site.protection.get_row_weights(site.partition.forget_mask)
    return ClientMetadata(
        columns=compute_column_sums(site, retained_weights),
        retained_by_class=_count_by_class(site, retained_weights),
        forget_by_class=_count_by_class(site, forget_weights),
        target_sums=compute_target_sums(site, retained_weights),
    )


def compute_column_sums(site: Site, weights: np.ndarray) -> dict[str, ColumnSums] | None:
    """Sum each column of a table over the rows with positive `weights`."""
    if (kinds := site.dataset.columns) is None:
        return None
    sums = {name: ColumnSums(kind=kind) for name, kind in kinds.items()}
    sample_indices = weights.nonzero()[0]
    if not len(sample_indices):
        return sums
    for column, values in zip(sums.values(), _read_columns(site, sample_indices), strict=True):
        is_observed = ~np.isnan(values)
        column.has_missing_values = not is_observed.all()
        values, observed_indices = values[is_observed], sample_indices[is_observed]
        if column.kind == CATEGORY:
            column.categories = _count_categories(site, values, observed_indices, weights)
        elif site.protection.meets_minimum(observed_indices):
            column.count, column.mean, variance = _compute_moments(
                values, weights[observed_indices]
            )
            column.squares = column.count * variance
    return sums


def compute_target_sums(site: Site, weights: np.ndarray) -> list[ColumnTotals]:
    """Sum each target, if the task standardizes them.

    Exact fractions preserve a small variance around a large mean.
    """
    task_class, targets = get_task_class(site.query_context.task.name), site.dataset.targets
    if not (task_class.scales_targets and isinstance(targets, np.ndarray)):
        return []
    targets, sums = targets.reshape(len(weights), -1), []
    if targets.shape[1] > MAX_SCALED_TARGETS:
        return []
    for values in targets.T:
        is_observed = (weights > 0) & ~np.isnan(values)
        count, mean, variance = 0, 0.0, 0.0
        if site.protection.meets_minimum(is_observed):
            count, mean, variance = _compute_moments(values[is_observed], weights[is_observed])
        total, squares = count * Fraction(mean), count * (Fraction(variance) + Fraction(mean) ** 2)
        sums.append(
            ColumnTotals(count=count, total=total, squares=squares, clients_with_missing_values=0)
        )
    return sums


def _count_by_class(site: Site, weights: np.ndarray) -> list[int]:
    """Sum `weights` for each class or label. One that has any rows rounds to at least 1."""
    task_class = get_task_class(site.query_context.task.name)
    counts = task_class.sum_weights_by_class(site.dataset.y, site.dataset.targets, weights)
    return np.maximum(counts.round(), counts > 0).astype(int).tolist()


def _read_columns(site: Site, sample_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each column's values at `sample_indices` in bounded memory, for a table on disk."""
    table, block_width = site.dataset.x, max(1, MAX_BLOCK_VALUES // len(sample_indices))
    batches = np.array_split(sample_indices, len(sample_indices) // READ_BATCH_SIZE + 1)
    for start in range(0, table.shape[1], block_width):
        columns = slice(start, start + block_width)
        yield from np.concatenate([table[batch][:, columns].copy() for batch in batches]).T


def _compute_moments(values: np.ndarray, weights: np.ndarray) -> tuple[int, float, float]:
    """Return the rounded sum of `weights`, and the weighted mean and variance of `values`."""
    values = values.astype(np.float64)
    mean = float(np.average(values, weights=weights))
    return round(weights.sum()), mean, float(np.average((values - mean) ** 2, weights=weights))


def _count_categories(
    site: Site, codes: np.ndarray, sample_indices: np.ndarray, weights: np.ndarray
) -> dict[int, int]:
    """Return the weighted row count of each category that `privacy.min_scored` ids have."""
    id_indices = site.protection.id_indices[sample_indices]
    groups = pd.DataFrame({"id": id_indices, "weight": weights[sample_indices]}).groupby(codes)
    counts = groups["weight"].sum()[groups["id"].nunique() >= site.protection.min_scored_count]
    return {
        int(code): max(1, round(count)) for code, count in counts.nlargest(MAX_CATEGORIES).items()
    }
