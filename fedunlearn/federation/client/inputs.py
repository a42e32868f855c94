"""Views of a client's inputs: one that tracks the rows read, and one of backbone features."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedunlearn.numerics.models.batching import Inputs, select_rows


class TrackedInputs:
    """Inputs that record in `used_mask` the rows that are read while gradients are enabled."""

    def __init__(self, source: Inputs, used_mask: np.ndarray | None = None) -> None:
        self.source = source
        self.used_mask = np.zeros(len(source), bool) if used_mask is None else used_mask

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the source."""
        return self.source.shape

    @property
    def lengths(self) -> object:
        """Return the length of each sequence, or None for other inputs."""
        return getattr(self.source, "lengths", None)

    def __len__(self) -> int:
        return len(self.used_mask)

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        """Return the rows at `index`, and record their use."""
        self.record_use(index.numpy())
        return select_rows(self.source, index)

    def record_use(self, indices: np.ndarray) -> None:
        """Record that the rows at `indices` are read, if gradients are enabled."""
        if torch.is_grad_enabled():
            self.used_mask[indices] = True


class BackboneFeatures:
    """The outputs of a frozen backbone, computed for one group of rows at a time.

    A group is computed whole on first use, so the order of use does not affect the values.

    Args:
        shape: The numbers of rows and of features.
        groups: The row indices of each group.
        compute_group: Returns the features of the group with the given index.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        groups: Sequence[Tensor],
        compute_group: Callable[[int], Tensor],
    ) -> None:
        self.shape = shape
        self.compute_group = cache(compute_group)
        self.group_indices, self.offsets = torch.zeros(2, shape[0], dtype=torch.long)
        for group_index, sample_indices in enumerate(groups):
            self.group_indices[sample_indices] = group_index
            self.offsets[sample_indices] = torch.arange(len(sample_indices))

    def __len__(self) -> int:
        return self.shape[0]

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        """Return the features of the rows at `index`."""
        group_indices, offsets = self.group_indices[index], self.offsets[index]
        used_groups = group_indices.unique().tolist()
        if len(used_groups) == 1:
            return self.compute_group(used_groups[0])[offsets]
        parts = [
            self.compute_group(group)[offsets[group_indices == group]] for group in used_groups
        ]
        return torch.cat(parts)[group_indices.argsort(stable=True).argsort()]
