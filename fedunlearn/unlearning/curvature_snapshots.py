"""Collect the curvature that substitutes for a client which later withdraws while unavailable."""

from fedunlearn.core.requests import Request
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import Curvature, Diagonals
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.storage.run_directory import RunDirectory
from fedunlearn.storage.snapshots import write_snapshot


def take_snapshot(
    directory: RunDirectory, federation: Federation, weights: Weights, snapshot_id: str
) -> None:
    """Store each training client's curvature at `weights`, computed as if it were withdrawing."""
    clients = federation.clients.training_clients
    withdrawing = federation.with_scope(request=Request(clients=clients))
    seed = derive_seed(federation.query_context.seed, "snapshot")
    query = Curvature(weights=weights, estimator="importance", seed=seed)
    expected = ReplySpec(Diagonals, federation.select_parameters(weights))
    with federation.progress.stage("Storing curvature", len(clients)) as advance:
        for name, reply in withdrawing.query_each_client(query, clients, expected):
            write_snapshot(directory, snapshot_id, name, reply.forget or {})
            advance()
