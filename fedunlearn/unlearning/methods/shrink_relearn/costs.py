"""Estimate the cost of shrinking and relearning, in rounds with all clients."""

from typing import NamedTuple

from fedunlearn.numerics.models.weights import drop_unchanged_weights
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.shrink_relearn.curvature import (
    compute_effective_step_size,
    count_factor_values,
)
from fedunlearn.unlearning.methods.shrink_relearn.settings import ShrinkRelearnSettings

FACTOR_COST, FORWARD_COST = 2.0, 0.3  # the time for one row, relative to a training step's
GRADIENT_TRAFFIC_FACTOR = 1.25  # for a round in which clients also send their gradient
FORWARD_PASSES_PER_FORGET_ROW = 6  # two models, each without, with and with mirrored watermarks


class CostEstimate(NamedTuple):
    """The time and the traffic of an operation, each in rounds of training."""

    time: float
    traffic: float


def estimate_attempt_cost(job: UnlearningContext, settings: ShrinkRelearnSettings) -> CostEstimate:
    """Estimate one attempt, with the curvature query and the checks on the forget rows."""
    clients, epochs = job.federation.clients, job.federation.train.epochs
    curvature_cost = FACTOR_COST * min(settings.factor_rows, clients.retained_rows)
    check_cost = FORWARD_COST * FORWARD_PASSES_PER_FORGET_ROW * clients.forget_rows
    model_size = sum(
        t.numel()
        for t in drop_unchanged_weights(job.weights, job.federation.setup.frozen_weights).values()
    )
    client_fraction = min(1, settings.factor_clients / len(clients.training_clients))
    round_traffic = 1 if compute_effective_step_size(job) else GRADIENT_TRAFFIC_FACTOR
    return CostEstimate(
        time=settings.rounds + (curvature_cost + check_cost) / (epochs * clients.retained_rows),
        traffic=settings.rounds * round_traffic
        + client_fraction * (1 + count_factor_values(job) / model_size) / 2,
    )
