"""Training a convex model to its optimum, with one Newton step for each round."""

from collections.abc import Iterator
from itertools import count

import torch

from fedunlearn.core.config.model_settings import CONVEX_MODELS
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.requests import Request
from fedunlearn.federation.server.aggregation import AggregationResult, AggregationSpec
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.training import Training, compute_min_reply_count
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import NewtonStep, NewtonSums
from fedunlearn.numerics.convex.head import LinearHead
from fedunlearn.numerics.convex.solver import NewtonSolver
from fedunlearn.numerics.convex.sums import LOSS, WEIGHT, build_reference_sums
from fedunlearn.numerics.models.convex import PENALTY
from fedunlearn.numerics.models.weights import Weights

MAX_ROUND_COUNT = 1000


class NewtonTraining(Training):
    """Every training client sends its sums in each round, until the solver has converged.

    `config.rounds` does not apply. A client that fails is left out of all later rounds, as far as
    `config.quorum` allows, since the objective must be the same in each.
    """

    def __init__(
        self, federation: Federation, config: TrainConfig | None = None, seed: int | None = None
    ) -> None:
        super().__init__(federation, config, seed)
        self.head = LinearHead.from_model(federation.model)
        spec = federation.spec
        self.fixed_penalty = spec.arguments.get(PENALTY) if spec.name in CONVEX_MODELS else None
        self.solver: NewtonSolver | None = None
        self._failed_clients: set[str] = set()
        self._solver_rows: tuple[list[str], Request] | None = None

    @property
    def is_converged(self) -> bool:
        """Return whether the last round has reached the optimum."""
        return self.solver is not None and self.solver.is_converged

    @property
    def is_finished(self) -> bool:
        """Return whether the solver has converged, or has used `MAX_ROUND_COUNT` rounds."""
        return self.is_converged or len(self.records) >= MAX_ROUND_COUNT

    def count_rounds(self, first_round: int = 1) -> None:
        """Return None, since the number of rounds is not known in advance."""

    def is_optimal(self, weights: Weights) -> bool:
        """Run one round, and return whether it shows that `weights` are the optimum."""
        next(self.iterate_rounds(weights))
        return self.is_converged

    def iterate_rounds(self, weights: Weights, first_round: int = 1) -> Iterator[Weights]:
        """Yield the model after each round. A head of zeros starts at the constant predictor."""
        for server_round in count(first_round):
            spec = self.prepare_round(server_round, weights)
            result = self.federation.executor.execute_query(spec)
            weights, _ = self.finish_round(server_round, result)
            yield weights
            if self.is_finished:
                return

    def prepare_round(  # type: ignore[override]
        self, server_round: int, weights: Weights
    ) -> AggregationSpec[NewtonSums]:
        """Build the query of the next step. The solver restarts if the rows have changed."""
        all_clients, self.weights = self.federation.clients.training_clients, weights
        clients = [name for name in all_clients if name not in self._failed_clients]
        rows = clients, self.federation.scope.pending
        if self.solver is None or rows != self._solver_rows:
            self.solver, self._solver_rows = self._create_solver(weights), rows
        tensors = self.solver.build_query()
        return AggregationSpec(
            NewtonStep(
                weights=self.head.write_parameters(weights, self.solver.parameters), tensors=tensors
            ),
            clients,
            ReplySpec(NewtonSums, build_reference_sums(tensors)),
            min_reply_count=compute_min_reply_count(len(all_clients), self.config.quorum),
        )

    def finish_round(  # type: ignore[override]
        self, server_round: int, result: AggregationResult[NewtonSums]
    ) -> tuple[Weights, dict[str, float]]:
        """Take a step from the total, unless a client is missing from it."""
        assert self.solver is not None
        total = self.require_quorum(server_round, result)
        if not (sums := total.sums):
            raise FedUnlearnError(
                "No client has enough retained rows to train on.", code="no-training-clients"
            )
        loss = float(sums[LOSS] / sums[WEIGHT])
        self.record_round(server_round, result, loss)
        self._failed_clients.update(result.failures)
        if not result.failures:
            self.solver.take_step(sums)
        if self.is_finished and not self.is_converged:
            self.federation.progress.note(
                f"Newton's method has not converged in {MAX_ROUND_COUNT} rounds."
            )
        weights = self.head.write_parameters(self.weights, self.solver.parameters)
        if self.federation.spec.name in CONVEX_MODELS:
            weights[PENALTY] = torch.tensor(float(self.solver.penalty))
        return weights, {"loss": loss}

    def _create_solver(self, weights: Weights) -> NewtonSolver:
        spec, clients, task = self.federation.spec, self.federation.clients, self.federation.task
        start = self.head.read_parameters(weights)
        class_counts = torch.from_numpy(clients.count_rows_by_class(spec.classes)[1])
        null_outputs = task.compute_null_outputs(class_counts, clients.retained_rows, len(start))
        if self.head.bias_name is None:
            null_outputs = torch.zeros_like(null_outputs)
        return NewtonSolver(task, null_outputs, start, self.fixed_penalty)


def create_training_strategy(
    federation: Federation, config: TrainConfig | None = None, seed: int | None = None
) -> Training:
    """Create the run's own training: Newton's method on a convex run, and else local steps."""
    return (NewtonTraining if federation.is_convex else Training)(federation, config, seed)
