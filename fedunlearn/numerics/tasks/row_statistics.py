"""A model's per-row statistics, from which the checks' sums are made. They stay on the client."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.core.discrimination import MacroEstimate
from fedunlearn.core.metrics import ERROR, RAW_ERROR
from fedunlearn.numerics.models.batching import BatchTransform, Inputs, map_batches, select_rows
from fedunlearn.numerics.tasks.base import Task

EXCLUDED_LOGIT = -1e6


@dataclass(frozen=True)
class RowStatistics:
    """The results of `Task.evaluate_samples` (`table`) and of `Task.summarize_outputs`.

    All are on the CPU. `device` is the model's, on which a custom loss expects its arguments.
    """

    task: Task
    device: torch.device
    table: Tensor
    outputs: Tensor | None = None
    targets: Tensor | None = None

    @cached_property
    def is_correct(self) -> np.ndarray:
        """Return whether each row has no error."""
        return (self.table[:, ERROR] == 0).numpy()

    def select_rows(self, mask: np.ndarray) -> RowStatistics:
        """Return the statistics of the rows in the boolean `mask`."""
        parts = {"table": self.table, "outputs": self.outputs, "targets": self.targets}
        indices = torch.from_numpy(np.flatnonzero(mask))
        selected = {name: part[indices] for name, part in parts.items() if part is not None}
        if self.task.compares_rows and 0 < len(indices) < len(mask):
            selected["table"] = self.task.evaluate_samples(selected["outputs"], selected["targets"])
        return RowStatistics(self.task, self.device, **selected)

    def exclude_classes(self, classes: Sequence[int]) -> RowStatistics:
        """Return a classifier's statistics as if it could not predict `classes`."""
        if not classes or self.outputs is None or self.targets is None:
            return self
        outputs = self.outputs.index_fill(1, torch.tensor(classes), EXCLUDED_LOGIT)
        return replace(
            self, table=self.task.evaluate_samples(outputs, self.targets), outputs=outputs
        )

    def decide_classes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the task's (rows, classes) masks of true and predicted classes, if it has any."""
        if self.outputs is None or self.targets is None or not len(self.table):
            return None
        masks = self.task.decide_classes(self.outputs, self.targets)
        return masks and (masks[0].numpy(), masks[1].numpy())

    def compute_log_loss_table(self) -> Tensor | None:
        """Return `table` with the log loss as each row's error, if the task has probabilities."""
        if self.outputs is None or self.targets is None or not len(self.table):
            return None
        if (losses := self.task.compute_log_losses(self.outputs, self.targets)) is None:
            return None
        table = self.table.clone()
        table[:, ERROR] = table[:, RAW_ERROR] = losses
        return table

    def estimate_discrimination(
        self, id_indices: np.ndarray, min_id_count: int = 1
    ) -> MacroEstimate | None:
        """Return the task's discrimination metric, or None if it cannot be measured."""
        metric = self.task.discrimination
        if metric is None or self.outputs is None or self.targets is None or not len(self.table):
            return None
        ranking = self.task.compute_ranking(
            self.outputs.to(self.device), self.targets.to(self.device)
        )
        if ranking is None:
            return None
        scores, labels = (part.cpu().numpy() for part in ranking)
        return metric.estimate(np.nan_to_num(scores), labels, id_indices, min_id_count)


def compute_row_statistics(
    model: nn.Module,
    transform: BatchTransform,
    task: Task,
    x: Inputs,
    targets: Inputs,
    sample_indices: Tensor,
) -> RowStatistics:
    """Run `model` once on the rows at `sample_indices`, of which there must be at least one."""
    batch_positions, summaries = [], []

    def evaluate_batch(positions: Tensor) -> Tensor:
        outputs = model(transform(select_rows(x, sample_indices[positions])))
        batch_targets = select_rows(targets, sample_indices[positions]).to(outputs.device)
        if summary := task.summarize_outputs(outputs, batch_targets):
            summaries.append([part.cpu() for part in summary])
        batch_positions.append(positions)
        return task.evaluate_samples(outputs, batch_targets)

    table = map_batches(model, x, sample_indices, evaluate_batch)
    # Outputs for each position of a sequence differ in length from batch to batch.
    if len({tuple(part.shape[1:] for part in summary) for summary in summaries}) != 1:
        return RowStatistics(task, transform.device, table)
    order = torch.cat(batch_positions).argsort()
    outputs, all_targets = (torch.cat(parts)[order] for parts in zip(*summaries, strict=True))
    if task.compares_rows:  # across batches too
        table = task.evaluate_samples(outputs, all_targets)
    return RowStatistics(task, transform.device, table, outputs, all_targets)
