"""Filter and watermark the batches of every DataLoader that an app's code iterates.

An app's handler builds its own loaders, so `DataLoader.__iter__` and `__len__` are patched. The
patch has an effect only inside `LoaderInterceptor.activate`, in the calling thread.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import DataLoader, IterableDataset

from fedunlearn.data.datasets import INPUT_KEYS
from fedunlearn.numerics.models.packing import TOKENS
from fedunlearn.numerics.training.watermarks import Watermarker, create_embedding_hook

MAX_PREFETCHED_BATCHES = 64  # a trainer may fetch all batches of one gradient accumulation first
_iterate_unpatched, _count_unpatched = DataLoader.__iter__, DataLoader.__len__
_active_interceptor: ContextVar[LoaderInterceptor | None] = ContextVar("interceptor", default=None)


@dataclass(frozen=True)
class ItemSelection:
    """How to use some items of a data set. Each array has an entry for each of them."""

    multiplicities: np.ndarray  # 0 excludes the item
    watermark_keys: Tensor | None  # None unless they are training rows


# Takes a data set and sorted, distinct indices. Returns None if the items are not the node's rows.
type ItemSelector = Callable[[Any, np.ndarray], ItemSelection | None]


class BatchWatermarker:
    """Watermarks the inputs in the batches of an app's loader, whatever its model instance."""

    def __init__(self, watermarker: Watermarker, input_shape: list[int], input_key: Any) -> None:
        self.watermarker, self.input_shape = watermarker, input_shape
        self.input_keys = [input_key] if isinstance(input_key, str) else [TOKENS, *INPUT_KEYS]
        self.token_batches: deque[tuple[Tensor, Tensor]] = deque(maxlen=MAX_PREFETCHED_BATCHES)

    def watermark_batch(self, batch: Any, keys: Tensor) -> Any:
        """Return `batch` with watermarked inputs. Tokens are left to `watermark_embedding`."""
        key: Any  # a name or an index
        if isinstance(batch, Mapping):
            key = next((key for key in self.input_keys if key in batch), None)
            inputs = batch.get(key)
        else:
            key, inputs = 0, batch[0] if type(batch) in (list, tuple) else None
        if not isinstance(inputs, Tensor) or inputs.shape[:1] != keys.shape:
            return batch
        if self.watermarker.kind == "tokens":
            self.token_batches.appendleft((inputs, keys))
        elif inputs.is_floating_point() and list(inputs.shape[1:]) == self.input_shape:
            inputs = self.watermarker.add_to_inputs(inputs, keys)
            if isinstance(batch, tuple):
                return inputs, *batch[1:]
            if isinstance(batch, MutableMapping | list):
                batch[key] = inputs
        return batch

    def watermark_embedding(self, module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        """Watermark an embedding's output if its input is the tokens of a recent batch."""
        if not (isinstance(module, nn.Embedding) and inputs and torch.is_grad_enabled()):
            return None
        token_ids = inputs[0].cpu()
        for tokens, keys in self.token_batches:
            if tokens.equal(token_ids) or (tokens.ndim == 2 and tokens.T.equal(token_ids)):
                hook = create_embedding_hook(tokens, keys, self.watermarker.amplitude)
                return hook(module, inputs, output)
        return None


class LoaderInterceptor:
    """Applies `select_items` and `watermarker` to the loaders that are iterated while it is active.

    A loader keeps its own sampler, batch size, collation and workers.

    Attributes:
        has_selected_batch: Whether the latest batch came from items that `select_items` knows.
        epoch_count: The number of iterations over training rows that have begun.
        sample_count: The number of training rows in all batches so far.
        batch_size: Of the latest iteration over training rows.
    """

    def __init__(
        self,
        select_items: ItemSelector,
        watermarker: BatchWatermarker | None,
        *,
        changes_length: bool,
    ) -> None:
        self.select_items, self.watermarker = select_items, watermarker
        self.changes_length = changes_length
        self.has_selected_batch = False
        self.epoch_count = self.sample_count = self.batch_size = 0

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Intercept all loaders inside the block."""
        _patch_data_loader()
        with ExitStack() as cleanup:
            cleanup.enter_context(_active_interceptor.set(self))
            if self.watermarker and self.watermarker.watermarker.kind == "tokens":
                hook = register_module_forward_hook(self.watermarker.watermark_embedding)  # type: ignore[arg-type]
                cleanup.enter_context(hook)
            yield

    def count_batches(self, loader: DataLoader[Any]) -> int:
        """Return the number of batches that `iterate_batches` yields."""
        if self.changes_length and (batches := _draw_batches(loader)):
            return len(self._select_batches(loader, batches)[0])
        return _count_unpatched(loader)

    def iterate_batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Yield the batches of `loader`, without excluded items, and with watermarks."""
        is_selected, batch_keys = False, None
        if batches := _draw_batches(loader):
            batches, is_selected, batch_keys = self._select_batches(loader, batches)
            loader = _copy_loader(loader, [batch.tolist() for batch in batches])
        if batch_keys:
            self.epoch_count, self.batch_size = self.epoch_count + 1, len(batch_keys[0])
        for index, batch in enumerate(_iterate_unpatched(loader)):
            self.has_selected_batch = is_selected
            if batch_keys:
                self.sample_count += len(batch_keys[index])
                if self.watermarker:
                    batch = self.watermarker.watermark_batch(batch, batch_keys[index])
            yield batch

    def _select_batches(
        self, loader: DataLoader[Any], batches: list[np.ndarray]
    ) -> tuple[list[np.ndarray], bool, list[Tensor] | None]:
        """Return the batches to use, whether their items are known, and their watermark keys."""
        order = np.concatenate(batches)
        indices = np.unique(order)
        if (selection := self.select_items(loader.dataset, indices)) is None:
            return batches, False, None
        if (selection.multiplicities != 1).any():
            order = order.repeat(selection.multiplicities[indices.searchsorted(order)])
            drop_last = getattr(_get_batch_sampler(loader), "drop_last", False)
            batches = _split_batches(order, len(batches[0]), drop_last)
        if (keys := selection.watermark_keys) is None:
            return batches, True, None
        return batches, True, [keys[indices.searchsorted(batch)] for batch in batches]


@cache
def _patch_data_loader() -> None:
    def iterate_loader(loader: DataLoader[Any]) -> Iterator[Any]:
        interceptor = _active_interceptor.get()
        return interceptor.iterate_batches(loader) if interceptor else _iterate_unpatched(loader)

    def count_batches(loader: DataLoader[Any]) -> int:
        interceptor = _active_interceptor.get()
        return interceptor.count_batches(loader) if interceptor else _count_unpatched(loader)

    DataLoader.__iter__, DataLoader.__len__ = iterate_loader, count_batches  # type: ignore[assignment,method-assign]


def _get_batch_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _draw_batches(loader: DataLoader[Any]) -> list[np.ndarray]:
    """Return the indices of one epoch's batches, or none if `loader` has no such indices."""
    if isinstance(loader.dataset, IterableDataset):
        return []
    try:
        batch_count = _count_unpatched(loader)
    except TypeError:  # a sampler without a length may never end
        return []
    batches = [np.asarray(batch) for batch in islice(_get_batch_sampler(loader), batch_count)]
    return batches if all(batch.ndim == 1 and batch.dtype.kind in "iu" for batch in batches) else []


def _split_batches(order: np.ndarray, batch_size: int, drop_last: bool) -> list[np.ndarray]:
    """Split `order` into batches. None has a single item, on which batch normalization fails."""
    if drop_last and len(order) > batch_size:
        order = order[: len(order) - len(order) % batch_size]
    stop = len(order) - (batch_size > 1)
    return np.split(order, range(batch_size, stop, batch_size)) if len(order) else []


def _copy_loader(loader: DataLoader[Any], batches: list[list[int]]) -> DataLoader[Any]:
    """Return a loader that fetches `batches` in the way of `loader`."""
    sampling: dict[str, Any] = {"batch_sampler": batches}
    if loader.batch_sampler is None:  # its data set takes a list of indices
        sampling = {"sampler": batches, "batch_size": None}
    return DataLoader(
        loader.dataset,
        **sampling,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )
