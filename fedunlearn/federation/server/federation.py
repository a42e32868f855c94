"""The server's view of the clients under one request, composed of small immutable values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from flwr.app import ArrayRecord
from torch import nn

from fedunlearn.core.config.model_settings import NEWTON
from fedunlearn.core.config.schema import ChecksConfig, ModelSpec, TrainConfig
from fedunlearn.core.config.task_settings import TaskSpec
from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.core.progress import Progress
from fedunlearn.core.requests import Request
from fedunlearn.core.results import Cost, RoundRecord
from fedunlearn.federation.server import task_statistics
from fedunlearn.federation.server.aggregation import AggregationSpec
from fedunlearn.federation.server.app_strategy import AppStrategy
from fedunlearn.federation.server.channel import Channel
from fedunlearn.federation.server.executor import ClientExecutor, ExecutorFactory, MessageExecutor
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.privacy import ServerPrivacy
from fedunlearn.federation.server.scope import RequestScope
from fedunlearn.federation.server.table_statistics import compute_column_statistics
from fedunlearn.federation.server.transport import ReplySpec, Transport
from fedunlearn.messages import (
    ClientMetadata,
    DatasetStatistics,
    MetadataQuery,
    Query,
    QueryContext,
    Reply,
    StatisticsQuery,
    serialization,
)
from fedunlearn.numerics.models.encoding import STATISTICS
from fedunlearn.numerics.models.weights import Weights, copy_weights, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.registry import build_task


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The settings that stay on the server."""

    train: TrainConfig = field(default_factory=TrainConfig)
    checks: ChecksConfig = field(default_factory=ChecksConfig)
    progress: Progress = field(default_factory=Progress)
    create_executor: ExecutorFactory = MessageExecutor
    app: AppStrategy | None = None
    on_round: Callable[[RoundRecord], None] = lambda _: None  # called after each training round


@dataclass(frozen=True)
class ModelSetup:
    """The module that defines the model's structure. Trained weights are passed separately."""

    model: nn.Module = field(default_factory=nn.Module)
    frozen_weights: Weights = field(default_factory=dict)  # that every client already has


@dataclass(frozen=True, kw_only=True)
class Federation:
    """The clients under one request. Each `with_` method returns a copy with one part changed."""

    transport: Transport
    query_context: QueryContext  # the part that all clients share
    privacy: ServerPrivacy = field(default_factory=ServerPrivacy)
    options: ServerOptions = field(default_factory=ServerOptions)
    setup: ModelSetup = field(default_factory=ModelSetup)
    scope: RequestScope = field(default_factory=RequestScope)
    clients: Participants = field(default_factory=Participants)

    @property
    def request(self) -> Request:
        """Return the current request."""
        return self.scope.request

    @property
    def forgotten(self) -> Request:
        """Return the union of the earlier requests."""
        return self.scope.forgotten

    @property
    def train(self) -> TrainConfig:
        """Return the training settings."""
        return self.options.train

    @property
    def is_convex(self) -> bool:
        """Return whether the run's model is the optimum that Newton's method finds."""
        return self.train.optimizer == NEWTON

    @property
    def app_strategy(self) -> AppStrategy | None:
        """Return the strategy of a Flower app, if that is what trains the retained rows."""
        app = self.options.app
        return app if app and app.can_train(self) else None

    @property
    def has_custom_training(self) -> bool:
        """Return whether a Flower app's strategy or training step decides how clients train."""
        return bool(self.app_strategy) or any(c.has_custom_step for c in self.clients.values())

    @property
    def progress(self) -> Progress:
        """Return the progress reporter."""
        return self.options.progress

    @property
    def model(self) -> nn.Module:
        """Return the module that defines the model's structure."""
        return self.setup.model

    @property
    def spec(self) -> ModelSpec:
        """Return the spec from which the server and the clients build the model."""
        if self.query_context.model is None:
            raise RuntimeError("The model spec is set only after the first collect_metadata().")
        return self.query_context.model

    @cached_property
    def task_spec(self) -> TaskSpec:
        """Return the task's settings, with the class weights or scales of the retained rows."""
        if self.query_context.model is None or not self.clients:
            return self.query_context.task
        return task_statistics.resolve_task_spec(self.spec, self.clients)

    @cached_property
    def task(self) -> Task:
        """Return the task that `task_spec` describes."""
        return build_task(self.task_spec, self.spec.search_path)

    @cached_property
    def channel(self) -> Channel:
        """Return the channel over which queries reach the clients."""
        query_context = replace(self.query_context, task=self.task_spec)
        return Channel(self.transport, query_context, self.scope, self.setup.frozen_weights)

    @cached_property
    def executor(self) -> ClientExecutor:
        """Return the backend that computes the total of a query."""
        return self.options.create_executor(self.channel, self.clients, self.privacy)

    @property
    def initial_arrays(self) -> ArrayRecord:
        """Return the model's initial weights, for a strategy's `start`."""
        return serialization.to_array_record(
            copy_weights(self.model) | self.compute_table_statistics()
        )

    def with_scope(self, **changes: Any) -> Federation:
        """Return a copy with these fields of `scope` replaced."""
        return replace(self, scope=replace(self.scope, **changes))

    def with_query_context(self, **changes: Any) -> Federation:
        """Return a copy with these fields of `query_context` replaced."""
        return replace(self, query_context=replace(self.query_context, **changes))

    def with_train(self, **changes: Any) -> Federation:
        """Return a copy with these training settings replaced."""
        return replace(self, options=replace(self.options, train=replace(self.train, **changes)))

    def with_round_callback(self, on_round: Callable[[RoundRecord], None]) -> Federation:
        """Return a copy that passes the record of each training round to `on_round`."""
        return replace(self, options=replace(self.options, on_round=on_round))

    def with_model(self, model: nn.Module) -> Federation:
        """Return a copy with `model` as its module."""
        return replace(self, setup=replace(self.setup, model=model))

    def with_privacy(self, privacy: ServerPrivacy) -> Federation:
        """Return a copy in which the server and the clients use the mechanism `privacy`."""
        query_context = privacy.configure_query_context(self.query_context)
        return replace(self, privacy=privacy, query_context=query_context)

    def reset_cost(self) -> Federation:
        """Return a copy whose transport counts its cost from zero."""
        return replace(self, transport=replace(self.transport, cost=Cost()))

    def exclude_pending(self, pending: Request) -> Federation:
        """Return a copy with `pending` as the queued requests. The clients they name stay idle."""
        withdrawing_clients = self.clients.keys() & set(pending.clients)
        idle = {name: replace(self.clients[name], retained=0) for name in withdrawing_clients}
        return replace(self.with_scope(pending=pending), clients=Participants(self.clients | idle))

    def select_parameters(self, weights: Weights) -> Weights:
        """Return the trainable parameters among `weights`."""
        return {name: weights[name] for name in get_trainable_parameters(self.model)}

    def compute_table_statistics(self, before: Weights | None = None) -> Weights:
        """Compute the statistics of a table's columns and of scaled targets, from retained rows.

        `before` gives the order of the categories. If its statistics come from public data, they
        are returned as they are.
        """
        if before and self.privacy.has_public_metadata:
            return {name: before[name] for name in STATISTICS if name in before}
        statistics: Weights = {}
        if columns := self.spec.columns:
            statistics |= compute_column_statistics(self.clients.retained_tables, columns, before)
        if self.spec.scaled_targets:
            statistics |= task_statistics.compute_target_statistics(self.spec, self.clients)
        return statistics

    def aggregate_replies[R: Reply](
        self, query: Query, clients: Sequence[str], expected: ReplySpec[R]
    ) -> R:
        """Return the total of the replies of `clients`. The failure of any client is an error."""
        spec = AggregationSpec(query, clients, expected)
        with self.progress.stage(query.title):
            return self.executor.execute_query(spec).get_total()

    def query_each_client[R: Reply](
        self, query: Query, clients: Sequence[str], expected: ReplySpec[R]
    ) -> Iterator[tuple[str, R]]:
        """Yield each client's name and plaintext reply, for the few uses that need no total."""
        return self.channel.query_each_client(query, clients, expected)

    def collect_metadata(self, request: Request, query: MetadataQuery | None = None) -> Federation:
        """Return a copy under `request`, with each client's metadata on its rows."""
        names, query = self._list_available_clients(), query or MetadataQuery()
        federation = self.with_scope(request=request)
        clients = federation._query_metadata(query, names)
        if (privacy := self.privacy.negotiate(clients)) is not self.privacy:
            federation = federation.with_privacy(privacy)
            if keyless := sorted(clients.select_names(lambda metadata: not metadata.public_key)):
                clients.update(federation._query_metadata(query, keyless))
        sample_ids = {name: metadata.ids for name, metadata in clients.items() if metadata.ids}
        federation = federation.with_scope(request=replace(request, samples=sample_ids))
        federation = replace(federation, clients=clients).exclude_pending(self.scope.pending)
        aggregate_statistics = partial(federation._aggregate_statistics, query.needs_labels)
        clients = privacy.complete_metadata(federation.clients, aggregate_statistics)
        federation = federation.with_scope(unmatched=clients.find_unmatched(request))
        return replace(federation, clients=clients)

    def look_up_ids(self, samples: dict[str, list[str]], deleted: bool = False) -> Participants:
        """Return each available client's canonical ids for `samples`. No sums are requested."""
        names = [name for name in self._list_available_clients() if name in samples]
        if not names:
            return Participants()
        federation = self.with_scope(request=Request(samples=samples))
        clients = federation._query_metadata(MetadataQuery(lookup=True, deleted=deleted), names)
        for name in names:
            if len(clients[name].ids) != len(samples[name]):
                raise FedUnlearnError(
                    f"Client {name} sent a malformed reply: {len(clients[name].ids)} ids for the"
                    f" {len(samples[name])} requested. Nothing was changed.",
                    code="malformed-reply",
                )
        return clients

    def _list_available_clients(self) -> list[str]:
        return sorted(self.transport.nodes.keys() - set(self.forgotten.clients))

    def _query_metadata(self, query: MetadataQuery, names: Sequence[str]) -> Participants:
        """Query `names`, and reject a client that has the rows of an unavailable contributor."""
        unavailable = self.scope.find_unavailable_records(self._list_available_clients())
        query = replace(query, unavailable_keys=list(unavailable))
        clients = Participants(self.query_each_client(query, names, ReplySpec(ClientMetadata)))
        for name, metadata in clients.items():
            if record_key := metadata.same_rows_as:
                raise InputError(
                    f"Client {name} has the rows of client {unavailable.get(record_key)},"
                    " which was forgotten or is missing. Remove them, or restore the old name.",
                    code="renamed-client",
                )
        return clients

    def _aggregate_statistics(
        self, needs_labels: bool, query: StatisticsQuery
    ) -> DatasetStatistics:
        query = replace(query, needs_labels=needs_labels)
        return self.aggregate_replies(query, self.clients.all_clients, ReplySpec(DatasetStatistics))
