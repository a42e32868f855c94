"""The requests that decide which of its rows each client may use."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from fedunlearn.core.requests import Request
from fedunlearn.federation.server.record_index import RecordIndex
from fedunlearn.messages import QueryContext
from fedunlearn.storage.inheritance import derive_record_key


@dataclass(frozen=True, kw_only=True)
class RequestScope:
    """The current request, the committed and pending ones, and the position in the ledger."""

    request: Request = field(default_factory=Request)
    forgotten: Request = field(default_factory=Request)  # by earlier requests
    pending: Request = field(default_factory=Request)  # in the queue, so excluded from training
    unmatched: Request = field(default_factory=Request)  # see `Participants.find_unmatched`
    records: RecordIndex | None = None  # None until the run exists
    inherited_run_keys: Sequence[str] = ()  # of the runs whose requests are in `forgotten`

    def restrict_to_client(self, query_context: QueryContext, client: str) -> QueryContext:
        """Return `query_context` with the parts of the requests that concern `client`."""
        records = self.records
        return replace(
            query_context,
            client=client,
            record=records.build_record_info(client, bool(self.request)) if records else None,
            forgotten=self.forgotten.get_selection(client),
            forget=self.request.get_selection(client),
            pending=self.pending.get_selection(client),
            inherited_record_keys=[
                derive_record_key(key, client) for key in self.inherited_run_keys
            ],
        )

    def find_unavailable_records(self, available_clients: Collection[str]) -> dict[str, str]:
        """Return by record key the clients whose rows must not appear under another name."""
        names = sorted(self.forgotten.named_clients.difference(available_clients))
        inherited = {
            derive_record_key(key, name): name for key in self.inherited_run_keys for name in names
        }
        if self.records is None:
            return {}
        return inherited | self.records.find_unavailable_contributors(available_clients)
