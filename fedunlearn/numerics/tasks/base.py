"""The interface of a task, and the tensor functions that tasks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.core.config.schema import ModelSpec, TargetForm
from fedunlearn.core.config.task_settings import TaskSpec
from fedunlearn.core.discrimination import AUROC, DiscriminationMetric
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.metrics import Metric
from fedunlearn.numerics.tasks.derivatives import (
    LossDerivatives,
    differentiate_row_losses,
    draw_signs,
)

HessianRoot = Callable[[Tensor], Tensor]
IGNORED = -100  # a target that the loss ignores: PyTorch's default `ignore_index`
MAX_ERROR = 1e12  # replaces a NaN or infinite error
ABSENT_CLASS_LOGIT = -30.0  # of a class without rows, whose optimal logit is minus infinity
MAX_LOG_LOSS = -math.log(np.finfo(float).eps)  # scikit-learn clips probabilities there too


class Task(ABC):
    """What a model learns. Shared code reads these attributes, and never tests for a subclass.

    The defaults suit targets that are a fixed number of values, with one output for each.
    Class methods need no settings, so they can be called before a run has a model. Outputs and
    targets have the rows along their first axis, and share a device.

    Attributes:
        metric: the score that is reported and checked.
        discrimination: the metric that tells a model from a constant predictor, if there is one.
        target_description: the targets that the task requires, for error messages.
        has_logits: the outputs are logits, so the model must not end in a sigmoid.
        is_classifier: each row has one class, and there is one logit for each class.
        has_class_statistics: rows are counted and scored for each class or label.
        has_token_targets: there is one target for each input token.
        has_mask_targets: targets are images, in which the value 255 is special.
        has_free_form_targets: targets may be integers, or sequences of any length.
        has_tabular_outputs: a row's outputs can be the columns of a table.
        scales_targets: targets are standardized with statistics from the clients.
        may_couple_rows: a row's loss may depend on the other rows of its batch.
        compares_rows: the loss and the metric compare rows, so a set is evaluated as one batch.
        has_convex_loss: the loss is convex in a row's vector of outputs, for Newton's method.
        curvature_follows_loss: the Hessian in the outputs shrinks about as the loss does.
        has_intercept: the loss changes if a constant is added to the outputs of all rows.
    """

    metric: ClassVar[Metric]
    discrimination: ClassVar[DiscriminationMetric | None] = AUROC
    target_description: ClassVar[str]
    has_logits: ClassVar[bool] = True
    is_classifier: ClassVar[bool] = False
    has_class_statistics: ClassVar[bool] = False
    has_token_targets: ClassVar[bool] = False
    has_mask_targets: ClassVar[bool] = False
    has_free_form_targets: ClassVar[bool] = False
    has_tabular_outputs: ClassVar[bool] = True
    scales_targets: ClassVar[bool] = False
    may_couple_rows: ClassVar[bool] = False
    compares_rows: ClassVar[bool] = False
    has_convex_loss: ClassVar[bool] = False
    curvature_follows_loss: ClassVar[bool] = False
    has_intercept: ClassVar[bool] = True

    @classmethod
    def from_spec(cls, spec: TaskSpec, search_path: str | None = None) -> Self:
        """Return the task with the settings in `spec`."""
        return cls()

    # Targets

    @classmethod
    def uses_class_labels(cls, has_numeric_targets: bool) -> bool:
        """Return whether a data set's labels are decoded as classes, and not as numbers."""
        return cls.is_classifier

    @classmethod
    def describe_targets(
        cls, values: np.ndarray, shape: list[int], is_sequence: bool
    ) -> TargetForm | None:
        """Validate numeric targets, and return their form, or None if it is not this task's.

        Args:
            values: the targets of all rows, or the steps of all sequences.
            shape: the shape of one row's targets, or of one step.
            is_sequence: whether rows differ in their number of steps.

        Raises:
            QueryDeclinedError: for invalid values.
        """
        require_finite_targets(values)
        return None if is_sequence else TargetForm(shape=[] if shape == [1] else shape)

    @classmethod
    def require_learnable_targets(cls, form: TargetForm) -> None:
        """Raise InputError if nothing can be learned from targets of `form`, over all clients."""
        return

    @classmethod
    def count_classes(cls, form: TargetForm) -> int:
        """Return the number of classes by which rows with numeric targets are counted."""
        return 1

    @classmethod
    def sum_weights_by_class(
        cls, classes: np.ndarray, targets: Any, weights: np.ndarray
    ) -> np.ndarray:
        """Return each class's sum of the positive row `weights`."""
        return np.bincount(classes[weights > 0], weights[weights > 0])

    # Outputs

    @classmethod
    def supports_model(cls, name: str) -> bool:
        """Return whether the built-in model `name` has outputs of the form for this task."""
        return (name == "unet") == cls.has_mask_targets

    @classmethod
    def count_outputs(cls, form: TargetForm, input_shape: Sequence[int]) -> int:
        """Return the number of outputs, or output channels, that a built-in model gets."""
        return math.prod(form.shape)

    @classmethod
    def find_output_mismatch(cls, shape: tuple[int, ...], spec: ModelSpec) -> str | None:
        """Return a description of the required outputs, or None if a row's `shape` is valid."""
        output_count = cls.count_outputs(spec.targets or TargetForm(shape=[]), spec.shape)
        return None if math.prod(shape) == output_count else f"{output_count} for each row"

    @classmethod
    def record_output_shape(cls, shape: tuple[int, ...], spec: ModelSpec) -> ModelSpec:
        """Return `spec` with the sizes that follow from the `shape` of a row's outputs."""
        return spec

    @classmethod
    def compute_predictions(cls, outputs: Tensor) -> Tensor:
        """Return what `predict` shows for `outputs`, which have the shape (rows, columns)."""
        return outputs

    @classmethod
    def get_prediction_names(
        cls, spec: ModelSpec, label_columns: Sequence[str], column_count: int
    ) -> list[Any] | None:
        """Return the names of the `column_count` columns of predictions, or None to number them."""
        return list(label_columns) if spec.columns and len(label_columns) == column_count else None

    # Loss

    @abstractmethod
    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each row."""

    def compute_batch_loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """Run `model` on a batch, and return its mean loss."""
        outputs = model(inputs)
        return self.compute_losses(outputs, targets.to(outputs.device)).mean()

    def cap_class_weights(self, classes: np.ndarray, min_row_count: int) -> Self:
        """Return the task in which no row has over 1/`min_row_count` of the total class weight.

        `classes` has the class of each training row.
        """
        return self

    def estimate_label_count(self, targets: Tensor) -> float:
        """Return the number of class labels that carry as much information as `targets`."""
        return len(targets)

    # Metrics

    def compute_errors(
        self, outputs: Tensor, targets: Tensor, losses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each row's error for `metric`: standardized, and in the targets' units."""
        return losses, losses

    def compute_sample_weights(self, targets: Tensor) -> Tensor:
        """Return each row's weight in `metric`."""
        return torch.ones(len(targets), device=targets.device)

    def evaluate_samples(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss, two errors and weight, as (rows, 4) on the CPU.

        `fedunlearn.core.metrics` names the columns. A NaN becomes MAX_ERROR.
        """
        targets = targets.to(outputs.device)
        losses = self.compute_losses(outputs, targets)
        errors = self.compute_errors(outputs, targets, losses)
        columns = [losses, *errors, self.compute_sample_weights(targets)]
        table = torch.stack([column.double() for column in columns], 1).cpu()
        return table.nan_to_num(MAX_ERROR, MAX_ERROR, -MAX_ERROR)

    def summarize_outputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return what the metrics below need of a batch, or None if it is too large to keep."""
        if max(outputs.ndim, targets.ndim) > 2:
            return None
        return promote_to_float32(outputs), targets

    def compute_ranking(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the scores and labels for `discrimination`, each as (rows, columns).

        A label is 1, 0 or NaN. By default, each output must rank the rows in the upper half of its
        target above the others.
        """
        if outputs.numel() != targets.numel():
            return None
        return flatten_rows(outputs).double(), split_at_median(flatten_rows(targets))

    def compute_log_losses(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """Return each row's unweighted log loss, or None if the outputs are no probabilities."""
        return None

    def compute_constant_log_loss(self, class_counts: np.ndarray, row_count: int) -> float:
        """Return the best constant predictor's log loss, in a task with `compute_log_losses`."""
        raise NotImplementedError

    def decide_classes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return (rows, classes) masks of the true and predicted classes, or None without any."""
        return None

    # Newton's method

    def compute_derivatives(
        self, outputs: Tensor, targets: Tensor, row_weights: Tensor
    ) -> LossDerivatives:
        """Return the weighted sum of the losses, and its derivatives in `outputs`.

        With `may_couple_rows`, it is called with all of a client's rows at once.
        """
        return differentiate_row_losses(
            lambda values: self.compute_losses(values, targets), outputs, row_weights
        )

    def compute_null_outputs(
        self, class_counts: Tensor, row_count: int, output_count: int
    ) -> Tensor:
        """Return the outputs of the best constant predictor, for standardized targets."""
        return class_counts.new_zeros(output_count)

    def estimate_dispersion(self, mean_loss: Tensor, output_count: int) -> Tensor | float:
        """Return the ratio of the loss to the negative log-likelihood."""
        return 1.0

    # Curvature

    @abstractmethod
    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return a linear map `R`, with `R Rᵀ` the Hessian of each row's loss in its outputs."""

    def get_hessian_rank(self, outputs: Tensor) -> int:
        """Return the number of columns that represent a row's Hessian exactly."""
        return outputs[0].numel()

    def compute_hessian_traces(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the trace of each row's Hessian. An estimate suffices for importance sampling."""
        generator = torch.Generator().manual_seed(0)
        (column,) = self.sample_hessian_columns(outputs, targets, 1, generator)
        return flatten_rows(column).double().square().sum(1)

    def sample_hessian_columns(
        self, outputs: Tensor, targets: Tensor, count: int, generator: torch.Generator
    ) -> Iterator[Tensor]:
        """Yield up to `count` vectors `v` for each row, with `E[Σ v vᵀ]` its Hessian.

        The sum is exact if `count` reaches `get_hessian_rank`.
        """
        outputs = promote_to_float32(outputs)
        apply_root, rank = self.build_hessian_root(outputs, targets), self.get_hessian_rank(outputs)
        for index in range(min(count, rank)):
            if count < rank:
                yield apply_root(draw_signs(outputs, generator)) / math.sqrt(count)
            else:
                unit_vector = torch.zeros_like(outputs, memory_format=torch.contiguous_format)
                unit_vector.view(len(outputs), -1)[:, index] = 1
                yield apply_root(unit_vector)


def require_finite_targets(values: np.ndarray) -> None:
    """Raise QueryDeclinedError if any of `values` is NaN or infinite."""
    if not np.isfinite(values).all():
        raise QueryDeclinedError(
            "Some of its targets are missing, NaN or infinite. A target may be missing only as one"
            " of several, in task=multilabel or task=regression.",
            code="non-finite-targets",
        )


def select_observed_targets(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return `values` without NaNs if a row of `shape` has several targets, or else unchanged."""
    return values[~np.isnan(values)] if math.prod(shape) > 1 else values


def flatten_rows(values: Tensor) -> Tensor:
    """Return `values` with the shape (rows, cells)."""
    return values.reshape(len(values), -1)


def split_missing(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the targets as (rows, cells) with 0 for NaN, and the mask of the observed cells."""
    cells = flatten_rows(targets)
    observed = ~cells.isnan()
    return cells.masked_fill(~observed, 0), observed


def average_observed(values: Tensor, observed: Tensor) -> Tensor:
    """Return each row's mean over its observed cells, or 0 if it has none."""
    return values.masked_fill(~observed, 0).sum(1) / observed.sum(1).clamp(min=1)


def compute_cell_weights(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the weight of each output in `average_observed`, as (rows, cells)."""
    observed = split_missing(targets)[1].to(outputs)
    return observed / observed.sum(1, keepdim=True).clamp(min=1)


def split_at_median(values: Tensor) -> Tensor:
    """Return 1 above each column's median, 0 below it, and NaN for NaN.

    The median itself counts as below, unless no value exceeds it.
    """
    values = values.double()
    median = values.nanquantile(0.5, dim=0, interpolation="lower")
    is_upper = torch.where((values > median).any(0), values > median, values == median)
    return is_upper.double().masked_fill(values.isnan(), math.nan)


def compute_entropy(probabilities: np.ndarray) -> float:
    """Return `−Σ p log p` in nats."""
    positive = probabilities[probabilities > 0]
    return float(-positive @ np.log(positive))


def promote_to_float32(outputs: Tensor) -> Tensor:
    """Return `outputs` in at least single precision."""
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
