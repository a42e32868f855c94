"""A log of the plaintext data that the server has received during one command."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from fedunlearn.messages import BudgetStatus, Masked, Query, Reply, Seeds

BASE_REPLY_FIELDS = {reply_field.name for reply_field in fields(Reply)}


@dataclass(frozen=True)
class DisclosureLog:
    """What the server has learned about single clients."""

    # By client, the types of the replies that were not masked.
    plaintext_replies: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # By query type, the fields of a masked total to which only one client contributed.
    single_contributor_fields: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def record_reply(self, client: str, reply: Reply) -> None:
        """Record the type of `reply`, unless it is masked or does not depend on any row."""
        if not isinstance(reply, Masked | Seeds | BudgetStatus):
            self.plaintext_replies[client].add(reply.get_ledger_name())

    def record_single_contributor(
        self, query: Query, field_names: Iterable[str], client_count: int
    ) -> None:
        """Record that one of `client_count` clients supplied all of the total in `field_names`."""
        disclosed = set(field_names) if client_count == 1 else set(field_names) - BASE_REPLY_FIELDS
        if disclosed:
            self.single_contributor_fields[query.get_ledger_name()] |= disclosed
