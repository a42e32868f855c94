"""Local training of many clients at once, on copies of a model that are stacked along a new axis.

Each client takes the steps that `local.train_on_batches` would take, up to rounding. Batches are
padded to one size with rows of weight 0, so the model and the loss must treat rows independently.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models.batching import BatchTransform
from fedunlearn.numerics.models.functional import call_with_parameters
from fedunlearn.numerics.models.relearn_net import RelearnNet
from fedunlearn.numerics.models.weights import WeightedSum, Weights, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.training.local import create_autocast, set_training_mode
from fedunlearn.numerics.training.optimizers import (
    GradientMeter,
    LocalTrainingConfig,
    add_proximal_term,
    step_optimizer,
)

PROBE_NOISE_SCALE = 0.1  # on the parameters, of which one that starts at 0 would hide its layer
PROBE_TOLERANCE = 1e-4  # relative to the largest output


@dataclass(frozen=True, kw_only=True, slots=True)
class ClientBatches:
    """One client's rows, and its batches of a round."""

    inputs: Tensor
    targets: Tensor
    sample_indices: np.ndarray  # of all batches, in the order of the steps
    batch_sizes: list[int]
    weight: int  # in the mean over the clients
    lr: float
    weight_decay: float
    task: Task
    logit_offsets: Tensor | None = None


def can_stack_task(task: Task) -> bool:
    """Return whether the loss of a batch is the plain mean of independent losses of its rows."""
    return not task.may_couple_rows and type(task).compute_batch_loss is Task.compute_batch_loss


def can_stack_model(model: nn.Module, example: Tensor) -> bool:
    """Return whether `model` runs under `torch.vmap` as it does alone, on two rows in `example`.

    That excludes random draws, changes to buffers, and outputs that depend on other rows. The
    probe changes the parameters, so pass a copy.
    """
    set_training_mode(model)
    buffers = [tensor.clone() for tensor in model.buffers()]
    with use_global_seed(0, example.device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop
        for tensor in get_trainable_parameters(model).values():
            tensor.data += PROBE_NOISE_SCALE * torch.randn_like(tensor)
        row_indices = torch.tensor([[0, 1, 1], [0, 0, 0]])
        try:
            outputs = StackedModel(model, 2).compute_outputs(example[row_indices])
            outputs.sum().backward()
            expected = model(example)[row_indices]
            error = (outputs - expected).abs().max() / expected.abs().max()
        except Exception:  # vmap has many errors for what it does not support
            return False
    pairs = zip(buffers, model.buffers(), strict=True)
    return bool(error < PROBE_TOLERANCE) and all(torch.equal(*pair) for pair in pairs)


class StackedModel:
    """`count` trainable copies of a model's parameters, along a new first axis.

    The weight of a linear layer is stored transposed. That is the layout of its gradient, which
    then needs no copy. It changes the step of no optimizer.
    """

    def __init__(self, model: nn.Module, count: int) -> None:
        self.model, trainable = model, get_trainable_parameters(model)
        linear_ids = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Linear)}
        self._transposed_names = {name for name in trainable if id(trainable[name]) in linear_ids}
        self.start = {
            name: tensor.detach().contiguous()
            for name, tensor in self._transpose(trainable).items()
        }
        self.parameters = {
            name: tensor.repeat(count, *[1] * tensor.ndim).requires_grad_()
            for name, tensor in self.start.items()
        }

    def compute_outputs(self, inputs: Tensor) -> Any:
        """Return the outputs of each copy on its batch in `inputs`."""
        return torch.vmap(self._call_copy)(self._transpose(self.parameters), inputs)

    def sum_copies(self, stacked: Weights, fractions: Tensor) -> Weights:
        """Return the sums along the first axis, weighted by `fractions`, in the model's layout."""
        return self._transpose(
            {name: torch.tensordot(fractions, t.to(fractions), 1) for name, t in stacked.items()}
        )

    def _call_copy(self, parameters: Weights, batch: Tensor) -> Any:
        model = self.model
        if isinstance(model, RelearnNet):
            parameters = model.scatter_values(parameters.values())
            model = model.model
        return call_with_parameters(model, parameters, (batch,))

    def _transpose(self, tensors: Weights) -> Weights:
        return {name: t.mT if name in self._transposed_names else t for name, t in tensors.items()}


def train_stacked(
    model: nn.Module,
    clients: Sequence[ClientBatches],
    local_config: LocalTrainingConfig,
    with_gradient: bool = False,
) -> tuple[float, Weights]:
    """Train a copy of `model` for each of `clients`, and set `model` to their weighted mean.

    Return the weighted means of the clients' mean losses and, if `with_gradient`, mean gradients.
    """
    set_training_mode(model)
    total_weight, means = sum(client.weight for client in clients), _ClientMeans()
    clients_by_lr = defaultdict(list)
    for client in sorted(clients, key=lambda client: len(client.batch_sizes)):
        clients_by_lr[client.lr, client.weight_decay].append(client)
    for (lr, weight_decay), group in clients_by_lr.items():
        fractions = torch.tensor([client.weight / total_weight for client in group])
        _train_stack(
            model,
            group,
            replace(local_config, lr=lr, weight_decay=weight_decay),
            with_gradient,
            fractions,
            means,
        )
    with torch.no_grad():
        for name, tensor in get_trainable_parameters(model).items():
            tensor += means.changes.total[name].to(tensor.dtype)
    gradients = {name: mean.bfloat16() for name, mean in means.gradients.total.items()}
    return float(means.losses.total["loss"]), gradients


class _ClientMeans:
    """The running weighted means over the clients that have taken their last step."""

    def __init__(self) -> None:
        self.changes, self.gradients, self.losses = WeightedSum(), WeightedSum(), WeightedSum()


def _train_stack(
    model: nn.Module,
    clients: Sequence[ClientBatches],
    local_config: LocalTrainingConfig,
    with_gradient: bool,
    fractions: Tensor,
    means: _ClientMeans,
) -> None:
    """Train `clients`, which are sorted by step count, and add their `fractions` to `means`.

    A client that has finished stays in the stack, and its later steps are not used.
    """
    transform, stack = BatchTransform.plain(model), StackedModel(model, len(clients))
    inputs = transform(torch.cat([client.inputs for client in clients]))
    targets = torch.cat([client.targets for client in clients]).to(transform.device)
    step_indices, step_weights = _pad_batches(clients)
    step_indices, step_weights = step_indices.to(transform.device), transform(step_weights)
    offsets = [client.logit_offsets for client in clients if client.logit_offsets is not None]
    logit_offsets = transform(torch.stack(offsets)[:, None]) if offsets else None
    task_counts = [(task, len(list(run))) for task, run in groupby(c.task for c in clients)]
    step_counts = np.array([len(client.batch_sizes) for client in clients])
    fractions, parameters = transform(fractions), stack.parameters
    optimizer = local_config.create_stacked_optimizer(model, parameters)
    autocast = create_autocast(local_config, transform.device)
    meter = GradientMeter(parameters if with_gradient else {})
    loss_sums = torch.zeros_like(fractions)

    with meter, add_proximal_term(parameters.values(), local_config.proximal):
        for step, (indices, weights) in enumerate(zip(step_indices, step_weights, strict=True), 1):
            batch = inputs.index_select(0, indices.flatten()).unflatten(0, indices.shape)
            with autocast:
                outputs = stack.compute_outputs(batch)
                if logit_offsets is not None:
                    outputs = outputs + logit_offsets.to(outputs)
                losses = (
                    _compute_row_losses(task_counts, outputs, targets[indices]) * weights
                ).sum(1)
            losses.sum().backward()
            step_optimizer(optimizer)
            loss_sums += losses.detach()
            finished = slice(*step_counts.searchsorted([step, step + 1]).tolist())
            if finished.start == finished.stop:
                continue
            with torch.no_grad():
                changes = {name: t[finished] - stack.start[name] for name, t in parameters.items()}
                gradients = {name: t[finished] for name, t in meter.compute_mean().items()}
                means.changes.add(stack.sum_copies(changes, fractions[finished]))
                means.gradients.add(stack.sum_copies(gradients, fractions[finished]))
                means.losses.add({"loss": fractions[finished] @ loss_sums[finished] / step})


def _pad_batches(clients: Sequence[ClientBatches]) -> tuple[Tensor, Tensor]:
    """Return each step's row indices and row weights, both as (steps, clients, batch size).

    The indices refer to the concatenated rows of `clients`. Padding repeats a client's last row.
    """
    sizes = np.array(list(zip_longest(*(c.batch_sizes for c in clients), fillvalue=0)))[..., None]
    ends = sizes.T.cumsum().reshape(sizes.T.shape).T
    columns = np.arange(sizes.max())
    positions = np.minimum(ends - sizes + columns, ends - 1)
    first_rows = np.cumsum([0, *(client.targets.shape[0] for client in clients[:-1])])
    indices = np.concatenate([client.sample_indices for client in clients])[positions]
    indices, weights = indices + first_rows[:, None], (columns < sizes) / sizes.clip(min=1)
    return torch.from_numpy(indices).contiguous(), torch.from_numpy(weights).contiguous()


def _compute_row_losses(
    task_counts: Sequence[tuple[Task, int]], outputs: Tensor, targets: Tensor
) -> Tensor:
    """Return the losses as (clients, batch size). Each task applies to its count of clients."""
    counts = [count for _, count in task_counts]
    losses = [
        task.compute_losses(task_outputs.flatten(0, 1), task_targets.flatten(0, 1))
        for (task, _), task_outputs, task_targets in zip(
            task_counts, outputs.split(counts), targets.split(counts), strict=True
        )
    ]
    return torch.cat(losses).view(outputs.shape[:2])
