"""A client's rows, partitioned by the requests into retained, held-out and forget rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.requests import Selection
from fedunlearn.core.seeds import derive_seed
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.targets import decode_targets
from fedunlearn.federation.client import fingerprints
from fedunlearn.federation.client.inherited_rows import InheritedRows, match_labels
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.client.training_record import TrainingRecord
from fedunlearn.messages import QueryContext
from fedunlearn.numerics.training import watermarks


class RowPartition:
    """The groups of one client's rows under one query context.

    A `*_mask` is a boolean array with an entry for each row. `*_indices` are a tensor of rows.

    Attributes:
        source_dataset: The rows with the client's own labels and columns.
        dataset: The same rows, aligned to the classes and columns of the run's model.
    """

    def __init__(
        self, name: str, dataset: ClientDataset, query_context: QueryContext, policy: ClientPolicy
    ) -> None:
        self.name = name
        self.query_context = query_context
        self.policy = policy
        self.source_dataset = decode_targets(dataset, query_context.task.name)
        self.dataset = self.source_dataset
        if query_context.model:
            self.dataset = self.source_dataset.align_to_spec(query_context.model)

    @cached_property
    def record(self) -> TrainingRecord | None:
        """Return the training record as of the last metadata query, or None before the run."""
        if self.query_context.record is None:
            return None
        record = TrainingRecord.read(self.policy.get_record_path(self.query_context.record.key))
        id_hashes = fingerprints.hash_texts(self.dataset.ids)
        if not np.array_equal(record.id_hashes[record.current_versions], id_hashes):
            raise QueryDeclinedError(
                "Its data has changed during the command. Run the command again.",
                code="data-changed-during-command",
            )
        return record

    def match_selection(self, selection: Selection) -> np.ndarray:
        """Return the mask of the rows that `selection` names, by a current or an earlier id."""
        if self.record is None:
            return self.dataset.match_selection(selection)
        is_private = self.query_context.budget is not None
        versions = self.record.match_selection(selection, independent=is_private)
        return versions[self.record.current_versions]

    @cached_property
    def holdout_mask(self) -> np.ndarray:
        """Return the rows not to train on. A row that was drawn by its id survives a rename."""
        if self.record is None or self.dataset.has_explicit_holdout:
            return self.dataset.holdout
        return self.record.is_holdout[self.record.current_rows]

    @cached_property
    def trained_mask(self) -> np.ndarray:
        """Return the rows that the model was trained on or, before the run, will be."""
        if self.record is None or self.query_context.record is None:
            return ~self.holdout_mask
        versions = self.record.last_trained >= self.query_context.record.retrained_at
        return self.record.expand_to_rows(versions)[self.record.current_versions]

    @cached_property
    def forgotten_mask(self) -> np.ndarray:
        """Return the rows that a committed or inherited request names."""
        forgotten = self.query_context.forgotten
        mask = self.match_selection(forgotten)
        if self.query_context.inherited_record_keys and (forgotten.ids or forgotten.subject_ids):
            mask = mask | self.inherited_rows.match_forgotten(self.record)
        return mask

    @property
    def inherited_rows(self) -> InheritedRows:
        """Return the view of these rows from the runs that this one has inherited requests from."""
        return InheritedRows(self.dataset, self.query_context, self.policy)

    @cached_property
    def present_mask(self) -> np.ndarray:
        """Return the rows that have a known label, and that no committed request names."""
        mask = ~self.forgotten_mask & (self.dataset.y >= 0)
        if labels := self.query_context.excluded_labels:
            mask &= ~match_labels(self.source_dataset, labels)
        return mask

    @cached_property
    def requested_mask(self) -> np.ndarray:
        """Return the rows that the current request names."""
        return self.present_mask & self.match_selection(self.query_context.forget)

    @cached_property
    def forget_mask(self) -> np.ndarray:
        """Return the requested rows that the model was trained on."""
        return self.requested_mask & self.trained_mask

    @cached_property
    def unrequested_mask(self) -> np.ndarray:
        """Return the rows that no committed, current or pending request names."""
        pending = self.query_context.pending
        if not self.dataset.has_ids:
            resolved_ids = self.dataset.resolve_ids(pending.ids)
            pending = replace(pending, ids=[resolved_ids.get(name, name) for name in pending.ids])
        return self.present_mask & ~self.requested_mask & ~self.match_selection(pending)

    @cached_property
    def unseen_mask(self) -> np.ndarray:
        """Return the held-out rows that were never trained on, including requested ones."""
        return self.present_mask & self.holdout_mask & ~self.trained_mask

    @cached_property
    def retained_holdout_mask(self) -> np.ndarray:
        """Return the unseen rows that no request names."""
        return self.unseen_mask & self.unrequested_mask

    @cached_property
    def retained_mask(self) -> np.ndarray:
        """Return the training rows that no request names."""
        return self.unrequested_mask & ~self.holdout_mask

    @cached_property
    def retained_indices(self) -> Tensor:
        """Return the indices of `retained_mask`."""
        return to_indices(self.retained_mask)

    @cached_property
    def forget_indices(self) -> Tensor:
        """Return the indices of `forget_mask`."""
        return to_indices(self.forget_mask)

    def select_forget_indices(self, of_classes: bool) -> Tensor:
        """Return the forget rows of the requested classes if `of_classes`, or else the others."""
        labels = self.dataset.y[self.forget_indices.numpy()]
        in_class = np.isin(labels, self.query_context.forget.classes)
        return self.forget_indices[torch.from_numpy(in_class == of_classes)]

    @cached_property
    def original_id_hashes(self) -> np.ndarray:
        """Return the hash of the id that each row had when the run first saw it."""
        if self.record is None:
            return fingerprints.hash_texts(self.dataset.ids)
        return self.record.id_hashes[self.record.current_rows]

    @cached_property
    def watermark_keys(self) -> Tensor:
        """Return each row's watermark key, which no change to the client's files alters."""
        hashes = self.original_id_hashes
        if self.record is not None:
            half_hashes = self.record.half_hashes[self.record.current_rows]
            hashes = fingerprints.combine_hashes(hashes, *half_hashes.T)
        return watermarks.derive_watermark_keys(
            fingerprints.disambiguate_duplicates(hashes),
            derive_seed(self.query_context.seed, "marks", self.name),
        )

    def record_training(self) -> None:
        """Record that the retained rows are being trained on. Call it before replying."""
        if self.record is None or (record_info := self.query_context.record) is None:
            return
        versions = self.record.current_versions[self.retained_mask]
        if (self.record.last_trained[versions] < record_info.current_time).any():
            self.record.last_trained[versions] = record_info.current_time
            self.record.write(self.policy.get_record_path(record_info.key))


def to_indices(mask: np.ndarray) -> Tensor:
    """Return the indices of the true entries of `mask`."""
    return torch.from_numpy(np.flatnonzero(mask))
