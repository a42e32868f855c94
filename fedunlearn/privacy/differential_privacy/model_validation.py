"""Validate that DP-SGD can train a model: each row must have an independent gradient."""

import torch
from torch import nn

from fedunlearn.core.errors import InputError, format_list
from fedunlearn.numerics.generators import create_generator, use_global_seed
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models.batching import BatchTransform, compute_outputs
from fedunlearn.numerics.models.weights import copy_model
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.training import dp_sgd

PROBE_ROW_COUNT = 8


def validate_per_sample_gradients(model: nn.Module, example: LabeledBatch, task: Task) -> None:
    """Raise an `InputError` if `model` or `task` mixes rows, or `torch.func` cannot run them."""
    if layers := dp_sgd.find_unsupported_layers(model):
        layer_list = format_list(
            f"{name} ({type(layer).__name__})" for name, layer in layers.items()
        )
        raise InputError(
            f"privacy.epsilon cannot cover layers that pool the rows of a batch: {layer_list}."
            " Use GroupNorm or LayerNorm, or freeze them.",
            code="dp-batch-norm",
        )
    device = next(model.parameters()).device
    try:
        with use_global_seed(0, device):
            inputs = BatchTransform.plain(model)(example.x)
            model_copy = dp_sgd.set_training_mode(copy_model(model))
            dp_sgd.sum_clipped_gradients(model_copy, inputs, example.truth, 1.0, task)
    except Exception as error:  # the user's model may raise anything
        raise InputError(
            "privacy.epsilon needs per-sample gradients, which torch.func cannot compute for this"
            f" model: {type(error).__name__}: {error}",
            code="dp-model-unsupported",
        ) from error
    if task.may_couple_rows and _has_coupled_losses(model, example, task):
        raise InputError(
            "With privacy.epsilon, the loss is computed on each row alone, but task._target_ gives"
            " a row a loss that depends on the other rows of its batch. Use a loss that does not,"
            " or train without privacy.epsilon.",
            code="dp-coupled-loss",
        )


def _has_coupled_losses(model: nn.Module, example: LabeledBatch, task: Task) -> bool:
    """Return whether the losses of some synthetic rows change with the rest of their batch."""
    device, generator = next(model.parameters()).device, create_generator(0, "coupled rows")
    output_shape = compute_outputs(model, BatchTransform.plain(model), example.x).shape[1:]
    outputs = torch.rand(3, PROBE_ROW_COUNT, *output_shape, generator=generator)
    targets = torch.rand(3, PROBE_ROW_COUNT, *example.truth.shape[1:], generator=generator)
    targets = targets.round().to(example.truth.dtype)
    targets[2] = 1  # so that the batches differ in their label frequencies too
    losses = []
    for parts in ([0, 1], [0, 2]):
        batch = (values[parts].flatten(0, 1).to(device) for values in (outputs, targets))
        # The seed makes a stochastic loss draw the same numbers for both batches.
        with use_global_seed(0, device), torch.no_grad():
            losses.append(task.compute_losses(*batch)[:PROBE_ROW_COUNT])
    return not torch.allclose(losses[0], losses[1], rtol=1e-4, atol=1e-6, equal_nan=True)
