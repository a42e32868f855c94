"""Moving batches to a model's device, dtype and memory layout, and batched inference."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn

from fedunlearn.numerics.models.adapter import get_input_fields
from fedunlearn.numerics.models.norms import pin_frozen_norms
from fedunlearn.numerics.tasks.base import Task, promote_to_float32

INFERENCE_BATCH_SIZES = {"cpu": 128, "cuda": 1024}  # on a CPU, activations should stay in the cache
MAX_INFERENCE_VALUES = 2**24  # per batch of inputs: 111 RGB images of 224×224


class Inputs(Protocol):
    """Samples indexed along axis 0: a tensor, or an object that loads them on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def index_select(self, dim: int, index: Tensor) -> Tensor: ...


def select_rows(x: Inputs, sample_indices: Tensor) -> Tensor:
    """Return `x[sample_indices]`, where the indices are on the CPU and `x` may be on a GPU."""
    if isinstance(x, Tensor):
        sample_indices = sample_indices.to(x.device, non_blocking=sample_indices.is_cpu)
    return x.index_select(0, sample_indices)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode inside the block, and then restore each submodule's mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def use_eval_mode_with_grad(model: nn.Module) -> Iterator[None]:
    """Use eval mode with gradients enabled inside the block.

    cuDNN is disabled for recurrent layers, because its backward pass requires training mode.
    """
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    cudnn_flags = torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()
    with use_eval_mode(model), torch.enable_grad(), cudnn_flags:
        yield


@dataclass(frozen=True)
class BatchTransform:
    """Converts a batch of inputs to a model's device, dtype and memory layout."""

    device: torch.device
    dtype: torch.dtype | None  # None for packed rows, whose fields have separate dtypes
    channels_last: bool = False

    @classmethod
    def plain(cls, model: nn.Module) -> BatchTransform:
        """Return the transform to the model's device and dtype, in the default memory layout."""
        parameter = next(model.parameters())
        return cls(parameter.device, None if get_input_fields(model) else parameter.dtype)

    @classmethod
    def for_model(cls, model: nn.Module, x: Inputs) -> BatchTransform:
        """Return the fastest transform: channels-last for a convolutional model that accepts it."""
        plain, example = cls.plain(model), select_rows(x, torch.tensor([0, 0]))
        if example.ndim != 4 or not any(
            isinstance(module, nn.Conv2d) for module in model.modules()
        ):
            return plain
        channels_last = replace(plain, channels_last=True)
        try:
            with torch.no_grad(), use_eval_mode(model):
                model(channels_last(example))
        except RuntimeError:  # `x.view(n, -1)` after a convolution needs the default layout
            return plain
        return channels_last

    def __call__(self, x: Tensor) -> Tensor:
        dtype = self.dtype if x.is_floating_point() else x.dtype
        x = x.to(self.device, dtype, non_blocking=x.is_cpu)  # a blocking copy waits for the GPU
        if not self.channels_last:
            return x
        if x.shape[1] == 1:
            # One channel is valid in both layouts, and PyTorch decides by that axis's stride.
            return x.squeeze(1).contiguous().unsqueeze(-1).permute(0, 3, 1, 2)
        return x.contiguous(memory_format=torch.channels_last)


def move_model_to_device(model: nn.Module, x: Inputs, device: torch.device) -> BatchTransform:
    """Move `model` to `device` and the fastest layout in place, and return its transform.

    This also pins its frozen norm layers to eval mode, so pass a copy of a user's model.
    """
    pin_frozen_norms(model)
    transform = BatchTransform.for_model(model.to(device), x)
    if transform.channels_last:
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return transform


def count_gpus() -> int:
    """Count the usable GPUs. `device_count` includes those with an incompatible driver."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 in hardware. Emulation is slower than float32."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def choose_device(name: str) -> torch.device:
    """Return the device `name`, where `auto` is a GPU if one is usable, and else the CPU."""
    if name == "auto":
        name = "cuda" if count_gpus() else "cpu"
    return torch.device(name)


def get_batch_size_multiplier(x: Inputs) -> int:
    """Return the factor on the batch size for narrow rows, whose cost is mostly overhead."""
    return max(1, min(16, 512 // x.shape[1])) if len(x.shape) == 2 else 1


def get_inference_batch_size(model: nn.Module, device: torch.device, x: Inputs) -> int:
    """Return the inference batch size, which is smaller for large samples.

    A token counts as many values as the model's widest layer has.
    """
    widths = [
        module.embedding_dim for module in model.modules() if isinstance(module, nn.Embedding)
    ]
    if widths:
        widths += [
            module.out_features for module in model.modules() if isinstance(module, nn.Linear)
        ]
    values_per_sample = math.prod(x.shape[1:]) * (
        max(widths, default=1) if len(x.shape) == 2 else 1
    )
    max_batch_size = INFERENCE_BATCH_SIZES.get(
        device.type, INFERENCE_BATCH_SIZES["cpu"]
    ) * get_batch_size_multiplier(x)
    return max(1, min(max_batch_size, MAX_INFERENCE_VALUES // values_per_sample))


def sort_by_length(x: Inputs, sample_indices: Tensor) -> Tensor:
    """Return the permutation of `sample_indices` that minimizes padding within batches."""
    lengths = getattr(x, "lengths", None)
    if lengths is None:
        return torch.arange(len(sample_indices))
    return torch.as_tensor(lengths[sample_indices.numpy()]).argsort(stable=True)


@torch.no_grad()
def map_batches(
    model: nn.Module, x: Inputs, sample_indices: Tensor, process_batch: Callable[[Tensor], Tensor]
) -> Tensor:
    """Run `process_batch` in eval mode, and return its results in the order of `sample_indices`.

    `process_batch` takes positions within `sample_indices`, and returns one entry for each.
    """
    order = sort_by_length(x, sample_indices)
    batch_size = get_inference_batch_size(model, next(model.parameters()).device, x)
    with use_eval_mode(model):
        results = [process_batch(positions).cpu() for positions in order.split(batch_size)]
    return torch.cat(results)[order.argsort()]


def compute_outputs(
    model: nn.Module, transform: BatchTransform, x: Inputs, sample_indices: Tensor | None = None
) -> Tensor:
    """Return the model's eval-mode outputs for `x[sample_indices]` (default: all), on the CPU."""
    indices = torch.arange(len(x)) if sample_indices is None else sample_indices
    return promote_to_float32(
        map_batches(
            model,
            x,
            indices,
            lambda positions: model(transform(select_rows(x, indices[positions]))),
        )
    )


def compute_row_metrics(
    model: nn.Module,
    transform: BatchTransform,
    task: Task,
    x: Inputs,
    targets: Inputs,
    sample_indices: Tensor,
) -> Tensor:
    """Return the task's per-sample metrics, without keeping all outputs in memory if it can."""
    if not len(sample_indices):
        return torch.zeros(0, 4, dtype=torch.float64)
    if task.compares_rows:
        outputs = compute_outputs(model, transform, x, sample_indices)
        return task.evaluate_samples(outputs, select_rows(targets, sample_indices))

    def compute_batch_metrics(positions: Tensor) -> Tensor:
        return task.evaluate_samples(
            model(transform(select_rows(x, sample_indices[positions]))),
            select_rows(targets, sample_indices[positions]),
        )

    return map_batches(model, x, sample_indices, compute_batch_metrics)
