"""A client's record of the rows that one run has seen, and of those that it was trained on.

Files change after training: rows are deleted, edited, renamed and saved again. The record maps
each current row to an earlier one, and shows which rows are missing. It holds hashes only.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.requests import Selection
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client.fingerprints import (
    combine_hashes,
    disambiguate_duplicates,
    hash_features,
    hash_normalized_ids,
    hash_texts,
    is_in,
)
from fedunlearn.federation.client.row_order import RowOrderHistory
from fedunlearn.storage import migrations
from fedunlearn.storage.client_state import read_arrays, write_arrays

NEVER = -1
UNMATCHED = -1
# The name of each field's array in the state file.
STORED_NAMES = {
    "id_hashes": "id",
    "normalized_id_hashes": "spelling",
    "half_hashes": "halves",
    "labels": "label",
    "first_version": "first_version",
    "is_holdout": "holdout",
    "needs_exact_id": "exact_id",
    "reuses_forgotten_id": "late",
    "last_trained": "last_trained",
    "current_versions": "today",
    "unrecorded_until": "unrecorded_until",
}


@dataclass(kw_only=True)
class TrainingRecord:
    """One entry for each *version* of a row: an id with its features and label.

    A row is identified by the index of its first version. Time is counted in requests, and 0 is
    before the first.
    """

    id_hashes: np.ndarray
    normalized_id_hashes: np.ndarray
    half_hashes: np.ndarray  # two for each version: of the even and of the odd features
    labels: np.ndarray
    first_version: np.ndarray  # the same for all versions of one row
    is_holdout: np.ndarray
    needs_exact_id: np.ndarray  # another id has had the same normalized hash
    reuses_forgotten_id: np.ndarray  # its features first appeared after its id was forgotten
    last_trained: np.ndarray  # the time at which it was last trained on, or NEVER
    current_versions: np.ndarray  # for each row now in the files, the index of its version
    unrecorded_until: np.ndarray  # one time, up to which the run trained without a record
    row_orders: RowOrderHistory = field(default_factory=RowOrderHistory)  # of data without ids

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the record in `path`, or an empty one if there is no such file."""
        if arrays := read_arrays(path):
            migrations.upgrade_training_record(arrays)
            return cls(
                row_orders=RowOrderHistory.pop_from_arrays(arrays),
                **{name: arrays[stored_name] for name, stored_name in STORED_NAMES.items()},
            )
        hashes, integers, flags = (np.zeros(0, dtype) for dtype in (np.uint64, np.int64, bool))
        return cls(
            id_hashes=hashes,
            normalized_id_hashes=hashes,
            half_hashes=hashes.reshape(0, 2),
            labels=integers,
            first_version=integers,
            is_holdout=flags,
            needs_exact_id=flags,
            reuses_forgotten_id=flags,
            last_trained=integers,
            current_versions=integers,
            unrecorded_until=np.array([NEVER]),
        )

    def write(self, path: Path) -> None:
        """Write the record to `path`."""
        arrays = {stored_name: getattr(self, name) for name, stored_name in STORED_NAMES.items()}
        write_arrays(path, arrays | self.row_orders.to_arrays())

    @property
    def version_count(self) -> int:
        """Return the number of versions."""
        return len(self.id_hashes)

    @property
    def current_rows(self) -> np.ndarray:
        """Return the first version of each row now in the files."""
        return self.first_version[self.current_versions]

    @property
    def feature_hashes(self) -> np.ndarray:
        """Return a hash of all the features of each version."""
        return combine_hashes(*self.half_hashes.T)

    def update_versions(self, dataset: ClientDataset, spec: ModelSpec) -> None:
        """Set `current_versions` to the rows of `dataset`, and add the versions that are new."""
        id_hashes, half_hashes = hash_texts(dataset.ids), hash_features(dataset, spec)
        versions = np.full(len(dataset), UNMATCHED)
        _match_keys(
            versions,
            combine_hashes(id_hashes, *half_hashes.T, dataset.y),
            combine_hashes(self.id_hashes, *self.half_hashes.T, self.labels),
            np.arange(self.version_count),
        )
        new_indices = np.flatnonzero(versions == UNMATCHED)
        if new_count := len(new_indices):
            new_versions = self.version_count + np.arange(new_count)
            versions[new_indices] = new_versions
            normalized_hashes = hash_normalized_ids(dataset.ids[new_indices])
            earlier_rows = self._find_earlier_rows(
                normalized_hashes, half_hashes[new_indices], versions, dataset.has_ids
            )
            new_entries = {
                "id_hashes": id_hashes[new_indices],
                "normalized_id_hashes": normalized_hashes,
                "half_hashes": half_hashes[new_indices],
                "labels": dataset.y[new_indices],
                "first_version": np.where(earlier_rows == UNMATCHED, new_versions, earlier_rows),
                "is_holdout": dataset.holdout[new_indices],
                "needs_exact_id": np.zeros(new_count, bool),
                "reuses_forgotten_id": np.zeros(new_count, bool),
                "last_trained": np.full(new_count, NEVER),
            }
            for name, values in new_entries.items():
                setattr(self, name, np.concatenate([getattr(self, name), values]))
            is_first_of_id = ~pd.Series(id_hashes).duplicated().to_numpy()
            hashes_by_id = pd.Series(self.normalized_id_hashes[versions][is_first_of_id])
            ambiguous_hashes = hashes_by_id[hashes_by_id.duplicated()].to_numpy()
            self.needs_exact_id |= is_in(self.normalized_id_hashes, ambiguous_hashes)
        self.current_versions = versions

    def flag_reused_ids(self, previous_count: int, forgotten: Selection) -> None:
        """Flag the versions after the first `previous_count` with new features, a forgotten id."""
        if (forgotten.ids or forgotten.subject_ids) and 0 < previous_count < self.version_count:
            is_forgotten = self._match_ids(forgotten)[previous_count:]
            previous_hashes, new_hashes = np.split(self.feature_hashes, [previous_count])
            is_new = ~is_in(new_hashes, previous_hashes)
            self.reuses_forgotten_id[previous_count:] = is_forgotten & is_new

    def count_reused_ids(self, forgotten: Selection) -> int:
        """Count the current rows that are excluded because they appeared under a forgotten id."""
        is_reused = self.reuses_forgotten_id & (self.last_trained == NEVER)
        if not is_reused.any():
            return 0
        is_forgotten = self._match_ids(forgotten)
        return int((self.expand_to_rows(is_reused) & is_forgotten)[self.current_versions].sum())

    def _match_ids(self, selection: Selection) -> np.ndarray:
        return self.match_selection(Selection(ids=selection.ids, subject_ids=selection.subject_ids))

    def match_selection(self, selection: Selection, independent: bool = False) -> np.ndarray:
        """Return the versions that `selection` names, under any id or label that their row has had.

        With `independent`, as differential privacy needs, only the rows that `selection` names by
        id affect whether another row is selected.
        """
        if selection.everything:
            return np.ones(self.version_count, bool)
        in_class = np.isin(self.labels, selection.classes)
        is_named = np.zeros(self.version_count, bool)
        if selection.ids:
            is_named |= is_in(self.id_hashes, hash_texts(selection.ids))
        if selection.ids and not independent:
            is_similar = is_in(self.normalized_id_hashes, hash_normalized_ids(selection.ids))
            is_named |= is_similar & ~self.needs_exact_id
        if selection.subject_ids:
            is_subject = is_in(self.id_hashes, hash_texts(selection.subject_ids))
            is_named |= is_subject
            # At a client that has never had the exact id, a similar one is another person's.
            if not independent and is_subject.any():
                similar_hashes = self.normalized_id_hashes[is_subject]
                is_named |= is_in(self.normalized_id_hashes, similar_hashes) & ~self.needs_exact_id
        is_named[list(self.row_orders.resolve_references(selection.ids).values())] = True
        if not (is_named.any() or in_class.any()):
            return is_named
        is_named = self.expand_to_rows(is_named if independent else is_named | in_class)
        # An untrained copy of a named row counts as that row, unless a retained row is identical.
        hashes, is_trained = self.feature_hashes, self.expand_to_rows(self.last_trained > NEVER)
        is_copy = is_in(hashes, hashes[is_named]) & ~is_trained
        if independent:
            return is_named | is_copy | self.expand_to_rows(in_class)
        return is_named | (is_copy & ~is_in(hashes, hashes[is_trained & ~is_named]))

    def expand_to_rows(self, version_mask: np.ndarray) -> np.ndarray:
        """Return the mask of all versions of the rows that have a version in `version_mask`."""
        row_mask = np.zeros(len(version_mask), bool)
        row_mask[self.first_version[version_mask]] = True
        return row_mask[self.first_version]

    def find_missing_versions(self, since: int, with_labels: bool = True) -> np.ndarray:
        """Return the mask of the versions trained on since `since`, and then deleted or edited.

        Without `with_labels`, a new label does not count as an edit.
        """
        is_missing = self.last_trained >= since
        is_missing[self.current_versions] = False
        if not is_missing.any():
            return is_missing
        labels = self.labels if with_labels else np.zeros_like(self.labels)
        content_hashes = combine_hashes(self.first_version, self.feature_hashes, labels)
        return is_missing & ~is_in(content_hashes, content_hashes[self.current_versions])

    def _find_earlier_rows(
        self,
        normalized_id_hashes: np.ndarray,
        half_hashes: np.ndarray,
        current_versions: np.ndarray,
        has_ids: bool,
    ) -> np.ndarray:
        """Return for each new version the missing row that it continues, or UNMATCHED.

        Rows are matched by several keys, the most reliable first.
        """
        if not self.version_count:
            return np.full(len(half_hashes), UNMATCHED)
        feature_hashes = combine_hashes(*half_hashes.T)
        key_pairs = [
            (
                combine_hashes(normalized_id_hashes, feature_hashes),
                combine_hashes(self.normalized_id_hashes, self.feature_hashes),
            ),
            (feature_hashes, self.feature_hashes),
        ]
        if has_ids:
            key_pairs.append((normalized_id_hashes, self.normalized_id_hashes))
        else:  # half of the features identify a row only if no other row has the same half
            for new_keys, known_keys in zip(half_hashes.T, self.half_hashes.T, strict=True):
                pairs = pd.DataFrame({"key": known_keys, "row": self.first_version})
                keys_by_row = pairs.drop_duplicates()["key"]
                is_shared = is_in(known_keys, keys_by_row[keys_by_row.duplicated()].to_numpy())
                key_pairs.append((new_keys, np.where(is_shared, ~known_keys, known_keys)))
        earlier_rows = np.full(len(feature_hashes), UNMATCHED)
        is_known_version = current_versions < self.version_count
        known_versions = current_versions[is_known_version]
        unchanged_rows = self.first_version[known_versions]
        for new_keys, known_keys in key_pairs:
            is_free = ~is_in(self.first_version, np.concatenate([unchanged_rows, earlier_rows]))
            _match_keys(earlier_rows, new_keys, known_keys[is_free], self.first_version[is_free])
        return earlier_rows


def _match_keys(
    matches: np.ndarray, keys: np.ndarray, known_keys: np.ndarray, known_values: np.ndarray
) -> None:
    """Set each UNMATCHED entry of `matches` to the known value of its key, using each one once."""
    is_unmatched = matches == UNMATCHED
    if is_unmatched.all() and np.array_equal(keys, known_keys):
        matches[:] = known_values
    elif len(known_keys):
        known_index = pd.Index(disambiguate_duplicates(known_keys))
        indices = known_index.get_indexer(disambiguate_duplicates(keys[is_unmatched]))
        matches[is_unmatched] = np.where(indices < 0, UNMATCHED, known_values[indices])
