"""Queries whose replies have a value for each parameter, and those replies."""

from functools import cached_property
from typing import ClassVar

from torch import nn

from fedunlearn.core.config.fields import Finite, Natural, NonNegative, define_record
from fedunlearn.core.config.salsa_presets import Schedule
from fedunlearn.messages.base import Query, Reply
from fedunlearn.numerics.models.relearn_net import RelearnNet
from fedunlearn.numerics.models.weights import (
    Weights,
    get_mutable_buffers,
    get_trainable_parameters,
)
from fedunlearn.numerics.training import masks
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig


@define_record
class Train(Query):
    """Train on the retained rows. With `packed_mask`, only its entries are trained and sent."""

    kind: ClassVar[str] = "train.retained"
    accepts_features: ClassVar[bool] = True
    weights: Weights
    packed_mask: Weights | None = None
    local_config: LocalTrainingConfig
    seed: int
    recompute_batch_norm: bool = False  # estimate the norm layers' statistics anew afterwards
    with_gradient: bool = False  # the reply also has each parameter's mean gradient in the round
    with_holdout_loss: bool = False  # the reply also has the loss of `weights` on the holdout rows

    @cached_property
    def mask(self) -> masks.Mask:
        """Return `packed_mask` as boolean tensors. It is empty if all entries are trained."""
        return masks.unpack_mask(self.packed_mask or {}, self.weights)


@define_record
class SalsaStep(Query):
    """Run SALSA on the rows of `classes` or, if it is empty, on the other forget rows."""

    kind: ClassVar[str] = "train.salsa"
    for_target_clients: ClassVar[bool] = True
    weights: Weights
    schedule: Schedule
    classes: list[int]
    seed: int


GRADIENT = "/gradient"  # after a parameter's name, among the values of an update


@define_record
class Update(Reply):
    """A client's model, weighted by its rows. `loss` is summed over them."""

    values: Weights
    loss: Finite = 0.0
    holdout_loss: Finite = 0.0  # of the model that the client received, summed over its rows
    holdout_count: Natural = 0

    @classmethod
    def of(cls, model: nn.Module, rows: int, mean_loss: float) -> Update:
        """Return the update of `model`, weighted by `rows`: of a RelearnNet, the masked entries."""
        if isinstance(model, RelearnNet):
            values = dict(zip(model.names, model.values, strict=True)) | get_mutable_buffers(
                model.merged()
            )
        else:
            values = get_trainable_parameters(model) | get_mutable_buffers(model)
        return cls(values=values, weight=rows, loss=rows * mean_loss)

    def compute_mean(self, reference_tensors: Weights) -> Weights:
        """Return the weighted mean of a sum of updates, in the dtypes of `reference_tensors`."""
        means = {}
        for name, total in self.values.items():
            mean = total / self.weight if total.is_floating_point() else total
            means[name] = mean.to(reference_tensors[name].dtype)
        return means


@define_record
class Curvature(Query):
    """Ask for the Hessian diagonals on the forget rows and on the retained rows."""

    kind: ClassVar[str] = "query.curvature"
    accepts_features: ClassVar[bool] = True
    weights: Weights
    estimator: str
    seed: int
    sample_fraction: float = 1.0  # of the retained rows


@define_record
class Diagonals(Reply):
    """Per-parameter sums over forget and retained rows; None where there are too few rows."""

    forget: Weights | None = None
    retain: Weights | None = None


@define_record
class KroneckerFactors(Reply):
    """Kronecker factors, summed over a subsample. `weight` scales them to all retained rows."""

    ledger_name = "Factors"
    sums: Weights
    evidence: NonNegative = 0.0  # the equivalent number of class labels in all retained rows
