"""Local training of several clients at once on a GPU, each with its own model and stream.

A client launches the kernels of `local.train_on_batches`, so its result is bit-identical. One
client's kernels are too small to fill a GPU, and launching them takes longer than running them.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models.batching import BatchTransform, move_model_to_device, select_rows
from fedunlearn.numerics.models.weights import get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.training import local, muon
from fedunlearn.numerics.training.cuda_graphs import GraphedFunction, is_static_function
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig, step_optimizer
from fedunlearn.numerics.training.stacked import ClientBatches


class Replica:
    """A model with a CUDA stream, and the graphs of its forward and backward pass."""

    def __init__(
        self, model: nn.Module, transform: BatchTransform, task: Task, config: LocalTrainingConfig
    ) -> None:
        self.model, self.transform = model, transform
        self.stream = torch.cuda.Stream(transform.device)
        self._parameters = parameters = list(get_trainable_parameters(model).values())
        self._gradients = gradients = [torch.empty_like(tensor) for tensor in parameters]
        autocast = local.create_autocast(config, transform.device)

        # Not a method: a reference cycle could free the graphs during another graph's capture.
        def compute_gradients(x: Tensor, y: Tensor, offsets: Tensor | None = None) -> Tensor:
            with nullcontext() if offsets is None else local.shift_logits(model, offsets), autocast:
                loss = task.compute_batch_loss(model, x, y)
            torch._foreach_copy_(gradients, torch.autograd.grad(loss, parameters))
            return loss.detach()

        self._graphed_pass = GraphedFunction(compute_gradients)
        self._graphed_orthogonalization = GraphedFunction(muon.orthogonalize_matrix)

    def iterate_steps(self, client: ClientBatches, config: LocalTrainingConfig) -> Iterator[Tensor]:
        """Launch one step of `client` for each item, which is the step's loss."""
        optimizer = replace(
            config, lr=client.lr, weight_decay=client.weight_decay
        ).create_optimizer(self.model)
        if isinstance(optimizer, muon.Muon):
            optimizer.orthogonalize = self._graphed_orthogonalization
        local.set_training_mode(self.model)
        indices, device = torch.from_numpy(client.sample_indices), self.transform.device
        inputs = self.transform(select_rows(client.inputs, indices))
        targets = select_rows(client.targets, indices).to(device, non_blocking=True)
        offsets = [] if client.logit_offsets is None else [client.logit_offsets.to(device)]
        for batch in zip(*(t.split(client.batch_sizes) for t in (inputs, targets)), strict=True):
            loss = self._graphed_pass(*batch, *offsets).clone()
            for tensor, gradient in zip(self._parameters, self._gradients, strict=True):
                tensor.grad = gradient
            step_optimizer(optimizer)
            yield loss


def train_replicas(
    replicas: Sequence[Replica], clients: Sequence[ClientBatches], config: LocalTrainingConfig
) -> list[float]:
    """Train each of `replicas` on one of `clients`, and return their mean losses."""
    main_stream = torch.cuda.current_stream()
    steps = [
        replica.iterate_steps(client, config)
        for replica, client in zip(replicas, clients, strict=True)
    ]
    losses: list[list[Tensor]] = [[] for _ in clients]
    for replica in replicas:
        replica.stream.wait_stream(main_stream)
    try:
        for step_index in range(max(len(client.batch_sizes) for client in clients)):
            for index, client in enumerate(clients):
                if step_index < len(client.batch_sizes):
                    torch.cuda.set_stream(replicas[index].stream)
                    losses[index].append(next(steps[index]))
    finally:
        torch.cuda.set_stream(main_stream)
        for replica in replicas:
            main_stream.wait_stream(replica.stream)
    return [local.compute_mean_loss(client_losses) for client_losses in losses]


def measure_activation_bytes(
    model: nn.Module, task: Task, example: LabeledBatch, device: torch.device
) -> int | None:
    """Return the activation bytes of a row, or None if a `Replica` cannot run `model` and `task`.

    This trains `model` and moves it to `device`, so pass a copy.
    """
    transform = move_model_to_device(model, example.x, device)
    inputs, targets = transform(example.x), example.y.to(device)
    byte_counts = []

    def compute_gradients() -> None:
        initial_bytes = torch.cuda.memory_allocated(device)
        loss = task.compute_batch_loss(model, inputs, targets)
        byte_counts.append(torch.cuda.memory_allocated(device) - initial_bytes)
        parameters = list(get_trainable_parameters(model).values())
        if any(gradient.is_sparse for gradient in torch.autograd.grad(loss, parameters)):
            raise TypeError("A graph cannot return sparse gradients.")

    local.set_training_mode(model)
    return byte_counts[-1] // len(inputs) if is_static_function(compute_gradients, model) else None
