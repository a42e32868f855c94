"""Read an app's data sets, and recognize their items in the app's own loaders."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedunlearn.core.config.fields import define_record
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.data import sources
from fedunlearn.data.client_dataset import ClientDataset, SourceDataset, compute_digest
from fedunlearn.data.datasets import DatasetInputs, read_dataset
from fedunlearn.data.samplers import unwrap_loader
from fedunlearn.federation.client.fingerprints import combine_hashes, hash_texts

SOURCE_NAME = "Its data"
RANDOM_ITEMS_CODES = ("random-items-need-ids", "random-targets")
ITEMS_PER_CHUNK = 256


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and PyTorch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@define_record
class ItemIdentity:
    """How the items of a data set are recognized.

    Attributes:
        mode: `content` uses an item's id, or else its values. `seeded` does so under a fixed seed,
            which makes a random augmentation repeatable. `position` uses the index and the label,
            for an augmentation that has a generator of its own.
        salt: A digest of all labels. It hides the label in an id of mode `position`.
    """

    mode: Literal["content", "seeded", "position"] = "content"
    salt: str = ""


@dataclass(frozen=True)
class IdentifiedItems:
    """A view of `dataset` whose items have the same ids each time that they are read."""

    dataset: Any
    identity: ItemIdentity
    config: DataConfig

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if self.identity.mode == "content":
            return self.dataset[index]
        if self.identity.mode == "position":
            item = DatasetInputs(SOURCE_NAME, [self.dataset], self.config).get_item(index)
            parts = self.identity.salt, len(self), index, item.label
            return item.x, item.label, compute_digest(map(np.asarray, parts))
        with preserve_random_state():
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            return self.dataset[index]


@dataclass(frozen=True)
class AppRows:
    """A node's rows, each with the signature by which `compute_item_signatures` finds it again."""

    dataset: ClientDataset
    signatures: np.ndarray
    identity: ItemIdentity


def read_app_rows(data: Any, config: DataConfig, cache_bytes: int) -> AppRows:
    """Read a node's training data, or the pair of that and its validation data."""
    data = (data,) if isinstance(data, TensorDataset) else data  # by item, as a loader reads it
    try:
        source = sources.read_data_source(data, config, SOURCE_NAME, cache_bytes)
        identity = ItemIdentity()
    except InputError as error:
        if error.code not in RANDOM_ITEMS_CODES:
            raise
        source, identity = _read_random_items(data, config, cache_bytes)
    # The app trains on all its training rows, so none of them can be held out.
    return AppRows(source.split_holdout(0, 0), _compute_signatures(source), identity)


def compute_item_signatures(
    dataset: Any, indices: np.ndarray, identity: ItemIdentity, config: DataConfig
) -> np.ndarray:
    """Return the signatures of the items at `indices`, or zeros if they have an unknown format."""
    view, signatures = IdentifiedItems(dataset, identity, config), []
    try:
        for chunk in batched(indices.tolist(), ITEMS_PER_CHUNK, strict=False):
            items = [view[index] for index in chunk]
            source = read_dataset(SOURCE_NAME, [items], config, sources.CACHE_BYTES)
            signatures.append(_compute_signatures(source))
    except InputError:
        return np.zeros(len(indices), np.uint64)
    return np.concatenate(signatures)


def _compute_signatures(source: SourceDataset) -> np.ndarray:
    """Hash each row's id and label. The rows of one id may differ in their class."""
    labels = source.y.astype(str) if source.labels is None else np.array(source.labels)[source.y]
    return combine_hashes(hash_texts(source.ids), hash_texts(labels))


def _read_random_items(
    data: Any, config: DataConfig, cache_bytes: int
) -> tuple[SourceDataset, ItemIdentity]:
    """Read items that a random augmentation changes, in the first mode that recognizes them."""
    loaders = data if isinstance(data, tuple) else (data,)
    parts, weights = zip(*(unwrap_loader(loader, SOURCE_NAME) for loader in loaders), strict=True)

    def read_items(identity: ItemIdentity) -> SourceDataset:
        views = [IdentifiedItems(part, identity, config) for part in parts]
        return read_dataset(SOURCE_NAME, views, config, cache_bytes)

    try:
        source = read_items(identity := ItemIdentity(mode="seeded"))
    except InputError as error:
        if error.code != "random-items-need-ids":
            raise
        items = DatasetInputs(SOURCE_NAME, list(parts), config)
        salt = compute_digest(np.asarray(items.get_item(i).label) for i in range(len(items)))
        identity = ItemIdentity(mode="position", salt=salt)
        source = replace(read_items(identity), has_ids=False)
    if weights[0] is not None:
        padding = 0, len(source.y) - len(weights[0])
        source = replace(source, sampling_weights=np.pad(weights[0], padding, constant_values=1))
    return source, identity
