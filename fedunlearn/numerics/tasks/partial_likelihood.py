"""Cox's partial likelihood for one stratum, with Efron's correction for tied event times.

With case weights `w`, scores `η` and `r = w·exp(η)`, the negative log partial likelihood is
`Σ_k (v_k log D_k − w_k η_k)` over the events `k`. For the `l`-th of `m` events at one time, `D_k`
is the sum of `r` over the rows still at risk, less `l/m` of its sum over those `m` events, and
`v_k` is their mean weight. Every operation takes O(rows) after one sort.
"""

from functools import cached_property

import torch
from torch import Tensor

MAX_SCORE_RANGE = 300.0  # below the highest score; the square of exp(300) still fits in a float64


class RiskSets:
    """The linear map from row values to the sums `D_k`, and its transpose.

    All tensors are float64, with the shape (rows, 1), or (rows, k) for `k` vectors at once. A
    censored row also has a `D_k`, over its whole risk set, but its `term_weights` entry `v_k` is 0.
    """

    def __init__(self, times: Tensor, events: Tensor, weights: Tensor) -> None:
        distinct_times, self.time_indices = times.flatten().unique(return_inverse=True)
        self.time_count, self.events, self.weights = len(distinct_times), events, weights
        event_counts = self._sum_by_time(events)
        order = self.time_indices.argsort(stable=True)
        event_ranks = events[order].cumsum(0)[order.argsort()] - 1
        tie_ranks = event_ranks - (event_counts.cumsum(0) - event_counts)[self.time_indices]
        shares = events / event_counts.clamp(min=1)[self.time_indices]
        self.tie_fractions = shares * tie_ranks
        self.term_weights = shares * self._sum_by_time(events * weights)[self.time_indices]

    def sum_over_rows(self, values: Tensor) -> Tensor:
        """Return, for each `k`, the sum of the rows' `values` as in `D_k`."""
        at_risk = self._sum_by_time(values).flip(0).cumsum(0).flip(0)
        tied = self._sum_by_time(self.events * values)
        return at_risk[self.time_indices] - self.tie_fractions * tied[self.time_indices]

    def sum_over_terms(self, values: Tensor) -> Tensor:
        """Return the transpose of `sum_over_rows` times `values`."""
        earlier = self._sum_by_time(values).cumsum(0)
        tied = self._sum_by_time(self.tie_fractions * values)
        return earlier[self.time_indices] - self.events * tied[self.time_indices]

    def _sum_by_time(self, values: Tensor) -> Tensor:
        totals = values.new_zeros(self.time_count, values.shape[1])
        return totals.index_add(0, self.time_indices, values)


class PartialLikelihood:
    """The likelihood at the scores `outputs`, for `targets` of (rows, 2): time and event."""

    def __init__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        scores = outputs.double().reshape(-1, 1)
        times, events = targets.to(scores).split(1, dim=1)
        weights = torch.ones_like(events) if weights is None else weights.to(scores)[:, None]
        self.risk_sets = RiskSets(times, events, weights)
        self.scores = (scores - scores.detach().max()).clamp(min=-MAX_SCORE_RANGE)
        self.risks = weights * self.scores.exp()
        self.denominators = self.risk_sets.sum_over_rows(self.risks)

    def compute_terms(self) -> Tensor:
        """Return each row's term of the negative log partial likelihood: 0 if it is censored."""
        sets = self.risk_sets
        return (
            sets.term_weights * self.denominators.log() - sets.weights * sets.events * self.scores
        )

    def compute_null_terms(self) -> Tensor:
        """Return `compute_terms` for a model that gives all rows the same score."""
        sets = self.risk_sets
        return sets.term_weights * sets.sum_over_rows(sets.weights).log()

    @cached_property
    def expected_events(self) -> Tensor:
        """Each row's weighted cumulative hazard at its own time. They sum to the event count."""
        sets = self.risk_sets
        return self.risks * sets.sum_over_terms(sets.term_weights / self.denominators)

    def compute_gradient(self) -> Tensor:
        """Return the gradient of the sum of the terms in the scores."""
        return self.expected_events - self.risk_sets.weights * self.risk_sets.events

    def apply_hessian(self, directions: Tensor) -> Tensor:
        """Return the Hessian in the scores times `directions`, which are (rows, k)."""
        sets = self.risk_sets
        means = sets.sum_over_rows(self.risks * directions) / self.denominators
        coupling = sets.sum_over_terms(means * (sets.term_weights / self.denominators))
        return self.expected_events * directions - self.risks * coupling
