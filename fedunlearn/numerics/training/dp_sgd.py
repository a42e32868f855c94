"""DP-SGD (Abadi et al., 2016): Poisson sampling, per-sample clipping and Gaussian noise."""

import os
import secrets
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models.batching import BatchTransform, Inputs, select_rows
from fedunlearn.numerics.models.functional import call_with_parameters
from fedunlearn.numerics.models.norms import find_frozen_norms, find_tracking_norms
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY
from fedunlearn.numerics.training.augmentation import augment_batch
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig, step_optimizer

MAX_GRADIENT_ENTRIES = 2**22  # per-sample gradient entries in memory at one time


def draw_secure_uniform(count: int) -> Tensor:
    """Return `count` uniform values in (0, 1) from the operating system's secure generator.

    PyTorch's generator is unsuitable, because it has only 2³² seeds.
    """
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2**52)


def draw_secure_normal(count: int) -> Tensor:
    """Return `count` standard normal values from the operating system's secure generator."""
    return torch.special.ndtri(draw_secure_uniform(count))


def find_unsupported_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the non-frozen norm layers that mix the samples of a batch or track statistics."""
    batch_norms = {
        name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)
    }
    frozen = find_frozen_norms(model)
    return {
        name: module
        for name, module in (batch_norms | find_tracking_norms(model)).items()
        if name not in frozen
    }


def compute_row_gradients(model: nn.Module, inputs: Tensor, targets: Tensor, task: Task) -> Weights:
    """Return each trainable parameter's per-sample gradients, as (samples, *parameter shape).

    Each sample has a separate forward pass, so no layer can let one sample change another's
    gradient. The passes run under `vmap`, or in a loop if the model has data-dependent control
    flow, as the attention masks of Hugging Face's models do.
    """
    parameters = {name: tensor.detach() for name, tensor in get_trainable_parameters(model).items()}

    def compute_loss(values: Weights, row: Tensor, target: Tensor) -> Tensor:
        return task.compute_losses(
            call_with_parameters(model, values, (row[None],)), target[None]
        ).sum()

    def compute_isolated_loss(values: Weights, row: Tensor, target: Tensor) -> Tensor:
        # `vmap` rejects a forward pass that writes a row into the model. Here it writes to copies.
        state = dict(model.named_buffers()) | values
        return compute_loss({name: tensor.clone() for name, tensor in state.items()}, row, target)

    try:
        compute_gradients = vmap(grad(compute_loss), (None, 0, 0), randomness="different")
        return compute_gradients(parameters, inputs, targets)
    except RuntimeError:
        pairs = zip(inputs, targets, strict=True)
        gradients = [grad(compute_isolated_loss)(parameters, *pair) for pair in pairs]
        return {name: torch.stack([row[name] for row in gradients]) for name in parameters}


def sum_clipped_gradients(
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    max_grad_norm: float,
    task: Task = CROSS_ENTROPY,
) -> Weights:
    """Return the sum of the per-sample gradients, each clipped to the norm `max_grad_norm`."""
    gradients = compute_row_gradients(model, inputs, targets, task)
    flat_gradients = [values.reshape(len(inputs), -1).float() for values in gradients.values()]
    norms = torch.stack([values.norm(dim=1) for values in flat_gradients]).norm(dim=0)
    if not (is_finite := norms.isfinite()).all():  # raising would reveal the sample
        flat_gradients, norms = [values[is_finite] for values in flat_gradients], norms[is_finite]
    clip_factors = max_grad_norm / norms.clamp(min=max_grad_norm)
    return {
        name: (clip_factors @ values).view(gradients[name].shape[1:])
        for name, values in zip(gradients, flat_gradients, strict=True)
    }


def split_without_padding(batch: Tensor, max_size: int, *arrays: Inputs) -> Iterator[Tensor]:
    """Split the row indices `batch` into chunks whose rows have equal lengths in all `arrays`.

    Padding to a chunk's longest row would let that row change the gradients of the others.
    """
    if not len(batch):
        return
    indices = batch.numpy()
    lengths = [np.zeros(len(indices), np.int64)]
    for array in arrays:
        if (array_lengths := getattr(array, "lengths", None)) is not None:
            lengths.append(array_lengths[indices])
    _, groups = np.unique(np.stack(lengths, 1), axis=0, return_inverse=True)
    for group in range(groups.max() + 1):
        yield from torch.from_numpy(indices[groups == group]).split(max_size)


def set_training_mode(model: nn.Module) -> nn.Module:
    """Put `model` in training mode, except for its frozen norm layers, and return it."""
    model.train()
    for norm in find_frozen_norms(model).values():
        norm.eval()
    return model


def train_privately(
    model: nn.Module,
    transform: BatchTransform,
    x: Inputs,
    y: Inputs,
    sample_indices: Tensor,
    local_config: LocalTrainingConfig,
    *,
    steps: int,
    sample_rate: float,
    noise_multiplier: float,
    max_grad_norm: float,
    batch_size: float,
    task: Task = CROSS_ENTROPY,
) -> None:
    """Train `model` in place with `steps` steps of DP-SGD.

    Each step includes each sample with probability `sample_rate`, and adds Gaussian noise with
    standard deviation `noise_multiplier * max_grad_norm`. The sum is divided by the expected
    `batch_size`, because the actual size would reveal whether a sample was drawn.
    """
    parameters = get_trainable_parameters(set_training_mode(model))
    optimizer = local_config.create_optimizer(model)
    initial_parameters = {name: tensor.detach().clone() for name, tensor in parameters.items()}
    chunk_size = max(
        1, MAX_GRADIENT_ENTRIES // sum(tensor.numel() for tensor in parameters.values())
    )
    # With a known seed, one more row in a batch would shift the others' dropout in a known way.
    with use_global_seed(secrets.randbits(63), transform.device):
        for _ in range(steps):
            noisy_sums = {
                name: (noise_multiplier * max_grad_norm * draw_secure_normal(tensor.numel()))
                .view(tensor.shape)
                .to(tensor.device)
                for name, tensor in parameters.items()
            }
            batch = sample_indices[draw_secure_uniform(len(sample_indices)) < sample_rate]
            for chunk in split_without_padding(batch, chunk_size, x, y):
                inputs, targets = augment_batch(
                    select_rows(x, chunk), select_rows(y, chunk), local_config
                )
                clipped_sums = sum_clipped_gradients(
                    model, transform(inputs), targets.to(transform.device), max_grad_norm, task
                )
                for name, values in clipped_sums.items():
                    noisy_sums[name] += values
            for name, tensor in parameters.items():
                proximal_gradient = local_config.proximal * (
                    tensor.detach() - initial_parameters[name]
                )
                tensor.grad = torch.empty_like(tensor).copy_(
                    noisy_sums[name] / batch_size + proximal_gradient
                )
            step_optimizer(optimizer)
