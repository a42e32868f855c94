"""The interface through which a privacy mechanism changes what the server does.

`fedunlearn.privacy` implements it for secure aggregation and for differential privacy.
"""

from collections.abc import Callable, Mapping, Sequence

from torch import nn

from fedunlearn.core.requests import Request
from fedunlearn.federation.server.aggregation import AggregationSpec, Aggregator
from fedunlearn.federation.server.channel import Channel
from fedunlearn.federation.server.participants import Participants
from fedunlearn.messages import DatasetStatistics, QueryContext, Reply, StatisticsQuery
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.tasks.base import Task


class ServerPrivacy:
    """The server's side of a privacy mechanism. The defaults describe plaintext aggregation."""

    masks_replies: bool = False  # the server sees the total of the replies, and no single one
    min_participant_count: int = 1  # of a training round
    sends_scores: bool = True  # clients send evaluation statistics and their training loss
    sends_curvature: bool = True
    has_public_metadata: bool = False  # the model spec and the statistics come from public data
    has_budget: bool = False  # each round spends a part of each client's epsilon

    def negotiate(self, clients: Participants) -> ServerPrivacy:
        """Return the mechanism that `clients` require, which is `self` if it satisfies them."""
        return self

    def configure_query_context(self, query_context: QueryContext) -> QueryContext:
        """Return `query_context` with the settings that enable this mechanism on the clients."""
        return query_context

    def complete_metadata(
        self,
        clients: Participants,
        aggregate_statistics: Callable[[StatisticsQuery], DatasetStatistics],
    ) -> Participants:
        """Return `clients` with substitutes for the statistics that they did not send."""
        return clients

    def create_aggregator[R: Reply](
        self, channel: Channel, metadata: Participants, spec: AggregationSpec[R]
    ) -> Aggregator[R]:
        """Create the aggregator that computes the total of `spec` from Flower's messages."""
        return Aggregator(channel, spec)

    def require_consent(
        self, metadata: Participants, disclosure: str, clients: Sequence[str], cause: str
    ) -> None:
        """Raise an `InputError` if one of `clients` must allow `disclosure` and has not."""

    def validate_model(self, model: nn.Module, example: LabeledBatch, task: Task) -> None:
        """Raise an `InputError` if the mechanism does not support `model` or the loss of `task`."""

    def describe_guarantee(
        self,
        request: Request,
        clients: Participants,
        retrained: bool,
        spent_epsilon: Mapping[str, float],
    ) -> list[str]:
        """Return the notes that record what the mechanism proves about the rows of `request`."""
        return []
