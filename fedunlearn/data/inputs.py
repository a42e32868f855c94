"""Arrays that are read batch by batch, and the conversion of a user's arrays to model inputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedunlearn.core.errors import InputError


class LazyArray(ABC):
    """An array read on demand. Index it like a NumPy array, or with `index_select`."""

    dtype: np.dtype = np.dtype(np.float32)
    resizable = False  # the rows are images, which can be read at any size
    deterministic = True  # a row is the same each time it is read, with no random augmentation

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array, with the sample count first."""

    @abstractmethod
    def __getitem__(self, indices: np.ndarray) -> np.ndarray: ...

    def __len__(self) -> int:
        return self.shape[0]

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        """Return the rows at `index` as a tensor, like `Tensor.index_select` with `dim=0`."""
        return torch.from_numpy(self[index.numpy()])


@dataclass(frozen=True, kw_only=True)
class RowwiseArray(LazyArray):
    """A lazy array that is read one row at a time. Each row has the shape `size`."""

    size: tuple[int, ...] = ()
    pixel_range: tuple[float, float] | None = None  # the values of black and white, for images
    is_pixel_range_stated: bool = False  # by `data.image_range`, and not inferred from all images
    scales_each_image: bool = False  # each image's own pixels replace `pixel_range`
    has_mixed_sizes: bool = False  # the images differ in their natural shape

    @abstractmethod
    def read_row(self, index: int) -> np.ndarray:
        """Return the row at `index`."""

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        batch = np.empty((len(indices), *self.size), self.dtype)
        for batch_index, index in enumerate(indices.tolist()):
            batch[batch_index] = self.read_row(index)
        return batch


@dataclass(frozen=True)
class TableView(LazyArray):
    """Selected rows and columns, in a given order, of a matrix that may be memory-mapped."""

    matrix: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    # The matrix holds dates as category codes. By column index: their days since 1970.
    days: dict[int, np.ndarray] = field(default_factory=dict)
    # The indices of the date columns whose order of day and month was inferred from their values.
    inferred_date_order: frozenset[int] = frozenset()
    # The text of the most frequent categories, by column name and then by code.
    category_names: dict[str, dict[int, str]] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.columns)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        batch = self.matrix.take(self.rows[indices], axis=0)
        for column_index, days in self.days.items():
            batch[:, column_index] = days[self.rows[indices]]
        return batch.take(self.columns, axis=1)


def convert_features(source_name: object, x: np.ndarray) -> np.ndarray:
    """Validate `x` and convert it to model inputs.

    Floats keep their values, uint8 images become channels-first floats in [0, 1], and other
    integers become int64.
    """
    if x.ndim < 2 or x.size == 0:
        raise InputError(
            f"{source_name}: x must contain one or more rows of features, not {x.shape}.",
            code="invalid-input-shape",
        )
    if x.dtype.kind not in "biuf":
        raise InputError(
            f"{source_name}: x must contain numbers, not {x.dtype.name}.", code="non-numeric-inputs"
        )
    if x.dtype.kind == "f":
        if non_finite_count := np.count_nonzero(~np.isfinite(x.reshape(len(x), -1)).all(1)):
            raise InputError(
                f"{source_name}: x has NaN or infinite values in {non_finite_count} rows.",
                code="non-finite-inputs",
            )
        return np.ascontiguousarray(x, x.dtype.newbyteorder("="))
    if x.dtype == np.uint8 and x.ndim in (3, 4):
        images = x[:, None] if x.ndim == 3 else x
        if images.shape[1] > 4 >= images.shape[3]:
            images = images.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(images, np.float32) / 255
    return np.ascontiguousarray(x, np.float32 if x.dtype == bool else np.int64)


def convert_targets(y: np.ndarray) -> np.ndarray:
    """Convert `y` to a dtype that PyTorch computes with. Byte masks become int16, not int64."""
    if y.dtype.kind == "f":
        return np.ascontiguousarray(y, y.dtype.newbyteorder("="))
    return np.ascontiguousarray(y, np.int16 if y.ndim > 2 and y.itemsize == 1 else np.int64)
