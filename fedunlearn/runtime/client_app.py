"""The ClientApp: it decodes each query, and passes the reply through the privacy mechanisms."""

import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedunlearn import messages
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import BAD_INPUT, FAILED, DivergenceError, InputError
from fedunlearn.core.progress import log
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client import handlers, newton
from fedunlearn.federation.client.category_names import handle_category_names
from fedunlearn.federation.client.countersigning import countersign_query
from fedunlearn.federation.client.evaluation import handle_evaluate
from fedunlearn.federation.client.mechanisms import Handler, PrivacyMechanism, answer_query
from fedunlearn.federation.client.metadata import collect_client_metadata
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import Query, QueryContext, serialization
from fedunlearn.messages.category_names import CategoryNamesQuery
from fedunlearn.privacy.differential_privacy.client import DifferentialPrivacy, handle_budget_query
from fedunlearn.privacy.min_sample_count import MinSampleCount
from fedunlearn.privacy.secure_aggregation.client import SecureAggregation, handle_unmask
from fedunlearn.privacy.secure_aggregation.client_statistics import handle_statistics_query
from fedunlearn.privacy.secure_aggregation.plaintext_replies import PlaintextFilter
from fedunlearn.runtime.node_data import is_simulated, node_rows
from fedunlearn.unlearning.methods import function_steps
from fedunlearn.unlearning.methods.client_loading import load_method
from fedunlearn.unlearning.methods.execution import collect_query_handlers

# Returns a node's name, its rows, and the query context, in which it may set other minimums.
type RowSource = Callable[[Context, QueryContext], tuple[str, ClientDataset, QueryContext]]
type MechanismFactory = Callable[[Message, Context, QueryContext], Sequence[PrivacyMechanism]]
type Handlers = Mapping[type[Query], Handler]

CORE_HANDLERS: Handlers = {
    messages.NameQuery: handlers.handle_name_query,
    messages.MetadataQuery: collect_client_metadata,
    messages.FrozenWeightsQuery: handlers.handle_frozen_weights,
    messages.StatisticsQuery: handle_statistics_query,
    CategoryNamesQuery: handle_category_names,
    messages.Unmask: handle_unmask,
    messages.Train: handlers.handle_train,
    messages.NewtonStep: newton.handle_newton_step,
    messages.Certify: newton.handle_certify,
    messages.Curvature: handlers.handle_curvature,
    messages.ForgetStep: function_steps.handle_forget_step,
    messages.RetainedStep: function_steps.handle_retained_step,
    messages.Evaluate: handle_evaluate,
    messages.BudgetQuery: handle_budget_query,
}


def get_default_handlers() -> Handlers:
    """Return the handler of each query type, including those of the registered methods."""
    return {**CORE_HANDLERS, **collect_query_handlers()}


def client_app(
    source: RowSource,
    model: nn.Module | None = None,
    app: ClientApp | None = None,
    *,
    handlers: Handlers | None = None,
    allow: Collection[str] = (),
    simulated: bool = False,
    cache: ModelCache | None = None,
    create_mechanisms: MechanismFactory = lambda *_: (),
) -> ClientApp:
    """Return a ClientApp that trains, unlearns and evaluates on the rows from `source`.

    Args:
        source: Returns a node's name and rows, as `node_rows` does.
        model: The model of a run whose model was given as an object.
        app: The app on which to register the handlers. By default, a new one.
        handlers: Replacements for the built-in handlers, by query type.
        allow: The functions that the server may name, besides those in the node's config.
        simulated: Whether to take the policy from the server, and not from the node's config.
        cache: The cache of `model`, to share it with other code in this process.
        create_mechanisms: Returns further mechanisms, which a reply passes before it is masked.
    """
    app, cache = app or ClientApp(), cache or ModelCache(model)
    handler_by_type = {**get_default_handlers(), **(handlers or {})}
    query_types = {query_type.kind: query_type for query_type in handler_by_type}

    def handle_message(message: Message, context: Context) -> Message:
        query_context = serialization.decode_record(message.content, "query_context", QueryContext)
        if simulated or (source is node_rows and is_simulated(context.node_config)):
            policy = ClientPolicy.for_simulation(query_context)
        else:
            policy, query_context = apply_node_policy(context, query_context, allow)
        try:
            query_type = query_types[message.metadata.message_type]
            query = serialization.decode_record(message.content, "query", query_type)
            name, dataset, query_context = source(context, query_context)
            policy = replace(policy, privacy=query_context.privacy, device=query_context.device)
            partition = RowPartition(name, dataset, query_context, policy)
            site = Site(partition, cache, use_features=query.accepts_features)
            app_mechanisms = create_mechanisms(message, context, query_context)
            mechanisms = build_mechanisms(message, query_context, policy, app_mechanisms)
            reply = answer_query(site, query, handler_by_type[query_type], mechanisms)
            records = serialization.encode_record(reply, "reply")
            if countersignature := countersign_query(name, query_context, policy):
                records |= serialization.encode_record(countersignature, "countersignature")
            return Message(RecordDict(dict(records)), reply_to=message)
        except Exception as error:
            description = describe_error(error, message.metadata.message_type, policy)
            return Message(description, reply_to=message)

    for message_type in query_types:
        category, action = message_type.split(".")
        getattr(app, category)(action)(handle_message)
    return app


def apply_node_policy(
    context: Context, query_context: QueryContext, allow: Collection[str]
) -> tuple[ClientPolicy, QueryContext]:
    """Return a real node's policy, and `query_context` with the settings that the node decides."""
    policy = ClientPolicy.from_node_config(context.node_config, allow)
    policy = policy.apply_server_privacy(query_context.privacy)
    data = DataConfig(holdout=query_context.data.holdout)
    return policy, replace(query_context, data=data, privacy=policy.privacy, device=policy.device)


def build_mechanisms(
    message: Message,
    query_context: QueryContext,
    policy: ClientPolicy,
    app_mechanisms: Sequence[PrivacyMechanism] = (),
) -> list[PrivacyMechanism]:
    """Return the privacy mechanisms for `message`, in the order in which its reply passes them."""
    mechanisms: list[PrivacyMechanism] = [MinSampleCount()]
    if query_context.budget or policy.budget_cap:
        mechanisms.append(DifferentialPrivacy())
    mechanisms += app_mechanisms
    if query_context.masking:
        query_digest = serialization.hash_record(message, "query")
        mechanisms.append(SecureAggregation(query_context.masking, query_digest))
    elif policy.secure:
        mechanisms.append(PlaintextFilter(lambda step: load_method(policy, step).needs_history))
    return mechanisms


def describe_error(error: Exception, message_type: str, policy: ClientPolicy) -> Error:
    """Log `error` and describe it. Its text may quote a sample, so a real client withholds it."""
    if isinstance(error, InputError):
        log.error("%s", error)
        reason = str(error) if policy.simulated else error.public_message
        return Error(BAD_INPUT, reason)
    if isinstance(error, DivergenceError):
        return Error(FAILED, str(error))
    text = error if policy.privacy.log_errors else "(privacy.log_errors=true shows its text)"
    frames, type_name = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
    log.error("%s failed:\n%s%s %s", message_type, frames, type_name, text)
    errno = error.errno if isinstance(error, OSError) else None
    cause = f" ({os.strerror(errno)})" if isinstance(errno, int) else ""
    return Error(FAILED, f"raised {type_name}{cause}; see its log")
