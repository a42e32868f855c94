"""What an unlearning method is given: the request's state, and the operations on clients."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fedunlearn.core.check_results import Check
from fedunlearn.core.config.method_registry import CUSTOM_METHOD, MethodSettings
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.config.user_functions import get_import_path
from fedunlearn.core.errors import InputError
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.relearning import Relearning
from fedunlearn.federation.server.round_history import RoundHistory
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.federation.server.transport import ReplySpec, find_tensor_error
from fedunlearn.messages import ClientStep, ForgetStep, MethodStep, Query, RetainedStep, Update
from fedunlearn.messages.method_steps import encode_arguments
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.training.masks import Mask
from fedunlearn.unlearning.checks.watermarks import WatermarkPool


@dataclass(frozen=True, kw_only=True)
class UnlearningContext:
    """One request on one model. A user's own method sees `weights`, `initial` and the methods."""

    federation: Federation
    original: Weights  # the run's model, which the checks compare with
    weights: Weights  # to start from: the same, but with a table's statistics renewed
    initial: Weights
    checks: ChecksConfig
    history: RoundHistory
    seed: int  # of this request
    training_seed: int
    forget_data_unavailable: bool = False  # some of it was deleted, or its client is unavailable
    trained_elsewhere: bool = False  # so `train` may not be how the model really came about
    has_supplied_initial: bool = False  # `initial` came with an adopted model, and not from a seed
    has_unavailable_clients: bool = False  # that are not being forgotten
    given_model: nn.Module | None = None  # the user's module, if it was given as an object
    trained_loss: float = 0.0  # of the last round of training, if it is known
    mark_pool: WatermarkPool = ()
    probe: Callable[[Weights], Check] | None = None  # the check of `checks.probe`
    stored: Callable[[], Iterator[Weights]] | None = None  # the diagonals of unavailable clients
    # Scores a model on the server's test data, for when the clients hold out too few rows.
    on_test_data: Callable[[Weights], EvaluationStatistics] | None = None
    seed_counts: Counter[str] = field(default_factory=Counter)  # the seeds drawn, by label

    @property
    def parameters(self) -> Weights:
        """Return the current values of the trainable parameters."""
        return self.federation.select_parameters(self.weights)

    def draw_seed(self, label: str) -> int:
        """Return a new seed on each call. The sequence depends on `self.seed` and `label` only."""
        call_index = self.seed_counts[label]
        self.seed_counts[label] += 1
        return (
            derive_seed(self.seed, label, call_index)
            if call_index
            else derive_seed(self.seed, label)
        )

    def relearn(
        self,
        weights: Weights,
        rounds: int,
        mask: Mask | None = None,
        *,
        lr: float | None = None,
        seed: int | None = None,
    ) -> Weights:
        """Train `weights` on the retained rows, by default at `train.lr` and with a new seed."""
        if not rounds:
            return weights
        federation = self.federation
        if lr is not None:
            federation = federation.with_train(lr=lr)
        seed = self.draw_seed("relearn") if seed is None else seed
        return Relearning(federation, [1.0] * rounds, seed, mask).run_rounds(weights, "Relearning")

    def on_holders(
        self,
        function: Callable[..., object],
        *,
        start_weights: Weights | None = None,
        **arguments: Any,
    ) -> Weights:
        """Call `function(model, batches, **arguments)` on each target client's forget rows.

        It returns the mean of their models, which start at `start_weights` or `self.weights`.
        """
        step_fields = self._build_step_fields(CUSTOM_METHOD, start_weights, arguments)
        return self._run_step(ForgetStep(function=get_import_path(function), **step_fields))

    def run_on_retained(
        self,
        function: Callable[..., object],
        *,
        start_weights: Weights | None = None,
        **arguments: Any,
    ) -> Weights:
        """Call `function` as `on_holders` does, but on each training client's retained rows."""
        step_fields = self._build_step_fields("retained step", start_weights, arguments)
        query = RetainedStep(function=get_import_path(function), **step_fields)
        weights = self._run_step(query, self.federation.clients.training_clients)
        self.federation.transport.cost.rounds += 1
        return weights

    def create_step(
        self, method: MethodSettings, *, start_weights: Weights | None = None, **arguments: Any
    ) -> MethodStep:
        """Create a query that runs `method.handle_step` on a client, with a new seed."""
        return MethodStep(
            method=method.to_values(),
            import_path=None if method.is_built_in() else get_import_path(type(method)),
            **self._build_step_fields(method.name, start_weights, arguments),
        )

    def average_updates(self, query: Query, client_names: Sequence[str] = ()) -> Weights:
        """Return the weighted mean of the updated models, by default of all target clients."""
        federation, expected = self.federation, ReplySpec(Update, self.parameters)
        total = federation.aggregate_replies(
            query, client_names or federation.clients.target_clients, expected
        )
        return self.weights | total.compute_mean(self.weights)

    def _run_step(self, query: ClientStep, client_names: Sequence[str] = ()) -> Weights:
        """Return `query.weights` with the mean of the clients' updated parameters."""
        return query.weights | self.federation.select_parameters(
            self.average_updates(query, client_names)
        )

    def _build_step_fields(
        self, seed_label: str, start_weights: Weights | None, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        weights = self.weights | (start_weights or {})
        if start_weights and (problem := find_tensor_error(weights, self.weights)):
            raise InputError(
                f"start_weights do not fit the model: the method {problem}.",
                code="invalid-start-weights",
            )
        encoded_arguments, tensors = encode_arguments(arguments)
        return {
            "weights": weights,
            "local_config": build_local_config(self.federation.train),
            "seed": self.draw_seed(seed_label),
            "arguments": encoded_arguments,
            "tensors": tensors,
        }
