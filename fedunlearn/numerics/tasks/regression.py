"""Regression: one or several numbers for each row. A NaN target is unobserved."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from fedunlearn.core.config.schema import TargetForm
from fedunlearn.core.config.task_settings import TaskSpec
from fedunlearn.core.metrics import RMSE
from fedunlearn.numerics.tasks.base import (
    HessianRoot,
    Task,
    average_observed,
    compute_cell_weights,
    flatten_rows,
    promote_to_float32,
    select_observed_targets,
    split_missing,
)


@dataclass(frozen=True)
class Regression(Task):
    """Mean squared error, with each target's residual divided by its `scale`."""

    metric = RMSE
    target_description = "one or several numbers for each row"
    has_logits = False
    scales_targets = True
    has_convex_loss = True

    scale: tuple[float, ...] = (1.0,)

    @classmethod
    def from_spec(cls, spec: TaskSpec, search_path: str | None = None) -> Self:
        """Return the task with the target scales in `spec`."""
        return cls(tuple(spec.scale))

    @classmethod
    def describe_targets(
        cls, values: np.ndarray, shape: list[int], is_sequence: bool
    ) -> TargetForm | None:
        """Accept finite targets, and NaN for one of several."""
        return super().describe_targets(select_observed_targets(values, shape), shape, is_sequence)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's mean squared scaled residual."""
        residuals, observed = _compute_residuals(outputs, targets)
        return average_observed((residuals / residuals.new_tensor(self.scale)).square(), observed)

    def compute_errors(
        self, outputs: Tensor, targets: Tensor, losses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each row's mean squared error, with and without scaling."""
        residuals, observed = _compute_residuals(outputs, targets)
        return losses, average_observed(residuals.double().square(), observed)

    def compute_sample_weights(self, targets: Tensor) -> Tensor:
        """Return each row's fraction of observed targets, so that RMSE is over observed cells."""
        return split_missing(targets)[1].double().mean(1)

    def estimate_dispersion(self, mean_loss: Tensor, output_count: int) -> Tensor:
        """Return the ratio for Gaussian noise whose variance is `mean_loss`."""
        return 2 * mean_loss / output_count

    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return the root of the diagonal Hessian."""
        root = (2 * compute_cell_weights(outputs, targets)).sqrt() / outputs.new_tensor(self.scale)
        return lambda vector: (flatten_rows(vector) * root).view_as(vector)


def _compute_residuals(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return outputs minus targets as (rows, cells), and the mask of the observed cells."""
    outputs = promote_to_float32(flatten_rows(outputs))
    values, observed = split_missing(targets.to(outputs))
    return outputs - values, observed
