"""Read any data set with a length and indexed items: PyTorch's, Hugging Face's, or a list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import encode_labels, normalize_label
from fedunlearn.data import images
from fedunlearn.data.client_dataset import SourceDataset, compute_digest, compute_row_digests
from fedunlearn.data.images import PixelRangeTracker
from fedunlearn.data.inputs import LazyArray, RowwiseArray, convert_features, convert_targets
from fedunlearn.data.sample_ids import build_id_array, validate_float_ids
from fedunlearn.data.sequences import (
    PER_TOKEN_KEYS,
    SINGLE_INPUT_NAME,
    PackedInputs,
    RaggedArray,
    stack_rows,
)
from fedunlearn.data.tokens import LOSS_MASK_KEYS, TOKENIZER_METADATA_KEYS, apply_loss_masks
from fedunlearn.numerics.models.packing import TOKENS
from fedunlearn.numerics.tasks.base import IGNORED

INPUT_KEYS = ("x", "img", "image", "pixel_values", "input", "features")
TOKEN_INPUT_KEYS = (*PER_TOKEN_KEYS, "pixel_values")
LABEL_KEYS = ("labels", "target", "mask", "y")  # where there is no `label`
PROBE_ITEM_COUNT = 128  # items that are read twice, to see whether they change


class Item(NamedTuple):
    """One parsed item of a data set."""

    x: Any
    label: Any
    id: Any = None
    loss_masks: Mapping[str, np.ndarray] | None = None  # of an item with tokens, by key


@dataclass(frozen=True)
class DatasetInputs(RowwiseArray):
    """One named input of the concatenated data sets `parts`, read on demand."""

    source_name: str
    parts: list[Any]
    config: DataConfig
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    resizable: bool = False
    deterministic: bool = True
    name: str = SINGLE_INPUT_NAME  # which of an item's inputs

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.parts)), *self.size

    def read_row(self, index: int) -> np.ndarray:
        """Return the input of the item at `index`."""
        return self.require_shape(
            self.convert_input(name_inputs(self.get_item(index).x)[self.name])
        )

    def get_item(self, index: int) -> Item:
        """Read and parse the item at `index`."""
        for part in self.parts:
            if index < len(part):
                return _parse_item(self.source_name, part[index], self.config)
            index -= len(part)
        raise IndexError(index)

    def convert_input(self, x: Any) -> np.ndarray:
        """Convert one item's input to a numeric array."""
        if isinstance(x, Image.Image):
            shape = self.size or images.get_natural_shape(x)
            pixels = images.decode_image(x, shape, images.choose_pixel_range(self, x))
            return images.scale_to_unit_range(pixels)
        if isinstance(x, Mapping) or (isinstance(x, tuple | list) and _are_separate_inputs(x)):
            raise InputError(
                f"The inputs in the items of {self.source_name} must not be nested.",
                code="nested-inputs",
            )
        array = convert_to_array(x)
        if array.dtype == bool and self.name != SINGLE_INPUT_NAME:
            return array
        if not array.ndim and array.dtype.kind in "iuf" and self.name != SINGLE_INPUT_NAME:
            return convert_features(self.source_name, array[None, None])[0, 0, ...]
        return convert_features(self.source_name, array[None])[0]

    def require_shape(self, array: np.ndarray) -> np.ndarray:
        """Return `array`, or raise InputError if its shape differs from the first item's."""
        if array.shape != self.size:
            raise InputError(
                f"{self.source_name} has items of the shapes {self.size} and {array.shape}.",
                code="item-shape-mismatch",
            )
        return array


def name_inputs(x: Any) -> Mapping[str, Any]:
    """Return an item's inputs by keyword, or by their position as a string."""
    if isinstance(x, Mapping):
        return x
    has_several = isinstance(x, tuple | list) and _are_separate_inputs(x)
    return {str(index): part for index, part in enumerate(x if has_several else [x])}


def convert_to_array(values: Any) -> np.ndarray:
    """Convert a tensor, list or other array-like to a NumPy array."""
    if isinstance(values, Tensor) and values.dtype == torch.bfloat16:  # NumPy has no such dtype
        values = values.float()
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    return array.astype(str) if array.dtype == object and array.ndim == 1 else array


def read_dataset(
    source_name: str, parts: list[Any], config: DataConfig, cache_bytes: int
) -> SourceDataset:
    """Read `parts`: the training set, optionally followed by a holdout set.

    One pass collects the labels and ids, and also the inputs if they fit in `cache_bytes`.
    """
    if not len(parts[0]):
        raise InputError(f"{source_name} is empty.", code="empty-dataset")
    items = DatasetInputs(source_name, parts, config)
    first_item = items.get_item(0)
    first_inputs = name_inputs(first_item.x)
    collectors = {
        name: _InputCollector(replace(items, name=name), x, cache_bytes // len(first_inputs))
        for name, x in first_inputs.items()
    }
    has_ids = first_item.id is not None
    has_single_input = list(first_inputs) == [SINGLE_INPUT_NAME]
    is_deterministic = all(collector.items.deterministic for collector in collectors.values())
    if not (has_ids or is_deterministic):
        raise InputError(
            f"{source_name} changes its items at random, so they cannot be recognized again. Give"
            " each item an id, or augment with train.shift and train.flip instead.",
            code="random-items-need-ids",
        )
    labels, ids = [], []
    for index in range(len(items)):
        item = items.get_item(index)
        if (inputs := name_inputs(item.x)).keys() != first_inputs.keys():
            raise InputError(
                f"{source_name} has items with the inputs {[*first_inputs]} and {[*inputs]}.",
                code="item-inputs-mismatch",
            )
        arrays = [
            collector.add_input(inputs[name], needs_digest=not has_ids)
            for name, collector in collectors.items()
        ]
        labels.append(_compute_label(source_name, item))
        if has_ids:
            ids.append(str(item.id).strip())
        else:
            ids.append(_compute_item_id(arrays, item.label, has_single_input))
    arrays_by_name = {name: collector.build_array() for name, collector in collectors.items()}
    if has_single_input and not isinstance(arrays_by_name[SINGLE_INPUT_NAME], RaggedArray):
        x = arrays_by_name[SINGLE_INPUT_NAME]
    else:
        x = PackedInputs.from_inputs(arrays_by_name)
    label_fields = _convert_labels(source_name, labels)
    if label_fields.get("class_label_error") and not is_deterministic:
        _reject_random_targets(items, labels)
    return SourceDataset(
        x,
        ids=build_id_array(source_name, ids),
        holdout_mask=np.arange(len(items)) >= len(parts[0]) if len(parts) > 1 else None,
        has_ids=has_ids,
        unused_keys=_find_unused_keys(parts[0][0], config),
        **label_fields,
    )


def _compute_item_id(inputs: list[np.ndarray], label: Any, has_single_input: bool) -> str:
    if has_single_input and not isinstance(label, np.ndarray):
        return compute_row_digests(inputs[0][None], np.zeros(1, int), [normalize_label(label)])[0]
    return compute_digest([*inputs, np.asarray("" if label is None else label)])


class _InputCollector:
    """Collects one named input of all items, and caches it if it fits in `cache_bytes`."""

    def __init__(self, items: DatasetInputs, first_input: Any, cache_bytes: int) -> None:
        example = items.convert_input(first_input)
        self.is_image = isinstance(first_input, Image.Image)
        items = replace(items, size=example.shape, dtype=example.dtype, resizable=self.is_image)

        def read_input(index: int) -> np.ndarray:
            inputs = name_inputs(items.get_item(index).x)
            return items.convert_input(inputs.get(items.name, first_input))

        is_deterministic = all(
            np.array_equal(read_input(index), read_input(index))
            for index in range(min(PROBE_ITEM_COUNT, len(items)))
        )
        self.items = replace(items, deterministic=is_deterministic)
        self.range_tracker = PixelRangeTracker()
        self.dtypes, self.image_shapes = {example.dtype}, set[images.Shape]()
        fits_in_cache = len(items) * example.nbytes <= cache_bytes or items.name in PER_TOKEN_KEYS
        should_cache = is_deterministic and fits_in_cache and not self.is_image
        self.cache: list[np.ndarray] | None = [] if should_cache else None

    def add_input(self, x: Any, *, needs_digest: bool) -> np.ndarray:
        """Record the next item's input. With `needs_digest`, return the array to hash as its id."""
        if isinstance(x, Image.Image):
            self.range_tracker.add_image(x)
            self.image_shapes.add(images.get_natural_shape(x))
        if self.is_image:
            return np.asarray(x) if needs_digest else np.zeros(0)
        features = self.items.convert_input(x)
        self.dtypes.add(features.dtype)
        if self.cache is None:
            return self.items.require_shape(features)
        self.cache.append(features)
        return features

    def build_array(self) -> np.ndarray | LazyArray:
        """Return all rows in one dtype. A float among integers makes all of them floats."""
        float_dtypes = [dtype for dtype in self.dtypes if dtype.kind == "f"]
        items = replace(self.items, dtype=np.result_type(*(float_dtypes or self.dtypes)))
        if self.cache is not None:
            rows = [row.astype(items.dtype, copy=False) for row in self.cache]
            return stack_rows(items.source_name, rows)
        return replace(
            items,
            pixel_range=self.range_tracker.infer_range(items.source_name, items.config.image_range),
            is_pixel_range_stated=bool(items.config.image_range),
            has_mixed_sizes=len(self.image_shapes) > 1,
        )


def _convert_labels(source_name: str, labels: list[Any]) -> dict[str, Any]:
    """Return the label fields of a `SourceDataset`: classes, numeric targets, or both."""
    zeros = np.zeros(len(labels), np.int64)
    if all(label is None for label in labels):
        error = "Its items have no labels. data.label names their key."
        return {"y": zeros, "class_label_error": error}
    if any(isinstance(label, np.ndarray) for label in labels):
        if any(np.asarray(label).dtype.kind not in "biuf" for label in labels):
            raise InputError(
                f"An item of {source_name} has several labels that are not all numbers.",
                code="non-numeric-labels",
            )
        arrays = [convert_targets(np.atleast_1d(label)[None])[0] for label in labels]
        error = "Its items have several labels each. Give several inputs as ((a, b), label)."
        return {
            "y": zeros,
            "targets": stack_rows(source_name, arrays, IGNORED),
            "class_label_error": error,
        }
    y, names = encode_labels(labels)
    is_numeric = all(isinstance(label, int | float) for label in labels)
    targets = convert_targets(np.array(labels)) if is_numeric else None
    return {"y": y, "labels": names, "targets": targets}


def _reject_random_targets(items: DatasetInputs, labels: list[Any]) -> None:
    """Reject targets that change: they are read once, and cannot follow an augmented input."""
    for index, label in enumerate(labels[:PROBE_ITEM_COUNT]):
        reread = _compute_label(items.source_name, items.get_item(index))
        if not np.array_equal(reread, label, equal_nan=isinstance(label, np.ndarray)):
            raise InputError(
                f"{items.source_name} changes its targets at random. Augment with train.shift and"
                " train.flip instead.",
                code="random-targets",
            )


def _parse_item(source_name: str, item: Any, config: DataConfig) -> Item:
    loss_masks = {}
    if isinstance(item, Mapping):
        mask_keys = [key for key in LOSS_MASK_KEYS if key in item and key not in config.ignore]
        loss_masks = {key: convert_to_array(item[key]) for key in mask_keys}
        item = _select_item_keys(source_name, item, config)
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise InputError(
            f"An item of {source_name} must be (x, label), (x, label, id), or a dict.",
            code="invalid-item",
        )
    if len(item) == 3 and isinstance(item[2], float | Tensor | np.ndarray | np.floating):
        validate_float_ids(source_name, convert_to_array(item[2]))
    parsed = Item(item[0], *map(_convert_to_scalar_or_array, item[1:]))
    if isinstance(parsed.id, np.ndarray):
        raise InputError(
            f"An item of {source_name} has more than one id."
            " Give several inputs as ((a, b), label).",
            code="multiple-ids",
        )
    return parsed._replace(loss_masks=loss_masks)


def _compute_label(source_name: str, item: Item) -> Any:
    """Return the item's label under its loss masks. A row's id does not depend on those masks."""
    if not (item.loss_masks and isinstance(item.x, Mapping) and TOKENS in item.x):
        return item.label
    return apply_loss_masks(
        source_name, convert_to_array(item.x[TOKENS]), item.label, item.loss_masks
    )


def _find_label_keys(item: Mapping[str, Any], config: DataConfig) -> list[str]:
    labels = config.labels
    if labels != [DataConfig.label] or labels[0] in item:
        return labels
    return [key for key in LABEL_KEYS if key in item][:1] or ([] if TOKENS in item else labels)


def _find_unused_keys(item: Any, config: DataConfig) -> tuple[str, ...]:
    """Return the keys of numeric arrays that the default choice of token inputs leaves out."""
    if not isinstance(item, Mapping) or TOKENS not in item or config.input is not None:
        return ()
    known = {*TOKEN_INPUT_KEYS, *LOSS_MASK_KEYS, *TOKENIZER_METADATA_KEYS, *config.ignore}
    known.update(_find_label_keys(item, config))
    return tuple(
        key for key, value in item.items() if key not in known and _is_numeric_array(value)
    )


def _is_numeric_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], Number) or _is_numeric_array(value[0]))
    is_array = isinstance(value, np.ndarray | Tensor) and value.ndim > 0
    return is_array and convert_to_array(value).dtype.kind in "biuf"


def _select_item_keys(
    source_name: str, item: Mapping[str, Any], config: DataConfig
) -> tuple[Any, Any, Any]:
    """Return a dict item as (x, label, id). With tokens, it needs no label."""
    inputs, labels = config.input, _find_label_keys(item, config)
    if inputs is None and TOKENS in item:
        inputs = [key for key in TOKEN_INPUT_KEYS if key in item]
    inputs = inputs or next((key for key in INPUT_KEYS if key in item), "x")
    keys_by_setting = {
        "input": [inputs] if isinstance(inputs, str) else inputs,
        "label": labels,
        "id": [config.id] if config.id else [],
    }
    for setting, keys in keys_by_setting.items():
        if missing := [key for key in keys if key not in item]:
            raise InputError(
                f"The items of {source_name} have no key '{missing[0]}'. Set data.{setting} to one"
                f" of: {format_list(item)}.",
                code="missing-item-key",
            )
    x = item[inputs] if isinstance(inputs, str) else {key: item[key] for key in inputs}
    values = [item[key] for key in labels]
    label = values if len(values) > 1 else next(iter(values), None)
    return x, label, item.get(config.id or "id")


def _are_separate_inputs(parts: Sequence[Any]) -> bool:
    """Return whether `parts` are separate inputs, and not the rows or numbers of one array."""
    if any(isinstance(part, Image.Image | Mapping) for part in parts[:2]):
        return True
    if isinstance(parts, tuple) and any(getattr(part, "ndim", 0) for part in parts):
        return True
    try:
        np.shape(parts)
    except ValueError:
        return True
    return False


def _convert_to_scalar_or_array(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray | np.generic | list | tuple | Image.Image):
        return value
    if isinstance(value, list | tuple):  # None is an unobserved target
        value = [np.nan if cell is None else cell for cell in value]
    return array.item() if (array := convert_to_array(value)).size == 1 else array
