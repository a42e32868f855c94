"""Send frozen weights to each client at most once. Later queries carry only their hash."""

from dataclasses import replace

from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import FrozenWeightsQuery, FrozenWeightsReply
from fedunlearn.numerics.models.weights import Weights, hash_weights, select_frozen_weights

MISMATCH_REASON = "has a model whose frozen layers differ from the server's"


def distribute_frozen_weights(federation: Federation, weights: Weights) -> Federation:
    """Send the frozen part of `weights` to the clients that have not built or stored the same."""
    frozen_weights = select_frozen_weights(federation.model, weights)
    if not frozen_weights:
        return federation
    federation = federation.with_query_context(frozen_hash=hash_weights(frozen_weights))
    replies = federation.query_each_client(
        FrozenWeightsQuery(), federation.clients.all_clients, ReplySpec(FrozenWeightsReply)
    )
    if recipients := [name for name, reply in replies if not reply.has_weights]:
        query = FrozenWeightsQuery(tensors=frozen_weights)
        expected = ReplySpec(
            FrozenWeightsReply,
            validator=lambda reply: None if reply.has_weights else MISMATCH_REASON,
        )
        with federation.progress.stage("Sending the frozen weights"):
            list(federation.query_each_client(query, recipients, expected))
    return replace(federation, setup=replace(federation.setup, frozen_weights=frozen_weights))
