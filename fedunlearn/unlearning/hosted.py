"""SALSA for a standalone model, without a federation or training data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.errors import InputError, Refused
from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models.batching import BatchTransform, compute_outputs
from fedunlearn.numerics.models.weights import (
    Weights,
    copy_model,
    copy_to_cpu,
    copy_weights,
    get_trainable_parameters,
    load_weights,
)
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY
from fedunlearn.numerics.training import salsa as numerics
from fedunlearn.unlearning.methods.salsa import Salsa

# Inputs are a whole class if they are numerous enough, and enough of them get the same prediction.
MIN_CLASS_INPUT_COUNT = 32
MIN_CLASS_AGREEMENT = 0.8
# An input is on a decision boundary if its top two probabilities exceed both of these limits.
BOUNDARY_TOP_TWO_SUM = 0.6
BOUNDARY_TOP_TWO_RATIO = 0.5
MAX_BOUNDARY_FRACTION = 0.3  # of the inputs; above it, the request is refused


def salsa(
    model: nn.Module,
    inputs: Tensor | np.ndarray,
    *,
    classes: Sequence[int] = (),
    test: tuple[Any, Any] | None = None,
    seed: int = 0,
    **settings: Any,
) -> nn.Module:
    """Return a copy of the classifier `model` that has unlearned `inputs`.

    `inputs` is a tensor or an array of samples, and `classes` are the classes to remove. Without
    `classes`, 32 or more inputs that mostly get one predicted class remove that class, and other
    inputs are treated as scattered samples; `preset=` overrides that choice. `settings` are those
    of `method=salsa`.

    Raises `Refused` if the inputs are concentrated on a decision boundary, if too many keep their
    class, or if the result loses too much accuracy on `test`, a pair `(x, y)`.
    """
    if not isinstance(inputs, Tensor | np.ndarray):
        raise InputError(
            f"inputs must be a tensor or an array, not a {type(inputs).__name__}.",
            code="invalid-inputs-type",
        )
    method, x = build_record(Salsa, settings), torch.as_tensor(inputs).detach()
    if not get_trainable_parameters(model):
        raise InputError("The model has no trainable parameter.", code="no-trainable-parameters")
    if x.ndim < 2 or not len(x) or not x.isfinite().all():
        raise InputError(
            f"inputs, of shape {tuple(x.shape)}, must be one or more rows of finite numbers.",
            code="non-finite-inputs",
        )
    unlearned_model = copy_model(model)
    unlearned_model.zero_grad()
    transform = BatchTransform.for_model(unlearned_model, x)
    sample_indices = torch.arange(len(x))
    start = copy_weights(unlearned_model)
    classes = _resolve_classes(
        compute_outputs(unlearned_model, transform, x), classes, method.preset
    )
    schedule = method.build_schedule("class" if classes else "samples")

    def train_weights(lr_factor: int) -> Weights:
        load_weights(unlearned_model, start)
        scaled_schedule = replace(schedule, lr=lr_factor * schedule.lr)
        with use_global_seed(seed, transform.device):
            numerics.unlearn_inputs(
                unlearned_model, transform, x, sample_indices, scaled_schedule, classes
            )
        return copy_to_cpu(get_trainable_parameters(unlearned_model))

    def count_unchanged(end: Weights) -> tuple[list[int], int]:
        counts = numerics.count_unchanged_predictions(
            unlearned_model, transform, x, sample_indices, (start, end), classes
        )
        return counts, len(x)

    if schedule.fit_length:
        line_search = numerics.search_step_length(
            start, train_weights, count_unchanged, bool(classes)
        )
        if line_search.is_stalled:
            raise Refused(
                f"SALSA could not change the model enough: {line_search.unchanged_fraction:.0%}"
                " of the inputs keep their class. Try more epochs, or a larger most_drift.",
                code="salsa-not-converged",
            )
        load_weights(unlearned_model, line_search.weights)
    else:
        train_weights(1)
    if test is not None:
        _require_utility(
            model, unlearned_model, transform, *map(torch.as_tensor, test), classes=classes
        )
    return unlearned_model


def _resolve_classes(logits: Tensor, requested: Sequence[int], preset: str) -> list[int]:
    """Return the classes to remove: `requested`, or those inferred from the inputs' logits."""
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            "The model must return one logit for each of two or more classes, but its output has"
            f" the shape {tuple(logits.shape)}.",
            code="output-shape-mismatch",
        )
    if not set(requested) < set(range(logits.shape[1])):
        raise InputError(
            f"classes={list(requested)} must be some of 0 to {logits.shape[1] - 1}, and not all.",
            code="invalid-classes",
        )
    if requested or preset.endswith("samples"):
        return list(requested)
    top_two, votes = logits.softmax(1).topk(2).values, logits.argmax(1).bincount()
    is_whole_class = len(
        logits
    ) >= MIN_CLASS_INPUT_COUNT and votes.max() >= MIN_CLASS_AGREEMENT * len(logits)
    if preset == "auto" and not is_whole_class:
        return []
    boundary_fraction = float(
        (
            (top_two.sum(1) > BOUNDARY_TOP_TWO_SUM)
            & (top_two[:, 1] > BOUNDARY_TOP_TWO_RATIO * top_two[:, 0])
        )
        .double()
        .mean()
    )
    if boundary_fraction > MAX_BOUNDARY_FRACTION:
        raise Refused(
            f"{boundary_fraction:.0%} of the inputs lie on a decision boundary, as in an attack"
            " on another class. If the request is legitimate, name its classes with classes=[...].",
            code="inputs-on-boundary",
        )
    return [int(votes.argmax())] if is_whole_class and not preset.endswith("subclass") else []


def _require_utility(
    before: nn.Module,
    after: nn.Module,
    transform: BatchTransform,
    x: Tensor,
    y: Tensor,
    *,
    classes: list[int],
) -> None:
    """Raise `Refused` if retained-class accuracy falls by more than `checks.utility`."""
    y = y.cpu()
    sample_indices = torch.isin(y, torch.tensor(classes).to(y), invert=True).nonzero().flatten()
    if not len(sample_indices):
        raise InputError(
            f"test has no sample outside the removed classes={classes}.",
            code="no-retained-test-rows",
        )
    is_correct = [
        CROSS_ENTROPY.compute_correct_mask(
            compute_outputs(model, transform, x, sample_indices), y[sample_indices]
        )
        for model in (before, after)
    ]
    accuracy_drop = 100 * float(is_correct[0].double().mean() - is_correct[1].double().mean())
    if accuracy_drop > (limit := ChecksConfig().utility):
        raise Refused(
            f"The result loses {accuracy_drop:.1f} points on the test data; the limit is {limit}.",
            code="utility-loss",
        )
