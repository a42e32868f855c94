"""Importance sampling: backward passes go to the few samples with most of the curvature."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedunlearn.core.errors import DivergenceError
from fedunlearn.numerics.curvature.ggn import GaussNewton

MAX_COLUMN_COUNT = 3
RECORDED_LAYER_COUNT = 4


class _InputRecorder(TorchFunctionMode):
    """Records the squared inputs of the last few linear layers, each as (samples, features)."""

    def __init__(self, sample_count: int) -> None:
        super().__init__()
        self.sample_count, self.layers = sample_count, deque[Tensor](maxlen=RECORDED_LAYER_COUNT)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and args and args[0].ndim > 1 and len(args[0]) == self.sample_count:
            squares = args[0].square()
            self.layers.append(squares if squares.ndim == 2 else squares.flatten(1, -2).sum(1))
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def compute_importance(gauss_newton: GaussNewton, x: Tensor, y: Tensor) -> Tensor:
    """Return each sample's fraction of the curvature, averaged over hidden units, as (samples,).

    It takes one forward pass. An information score is a ratio, so a unit that few samples activate
    matters as much as one that all do. Sampling by the trace of the output Hessian alone would
    usually miss those few samples.
    """
    traces, squared_inputs = [], []
    for part, targets in zip(
        x.split(gauss_newton.chunk_size), y.split(gauss_newton.chunk_size), strict=True
    ):
        with _InputRecorder(len(part)) as recorder:
            logits = gauss_newton.model(gauss_newton.transform(part))
        traces.append(gauss_newton.task.compute_hessian_traces(logits, targets.to(logits.device)))
        squared_inputs.append(recorder.layers)
    trace = torch.cat(traces)
    if not trace.isfinite().all():
        raise DivergenceError("got NaN or infinite logits", code="non-finite-logits")
    trace /= trace.sum().clamp(min=1e-300)
    importance = trace / 100  # every sample with curvature gets a positive probability
    for layer in zip(*squared_inputs, strict=False):
        if len({part.shape[1] for part in layer}) == 1:
            weights = trace.to(layer[0].dtype).split(gauss_newton.chunk_size)
            unit_totals = torch.stack(
                [weight @ part for weight, part in zip(weights, layer, strict=True)]
            ).sum(0)
            inverse = 1 / unit_totals.clamp(min=1e-20)
            layer_importance = trace * torch.cat([part @ inverse for part in layer]).nan_to_num()
            importance += layer_importance / layer_importance.sum().clamp(min=1e-300)
    return importance.cpu()


def allocate_backward_passes(
    importance: Tensor, pass_count: float, min_sample_count: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Distribute about `pass_count` backward passes among at least `min_sample_count` samples.

    Yields sample indices, the inverse-probability weights that keep the sum unbiased, and the
    number of columns for each of those samples.
    """
    priorities = importance.clamp(min=1e-60)
    effort = _distribute_with_cap(priorities, pass_count, MAX_COLUMN_COUNT)
    probabilities = effort.clamp(max=1)
    if probabilities.sum() < min_sample_count:
        probabilities = _distribute_with_cap(priorities, min_sample_count, 1)
    # Systematic sampling in order of priority: the count is fixed, and all priorities are covered.
    order = priorities.argsort(stable=True)
    cumulative_counts = (
        probabilities[order].cumsum(0) + torch.rand((), generator=generator, dtype=priorities.dtype)
    ).floor()
    selected = order[cumulative_counts.diff(prepend=cumulative_counts.new_zeros(1)) > 0]
    needs_all_columns = effort[selected] >= (1 + MAX_COLUMN_COUNT) / 2
    for sample_indices, column_count in (
        (selected[needs_all_columns], MAX_COLUMN_COUNT),
        (selected[~needs_all_columns], 1),
    ):
        if len(sample_indices):
            yield sample_indices, 1 / probabilities[sample_indices], column_count


def _distribute_with_cap(priorities: Tensor, total: float, cap: float) -> Tensor:
    """Return values that sum to `total`, proportional to `priorities` but at most `cap`."""
    if total >= cap * len(priorities):
        return torch.full_like(priorities, cap)
    ascending = priorities.sort().values
    capped_counts = torch.arange(len(priorities) - 1, -1, -1)
    scale = ((total - cap * capped_counts) / ascending.cumsum(0)).max()
    return (priorities * scale).clamp(max=cap)
