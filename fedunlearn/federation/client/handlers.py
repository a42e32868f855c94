"""The default handlers of the queries for a client's name, training and curvature."""

from dataclasses import replace

import torch
from torch import nn

from fedunlearn.federation.client.holdout_loss import sum_holdout_loss
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import (
    Curvature,
    Diagonals,
    FrozenWeightsQuery,
    FrozenWeightsReply,
    NameQuery,
    NameReply,
    Train,
    Update,
)
from fedunlearn.numerics.models.relearn_net import RelearnNet


def handle_name_query(site: Site, query: NameQuery) -> NameReply:
    """Return the client's name."""
    return NameReply(name=site.name)


def handle_train(site: Site, query: Train) -> Update:
    """Train for one round on the retained rows, and return the trained values."""
    model = site.load(query.weights)
    holdout_sums = sum_holdout_loss([site] if query.with_holdout_loss else [], model)
    if query.mask:
        model = RelearnNet(model, query.mask)
    mean_loss = site.fit(model, query)
    return build_update(model, query, len(site.retained), mean_loss, holdout_sums)


def build_update(
    model: nn.Module,
    query: Train,
    row_count: int,
    mean_loss: float,
    holdout_sums: tuple[float, int],
) -> Update:
    """Return the reply of a client or a cohort, given the result of `sum_holdout_loss`.

    A tensor that arrived as float16 is returned as float16.
    """
    update = Update.of(model, row_count, mean_loss)
    values = {
        name: tensor.detach().half() if query.weights[name].dtype == torch.float16 else tensor
        for name, tensor in update.values.items()
    }
    return replace(
        update, values=values, holdout_loss=holdout_sums[0], holdout_count=holdout_sums[1]
    )


def handle_curvature(site: Site, query: Curvature) -> Diagonals:
    """Return the Hessian diagonals, summed over the forget rows and over the retained rows."""
    model = site.load(query.weights)
    forget_indices, retained_indices = site.padded_split()
    return Diagonals(
        forget=site.hessian_diagonal(model, forget_indices, query, "forget"),
        retain=site.hessian_diagonal(model, retained_indices, query, "retain"),
    )


def handle_frozen_weights(site: Site, query: FrozenWeightsQuery) -> FrozenWeightsReply:
    """Store the frozen weights if `query` has them, and return whether the client has them."""
    if query.tensors:
        return FrozenWeightsReply(has_weights=site.runner.store_frozen_weights(query.tensors))
    return FrozenWeightsReply(has_weights=site.runner.restore_frozen_weights() is not None)
