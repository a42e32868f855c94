"""A batch of inputs with their classes or targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedunlearn.numerics.tasks.base import IGNORED


@dataclass(frozen=True)
class LabeledBatch:
    """Inputs `x` with class indices `y`, which are all 0 if the task has other `targets`."""

    x: Tensor
    y: Tensor
    targets: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def truth(self) -> Tensor:
        """The targets of the loss: `targets` if there are any, and otherwise `y`."""
        return self.y if self.targets is None else self.targets

    def take(self, indices: Tensor) -> LabeledBatch:
        """Return the samples at `indices`."""
        return LabeledBatch(
            self.x[indices], self.y[indices], None if self.targets is None else self.truth[indices]
        )

    @classmethod
    def concatenate(cls, parts: Sequence[LabeledBatch]) -> LabeledBatch:
        """Concatenate batches. Sequences are padded to the longest one."""
        targets = (
            None
            if parts[0].targets is None
            else _concatenate_padded([part.truth for part in parts], IGNORED)
        )
        return cls(
            _concatenate_padded([part.x for part in parts], 0),
            torch.cat([part.y for part in parts]),
            targets,
        )


def _concatenate_padded(parts: list[Tensor], padding_value: int) -> Tensor:
    parts = [part for part in parts if len(part)] or parts[:1]
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    if parts[0].shape[1:] in ((), (1,)) and all(part[0].numel() == 1 for part in parts):
        return torch.cat([part.flatten() for part in parts])
    return pad_sequence([row for part in parts for row in part], True, padding_value)
