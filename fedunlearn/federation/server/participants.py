"""The clients' metadata under one request, and the groups of clients that follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from fedunlearn.core.errors import format_list
from fedunlearn.core.requests import Request
from fedunlearn.federation.server.table_statistics import Tables
from fedunlearn.messages import ClientMetadata, ColumnSums, ColumnTotals


class Participants(dict[str, ClientMetadata]):
    """The metadata of each available client, by name."""

    def select_names(self, predicate: Callable[[ClientMetadata], object]) -> list[str]:
        """Return the clients that satisfy `predicate`, largest first to balance the workers."""
        names = [name for name, metadata in self.items() if predicate(metadata)]
        return sorted(names, key=lambda name: (-self[name].retained, name))

    @property
    def all_clients(self) -> list[str]:
        """Return the names of all clients."""
        return self.select_names(lambda _: True)

    @property
    def training_clients(self) -> list[str]:
        """Return the clients with enough retained rows and ids to train on."""
        return self.select_names(lambda metadata: metadata.can_train)

    @property
    def eligible_clients(self) -> list[str]:
        """Return the clients with enough retained and forget rows to send per-parameter values."""
        return self.select_names(lambda metadata: metadata.is_eligible)

    @property
    def target_clients(self) -> list[str]:
        """Return the clients that may have forget rows, and enough other rows to pad them with."""
        return self.select_names(lambda metadata: metadata.is_target)

    @property
    def has_masked_counts(self) -> bool:
        """Return whether the clients' counts are shares of totals, to hide who has a subject."""
        return any(metadata.has_masked_counts for metadata in self.values())

    @property
    def requested_rows(self) -> int:
        """Return the total number of rows that the request removes, trained on or not."""
        return sum(metadata.requested for metadata in self.values())

    def format_counts(self, counts: Mapping[str, int]) -> str:
        """Return `counts` by client as text, or their total if they are only shares of it."""
        if self.has_masked_counts:
            return f"{sum(counts.values())} at all clients together"
        return format_list(f"{count} at {name}" for name, count in sorted(counts.items()) if count)

    def find_unmatched(self, request: Request) -> Request:
        """Return the subject ids and the corrections of `request` that no client has matched."""
        is_matched = np.zeros(len(request.all_subject_ids), bool)
        for metadata in self.values():
            matches = metadata.subject_matches[: len(is_matched)]
            is_matched[: len(matches)] |= np.array(matches, bool)
        is_unmatched, subject_count = ~is_matched, len(request.subject_ids)
        return Request(
            subject_ids=list(compress(request.subject_ids, is_unmatched)),
            corrected_subject_ids=list(
                compress(request.corrected_subject_ids, is_unmatched[subject_count:])
            ),
            corrected_samples={
                name: unmatched_ids
                for name, ids in request.corrected_samples.items()
                if (unmatched_ids := self[name].unmatched_corrections if name in self else ids)
            },
        )

    @property
    def retained_rows(self) -> int:
        """Return the total number of retained rows."""
        return sum(metadata.retained for metadata in self.values())

    @property
    def forget_rows(self) -> int:
        """Return the total number of forget rows."""
        return sum(metadata.forget for metadata in self.values())

    @property
    def can_score(self) -> bool:
        """Return whether any client has enough held-out rows to measure accuracy on."""
        return any(metadata.can_score for metadata in self.values())

    @property
    def tables(self) -> Tables:
        """Return the column sums of the clients whose data are tables."""
        return {
            name: metadata.columns
            for name, metadata in self.items()
            if metadata.columns is not None
        }

    @property
    def retained_tables(self) -> Tables:
        """Return the column sums of the clients that have retained rows."""
        return {name: table for name, table in self.tables.items() if self[name].retained}

    def with_column_totals(self, totals: Mapping[str, ColumnSums]) -> Participants:
        """Return a copy with `totals` as one client's sums, since statistics add all clients'."""
        if not (client := next((name for name in self.all_clients if name in self.tables), None)):
            return self
        columns = {
            name: replace(totals.get(name, sums), kind=sums.kind)
            for name, sums in self.tables[client].items()
        }
        return Participants(self | {client: replace(self[client], columns=columns)})

    def with_target_totals(self, totals: list[ColumnTotals]) -> Participants:
        """Return a copy with `totals` as one client's target sums."""
        return Participants(
            self | {name: replace(self[name], target_sums=totals) for name in self.all_clients[:1]}
        )

    @property
    def has_ids(self) -> dict[str, bool]:
        """Return for each client whether its data have an id column."""
        return {name: metadata.has_ids for name, metadata in self.items()}

    def count_rows_by_class(self, class_count: int) -> np.ndarray:
        """Return the reported rows per class: forget counts at index 0, and retained ones at 1."""
        counts = np.zeros((2, class_count))
        for metadata in self.values():
            reported = (
                (metadata.forget_by_class, metadata.forget),
                (metadata.retained_by_class, metadata.retained),
            )
            for totals, (by_class, row_count) in zip(counts, reported, strict=True):
                totals[: len(by_class)] += np.array(by_class) * row_count / max(sum(by_class), 1)
        return counts
