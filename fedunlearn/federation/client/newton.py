"""The handlers of Newton's method: sums of gradients and Hessians over the retained rows."""

from hashlib import sha256

import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.federation.client.evaluation import handle_evaluate
from fedunlearn.federation.client.holdout_loss import sum_holdout_loss
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import Certificate, Certify, NewtonStep, NewtonSums
from fedunlearn.numerics.convex.head import LinearHead
from fedunlearn.numerics.convex.sums import (
    DIRECTIONS,
    PARAMETERS,
    FeatureBatch,
    build_gradient_query,
    compute_sums,
)
from fedunlearn.numerics.models.batching import map_batches, select_rows
from fedunlearn.numerics.models.encoding import get_table_statistics
from fedunlearn.numerics.models.weights import WeightedSum, Weights, hash_weights

MAX_BATCH_VALUES = 2**22


def handle_newton_step(site: Site, query: NewtonStep) -> NewtonSums:
    """Return the sums that `query.tensors` asks for."""
    head = LinearHead.from_model(site.load(query.weights))
    loss_sum, row_count = sum_holdout_loss([site], head.model)
    sums = _sum_retained_rows(site, head, query.tensors)
    return NewtonSums(sums=sums, holdout_loss=loss_sum, holdout_count=row_count)


def handle_certify(site: Site, query: Certify) -> Certificate:
    """Return the evaluation statistics, and the gradient at the last of `query.models`."""
    statistics, weights = handle_evaluate(site, query).statistics, query.models[-1]
    head = LinearHead.from_model(site.load(weights))
    sums = _sum_retained_rows(site, head, build_gradient_query(head.read_parameters(weights)))
    return Certificate(statistics=statistics, sums=sums)


def _sum_retained_rows(site: Site, head: LinearHead, tensors: Weights) -> Weights | None:
    """Sum over the retained rows, with the secret weights that the audit of row sets requires."""
    task, indices = site.task, site.retained
    row_weights = torch.from_numpy(site.protection.get_row_weights(indices))
    if not row_weights.any():
        return None
    site.partition.record_training()
    site.inputs.used_mask[indices.numpy()] = True
    tensors = {name: tensor.to(site.device) for name, tensor in tensors.items()}
    output_count, width = tensors[PARAMETERS].shape
    values_per_row = width + output_count * len(tensors.get(DIRECTIONS, range(output_count)))
    batch_size = len(indices) if task.may_couple_rows else MAX_BATCH_VALUES // values_per_row + 1
    has_intercept, total = bool(task.has_intercept and head.bias_name), WeightedSum()
    for batch in indices.split(batch_size):
        features = _get_features(site, head, batch).to(site.device, torch.float64)
        rows = FeatureBatch(
            F.pad(features, (0, 1), value=float(has_intercept)),
            select_rows(site.targets, batch).to(site.device),
            row_weights[batch].to(site.device),
            *head.get_output_scaling(),
        )
        total.add(compute_sums(task, rows, tensors))
    return total.total


def _get_features(site: Site, head: LinearHead, indices: Tensor) -> Tensor:
    """Return the head's inputs. They are cached for the command, unless the backbone's are."""

    def process_batch(positions: Tensor) -> Tensor:
        return head.compute_features(site.transform(select_rows(site.inputs, indices[positions])))

    def compute_features() -> Tensor:
        return map_batches(head.model, site.inputs, indices, process_batch)

    cache, fixed_inputs = site.runner.cache, site.query_context.fixed_inputs
    if fixed_inputs is None or site.runner.split is not None:
        return compute_features()
    width, statistics = head.layer.in_features, get_table_statistics(head.model)
    key = site.name, "head", sha256(indices.numpy().data).digest(), hash_weights(statistics)
    byte_count = len(indices) * width * head.layer.weight.itemsize
    if not cache.can_cache_recomputable(fixed_inputs.command_id, key, byte_count):
        return compute_features()
    return cache.get_features(fixed_inputs.command_id, key, compute_features)
