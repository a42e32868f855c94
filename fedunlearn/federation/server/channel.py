"""Send a query to clients by name, each with its query context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import Message

from fedunlearn.federation.server.scope import RequestScope
from fedunlearn.federation.server.transport import ReplySpec, Transport
from fedunlearn.messages import Query, QueryContext, Reply, serialization
from fedunlearn.numerics.models.weights import Weights, drop_unchanged_weights


@dataclass(frozen=True)
class Channel:
    """A transport, and all that accompanies a query over it."""

    transport: Transport
    query_context: QueryContext  # the part that all clients share
    scope: RequestScope
    frozen_weights: Weights  # every client has them, so queries omit them

    def build_query_context(self, client: str) -> QueryContext:
        """Return the context that `client` receives with each query."""
        return self.scope.restrict_to_client(self.query_context, client)

    def build_messages(self, query: Query, clients: Sequence[str]) -> list[Message]:
        """Return one message with `query` for each of `clients`."""
        query_contexts = {name: self.build_query_context(name) for name in clients}
        return self.transport.build_messages(self.drop_frozen_weights(query), query_contexts)

    def query_each_client[R: Reply](
        self,
        query: Query,
        clients: Sequence[str],
        expected: ReplySpec[R],
        failures: dict[str, str] | None = None,
    ) -> Iterator[tuple[str, R]]:
        """Send `query` and yield each client's name and reply. See `Transport.read_replies`."""
        messages = self.transport.send_messages(self.build_messages(query, clients))
        return self.transport.read_replies(messages, clients, expected, failures)

    def drop_frozen_weights(self, query: Any) -> Any:
        """Return `query` without the weights that every client has."""
        if not self.frozen_weights:
            return query
        changes: dict[str, Any] = {}
        for name in serialization.get_tensor_fields(query):
            value = getattr(query, name)
            if isinstance(value, list):
                changes[name] = [drop_unchanged_weights(w, self.frozen_weights) for w in value]
            elif value is not None:
                changes[name] = drop_unchanged_weights(value, self.frozen_weights)
        return replace(query, **changes)
