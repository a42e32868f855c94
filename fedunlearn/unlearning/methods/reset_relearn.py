"""The method of Balordi et al. as a Flower strategy."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from flwr.app import ArrayRecord

from fedunlearn.core.config.fields import build_record
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.aggregation import AggregationResult, AggregationSpec, sum_replies
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.relearning import Relearning
from fedunlearn.federation.server.strategy import RoundStrategy
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import Curvature, Diagonals, serialization
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.training import masks
from fedunlearn.unlearning.methods.reset_settings import ResetSettings


class ResetRelearn(RoundStrategy):
    """Reset the parameters that hold most information on the forget rows, and relearn them.

    Round 1 sums the clients' Hessian diagonals, scores the parameters and resets the top `alpha`
    to their values in `initial`. The later rounds train those parameters alone, on retained rows.
    `stored` has the forget diagonals of unavailable clients.
    """

    def __init__(
        self,
        federation: Federation,
        initial: ArrayRecord | Weights,
        *,
        alpha: float = ResetSettings.alpha,
        select: str = ResetSettings.select,
        estimator: str = ResetSettings.estimator,
        seed: int | None = None,
        stored: Iterable[Weights] = (),
    ) -> None:
        super().__init__(federation, seed=seed)
        self.settings = build_record(
            ResetSettings, {"alpha": alpha, "select": select, "estimator": estimator}
        )
        if isinstance(initial, ArrayRecord):
            initial = serialization.from_array_record(initial)
        self.initial, self.stored = initial, stored
        self.mask: masks.Mask = {}

    def prepare_round(self, server_round: int, weights: Weights) -> AggregationSpec[Any]:
        """Return the query for the diagonals in round 1, and a training query after it."""
        federation = self.federation
        if server_round == 1:
            self.weights = weights
            return AggregationSpec(
                Curvature(weights=weights, estimator=self.settings.estimator, seed=self.seed),
                federation.clients.eligible_clients,
                ReplySpec(Diagonals, federation.select_parameters(weights)),
            )
        if server_round == 2:
            lr_factors, seed = [1.0] * (self.config.rounds - 1), derive_seed(self.seed, "relearn")
            self.relearning = Relearning(federation, lr_factors, seed, self.mask)
        return self.relearning.prepare_round(server_round - 1, weights)

    def finish_round(
        self, server_round: int, result: AggregationResult[Any]
    ) -> tuple[Weights, dict[str, float]]:
        """Score and reset the parameters in round 1, and average the clients' models after it."""
        if server_round > 1:
            return self.relearning.finish_round(server_round - 1, result)
        received = replace(result.get_total(), weight=1)
        stored = (Diagonals(forget=diagonal) for diagonal in self.stored)
        total = sum_replies(chain([received], stored), Diagonals)
        scores = masks.compute_information_scores(total.forget or {}, total.retain or {})
        self.mask = masks.select_top_entries(scores, self.settings.alpha, self.settings.select)
        weights = masks.reset_masked_entries(self.weights, self.mask, self.initial)
        # A table's means and categories were computed from the forget rows too.
        weights |= self.federation.compute_table_statistics(weights)
        return weights, {"reset": sum(int(selected.sum()) for selected in self.mask.values())}
