"""The statistics that a task derives from the retained rows: class weights and target scales.

Each command recomputes them, so that none depends on a forgotten row.
"""

from dataclasses import replace

import numpy as np
import torch

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.config.task_settings import BALANCED, TaskSpec
from fedunlearn.core.errors import InputError
from fedunlearn.core.names import resolve_class_index
from fedunlearn.federation.server.aggregation import add_values
from fedunlearn.federation.server.participants import Participants
from fedunlearn.messages import ColumnTotals
from fedunlearn.numerics.models.encoding import TARGET_MEAN, TARGET_SCALE
from fedunlearn.numerics.models.weights import Weights


def resolve_task_spec(spec: ModelSpec, clients: Participants) -> TaskSpec:
    """Return the task's settings for the clients, with numeric class weights or target scales."""
    if spec.scaled_targets:
        return replace(
            spec.task, scale=compute_target_statistics(spec, clients)[TARGET_SCALE].tolist()
        )
    if spec.task.class_weights is None:
        return spec.task
    counts = clients.count_rows_by_class(spec.classes)[1]
    weights = _compute_class_weights(spec, counts)
    # A mean of 1 over the rows keeps the meaning of the learning rate.
    mean = weights @ counts / counts.sum() if counts.any() else weights.mean()
    return replace(spec.task, class_weights=(weights / mean).tolist())


def _compute_class_weights(spec: ModelSpec, counts: np.ndarray) -> np.ndarray:
    configured, weights = spec.task.class_weights, np.ones(spec.classes)
    if configured == BALANCED:
        return 1 / np.where(counts > 0, counts, max(counts.max(), 1))
    if isinstance(configured, dict):
        for label, weight in configured.items():
            try:
                weights[resolve_class_index(label, spec.labels, spec.classes)] = weight
            except InputError:
                # A label is erased from the spec when the last client that had it withdraws.
                if None not in (spec.labels or ()):
                    raise
        return weights
    if len(configured or ()) != spec.classes:
        raise InputError(
            f"task.class_weights needs {spec.classes} weights, one for each class, and has"
            f" {len(configured or ())}.",
            code="class-weight-count",
        )
    return np.array(configured)


def compute_target_statistics(spec: ModelSpec, clients: Participants) -> Weights:
    """Compute each target's mean and standard deviation. With too few rows they are 0 and 1."""
    totals: list[ColumnTotals] = []
    for metadata in clients.values():
        totals = add_values(totals, metadata.target_sums)
    means, scales = torch.zeros(spec.outputs), torch.ones(spec.outputs)
    for index, target in enumerate(totals):
        if target.count:
            mean = target.total / target.count
            deviation = max(0.0, float(target.squares / target.count - mean**2)) ** 0.5
            means[index] = float(mean)
            scales[index] = deviation if deviation > 1e-7 * abs(mean) else 1.0
    return {TARGET_MEAN: means, TARGET_SCALE: scales}
