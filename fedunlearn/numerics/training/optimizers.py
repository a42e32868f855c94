"""The client's and the server's optimizers, and gradient hooks for local training."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.training.muon import Muon

SECOND_MOMENT_DECAY = 0.999
MAX_LR_FACTOR = 2.0
MAX_BATCH_SIZE_MULTIPLE = 8  # of `batch_size`, so that a large client does not run out of memory


class LocalOptimizer(Protocol):
    """The part of `torch.optim.Optimizer` that local training uses."""

    param_groups: list[dict[str, Any]]

    def step(self) -> Any:
        """Update every parameter that has a gradient."""


class FunctionalSgd:
    """`torch.optim.SGD` without its hooks, which take a third of a small model's step."""

    def __init__(self, parameters: list[Tensor], **settings: Any) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters}]
        self.settings: dict[str, Any] = dict(
            settings, dampening=0.0, nesterov=False, maximize=False
        )
        self.momentum_buffers: dict[Tensor, Tensor | None] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient."""
        tensors = [tensor for tensor in self.param_groups[0]["params"] if tensor.grad is not None]
        buffers = [self.momentum_buffers.get(tensor) for tensor in tensors]
        sgd(tensors, [tensor.grad for tensor in tensors], buffers, **self.settings)
        self.momentum_buffers.update(zip(tensors, buffers, strict=True))


@dataclass(frozen=True, kw_only=True)
class LocalTrainingConfig:
    """One client's training settings for one round. Optimizer state is reset in every round."""

    lr: float
    momentum: float
    weight_decay: float
    batch_size: int
    epochs: float
    shift: int
    flip: bool
    mixed_precision: bool
    marks: float = 0.0
    optimizer: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    proximal: float = 0.0
    max_step_size: float | None = None  # for Muon
    step_count: int | None = None  # if set, see `adapt_to_sample_count`
    class_counts: tuple[float, ...] = ()  # if set, see `local.compute_logit_offsets`

    def adapt_to_sample_count(self, sample_count: int) -> LocalTrainingConfig:
        """Return settings whose batch size gives about `step_count` steps on `sample_count` rows.

        The batch size never falls. If its limits force other steps, `lr` goes with their
        inverse square root. Few steps mean few rows, so `weight_decay` then rises with `lr`.
        """
        if self.step_count is None:
            return self
        batch_size = math.ceil(sample_count * self.epochs / self.step_count)
        batch_size = max(batch_size, self.batch_size)
        batch_size = min(batch_size, MAX_BATCH_SIZE_MULTIPLE * self.batch_size)
        step_count = math.ceil(math.ceil(sample_count / batch_size) * self.epochs)
        factor = min(MAX_LR_FACTOR, math.sqrt(self.step_count / step_count))
        lr, weight_decay = factor * self.lr, max(1, factor) * self.weight_decay
        return replace(
            self, batch_size=batch_size, lr=lr, weight_decay=weight_decay, step_count=None
        )

    def create_optimizer(self, model: nn.Module) -> LocalOptimizer:
        """Return a new optimizer for the trainable parameters of `model`."""
        parameters = model.parameters()
        settings = {"lr": self.lr, "weight_decay": self.weight_decay}
        if self.optimizer == "muon":
            return Muon(model, momentum=self.momentum, max_step_size=self.max_step_size, **settings)
        if self.optimizer == "sgd":
            return create_fused_optimizer(
                FunctionalSgd, parameters, momentum=self.momentum, **settings
            )
        optimizer_class = torch.optim.Adam if self.optimizer == "adam" else torch.optim.AdamW
        return create_fused_optimizer(
            optimizer_class, parameters, betas=(self.momentum, SECOND_MOMENT_DECAY), **settings
        )

    def create_stacked_optimizer(self, model: nn.Module, stacked: Weights) -> LocalOptimizer:
        """Return an optimizer that steps each copy in `stacked` as it would step `model`."""
        optimizer = self.create_optimizer(model)
        names = {id(tensor): name for name, tensor in model.named_parameters()}
        for group in optimizer.param_groups:
            group["params"] = [stacked[names[id(tensor)]] for tensor in group["params"]]
            group["stacked"] = True
        return optimizer

    def compute_effective_step_size(self, sample_count: int) -> float:
        """Return the distance that one round of SGD moves a weight whose gradient is always 1."""
        step_count = math.ceil(sample_count / self.batch_size) * self.epochs
        momentum_lag = self.momentum * (1 - self.momentum**step_count) / (1 - self.momentum)
        return self.lr * (step_count - momentum_lag) / (1 - self.momentum)


@dataclass(frozen=True, kw_only=True)
class ServerOptimizer:
    """Treats the clients' mean update as a pseudo-gradient (Reddi et al., 2021).

    `fedavgm` is from Hsu et al. (2019). `fedavg` and `fedprox` use the mean unchanged.
    """

    strategy: str
    lr: float
    momentum: float
    decay: float = 0.99
    tau: float = 1e-3

    @property
    def has_state(self) -> bool:
        """Whether the strategy keeps moment estimates between rounds."""
        return self.strategy not in ("fedavg", "fedprox")

    def step(self, start: Weights, mean: Weights, state: Weights) -> tuple[Weights, Weights]:
        """Return the new parameters and the new optimizer state.

        Args:
            start: the global parameters at the start of the round.
            mean: the weighted mean of the clients' parameters.
            state: the moment estimates, under the keys `first/NAME` and `second/NAME`.
        """
        if not self.has_state:
            return {name: mean[name] for name in start}, {}
        weights, new_state = {}, {}
        for name, parameter in start.items():
            delta = (mean[name] - parameter).float()
            first_moment = state.get(f"first/{name}", 0.0)
            if self.strategy == "fedavgm":
                direction = new_state[f"first/{name}"] = self.momentum * first_moment + delta
            else:
                first_moment = delta.lerp(torch.as_tensor(first_moment), self.momentum)
                second_moment = state.get(f"second/{name}", self.tau**2)
                squared_delta = delta.square()
                increment = squared_delta - second_moment
                if self.strategy != "fedadam":  # FedYogi
                    increment = increment.sign() * squared_delta
                second_moment = second_moment + (1 - self.decay) * increment
                new_state[f"first/{name}"] = first_moment
                new_state[f"second/{name}"] = second_moment
                direction = first_moment / (second_moment.sqrt() + self.tau)
            weights[name] = (parameter + self.lr * direction).to(parameter.dtype)
        return weights, new_state


@contextmanager
def add_proximal_term(parameters: Iterable[Tensor], strength: float) -> Iterator[None]:
    """Add the FedProx gradient `strength * (θ - θ_start)` inside the block (Li et al., 2020).

    It uses gradient hooks, so it also applies to a user-defined training step.
    """

    def add_proximal_gradient(tensor: Tensor, start: Tensor, gradient: Tensor) -> Tensor:
        return gradient.to_dense().add(tensor.detach() - start, alpha=strength)

    with ExitStack() as hooks:
        for tensor in parameters:
            if strength and tensor.requires_grad:
                hook = partial(add_proximal_gradient, tensor, tensor.detach().clone())
                hooks.enter_context(tensor.register_hook(hook))
        yield


class GradientMeter:
    """A context manager that averages the gradients of `parameters` over all backward passes."""

    def __init__(self, parameters: Weights) -> None:
        self.parameters, self.hooks = parameters, ExitStack()
        self.sums = {
            name: torch.zeros_like(tensor, dtype=torch.float32)
            for name, tensor in parameters.items()
        }
        self.counts = dict.fromkeys(parameters, 0)

    def __enter__(self) -> None:
        for name, tensor in self.parameters.items():
            self.hooks.enter_context(tensor.register_hook(partial(self._add_gradient, name)))

    def __exit__(self, *_: object) -> None:
        self.hooks.close()

    def _add_gradient(self, name: str, gradient: Tensor) -> None:
        self.sums[name] += gradient.detach()
        self.counts[name] += 1

    def compute_mean(self) -> Weights:
        """Return each parameter's mean gradient as bfloat16.

        This halves the traffic, and the sampling noise is far above the rounding error.
        """
        step_count = max([1, *self.counts.values()])
        return {name: (total / step_count).bfloat16() for name, total in self.sums.items()}


def create_fused_optimizer[T: LocalOptimizer](
    optimizer_class: type[T], parameters: Iterable[Tensor], **settings: object
) -> T:
    """Return an optimizer for the trainable `parameters`, fused if their dtypes allow it."""
    tensors = [tensor for tensor in parameters if tensor.requires_grad]
    can_fuse = all(tensor.dtype in (torch.float32, torch.float64) for tensor in tensors)
    return optimizer_class(tensors, fused=can_fuse, **settings)  # type: ignore[call-arg, arg-type]


def step_optimizer(optimizer: LocalOptimizer) -> None:
    """Take an optimizer step and clear the gradients.

    Sparse gradients are converted first, because the fused kernels require dense ones.
    """
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    for tensor in tensors:
        if tensor.grad is not None and tensor.grad.is_sparse:
            tensor.grad = tensor.grad.to_dense()
    optimizer.step()
    for tensor in tensors:
        tensor.grad = None
