"""The client executor, which runs a query on clients and returns the total of their replies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fedunlearn.federation.server.aggregation import AggregationResult, AggregationSpec
from fedunlearn.federation.server.channel import Channel
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.privacy import ServerPrivacy
from fedunlearn.messages import Reply


class ClientExecutor(Protocol):
    """A backend for the round loops, which pass it tensors and get tensors back."""

    def execute_query[R: Reply](self, spec: AggregationSpec[R]) -> AggregationResult[R]:
        """Run `spec.query` on `spec.clients`, and sum the replies in the order of that list."""
        ...


type ExecutorFactory = Callable[[Channel, Participants, ServerPrivacy], ClientExecutor]


@dataclass(frozen=True)
class MessageExecutor:
    """The backend that sends each client a Flower message, and holds few replies at a time."""

    channel: Channel
    metadata: Participants
    privacy: ServerPrivacy

    def execute_query[R: Reply](self, spec: AggregationSpec[R]) -> AggregationResult[R]:
        """Send `spec.query` to `spec.clients`, and sum the replies."""
        aggregator = self.privacy.create_aggregator(self.channel, self.metadata, spec)
        replies = self.channel.transport.send_messages(aggregator.build_messages())
        return aggregator.aggregate_replies(replies)
