"""Adapt an app's `train(model, loader, lr)` to the rounds that fedunlearn runs itself."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

from fedunlearn.data.client_dataset import CustomTrainStep, RowWatermarks
from fedunlearn.data.samplers import unwrap_loader
from fedunlearn.runtime.app.items import SOURCE_NAME
from fedunlearn.runtime.app.loaders import BatchWatermarker, ItemSelection, LoaderInterceptor

type TrainStep = Callable[[Any, DataLoader[Any], float], object]
DEFAULT_BATCH_SIZE = 32


def wrap_train_step(
    loader: Any, train: TrainStep, input_shape: list[int], input_key: Any
) -> CustomTrainStep:
    """Return a step that calls `train` on a loader like `loader`, with the given rows only."""
    if not isinstance(loader, DataLoader):
        loader = DataLoader(loader, batch_size=DEFAULT_BATCH_SIZE)
    dataset, weights = unwrap_loader(loader, SOURCE_NAME)
    batch_sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    batch_size = getattr(batch_sampler, "batch_size", DEFAULT_BATCH_SIZE)
    drop_last = getattr(batch_sampler, "drop_last", False)
    # Without a batch sampler, the loader's `collate_fn` does not join items into a batch.
    collate_fn = None if loader.batch_sampler is None else loader.collate_fn

    def run_train_step(
        model: nn.Module, sample_indices: list[int], lr: float, watermarks: RowWatermarks | None
    ) -> float:
        subset, sampler = Subset(dataset, sample_indices), None
        if weights is not None:
            sampler = WeightedRandomSampler(weights[sample_indices].tolist(), len(sample_indices))
        retained_loader = DataLoader(
            subset,
            batch_size,
            shuffle=sampler is None,
            sampler=sampler,
            collate_fn=collate_fn,
            drop_last=drop_last and len(sample_indices) >= batch_size,
        )

        def select_items(items: Any, indices: np.ndarray) -> ItemSelection | None:
            if items is not subset or watermarks is None:
                return None
            return ItemSelection(np.ones(len(indices), int), watermarks[1][sample_indices][indices])

        watermarker = None
        if watermarks and watermarks[0].kind in ("image", "array", "tokens"):
            watermarker = BatchWatermarker(watermarks[0], input_shape, input_key)
        with LoaderInterceptor(select_items, watermarker, changes_length=False).activate():
            return _convert_loss(train(model.train(), retained_loader, lr))

    return run_train_step


def _convert_loss(returned: object) -> float:
    """Return the loss in a number, a tensor or a Hugging Face `TrainOutput`, or else 0."""
    loss = getattr(returned, "training_loss", returned)
    if isinstance(loss, Tensor) and loss.numel() == 1:
        loss = loss.item()
    return max(float(loss), 0.0) if isinstance(loss, Real) else 0.0
