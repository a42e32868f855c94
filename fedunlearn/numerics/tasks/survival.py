"""Survival: a Cox model. A row is compared only with rows of its own client, which is a stratum."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedunlearn.core.config.schema import ModelSpec, TargetForm
from fedunlearn.core.errors import InputError, QueryDeclinedError
from fedunlearn.core.metrics import C_INDEX, ERROR, RAW_ERROR, SIZE
from fedunlearn.numerics.tasks.base import HessianRoot, Task, flatten_rows, promote_to_float32
from fedunlearn.numerics.tasks.concordance import count_pairs
from fedunlearn.numerics.tasks.derivatives import LossDerivatives
from fedunlearn.numerics.tasks.partial_likelihood import PartialLikelihood

TIME, EVENT = range(2)  # the columns of the targets


class Survival(Task):
    """Cox's negative log partial likelihood, with one output: the log of the relative hazard.

    Losses are relative to a constant predictor's, so that they do not grow with the risk sets.
    """

    metric = C_INDEX
    discrimination = None  # the C-index is a ranking metric already
    target_description = "a time and an event for each row, as in data.label=[time,event]"
    has_logits = False
    has_convex_loss = True
    has_intercept = False
    may_couple_rows = True
    compares_rows = True

    @classmethod
    def describe_targets(
        cls, values: np.ndarray, shape: list[int], is_sequence: bool
    ) -> TargetForm | None:
        """Accept a time of at least 0, and an event of 1 (observed) or 0 (censored)."""
        if is_sequence or shape != [2]:
            return None
        for column, name in ((TIME, "times"), (EVENT, "events")):
            if not np.isfinite(values[:, column]).all():
                raise QueryDeclinedError(
                    f"Some of its {name} are missing or infinite. task=survival needs a time and an"
                    " event in each row. A censored row has its last follow-up time, and event 0.",
                    code="non-finite-targets",
                )
        if not np.isin(values[:, EVENT], (0, 1)).all():
            is_swapped = np.isin(values[:, TIME], (0, 1)).all()
            raise QueryDeclinedError(
                "Its events must be 1, true or yes if observed, and 0, false or no if censored. "
                + (
                    "The time comes first: data.label=[time,event]."
                    if is_swapped
                    else "Recode other values, such as 1 and 2, or competing events."
                ),
                code="invalid-events",
            )
        if (values[:, TIME] < 0).any():
            raise QueryDeclinedError(
                "Some of its times are negative. task=survival needs the duration from the start"
                " of follow-up to the event or to censoring.",
                code="negative-times",
            )
        return TargetForm(shape=shape, classes=1 + int(values[:, EVENT].any()))

    @classmethod
    def require_learnable_targets(cls, form: TargetForm) -> None:
        """Raise InputError if every row of every client is censored."""
        if form.classes < 2:
            raise InputError(
                "No client has an event. task=survival needs rows whose event is 1, true or yes.",
                code="no-events",
            )

    @classmethod
    def count_outputs(cls, form: TargetForm, input_shape: Sequence[int]) -> int:
        """Return 1, for the risk score."""
        return 1

    @classmethod
    def get_prediction_names(
        cls, spec: ModelSpec, label_columns: Sequence[str], column_count: int
    ) -> list[Any]:
        """Return the name of the one column."""
        return ["risk_score"]

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's negative log likelihood, under the baseline hazard of these rows.

        That is its term of the partial likelihood, plus its expected less its observed events. The
        latter sum to 0, and make a censored row's loss depend on its score.
        """
        likelihood = PartialLikelihood(outputs, targets)
        losses = likelihood.compute_terms() - likelihood.compute_null_terms()
        losses = losses + likelihood.compute_gradient().detach()
        return losses.flatten().to(promote_to_float32(outputs).dtype)

    def compute_derivatives(
        self, outputs: Tensor, targets: Tensor, row_weights: Tensor
    ) -> LossDerivatives:
        """Return the derivatives for one stratum, with `row_weights` as case weights."""
        likelihood = PartialLikelihood(outputs, targets, row_weights)
        return LossDerivatives(
            (likelihood.compute_terms() - likelihood.compute_null_terms()).sum(),
            likelihood.compute_gradient(),
            lambda directions: likelihood.apply_hessian(directions[:, 0])[:, None],
            couples_rows=True,
        )

    def evaluate_samples(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss, its discordant fraction of pairs, and its count of pairs."""
        table = super().evaluate_samples(outputs, targets)
        scores = outputs.detach().double().flatten().nan_to_num().cpu().numpy()
        pair_counts, discordant_counts = map(
            torch.from_numpy, count_pairs(scores, *targets.double().cpu().numpy().T)
        )
        table[:, ERROR] = table[:, RAW_ERROR] = discordant_counts / pair_counts.clamp(min=1)
        table[:, SIZE] = pair_counts
        return table

    def summarize_outputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores as (rows, 1), and the targets."""
        return promote_to_float32(flatten_rows(outputs)), targets

    def build_hessian_root(self, outputs: Tensor, targets: Tensor) -> HessianRoot:
        """Return the root of the Hessian at a fixed baseline hazard, which is diagonal."""
        root = PartialLikelihood(outputs, targets).expected_events.sqrt()
        return lambda vector: root.to(vector).view(vector.shape) * vector
