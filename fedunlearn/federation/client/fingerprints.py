"""64-bit hashes by which a client recognizes its rows. They never leave the client."""

from collections.abc import Sequence
from hashlib import shake_256

import numpy as np
import pandas as pd

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.inputs import LazyArray
from fedunlearn.data.sequences import NextTokenTargets
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.packing import get_packed_widths, get_spec_fields
from fedunlearn.numerics.tasks.base import IGNORED

MAX_BLOCK_VALUES = 2**22
NAN_SENTINEL = -3e38  # replaces NaN, which has many bit patterns


def hash_texts(texts: np.ndarray | Sequence[str]) -> np.ndarray:
    """Return a hash of each of `texts`."""
    array = np.ascontiguousarray(texts, str)
    return _hash_words(array.view(np.uint32).reshape(len(array), array.itemsize // 4))


def hash_normalized_ids(ids: np.ndarray | Sequence[str]) -> np.ndarray:
    """Return hashes that are equal for ids which spreadsheets confuse: `007`, `7` and `7.0`."""
    texts = np.asarray(ids, str)
    if not len(texts):
        return hash_texts(texts)
    for suffix in (".0", ",0"):
        prefixes = np.strings.rpartition(texts, suffix)[0]
        texts = np.where(np.strings.endswith(texts, suffix), prefixes, texts)
    return hash_texts(np.strings.lstrip(np.strings.lower(texts), "0"))


def hash_features(dataset: ClientDataset, spec: ModelSpec) -> np.ndarray:
    """Return two hashes for each row, of its even and its odd features.

    An edit to one cell thus leaves one hash intact. A sequence is split by time steps. Targets
    other than a class are part of the second hash.
    """
    if isinstance(dataset.x, LazyArray) and not dataset.x.deterministic:
        return np.stack([hash_normalized_ids(dataset.ids)] * 2, 1)
    is_encoded = [encoding.get_encoded_width([column]) > 0 for column in spec.columns or ()]
    used_columns = is_encoded or slice(None)
    step_width = max(1, get_packed_widths(get_spec_fields(spec))[1])
    block_count = min(len(dataset), int(np.prod(dataset.x.shape)) // MAX_BLOCK_VALUES + 1)
    half_hashes = []
    for block in np.array_split(np.arange(len(dataset)), block_count):
        x = dataset.x[block].reshape(len(block), -1)[:, used_columns].astype(np.float32)
        # Adding zero turns -0 into 0.
        words = (np.nan_to_num(x, nan=NAN_SENTINEL) + np.float32(0)).view(np.uint32)
        is_odd = np.arange(words.shape[1]) // step_width % 2 == 1
        even_hashes, odd_hashes = _hash_words(words[:, ~is_odd]), _hash_words(words[:, is_odd])
        if dataset.targets is not None and not isinstance(dataset.targets, NextTokenTargets):
            targets = dataset.targets[block].reshape(len(block), -1).astype(np.float32)
            targets[np.isnan(targets)] = NAN_SENTINEL
            targets[targets == IGNORED] = 0  # padding, whose length differs between blocks
            odd_hashes = combine_hashes(odd_hashes, _hash_words(targets.view(np.uint32)))
        half_hashes.append(np.stack([even_hashes, odd_hashes], 1))
    return np.concatenate(half_hashes)


def combine_hashes(*arrays: np.ndarray) -> np.ndarray:
    """Return one hash for each position of several integer `arrays`."""
    return _hash_words(np.stack([array.astype(np.uint64) for array in arrays], 1).view(np.uint32))


def disambiguate_duplicates(keys: np.ndarray) -> np.ndarray:
    """Return hashes of `keys` that differ between the first, second and later uses of a key."""
    sorted_keys, occurrences = np.sort(keys), np.zeros(len(keys), np.int64)
    if (sorted_keys[1:] == sorted_keys[:-1]).any():
        positions = np.arange(len(keys))
        # Sorting integers that hold a key's code and its index is faster than a stable argsort.
        codes, order = np.divmod(np.sort(pd.factorize(keys)[0] * len(keys) + positions), len(keys))
        is_first = np.diff(codes, prepend=-1) > 0
        occurrences[order] = positions - positions[is_first][codes]
    return combine_hashes(keys, occurrences)


def is_in(hashes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Compute `np.isin` with a hash table, which is several times faster on hashes."""
    return pd.Series(hashes).isin(candidates).to_numpy()


def _hash_words(words: np.ndarray) -> np.ndarray:
    """Return a multilinear hash of each row of 32-bit `words`. Trailing zeros change nothing."""
    factors = np.frombuffer(shake_256(b"fedunlearn").digest(8 * words.shape[1]), "<u8")
    return np.einsum("ij,j->i", words, factors, dtype=np.uint64)
