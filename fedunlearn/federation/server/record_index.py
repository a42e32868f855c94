"""The facts about a run's ledger that each client needs to keep its training record."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from fedunlearn.messages import RecordInfo
from fedunlearn.storage.inheritance import derive_record_key
from fedunlearn.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class RecordIndex:
    """The keys of the clients' training records, and the run's position in its ledger."""

    run_key: str  # never sent, so that a record's key does not reveal a client's name
    contributors: frozenset[str]
    request_count: int
    retrained_at: int

    @classmethod
    def from_directory(cls, directory: RunDirectory) -> RecordIndex | None:
        """Read the index of the run in `directory`, or return None if there is no run yet."""
        if not directory.exists:
            return None
        manifest, entries = directory.read_manifest(), directory.read_ledger()
        # Clients date a batch's training by its first request.
        retrained_at = max((entry.first_of_batch for entry in entries if entry.is_exact), default=0)
        return cls(manifest.key, frozenset(manifest.contributors), len(entries), retrained_at)

    def derive_record_key(self, client: str) -> str:
        """Return the key under which `client` stores its training record of this run."""
        return derive_record_key(self.run_key, client)

    def build_record_info(self, client: str, has_request: bool) -> RecordInfo:
        """Return the record information for a query to `client`."""
        return RecordInfo(
            key=self.derive_record_key(client),
            request_count=self.request_count,
            current_time=self.request_count + has_request,
            retrained_at=self.retrained_at,
            has_contributed=client in self.contributors,
            timestamp_ns=time.time_ns(),
        )

    def find_unavailable_contributors(self, available_clients: Iterable[str]) -> dict[str, str]:
        """Return the contributors that have withdrawn or are offline, by their record key."""
        names = sorted(self.contributors - set(available_clients))
        return {self.derive_record_key(name): name for name in names}
