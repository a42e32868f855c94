"""Add unlearning to a ClientApp that keeps its own handlers, mods, model and data loading."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.data import sources
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client.mechanisms import PrivacyMechanism
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import (
    ClientMetadata,
    MetadataQuery,
    NameQuery,
    NameReply,
    Query,
    QueryContext,
    Reply,
    serialization,
)
from fedunlearn.messages.app import (
    HEADER_KEY,
    BeginRetraining,
    FinishRequest,
    RoundHeader,
    StateReport,
)
from fedunlearn.runtime.app.context_state import pop_retraining_state
from fedunlearn.runtime.app.handler_call import call_app_handler
from fedunlearn.runtime.app.items import AppRows, preserve_random_state, read_app_rows
from fedunlearn.runtime.app.mods import AppMods, guard_handlers
from fedunlearn.runtime.app.plan import TrainingPlan, is_withdrawn, read_binding_plan
from fedunlearn.runtime.app.train_step import TrainStep, wrap_train_step
from fedunlearn.runtime.client_app import (
    apply_node_policy,
    client_app,
    describe_error,
    get_default_handlers,
)

type MessageHandler = Callable[[Message, Context], Message]
MAX_CACHED_DATASETS = 16  # a simulation's worker serves many nodes


def add_unlearning(
    app: ClientApp,
    *,
    model: nn.Module,
    data: Callable[[Context], Any],
    train: TrainStep | None = None,
    purge: Callable[[Context], object] | None = None,
    allow: Collection[str] = (),
    **keys: Any,
) -> None:
    """Make `app` take part in requests, and keep forgotten rows out of its handlers' loaders.

    A node's name is `name` or `partition-id` in its config. The app's handlers reply in plaintext,
    so a node whose config requires privacy declines them.

    Args:
        app: The ClientApp.
        model: The app's model.
        data: Returns a node's training data, or a pair of that and data which is never trained
            on. Each is a `DataLoader` or a `Dataset`.
        train: The app's training step `train(model, loader, lr)`, for the rounds that do not call
            its train handler. It gets the retained rows.
        purge: Deletes what the app has derived from the data and keeps between rounds. It is
            called once for each request.
        allow: The functions that the server may name as a loss.
        keys: The keys of the `input`, `label` and `id` in items that are dicts.
    """
    node = AppNode(app, model, data, train, purge, allow, DataConfig(**keys))
    for message_type in node.query_handlers:
        category, action = message_type.split(".")
        getattr(app, category)(action)(node.query_handlers[message_type])
    guard_handlers(app, node.route_message)


@dataclass
class AppNode:
    """The arguments of `add_unlearning`, and the handlers that follow from them."""

    app: ClientApp
    model: nn.Module
    load_data: Callable[[Context], Any]
    train: TrainStep | None
    purge: Callable[[Context], object] | None
    allow: Collection[str]
    data_config: DataConfig

    def __post_init__(self) -> None:
        self.cache = ModelCache(self.model)
        self.rows_by_node: dict[tuple[int, int], AppRows] = {}
        query_app = client_app(
            self._get_source,
            allow=self.allow,
            cache=self.cache,
            create_mechanisms=self._create_mechanisms,
        )
        self.query_handlers: dict[str, MessageHandler] = {
            **{query_type.kind: query_app for query_type in get_default_handlers()},
            NameQuery.kind: self._answer_with(self._get_name, NameQuery),
            BeginRetraining.kind: self._answer_with(self._begin_retraining, BeginRetraining),
            FinishRequest.kind: self._answer_with(self._finish_request, FinishRequest),
        }

    def route_message(
        self, message: Message, context: Context, call_next: MessageHandler
    ) -> Message:
        """Answer a query, or call the app's mods and handler under the node's training plan."""
        message_type = message.metadata.message_type
        if handler := self.query_handlers.get(message_type):
            return handler(message, context)  # `AppMods` applies the mods, in their own format
        policy, header = ClientPolicy.from_node_config(context.node_config), None
        try:
            if policy.secure or policy.budget_cap:
                raise QueryDeclinedError(
                    "Its operator allows no plain reply. Put privacy in the settings of"
                    " UnlearningFedAvg.",
                    code="plaintext-refused",
                )
            directory = self._get_plan_directory(policy)
            if HEADER_KEY in message.content:
                header = serialization.decode_record(message.content, HEADER_KEY, RoundHeader)
                records = {k: record for k, record in message.content.items() if k != HEADER_KEY}
                message.content = RecordDict(records)
                if (plan := TrainingPlan.read(directory / header.record_key)) is None:
                    raise QueryDeclinedError(
                        "Its training plan is missing. Run the command again.", code="plan-missing"
                    )
            elif (plan := read_binding_plan(directory)) is None:
                return call_next(message, context)
            return call_app_handler(call_next, message, context, plan, header, self.data_config)
        except QueryDeclinedError as error:
            return Message(describe_error(error, message_type, policy), reply_to=message)

    @cached_property
    def _architecture(self) -> str:
        return str(list(self.model.state_dict()))

    def _get_plan_directory(self, policy: ClientPolicy) -> Path:
        """Return the directory of this node's plans for this model. Other apps have their own."""
        digest = sha256(f"{policy.node_identity} {self._architecture}".encode()).hexdigest()
        return policy.state_directory / f"{digest[:16]}.plans"

    def _get_rows(self, context: Context) -> AppRows:
        if (key := (context.run_id, context.node_id)) not in self.rows_by_node:
            if len(self.rows_by_node) >= MAX_CACHED_DATASETS:
                self.rows_by_node.clear()
            with preserve_random_state():
                data, cache_bytes = self.load_data(context), sources.CACHE_BYTES
                rows = read_app_rows(data, self.data_config, cache_bytes // MAX_CACHED_DATASETS)
            if self.train:
                loader, shape = data[0] if isinstance(data, tuple) else data, rows.dataset.x.shape
                step = wrap_train_step(loader, self.train, list(shape[1:]), self.data_config.input)
                rows = replace(rows, dataset=replace(rows.dataset, custom_train_step=step))
            self.rows_by_node[key] = rows
        return self.rows_by_node[key]

    def _get_source(
        self, context: Context, query_context: QueryContext
    ) -> tuple[str, ClientDataset, QueryContext]:
        return _get_node_name(context), self._get_rows(context).dataset, query_context

    def _create_mechanisms(
        self, message: Message, context: Context, query_context: QueryContext
    ) -> list[PrivacyMechanism]:
        return [
            AppMods(self.app, message, context, query_context.app_config),
            _PlanWriter(self, context),
        ]

    def write_plan(self, context: Context, query_context: QueryContext) -> Site | None:
        """Store the plan for `query_context`. Return the node's site, unless it has withdrawn."""
        policy, query_context = apply_node_policy(context, query_context, self.allow)
        assert query_context.record is not None
        path = self._get_plan_directory(policy) / query_context.record.key
        if is_withdrawn(query_context):  # it may have deleted its data
            TrainingPlan.for_withdrawal().write(path)
            return None
        rows = self._get_rows(context)
        partition = RowPartition(_get_node_name(context), rows.dataset, query_context, policy)
        site = Site(partition, self.cache)
        with preserve_random_state():
            TrainingPlan.from_site(site, rows).write(path)
        return site

    def _answer_with[Q: Query](
        self, compute_reply: Callable[[Context, QueryContext, Q], Reply], query_type: type[Q]
    ) -> MessageHandler:
        """Return the handler of a query whose reply depends on no row."""

        def handle_message(message: Message, context: Context) -> Message:
            content = message.content
            try:
                query_context = serialization.decode_record(content, "query_context", QueryContext)
                query = serialization.decode_record(content, "query", query_type)
                mods = AppMods(self.app, message, context, query_context.app_config)
                reply = mods.cover_metadata(lambda: compute_reply(context, query_context, query))
            except Exception as error:
                policy = ClientPolicy.from_node_config(context.node_config)
                return Message(describe_error(error, query_type.kind, policy), reply_to=message)
            records = serialization.encode_record(reply, "reply")
            return Message(RecordDict(dict(records)), reply_to=message)

        return handle_message

    def _get_name(self, context: Context, query_context: QueryContext, _: NameQuery) -> NameReply:
        # Each command starts with this query, and must see the data as they are now.
        self.rows_by_node.pop((context.run_id, context.node_id), None)
        return NameReply(name=_get_node_name(context))

    def _begin_retraining(
        self, context: Context, query_context: QueryContext, _: BeginRetraining
    ) -> StateReport:
        if site := self.write_plan(context, query_context):
            site.partition.record_training()
        return self._purge_state(context, calls_hook=True, keeps_retraining=False)

    def _finish_request(
        self, context: Context, query_context: QueryContext, query: FinishRequest
    ) -> StateReport:
        has_retrained = self.write_plan(context, query_context) is not None and query.was_retrained
        return self._purge_state(
            context, calls_hook=not has_retrained, keeps_retraining=has_retrained
        )

    def _purge_state(
        self, context: Context, *, calls_hook: bool, keeps_retraining: bool
    ) -> StateReport:
        """Purge `context.state`. With `keeps_retraining`, a retraining's records replace others."""
        retrained_records = pop_retraining_state(context)
        if calls_hook and self.purge:
            self.purge(context)
        old_names = set(context.state)
        if keeps_retraining:
            old_names -= retrained_records.keys()
            context.state.update(retrained_records)
        return StateReport(record_names=sorted(old_names), has_purge_hook=self.purge is not None)


@dataclass(frozen=True)
class _PlanWriter(PrivacyMechanism):
    """Renews the training plan whenever the server collects the node's metadata."""

    node: AppNode
    context: Context

    def postprocess_reply(self, site: Site, query: Query, reply: Reply) -> Reply:
        """Store the plan for the ids that `reply` has resolved, and return `reply`."""
        query_context = site.query_context
        if not (isinstance(query, MetadataQuery) and isinstance(reply, ClientMetadata)):
            return reply
        if query_context.record and not (query.lookup or reply.same_rows_as):
            forget = replace(query_context.forget, ids=reply.ids)
            planned_site = self.node.write_plan(self.context, replace(query_context, forget=forget))
            if planned_site and query.count_as_trained:  # the app trains below the minimum too
                planned_site.partition.record_training()
        return reply


def _get_node_name(context: Context) -> str:
    config = context.node_config
    if (name := config.get("name", config.get("partition-id"))) is None:
        raise QueryDeclinedError(
            "Its operator must name it, with --node-config 'name=\"north\"'.",
            code="node-name-required",
        )
    return str(name)
