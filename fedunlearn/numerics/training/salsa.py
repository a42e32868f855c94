"""SALSA (Makroo, Hassan and Khare): unlearning that uses only the inputs to forget.

    loss = KL(q ‖ p) + Σ_l λ_l ‖θ_l − θ_l⁰‖²

`p` is the model's prediction, and `q` a prediction in which a fraction α of the forget class's
probability is moved to the other classes. α and λ both increase on a cosine schedule. An input's
forget class is the class to remove, or else the class that the original model predicts.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from fedunlearn.core.errors import DivergenceError
from fedunlearn.numerics.models.batching import (
    BatchTransform,
    Inputs,
    compute_outputs,
    select_rows,
    use_eval_mode_with_grad,
)
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters, load_weights
from fedunlearn.numerics.training import optimizers
from fedunlearn.numerics.training.local import iterate_shuffled_batches

STOP_WINDOW_SIZE = 256  # number of most recent inputs that the stopping rule uses
STEP_LENGTHS = tuple(2 ** (step / 6) for step in range(-2, 13))  # factors on the update
UNCHANGED_TOLERANCE = 0.005  # fraction of inputs that may keep their forget class
# If a larger fraction keeps its forget class at every step length, the learning rate was too low.
# The limit is higher for scattered samples: changing the last of them would collapse the model.
CLASS_STALL_FRACTION = 0.02
SAMPLE_STALL_FRACTION = 0.2
PLATEAU_WIDTH = 4  # consecutive step lengths (a factor of 1.4) without improvement
LR_FACTORS = (1, 5, 25, 125)  # tried in this order


class Schedule(Protocol):
    """The settings of `method=salsa`."""

    epochs: float
    batch_size: int
    lr: float
    alpha_min: float
    alpha_max: float
    slope: float
    shift: float
    gamma: float
    teacher: str
    least_steps: int
    stop_share: float
    most_drift: float


class LineSearchResult(NamedTuple):
    """The weights that `search_step_length` selects, and how they were obtained."""

    weights: Weights
    lr_factor: int
    step_length: float  # the factor on the weight update
    unchanged_fraction: float  # of the inputs, that keep their forget class
    is_stalled: bool  # whether `unchanged_fraction` is too high to accept


def select_top_classes(logits: Tensor, classes: Sequence[int] = ()) -> Tensor:
    """Return a (samples, classes) mask of the forget classes: `classes`, or each argmax."""
    if not classes:
        return F.one_hot(logits.argmax(1), logits.shape[1]).bool()
    class_mask = torch.zeros_like(logits, dtype=torch.bool)
    class_mask[:, list(classes)] = True
    return class_mask


def redistribute_probabilities(logits: Tensor, class_mask: Tensor, alpha: float) -> Tensor:
    """Return `q`, with `q = (1 − α) p` in `class_mask` and the rest scaled up to sum to 1.

    The other classes' proportions are a softmax over their logits, because they would underflow in
    a saturated `p`.
    """
    p = logits.softmax(1)
    removed = alpha * p * class_mask
    return (
        p
        - removed
        + removed.sum(1, keepdim=True) * logits.masked_fill(class_mask, -torch.inf).softmax(1)
    )


def interpolate_alpha(low: float, high: float, step: int, step_count: int) -> float:
    """Return a cosine schedule's value: `low` at step 0, and `high` at the last or only step."""
    if step_count == 1:
        return high
    return high - (high - low) * (1 + math.cos(math.pi * step / (step_count - 1))) / 2


def compute_anchor_strengths(layer_count: int, slope: float, shift: float) -> list[float]:
    """Return `λ_l = slope (L − l + 1) + shift` for `l = 1..L`: largest next to the input."""
    return [slope * (layer_count - index) + shift for index in range(layer_count)]


def unlearn_inputs(
    model: nn.Module,
    transform: BatchTransform,
    x: Inputs,
    sample_indices: Tensor,
    schedule: Schedule,
    classes: Sequence[int] = (),
    *,
    min_sample_count: int = 0,
) -> int:
    """Run SALSA on `model` in place, and return the number of steps taken.

    Batches come from the global random generator. The model runs in eval mode, so norm statistics
    do not drift toward the inputs. Early stopping is disabled until `min_sample_count` distinct
    samples have contributed a gradient.
    """
    parameters = list(get_trainable_parameters(model).values())
    anchors = [tensor.detach().clone() for tensor in parameters]
    strengths = compute_anchor_strengths(len(anchors), schedule.slope, schedule.shift)
    original_logits = compute_outputs(model, transform, x, sample_indices).to(transform.device)
    class_mask = select_top_classes(original_logits, classes)
    optimizer = optimizers.create_fused_optimizer(torch.optim.Adam, parameters, lr=schedule.lr)
    steps_per_epoch = math.ceil(len(sample_indices) / schedule.batch_size)
    epochs = max(schedule.epochs, schedule.least_steps // steps_per_epoch)
    positions = torch.arange(len(sample_indices))
    batches = list(
        iterate_shuffled_batches(
            positions, schedule.batch_size, epochs, min_sample_count=min_sample_count
        )
    )
    anchor_norm = float(get_total_norm(anchors))
    window_size = min(len(sample_indices), STOP_WINDOW_SIZE)
    recent_unchanged = torch.ones(window_size)
    used_count = 0
    with use_eval_mode_with_grad(model):
        for step, batch in enumerate(batches):
            logits = model(transform(select_rows(x, sample_indices[batch]))).to(
                original_logits.dtype
            )
            teacher_logits = (
                original_logits[batch] if schedule.teacher == "original" else logits.detach()
            )
            alpha = interpolate_alpha(schedule.alpha_min, schedule.alpha_max, step, len(batches))
            target = redistribute_probabilities(teacher_logits, class_mask[batch], alpha)
            F.kl_div(logits.log_softmax(1), target, reduction="batchmean").backward()
            growth = interpolate_alpha(0, schedule.gamma, step, len(batches))
            _add_anchor_gradients(
                parameters, anchors, [strength + growth for strength in strengths]
            )
            optimizers.step_optimizer(optimizer)
            recent_unchanged = torch.cat(
                [recent_unchanged, _is_prediction_unchanged(logits, class_mask[batch]).cpu()]
            )[-window_size:]
            deltas = [
                parameter.detach() - anchor
                for parameter, anchor in zip(parameters, anchors, strict=True)
            ]
            if not math.isfinite(drift := float(get_total_norm(deltas))):
                raise DivergenceError(
                    "got NaN weights from SALSA; try a lower learning rate",
                    code="non-finite-weights",
                )
            used_count += len(batch)  # no sample repeats within the first epoch
            should_stop = (
                recent_unchanged.mean() < schedule.stop_share
                or drift > schedule.most_drift * anchor_norm
            )
            if should_stop and used_count >= min_sample_count:
                break
    return step + 1


def search_step_length(
    start: Weights,
    train_weights: Callable[[int], Weights],
    count_unchanged: Callable[[Weights], tuple[Sequence[int], int]],
    is_class_request: bool,
) -> LineSearchResult:
    """Return the smallest update after which almost no input keeps its forget class.

    If every learning rate stalls, return the result with the fewest unchanged predictions.

    Args:
        start: the weights before unlearning.
        train_weights: returns the parameters after `unlearn_inputs`, for a learning rate factor.
        count_unchanged: returns `count_unchanged_predictions` for those parameters, and the
            number of inputs.
        is_class_request: whether the inputs are a whole class, and not scattered samples.
    """
    stall_fraction = CLASS_STALL_FRACTION if is_class_request else SAMPLE_STALL_FRACTION
    results = []
    for lr_factor in LR_FACTORS:
        end = train_weights(lr_factor)
        counts, input_count = count_unchanged(end)
        step_length, unchanged_count = _select_step_length(counts, input_count, is_class_request)
        is_stalled = unchanged_count > input_count * stall_fraction
        weights = _interpolate_weights(start, end, step_length)
        unchanged_fraction = unchanged_count / input_count
        results.append(
            LineSearchResult(weights, lr_factor, step_length, unchanged_fraction, is_stalled)
        )
        if not is_stalled:
            break
    return min(results, key=lambda result: result.unchanged_fraction)


def _select_step_length(
    counts: Sequence[int], input_count: int, is_class_request: bool
) -> tuple[float, int]:
    """Return the shortest sufficient step length, and its number of unchanged predictions.

    For scattered samples the first plateau is sufficient. Samples that the model misclassified
    have gradients opposed to their neighbors', and change only at a length that collapses it.
    """
    tolerance = UNCHANGED_TOLERANCE * input_count
    for index, count in enumerate(counts):
        improvement = count - min(counts[index : index + PLATEAU_WIDTH])
        is_plateau = count <= SAMPLE_STALL_FRACTION * input_count and improvement <= tolerance
        if count <= max(tolerance, min(counts)) or (is_plateau and not is_class_request):
            break
    return STEP_LENGTHS[index], count


def count_unchanged_predictions(
    model: nn.Module,
    transform: BatchTransform,
    x: Inputs,
    sample_indices: Tensor,
    endpoints: tuple[Weights, Weights],
    classes: Sequence[int] = (),
) -> list[int]:
    """Count, for each of `STEP_LENGTHS`, the inputs that still predict their forget class.

    `endpoints` are the weights at step lengths 0 and 1. An input that changes at one length is not
    counted at longer ones. This overwrites the weights of `model`.
    """
    load_weights(model, endpoints[0])
    class_mask = select_top_classes(compute_outputs(model, transform, x, sample_indices), classes)
    counts = []
    for step_length in STEP_LENGTHS:
        if len(sample_indices):
            load_weights(model, _interpolate_weights(*endpoints, step_length))
            is_unchanged = _is_prediction_unchanged(
                compute_outputs(model, transform, x, sample_indices), class_mask
            )
            sample_indices, class_mask = sample_indices[is_unchanged], class_mask[is_unchanged]
        counts.append(len(sample_indices))
    return counts


def _interpolate_weights(start: Weights, end: Weights, step_length: float) -> Weights:
    return start | {name: start[name].lerp(end[name].to(start[name]), step_length) for name in end}


def _is_prediction_unchanged(logits: Tensor, class_mask: Tensor) -> Tensor:
    return class_mask.gather(1, logits.argmax(1, keepdim=True))[:, 0]


@torch.no_grad()
def _add_anchor_gradients(
    parameters: Sequence[Tensor], anchors: Sequence[Tensor], strengths: Sequence[float]
) -> None:
    """Add the gradient of the anchor penalty directly, without an autograd graph."""
    for tensor, anchor, strength in zip(parameters, anchors, strengths, strict=True):
        if tensor.grad is not None:
            tensor.grad = tensor.grad.to_dense().add_(tensor - anchor, alpha=2 * strength)
