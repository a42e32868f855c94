"""Recognize the rows of inherited requests, from the training records of the earlier runs."""

from dataclasses import dataclass

import numpy as np

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.names import strip_final_period
from fedunlearn.core.requests import Selection, parse_row_reference
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client.fingerprints import hash_normalized_ids, hash_texts, is_in
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.client.training_record import TrainingRecord
from fedunlearn.messages import QueryContext

MIN_RECOGNIZED_FRACTION = 0.5


@dataclass(frozen=True)
class InheritedRows:
    """One client's rows, with the runs that the current one has inherited requests from."""

    dataset: ClientDataset
    query_context: QueryContext
    policy: ClientPolicy

    def match_forgotten(self, record: TrainingRecord | None) -> np.ndarray:
        """Return the rows that an earlier run knew under a forgotten id, even if since renamed.

        `record` is that of the current run, once it exists.
        """
        is_private = self.query_context.budget is not None
        if record is None:
            id_hashes = hash_texts(self.dataset.ids)
            normalized_hashes = hash_normalized_ids(self.dataset.ids)
        else:
            id_hashes, normalized_hashes = record.id_hashes, record.normalized_id_hashes
        is_matched = np.zeros(len(id_hashes), bool)
        for key, earlier in self._read_records().items():
            is_named = earlier.match_selection(self._select_ids(key), independent=is_private)
            is_matched |= is_in(id_hashes, earlier.id_hashes[is_named])
            if is_private or not is_named.any():
                continue
            similar_hashes = earlier.normalized_id_hashes[is_named & ~earlier.needs_exact_id]
            is_matched |= is_in(normalized_hashes, similar_hashes)
            if record is not None:  # a new id on features that only a named row had
                features = earlier.feature_hashes
                is_copy = is_in(record.feature_hashes, features[is_named])
                is_matched |= is_copy & ~is_in(record.feature_hashes, features[~is_named])
        if record is None:
            return is_matched
        return record.expand_to_rows(is_matched)[record.current_versions]

    def require_recognizable(self) -> None:
        """Decline if forgotten rows are known by digests, and this run computes other digests."""
        forgotten_ids = self.query_context.forgotten.ids
        if self.dataset.has_ids or not (forgotten_ids and self.query_context.inherited_record_keys):
            return
        id_hashes = hash_texts(self.dataset.ids)
        earlier_hashes = [
            earlier.id_hashes[earlier.current_versions] for earlier in self._read_records().values()
        ] or [hash_texts(forgotten_ids)]
        for hashes in earlier_hashes:
            min_count = MIN_RECOGNIZED_FRACTION * min(len(hashes), len(id_hashes))
            if is_in(hashes, id_hashes).sum() >= min_count:
                return
        raise QueryDeclinedError(
            "Its rows have no ids, and most differ from those that the run in inherit_requests last"
            " saw. So forgotten rows could be among them unrecognised. Use that run's columns and"
            " label. If the file has changed, first run audit on that run.",
            code="rows-unrecognizable",
        )

    def _read_records(self) -> dict[str, TrainingRecord]:
        paths = {
            key: self.policy.get_record_path(key)
            for key in self.query_context.inherited_record_keys
        }
        return {key: TrainingRecord.read(path) for key, path in paths.items() if path.exists()}

    def _select_ids(self, record_key: str) -> Selection:
        """Return the forgotten ids, with only those row references that `record_key` resolves."""
        forgotten = self.query_context.forgotten
        ids = forgotten.ids
        if not self.dataset.has_ids:
            ids = [
                name.removesuffix(f"@{record_key}") for name in ids if not parse_row_reference(name)
            ]
        return Selection(ids=ids, subject_ids=forgotten.subject_ids)


def match_labels(dataset: ClientDataset, labels: list[str]) -> np.ndarray:
    """Return the rows of `dataset`, which is not aligned to a model, that have one of `labels`."""
    if dataset.labels is None:
        return np.isin(dataset.y, [int(label) for label in labels if label.isdecimal()])
    names = set(map(strip_final_period, labels))
    indices = [i for i, label in enumerate(dataset.labels) if strip_final_period(label) in names]
    return np.isin(dataset.y, indices)
