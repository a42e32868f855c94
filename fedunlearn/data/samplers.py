"""Determine which samples a DataLoader draws, and how often."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from fedunlearn.core.errors import InputError

INDEX_SEQUENCE = list | tuple | range | np.ndarray | Tensor


def unwrap_loader(source: Any, source_name: str) -> tuple[Any, np.ndarray | None]:
    """Return the samples that a DataLoader draws, in its data set's order, and their weights.

    The weights have mean 1, and are None if they are all equal. A data set is returned as it is.
    """
    if not isinstance(source, data.DataLoader):
        return source, None
    dataset: Any = source.dataset
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        return dataset, None
    sampler = source.sampler if source.batch_sampler is None else source.batch_sampler
    weights = _compute_sampler_weights(sampler, source_name)
    if not weights.any() or len(weights) > len(dataset):
        raise InputError(
            f"{source_name}: its sampler draws no rows, or rows that its data set lacks.",
            code="invalid-sampler-indices",
        )
    indices = np.flatnonzero(weights)
    subset = dataset if len(indices) == len(dataset) else data.Subset(dataset, indices.tolist())
    weights = weights[indices]
    return subset, weights / weights.mean() if np.ptp(weights) else None


def _compute_sampler_weights(sampler: Any, source_name: str) -> np.ndarray:
    """Return the relative frequency with which `sampler` draws each index, up to the last one."""

    def iterates_like(sampler_class: Any) -> bool:  # a subclass may override it
        return getattr(type(sampler), "__iter__", None) is sampler_class.__iter__

    if iterates_like(data.BatchSampler):
        return _compute_sampler_weights(sampler.sampler, source_name)
    if iterates_like(data.SequentialSampler) or iterates_like(data.RandomSampler):
        return np.ones(len(sampler.data_source))
    if iterates_like(data.WeightedRandomSampler):
        weights = sampler.weights.numpy(force=True)
        if sampler.replacement:
            return weights
        if sampler.num_samples == np.count_nonzero(weights):  # each row once, in some order
            return np.sign(weights)
    if iterates_like(data.SubsetRandomSampler):
        return _count_indices(sampler.indices, source_name)
    # After `set_epoch`, a shuffling one has had other rows in each epoch.
    if iterates_like(data.DistributedSampler) and not (sampler.shuffle and sampler.epoch):
        return _count_indices(list(sampler), source_name)
    if isinstance(sampler, INDEX_SEQUENCE):
        return _count_indices(sampler, source_name)
    raise InputError(
        f"{source_name}: cannot determine which rows are drawn, and how often, by the sampler"
        f" {type(sampler).__name__}. Pass a Subset of the client's rows, with a"
        " WeightedRandomSampler(replacement=True) if some are to be drawn more often.",
        code="unsupported-sampler",
    )


def _count_indices(indices: Any, source_name: str) -> np.ndarray:
    """Count the occurrences of each index in a list of indices or of batches."""
    flat_indices = np.hstack(list(indices)) if len(indices) else np.zeros(0, int)
    if flat_indices.dtype.kind not in "iu" or (flat_indices < 0).any():
        raise InputError(
            f"{source_name}: its sampler must give row numbers, from 0.",
            code="invalid-sampler-indices",
        )
    return np.bincount(flat_indices.astype(np.int64))
