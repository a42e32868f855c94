"""A round loop on tensors, and the adapter that lets Flower's `Strategy.start` drive it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.progress import log
from fedunlearn.federation.server.aggregation import AggregationResult, AggregationSpec
from fedunlearn.federation.server.federation import Federation
from fedunlearn.messages import serialization
from fedunlearn.numerics.models.weights import Weights, drop_unchanged_weights


class RoundStrategy(Strategy):
    """A Flower strategy whose rounds are defined on tensors, by `prepare_round` and `finish_round`.

    `run_rounds` computes each round's total with the federation's client executor, in bounded
    memory. `start` runs the same rounds through Flower's loop.
    """

    def __init__(
        self, federation: Federation, config: TrainConfig | None = None, seed: int | None = None
    ) -> None:
        self.federation, self.config = federation, config or federation.train
        self.seed = federation.query_context.seed if seed is None else seed

    @abstractmethod
    def prepare_round(self, server_round: int, weights: Weights) -> AggregationSpec[Any]:
        """Return the query and the clients of the round that starts from `weights`."""

    @abstractmethod
    def finish_round(
        self, server_round: int, result: AggregationResult[Any]
    ) -> tuple[Weights, dict[str, float]]:
        """Return the new weights and the round's metrics, given the total of the replies."""

    def count_rounds(self, first_round: int = 1) -> int | None:
        """Return the number of rounds from `first_round` on, or None if it is not known."""
        return self.config.rounds - first_round + 1

    def iterate_rounds(self, weights: Weights, first_round: int = 1) -> Iterator[Weights]:
        """Run the rounds from `first_round` to `config.rounds`, and yield the model after each."""
        frozen_weights = self.federation.setup.frozen_weights
        # The server's copy of a bfloat16 model is float32, as it is in Flower's loop.
        current = {
            name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            for name, tensor in drop_unchanged_weights(weights, frozen_weights).items()
        }
        for server_round in range(first_round, self.config.rounds + 1):
            spec = self.prepare_round(server_round, current)
            result = self.federation.executor.execute_query(spec)
            current, _ = self.finish_round(server_round, result)
            yield weights | {name: t.to(weights[name].dtype) for name, t in current.items()}

    def run_rounds(self, weights: Weights, title: str) -> Weights:
        """Run all rounds as one progress stage named `title`, and return the final model."""
        with self.federation.progress.stage(title, self.count_rounds()) as advance:
            for round_weights in self.iterate_rounds(weights):
                weights = round_weights
                advance()
        return weights

    def start(  # type: ignore[override]
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run `num_rounds` rounds with Flower's loop."""
        self.config = replace(self.config, rounds=num_rounds)
        return super().start(grid, initial_arrays, num_rounds, *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return the messages of `prepare_round`, for Flower to send."""
        spec = self.prepare_round(server_round, serialization.from_array_record(arrays))
        federation = self.federation
        self._aggregator = federation.privacy.create_aggregator(
            federation.channel, federation.clients, spec
        )
        return self._aggregator.build_messages()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Sum `replies`, and return the result of `finish_round` as Flower's records."""
        result = self._aggregator.aggregate_replies(replies)
        weights, metrics = self.finish_round(server_round, result)
        return serialization.to_array_record(weights), MetricRecord({**metrics})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return no messages. The checks evaluate the final model, which saves round trips."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """Return no metrics, since `configure_evaluate` sends no messages."""

    def summary(self) -> None:
        """Log the strategy's settings."""
        log.info("%s with %s", type(self).__name__, self.config)
