"""Decoding for differential privacy: no sample affects how another is decoded or held out."""

from dataclasses import replace

import numpy as np

from fedunlearn.core.config.schema import Column, ModelSpec
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.data.client_dataset import CATEGORY, DATE, EMPTY, NUMBER, ROW_NUMBER, ClientDataset
from fedunlearn.data.images import HOLDOUT_SPLITS, TRAINING_SPLITS, ImageFiles
from fedunlearn.data.inputs import LazyArray, RowwiseArray, TableView
from fedunlearn.data.masks import AS_FOREGROUND, CLASSES_AND_255, LOSSY, LOSSY_ADVICE
from fedunlearn.data.sequences import PackedInputs
from fedunlearn.numerics.models.encoding import get_encoded_width
from fedunlearn.numerics.tasks.segmentation import VOID


def decode_independently(dataset: ClientDataset) -> ClientDataset:
    """Return `dataset` with each image scaled by its own pixels, and held out by its own path."""
    x = dataset.x
    if isinstance(x, PackedInputs):
        if any(getattr(values, "has_mixed_sizes", False) for values in x.inputs.values()):
            raise QueryDeclinedError(
                "With privacy.epsilon, resize the images in its items to one size.",
                code="dp-image-size",
            )
        inputs = {name: _scale_each_image(values) for name, values in x.inputs.items()}
        return replace(dataset, x=replace(x, inputs=inputs))
    if (
        isinstance(x, ImageFiles)
        and not dataset.has_explicit_holdout
        and _has_split_directories(x, dataset)
    ):
        # Otherwise the first image in test/ would end the holdout by id for all others.
        dataset = replace(dataset, holdout=np.zeros(len(dataset), bool), has_explicit_holdout=True)
    return replace(dataset, x=_scale_each_image(x))


def _scale_each_image(values: np.ndarray | LazyArray) -> np.ndarray | LazyArray:
    if isinstance(values, RowwiseArray) and not values.is_pixel_range_stated:
        return replace(values, scales_each_image=True)
    return values


def _has_split_directories(images: ImageFiles, dataset: ClientDataset) -> bool:
    """Return whether the images are in `SPLIT/CLASS/`, and decline if only some of them are."""
    top_directories = {name.partition("/")[0] for name in images.names if name.count("/") > 1}
    splits = {name for name in top_directories if name.lower() in TRAINING_SPLITS | HOLDOUT_SPLITS}
    if splits.intersection(dataset.labels or ()):
        raise QueryDeclinedError(
            "With privacy.epsilon, either all of its images or none must lie in split directories,"
            " as in train/CLASS/.",
            code="dp-image-splits",
        )
    return bool(splits)


def get_column_kind(column: Column) -> str:
    """Return the kind of values that the model takes from `column`."""
    if not get_encoded_width([column]):
        return EMPTY
    return DATE if column.is_date else NUMBER if column.is_numeric else CATEGORY


def require_fitting_masks(dataset: ClientDataset, spec: ModelSpec) -> None:
    """Decline if 255 is the foreground, and a mask as it was read has other classes too."""
    if spec.mask_255 != AS_FOREGROUND or dataset.mask_encoding not in (CLASSES_AND_255, LOSSY):
        return
    masks = np.asarray(dataset.targets).reshape(len(dataset), -1)
    if ((masks == VOID).any(1) & ((masks > 0) & (masks != VOID)).any(1)).any():
        raise QueryDeclinedError(
            "One of its masks has other positive values besides 255, which is the foreground in"
            f" this run. If 255 marks ignored pixels, set data.mask_255=ignored. {LOSSY_ADVICE}",
            code="mask-255-conflict",
        )


def require_public_decoding(dataset: ClientDataset, spec: ModelSpec) -> None:
    """Decline unless the aligned `dataset` was decoded as the public `spec` prescribes."""
    if isinstance(dataset.x, RowwiseArray) and dataset.x.has_mixed_sizes and len(spec.shape) != 3:
        raise QueryDeclinedError(
            "It has images, and the run's model takes none.", code="data-type-mismatch"
        )
    if not isinstance(table := dataset.x, TableView) or dataset.columns is None:
        return
    if spec.columns is None:
        raise QueryDeclinedError(
            "It has a table, and the run's model takes none.", code="data-type-mismatch"
        )
    for column, index in zip(spec.columns, table.columns.tolist(), strict=True):
        expected, actual = get_column_kind(column), dataset.columns[column.name]
        if expected == DATE and index in table.inferred_date_order:
            raise QueryDeclinedError(
                f"With privacy.epsilon, the order of day and month in column '{column.name}' cannot"
                " be inferred from its rows. Give it, as in data.date_format=%d/%m/%Y.",
                code="dp-date-format-required",
            )
        if actual == ROW_NUMBER:
            actual = NUMBER
        if expected != EMPTY and actual not in (expected, EMPTY):
            raise QueryDeclinedError(
                f"Its column '{column.name}' does not hold plain {expected}, as that of data.test"
                " does. Correct it, or set data.categories or data.date_format.",
                code="column-type-mismatch",
            )
