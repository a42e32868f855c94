"""The server's side of differential privacy. Clients add the noise and account for it."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from fedunlearn.core.requests import Request
from fedunlearn.federation.server.aggregation import AggregationSpec, Aggregator
from fedunlearn.federation.server.channel import Channel
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.privacy import ServerPrivacy
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import (
    BudgetQuery,
    BudgetStatus,
    ColumnSums,
    ColumnTotals,
    DatasetStatistics,
    QueryContext,
    Reply,
    StatisticsQuery,
)
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.privacy.differential_privacy import guarantee, model_validation
from fedunlearn.privacy.secure_aggregation.masked_counts import distribute_counts


@dataclass
class DifferentialPrivacy(ServerPrivacy):
    """Clients send only noisy updates. `aggregation` sums them, with or without masks."""

    aggregation: ServerPrivacy
    delta: float
    # The statistics of the server's test data, which replace those of the clients.
    public_columns: dict[str, ColumnSums] | None
    public_targets: list[ColumnTotals]

    sends_scores = False  # with enough noise, they would be too imprecise for any check
    sends_curvature = False
    has_public_metadata = True
    has_budget = True

    def __post_init__(self) -> None:
        self.masks_replies = self.aggregation.masks_replies
        self.min_participant_count = self.aggregation.min_participant_count

    def negotiate(self, clients: Participants) -> ServerPrivacy:
        """Return this mechanism over the aggregation that `clients` require."""
        aggregation = self.aggregation.negotiate(clients)
        return self if aggregation is self.aggregation else replace(self, aggregation=aggregation)

    def configure_query_context(self, query_context: QueryContext) -> QueryContext:
        """Return `query_context` with the settings of `aggregation`."""
        return self.aggregation.configure_query_context(query_context)

    def complete_metadata(
        self,
        clients: Participants,
        aggregate_statistics: Callable[[StatisticsQuery], DatasetStatistics],
    ) -> Participants:
        """Return `clients` with the public statistics."""
        if clients.has_masked_counts:
            query = StatisticsQuery(columns=[], cell_count=1)
            clients = distribute_counts(clients, query, aggregate_statistics(query))
        clients = clients.with_column_totals(self.public_columns or {})
        return clients.with_target_totals(self.public_targets)

    def create_aggregator[R: Reply](
        self, channel: Channel, metadata: Participants, spec: AggregationSpec[R]
    ) -> Aggregator[R]:
        """Create the aggregator of `aggregation`."""
        return self.aggregation.create_aggregator(channel, metadata, spec)

    def require_consent(
        self, metadata: Participants, disclosure: str, clients: Sequence[str], cause: str
    ) -> None:
        """Require the consent that `aggregation` needs."""
        self.aggregation.require_consent(metadata, disclosure, clients, cause)

    def validate_model(self, model: nn.Module, example: LabeledBatch, task: Task) -> None:
        """Raise an `InputError` unless each row has a gradient that depends on no other row."""
        model_validation.validate_per_sample_gradients(model, example, task)

    def describe_guarantee(
        self,
        request: Request,
        clients: Participants,
        retrained: bool,
        spent_epsilon: Mapping[str, float],
    ) -> list[str]:
        """Return the notes on what ε bounds for the rows of `request`."""
        rows_per_id = {name: metadata.rows_per_id for name, metadata in clients.items()}
        samples = {name: ids for name, ids in request.samples.items() if name in clients}
        return guarantee.describe_guarantee(
            replace(request, samples=samples),
            retrained,
            spent_epsilon,
            self.delta,
            rows_per_id,
            sum(metadata.rows_per_subject for metadata in clients.values()),
        )


def query_budgets(
    federation: Federation, clients: Sequence[str], rounds: int = 0
) -> dict[str, BudgetStatus]:
    """Return each client's budget, now and after `rounds` more. It depends on no row."""
    query = BudgetQuery(rounds=rounds)
    return dict(federation.query_each_client(query, clients, ReplySpec(BudgetStatus)))


def assign_separate_budget(federation: Federation) -> Federation:
    """Return `federation` with a new budget, for an experiment's model. A cap still counts it."""
    if (budget := federation.query_context.budget) is None:
        return federation
    return federation.with_query_context(budget=replace(budget, run_key=secrets.token_hex(16)))
