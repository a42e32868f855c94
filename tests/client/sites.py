"""A linear model, and helpers that send a query to one client."""

import numpy as np
import torch
from flwr.app import Context, RecordDict

import fedunlearn
from fedunlearn.core.config.schema import ModelSpec, TrainConfig
from fedunlearn.core.requests import Selection
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client.mechanisms import answer_query
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.client.site import Site
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.messages import ClientMetadata, QueryContext, Train, serialization
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.privacy.min_sample_count import MinSampleCount
from fedunlearn.runtime.client_app import get_default_handlers

FEATURE_COUNT = 100
SPEC = ModelSpec(
    name="mlp",
    target=None,
    arguments={"hidden": []},
    search_path=None,
    shape=[FEATURE_COUNT],
    integer_inputs=False,
    classes=2,
    seed=0,
)
WEIGHTS = copy_weights(build_model(SPEC))
# The model classifies every row of `make_one_hot_dataset` correctly.
WEIGHTS["1.weight"][torch.arange(FEATURE_COUNT) % 2, torch.arange(FEATURE_COUNT)] += 1


def make_one_hot_dataset(row_count, holdout_count=0):
    """Return rows of which the nth has only feature n, so that a sum shows which rows are in it."""
    indices = np.arange(row_count)
    x = np.eye(FEATURE_COUNT, dtype="float32")[:row_count]
    return ClientDataset(x, indices % 2, indices.astype(str), indices >= row_count - holdout_count)


def make_train_query(**settings):
    local_config = build_local_config(TrainConfig(**settings))
    return Train(weights=WEIGHTS, local_config=local_config, seed=0)


def build_site(dataset, state_directory, forget_ids=(), name="north"):
    """Return a simulated client with `dataset`, during a request for `forget_ids`."""
    query_context = QueryContext(
        seed=0,
        device="cpu",
        model=SPEC,
        forget=Selection(ids=[str(row_id) for row_id in forget_ids]),
        state_directory=str(state_directory),
    )
    policy = ClientPolicy.for_simulation(query_context)
    return Site(RowPartition(name, dataset, query_context, policy), ModelCache())


def answer_with_minimum(site, query, handler=None):
    """Return the reply to `query`, once it has passed the minimum sample count."""
    handler = handler or get_default_handlers()[type(query)]
    return answer_query(site, query, handler, [MinSampleCount()])


def build_app(row_count, handlers=None):
    """Return the app of a real client with `row_count` one-hot rows."""
    dataset = make_one_hot_dataset(row_count)
    return fedunlearn.client_app(
        lambda _, query_context: ("north", dataset, query_context), handlers=handlers
    )


def send_query(app, query, query_context, reply_type=ClientMetadata, node_config=None):
    """Return the decoded reply of `app`, or the reason in its error reply."""
    content = RecordDict(
        serialization.encode_record(query, "query")
        | serialization.encode_record(query_context, "query_context")
    )
    message = serialization.create_message(content, 2, query.kind)
    reply = app(message, Context(0, 2, node_config or {}, RecordDict(), {}))
    if reply.has_error():
        return reply.error.reason
    return serialization.decode_record(reply.content, "reply", reply_type)
