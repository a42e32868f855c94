"""Local training on tensors in memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fedunlearn.core.errors import DivergenceError, InputError
from fedunlearn.numerics.models.batching import (
    BatchTransform,
    Inputs,
    has_native_bfloat16,
    select_rows,
    use_eval_mode,
)
from fedunlearn.numerics.models.norms import find_frozen_norms, find_updating_norms
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY
from fedunlearn.numerics.training.augmentation import augment_batch
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig, step_optimizer

NORM_SAMPLE_COUNT = 1024  # enough samples to estimate each channel's mean and variance
# Takes a batch of inputs and its sample indices, and yields the watermarked inputs.
WatermarkFunction = Callable[[Tensor, Tensor], AbstractContextManager[Tensor]]


def iterate_shuffled_batches(
    sample_indices: Tensor,
    batch_size: int,
    epochs: float = 1,
    *,
    sampling_weights: Tensor | None = None,
    min_sample_count: int = 0,
) -> Iterator[Tensor]:
    """Yield the batches of `iterate_shuffled_epochs` one by one."""
    for indices, batch_sizes in iterate_shuffled_epochs(
        sample_indices.numpy(), batch_size, epochs, sampling_weights, min_sample_count
    ):
        yield from torch.from_numpy(indices).split_with_sizes(batch_sizes)


def iterate_shuffled_epochs(
    sample_indices: np.ndarray,
    batch_size: int,
    epochs: float = 1,
    sampling_weights: Tensor | None = None,
    min_sample_count: int = 0,
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Yield each epoch's indices, shuffled by the global random generator, and its batch sizes.

    Batches have nearly equal sizes, because a tiny last batch is noisy and breaks BatchNorm.

    Args:
        sampling_weights: a weight for each sample of the dataset. If given, each epoch is drawn
            with replacement.
        min_sample_count: if the epochs cover fewer distinct samples, extra batches of unused
            samples follow.
    """
    sample_count = len(sample_indices)
    weights = None if sampling_weights is None else sampling_weights[sample_indices].double()
    if sample_count and weights is not None and not weights.any():
        raise InputError(
            f"The sampler gives weight 0 to all {sample_count} retained training samples.",
            code="zero-sampling-weights",
        )
    batch_count = math.ceil(sample_count / batch_size)
    if batch_size > 1:
        batch_count = max(1, min(batch_count, sample_count // 2))
    size, remainder = divmod(sample_count, batch_count)
    all_batch_sizes = [size + 1] * remainder + [size] * (batch_count - remainder)
    is_used = np.zeros(sample_count, bool)
    for epoch in range(math.ceil(epochs)):
        if weights is None:
            order = torch.randperm(sample_count).numpy()
        else:
            order = torch.multinomial(weights, sample_count, replacement=True).numpy()
        batch_sizes = all_batch_sizes[: math.ceil(batch_count * min(1, epochs - epoch))]
        order = order[: sum(batch_sizes)]
        is_used[order] = True
        yield sample_indices[order], batch_sizes
    if (missing_count := min_sample_count - int(np.count_nonzero(is_used))) > 0:
        order = torch.randperm(sample_count).numpy()
        # Unused samples come first, and among them those of weight 0 last.
        rank = 2 * is_used + (0 if weights is None else weights.numpy() == 0)
        extra_positions = order[rank[order].argsort(stable=True)][: max(missing_count, 2)]
        yield from iterate_shuffled_epochs(sample_indices[extra_positions], batch_size)


def train_epochs(
    model: nn.Module,
    transform: BatchTransform,
    x: Inputs,
    y: Inputs,
    sample_indices: Tensor,
    local_config: LocalTrainingConfig,
    sampling_weights: Tensor | None = None,
    *,
    min_sample_count: int = 0,
    task: Task = CROSS_ENTROPY,
    apply_watermarks: WatermarkFunction | None = None,
) -> float:
    """Train `model` for `local_config.epochs` on `sample_indices`, and return the mean loss.

    Shuffling, augmentation and dropout use the global random generator.
    """
    local_config = local_config.adapt_to_sample_count(len(sample_indices))
    batches = iterate_shuffled_batches(
        sample_indices,
        local_config.batch_size,
        local_config.epochs,
        sampling_weights=sampling_weights,
        min_sample_count=min_sample_count,
    )
    class_counts = local_config.class_counts
    with (
        shift_logits(model, compute_logit_offsets(select_rows(y, sample_indices), class_counts))
        if class_counts
        else nullcontext()
    ):
        return train_on_batches(
            model, transform, x, y, batches, local_config, task, apply_watermarks
        )


def shift_logits(model: nn.Module, offsets: Tensor) -> RemovableHandle:
    """Add `offsets` to the logits of `model`, inside the block that the result manages."""
    return model.register_forward_hook(
        lambda _module, _inputs, logits: logits + offsets.to(logits, non_blocking=True)
    )


def compute_logit_offsets(labels: Tensor, class_counts: Sequence[float]) -> Tensor:
    """Return the log ratio of the class counts of `labels` to `class_counts`, those of all clients.

    The offsets account for a client's label skew (Menon et al., 2021), so that its update does not
    pull the model toward its most common classes.
    """
    local_counts = labels.bincount(minlength=len(class_counts))
    return local_counts.log1p() - torch.tensor(class_counts).log1p()


def set_training_mode(model: nn.Module) -> None:
    """Put `model` in training mode, except for its frozen norm layers."""
    model.train()
    for norm in find_frozen_norms(model).values():
        norm.eval()


def create_autocast(
    local_config: LocalTrainingConfig, device: torch.device
) -> AbstractContextManager[object]:
    """Return the reusable context of a forward pass: bfloat16 if it is enabled and native."""
    if local_config.mixed_precision and has_native_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


def train_on_batches(
    model: nn.Module,
    transform: BatchTransform,
    x: Inputs,
    y: Inputs,
    batches: Iterable[Tensor],
    local_config: LocalTrainingConfig,
    task: Task,
    apply_watermarks: WatermarkFunction | None = None,
) -> float:
    """Take one optimizer step for each batch of sample indices, and return the mean loss."""
    optimizer = local_config.create_optimizer(model)
    losses = []
    autocast = create_autocast(local_config, transform.device)
    set_training_mode(model)
    for batch in batches:
        inputs, targets = augment_batch(select_rows(x, batch), select_rows(y, batch), local_config)
        watermark = apply_watermarks(inputs, batch) if apply_watermarks else nullcontext(inputs)
        targets = targets.to(transform.device, non_blocking=True)
        with watermark as inputs, autocast:
            loss = task.compute_batch_loss(model, transform(inputs), targets)
        loss.backward()
        step_optimizer(optimizer)
        losses.append(loss.detach())
    return compute_mean_loss(losses)


def compute_mean_loss(losses: list[Tensor]) -> float:
    """Return the mean of the steps' `losses`, or raise `DivergenceError` if it is not finite."""
    mean_loss = float(torch.stack(losses).mean())
    if not math.isfinite(mean_loss):
        raise DivergenceError(
            "got a NaN or infinite loss; try a lower train.lr, or scale the inputs",
            code="non-finite-loss",
        )
    return mean_loss


@torch.no_grad()
def recompute_batch_norm_statistics(
    model: nn.Module,
    transform: BatchTransform,
    x: Inputs,
    sample_indices: Tensor,
    batch_size: int,
    *,
    min_sample_count: int = 0,
) -> None:
    """Recompute the running statistics of the non-frozen norm layers from `sample_indices`.

    The old statistics, which depend on all earlier training data, are discarded.
    """
    momenta = {norm: norm.momentum for norm in find_updating_norms(model)}
    if not momenta:
        return
    subsample = sample_indices[
        torch.randperm(len(sample_indices))[: max(NORM_SAMPLE_COUNT, min_sample_count)]
    ]
    with use_eval_mode(model):
        for norm in momenta:
            norm.reset_running_stats()
            norm.train()
        for batch_number, batch in enumerate(
            iterate_shuffled_batches(subsample, batch_size), start=1
        ):
            for norm in momenta:
                norm.momentum = 1 / batch_number  # gives the unweighted mean over the batches
            model(transform(select_rows(x, batch)))
    for norm, momentum in momenta.items():
        norm.momentum = momentum
