"""The state of a run at the start of a command."""

from dataclasses import dataclass, field
from functools import cached_property

from fedunlearn.core.requests import Request
from fedunlearn.storage.inheritance import Inheritance
from fedunlearn.storage.request_queue import RequestQueue, merge_submissions
from fedunlearn.storage.run_directory import RunDirectory


@dataclass(frozen=True, kw_only=True)
class RunState:
    """A run's directory, which need not exist yet, and the requests that apply to the run."""

    directory: RunDirectory
    key: str  # the manifest's key, which a new run needs before its directory exists
    forgotten: Request  # the union of the requests in the ledger, and the inherited ones
    inheritance: Inheritance = field(default_factory=Inheritance)
    requested_clients: frozenset[str] = frozenset()  # those in the command's `request.clients`

    @property
    def queue(self) -> RequestQueue:
        """Return the queue of pending requests."""
        return RequestQueue(self.directory)

    @cached_property
    def pending(self) -> Request:
        """Return the union of the pending requests. The queue is read once, on first access."""
        submissions = self.queue.list_pending()
        return merge_submissions(submissions, self.has_ids_by_client if submissions else {})

    @property
    def withdrawing_clients(self) -> set[str]:
        """Return the clients that the command's request, or a pending one, is to forget."""
        return {*self.requested_clients, *self.pending.clients}

    @property
    def contributors(self) -> list[str]:
        """Return the clients that the model was trained on."""
        return self.directory.read_manifest().contributors if self.directory.exists else []

    @property
    def has_ids_by_client(self) -> dict[str, bool]:
        """Return, for each client that the run has seen, whether its data has sample ids."""
        has_ids = self.directory.read_manifest().has_ids if self.directory.exists else {}
        return self.inheritance.has_ids | has_ids
