"""One client's data set, before and after its holdout split, and batches of its samples."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from hashlib import blake2b

import numpy as np
import torch
from torch import nn

from fedunlearn.core.config.schema import Column, ModelSpec
from fedunlearn.core.errors import InputError, QueryDeclinedError, format_list
from fedunlearn.core.names import is_class_number, strip_final_period
from fedunlearn.core.requests import Selection
from fedunlearn.core.seeds import derive_seeds
from fedunlearn.data.inputs import LazyArray, RowwiseArray, TableView
from fedunlearn.data.masks import decode_masks, detect_mask_encoding
from fedunlearn.data.sequences import SINGLE_INPUT_NAME, PackedInputs, coerce_to_sequence
from fedunlearn.data.tokens import align_token_labels, move_padding_right
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models.batching import Inputs
from fedunlearn.numerics.models.packing import Field, get_spec_fields
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.numerics.training.watermarks import Watermarker

NUMBER, CATEGORY, EMPTY = "numbers", "categories", "nothing"
DATE, UNCLEAR_DATE, ROW_NUMBER = "dates", "unclear dates", "row numbers"
GROUPED = "numbers with separators"
CODED_KINDS = (DATE, UNCLEAR_DATE, GROUPED)  # kinds that a table's matrix stores as category codes
Kinds = dict[str, str]  # the kind of each column, by its name and in the table's order
RowWatermarks = tuple[Watermarker, torch.Tensor]  # with a key for each of the client's rows
# A user's training step: (model, sample indices, learning rate, watermarks) -> loss.
CustomTrainStep = Callable[[nn.Module, list[int], float, RowWatermarks | None], float]


@dataclass(frozen=True)
class _SampleArrays:
    """A client's samples as NumPy arrays, of which Ray's workers can share one copy.

    A sample's id never changes. If the user gave no ids, it is a digest of the sample.
    """

    x: np.ndarray | LazyArray
    y: np.ndarray
    ids: np.ndarray
    _: KW_ONLY
    has_ids: bool = True  # the user gave the ids
    labels: tuple[str, ...] | None = None  # class names; until `align_to_spec`, `y` indexes these
    columns: Kinds | None = None  # None unless the data is a table
    sampling_weights: np.ndarray | None = None  # how often a weighted sampler draws each row
    targets: np.ndarray | LazyArray | None = None  # numeric labels, for tasks without classes
    class_label_error: str = ""  # why the labels cannot be classes, if they cannot
    numeric_label_error: str = ""  # the same for numeric targets
    unused_keys: tuple[str, ...] = ()  # of items with tokens: arrays that nothing reads


@dataclass(frozen=True)
class ClientDataset(_SampleArrays):
    """One client's samples, with the mask `holdout` of those that are not trained on."""

    holdout: np.ndarray
    has_explicit_holdout: bool = True  # chosen by the user, not drawn by id
    custom_train_step: CustomTrainStep | None = None
    mask_encoding: str | None = None  # of a segmentation's masks, as they were read

    def __len__(self) -> int:
        return len(self.y)

    @property
    def inputs(self) -> Inputs:
        """The model's inputs, as a tensor or a lazy array."""
        return _convert_to_inputs(self.x)

    @property
    def truth(self) -> Inputs:
        """The targets of the loss: `targets` if there are any, and otherwise `y`."""
        return _convert_to_inputs(self.y if self.targets is None else self.targets)

    @cached_property
    def detected_mask_encoding(self) -> str | None:
        """Return the encoding of the targets, or None if they cannot be masks."""
        masks = self.targets
        is_image = isinstance(masks, np.ndarray) and masks.ndim > 2
        return detect_mask_encoding(np.asarray(masks)) if is_image else None

    @property
    def has_deterministic_inputs(self) -> bool:
        """Whether training sees the same inputs each time: no augmentation and no custom step."""
        return self.custom_train_step is None and getattr(self.x, "deterministic", True)

    def align_to_spec(self, spec: ModelSpec) -> ClientDataset:
        """Return this data set with the classes, columns and image size of the model `spec`.

        A label that the model lacks becomes the class -1.
        """
        x, y, columns, targets = self.x, self.y, self.columns, self.targets
        if self.labels is not None:
            y = np.array(get_class_indices(self.labels, spec), np.int64)[y]
        if isinstance(x, TableView) and columns is not None and spec.columns is not None:
            x, columns = _align_table(x, columns, spec.columns)
        if isinstance(x, RowwiseArray) and x.resizable and len(spec.shape) == 3:
            x = replace(x, size=tuple(spec.shape))
        if spec.fields:
            x = _align_fields(x, get_spec_fields(spec))
        if spec.right_padding and isinstance(x, PackedInputs):
            if get_task_class(spec.task.name).has_token_targets and targets is not None:
                targets = align_token_labels(x, targets)
            x = move_padding_right(x)
        if self.mask_encoding and isinstance(targets, np.ndarray):
            targets = decode_masks(targets, self.mask_encoding, spec.mask_255)
        return replace(self, x=x, y=y, labels=None, columns=columns, targets=targets)

    def match_selection(self, selection: Selection) -> np.ndarray:
        """Return the mask of the samples that `selection` selects."""
        if selection.everything:
            return np.ones(len(self), bool)
        mask = np.isin(self.y, selection.classes)
        if selected_ids := {*selection.ids, *selection.subject_ids}:
            mask |= np.fromiter(
                (sample_id in selected_ids for sample_id in self.ids.tolist()), bool, len(self)
            )
        return mask

    def resolve_ids(self, names: list[str]) -> dict[str, str]:
        """Return the id for each of `names` that exists. Without ids, a name is a row number."""
        if not names:
            return {}
        ids = self.ids.tolist()
        ids_by_name = dict(
            zip(ids if self.has_ids else map(str, range(len(ids))), ids, strict=True)
        )
        return {name: ids_by_name[name] for name in names if name in ids_by_name}

    def select_batch(self, indices: np.ndarray) -> LabeledBatch:
        """Return the samples at `indices` as a batch of tensors."""
        targets = None if self.targets is None else torch.from_numpy(self.targets[indices])
        return LabeledBatch(
            torch.from_numpy(self.x[indices]), torch.from_numpy(self.y[indices]), targets
        )


@dataclass(frozen=True)
class SourceDataset(_SampleArrays):
    """The samples as a reader returns them, before the holdout split."""

    holdout_mask: np.ndarray | None = None  # if the user chose the held-out samples

    def split_holdout(self, fraction: float, seed: int) -> ClientDataset:
        """Hold out the samples in `holdout_mask`, or without it a `fraction` drawn by id."""
        arrays = dict(vars(self))
        mask = arrays.pop("holdout_mask")
        if mask is None and fraction:
            mask = draw_uniform_by_id(self.ids, seed, "holdout") < fraction
        elif mask is None:
            mask = np.zeros(len(self.y), bool)
        return ClientDataset(
            **arrays, holdout=mask, has_explicit_holdout=self.holdout_mask is not None
        )


def _convert_to_inputs(values: np.ndarray | LazyArray) -> Inputs:
    if isinstance(values, LazyArray):
        return values
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # shared memory is read-only, and is only read
        return torch.from_numpy(values)


def _align_table(
    table: TableView, kinds: Kinds, columns: Sequence[Column]
) -> tuple[TableView, Kinds]:
    """Return `table` and its `kinds` with only the model's `columns`, in their order."""
    indices = dict(zip(kinds, table.columns.tolist(), strict=True))
    if missing := [column.name for column in columns if column.name not in indices]:
        raise InputError(
            f"Its table lacks the columns {format_list(missing)}.", code="missing-columns"
        )
    aligned_kinds, days = {}, dict(table.days)
    for column in columns:
        aligned_kinds[column.name] = kinds[column.name]
        # If the run was trained with dates or grouped numbers as categories, they stay so.
        if not column.is_numeric and kinds[column.name] in CODED_KINDS:
            aligned_kinds[column.name] = CATEGORY
            days.pop(indices[column.name], None)
    column_indices = np.array([indices[name] for name in aligned_kinds])
    return replace(table, columns=column_indices, days=days), aligned_kinds


def _align_fields(x: np.ndarray | LazyArray, expected: list[Field]) -> PackedInputs:
    """Return `x` packed as the `expected` fields, or raise QueryDeclinedError if it has others."""
    x = x if isinstance(x, PackedInputs) else PackedInputs.from_inputs({SINGLE_INPUT_NAME: x})
    actual = {field.name: field for field in x.fields}
    if len(actual) != len(expected) or any(
        coerce_to_sequence(actual.get(field.name, x.fields[0]), field) != field
        for field in expected
    ):
        raise QueryDeclinedError(
            f"Its inputs are {_format_fields(x.fields)}, and the run's {_format_fields(expected)}.",
            code="input-fields-mismatch",
        )
    return x if x.fields == expected else PackedInputs(x.inputs, expected)


def _format_fields(fields: Sequence[Field]) -> str:
    return format_list(
        f"{field.name}: {field.kind}s of {('any', *field.shape) if field.sequence else field.shape}"
        for field in fields
    )


def get_class_indices(labels: Sequence[str], spec: ModelSpec) -> list[int]:
    """Return the model's class index for each of `labels`, or -1 if it has none."""
    if spec.labels is None:
        return [
            int(label) if is_class_number(label) else -1
            for label in map(strip_final_period, labels)
        ]
    indices = {label: index for index, label in enumerate(spec.labels)}
    return [indices.get(label, indices.get(strip_final_period(label), -1)) for label in labels]


def compute_row_digests(
    x: np.ndarray, y: np.ndarray, labels: Sequence[str] | None = None
) -> np.ndarray:
    """Return an id for each row: a hash of its features and its label."""
    label_hashes = [blake2b(label.encode(), digest_size=16).digest() for label in labels or ()]
    salts = (label_hashes[label] if label_hashes else b"%d" % label for label in y.tolist())
    pairs = zip(np.ascontiguousarray(x).reshape(len(x), -1), salts, strict=True)
    return np.array(
        [blake2b(row.data, digest_size=8, salt=salt).hexdigest() for row, salt in pairs]
    )


def compute_digest(parts: Iterable[np.ndarray]) -> str:
    """Return an id for a sample that has several inputs, or targets that are not classes."""
    return blake2b(b"".join(part.tobytes() for part in parts), digest_size=8).hexdigest()


def draw_uniform_by_id(ids: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Return a uniform draw in [0, 1) for each id, independent of the other ids."""
    return derive_seeds(seed, purpose, ids.tolist()) / 2.0**56
