"""Local training of several clients in turn, for steps that are too large to gain from stacking.

A step evicts the interpreter from a CPU's cache, so the code around a client's few steps takes as
long as one of them. A cohort runs that code once for all its clients.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.numerics.models.batching import BatchTransform, compute_outputs, select_rows
from fedunlearn.numerics.models.weights import WeightedSum, Weights, get_trainable_parameters
from fedunlearn.numerics.training.local import set_training_mode
from fedunlearn.numerics.training.optimizers import (
    GradientMeter,
    LocalTrainingConfig,
    add_proximal_term,
    step_optimizer,
)
from fedunlearn.numerics.training.stacked import ClientBatches

MAX_STACKED_MULTIPLY_ADDS = 2**23  # of a client's step on a CPU
OPTIMIZER_ROW_COUNT = 16  # an optimizer step takes as long as this many rows


def count_layer_multiply_adds(model: nn.Module, example: Tensor) -> float:
    """Return the multiply-adds of the linear and convolutional layers, per row of `example`."""
    counts = []

    def count_multiply_adds(layer: Any, _: Any, output: Tensor) -> None:
        counts.append(layer.weight[0].numel() * output.numel() / len(example))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                hooks.enter_context(layer.register_forward_hook(count_multiply_adds))
        compute_outputs(model, BatchTransform.plain(model), example)
    return sum(counts)


def count_step_rows(row_count: int, local_config: LocalTrainingConfig) -> int:
    """Return the rows that cost as much as a step of a client with `row_count` rows."""
    batch_size = local_config.adapt_to_sample_count(row_count).batch_size
    return max(min(batch_size, row_count), OPTIMIZER_ROW_COUNT)


def train_sequentially(
    model: nn.Module,
    transform: BatchTransform,
    clients: Sequence[ClientBatches],
    local_config: LocalTrainingConfig,
    with_gradient: bool = False,
) -> tuple[float, Weights]:
    """Do what `train_stacked` does, under the same conditions, with one client at a time."""
    set_training_mode(model)
    parameters = get_trainable_parameters(model)
    tensors = [tensor.detach() for tensor in parameters.values()]
    start, means = ([tensor.clone() for tensor in tensors] for _ in range(2))
    total_weight, finished_weight = sum(client.weight for client in clients), 0
    mean_loss, gradients = 0.0, WeightedSum()
    for client, steps in [(client, _list_steps(client, transform)) for client in clients]:
        config = replace(local_config, lr=client.lr, weight_decay=client.weight_decay)
        optimizer, step_losses = config.create_optimizer(model), []
        meter = GradientMeter(parameters if with_gradient else {})
        with meter, add_proximal_term(parameters.values(), config.proximal):
            for inputs, targets in steps:
                outputs = model(inputs)
                if client.logit_offsets is not None:
                    outputs = outputs + client.logit_offsets.to(outputs)
                loss = client.task.compute_losses(outputs, targets).mean()
                loss.backward()
                step_optimizer(optimizer)
                step_losses.append(loss.item())
        finished_weight += client.weight
        torch._foreach_lerp_(means, tensors, client.weight / finished_weight)
        torch._foreach_copy_(tensors, means if client is clients[-1] else start)
        mean_loss += sum(step_losses) / len(steps) * client.weight / total_weight
        gradients.add(meter.compute_mean(), client.weight / total_weight)
    return mean_loss, {name: mean.bfloat16() for name, mean in gradients.total.items()}


def _list_steps(client: ClientBatches, transform: BatchTransform) -> list[tuple[Tensor, Tensor]]:
    indices = torch.from_numpy(client.sample_indices)
    rows = transform(select_rows(client.inputs, indices)), select_rows(client.targets, indices)
    return list(zip(*(tensor.split(client.batch_sizes) for tensor in rows), strict=True))
