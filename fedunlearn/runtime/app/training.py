"""Train, retrain and purge a run through the strategy and the handlers of a Flower app."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Result, Strategy

from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.notes import Notes
from fedunlearn.core.results import RoundRecord
from fedunlearn.federation.server.aggregation import format_failures
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages.app import BeginRetraining, FinishRequest, StateReport
from fedunlearn.numerics.models import norms
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.runtime.app import strategy_state
from fedunlearn.runtime.app.arrays import convert_to_arrays, merge_arrays
from fedunlearn.runtime.app.encoding import decode_value, encode_value
from fedunlearn.runtime.app.grid import AppGrid, list_app_clients, list_restricted_clients
from fedunlearn.runtime.app.rounds import RoundHooks
from fedunlearn.runtime.app.strategy_state import StrategyState
from fedunlearn.storage import server_state
from fedunlearn.storage.app_record import AppRecord
from fedunlearn.storage.run_directory import RunDirectory
from fedunlearn.unlearning.methods.interface import Method

STATE_KEY = "strategy"  # the JSON part of the strategy's state, among its tensors


@dataclass
class TrainingProgress:
    """What one `start` of the app's strategy has completed so far."""

    grid: AppGrid
    arrays: ArrayRecord | None = None  # the latest aggregate
    rounds: list[RoundRecord] = field(default_factory=list)


@dataclass(kw_only=True)
class AppTraining:
    """An app's strategy during the commands of one `Run`.

    Attributes:
        start: The strategy's own `start`.
        is_fedavg: Whether fedunlearn's rounds aggregate as the strategy does.
        start_record: The run's record with the arguments of the current `start`, if this is one.
        options: The arguments of the latest `start` in this process, which may be functions.
        result: Of the latest training.
        schedule: See `RoundHooks`.
    """

    strategy: Strategy
    start: Callable[..., Result]
    state: StrategyState
    is_fedavg: bool
    purge: Callable[[], object] | None
    directory: RunDirectory
    options: dict[str, Any]
    start_record: AppRecord | None = None
    result: Result = field(default_factory=Result)
    schedule: dict[int, dict[str, Any]] = field(default_factory=dict)
    has_retrained: bool = False

    @property
    def record(self) -> AppRecord | None:
        """How the app trains, or None if the run does not say."""
        if self.start_record or not self.directory.exists:
            return self.start_record
        return self.directory.read_manifest().app

    def get_train_config(self) -> dict[str, Any]:
        """Return the latest `train_config`, without the values that JSON cannot hold."""
        encoded = self.record.train_configs[-1][1]["config"] if self.record else {}
        return {key: value for key, value in encoded.items() if decode_value(value) == value}

    def can_train(self, federation: Federation) -> bool:
        """Return whether the app's strategy and handlers can train the retained rows."""
        privacy = federation.privacy
        needs_privacy = privacy.masks_replies or privacy.has_budget
        return not (self.record is None or needs_privacy or self._find_blocked_clients(federation))

    def validate(self, federation: Federation, methods: Sequence[Method], notes: Notes) -> None:
        """Raise InputError if rounds of fedunlearn's would bypass what the strategy guarantees."""
        name, privacy = type(self.strategy).__name__, federation.privacy
        if (privacy.masks_replies or privacy.has_budget) and not self.is_fedavg:
            raise InputError(
                f"{name} needs each client's reply in plaintext, so it cannot run under"
                " privacy.secure or privacy.epsilon. Use UnlearningFedAvg, with train.strategy.",
                code="strategy-needs-plaintext",
            )
        blocked_clients = self._find_blocked_clients(federation)
        cause = (
            f"The train handlers of {format_list(blocked_clients)} do not read the rows of"
            " add_unlearning's data through a DataLoader, so they cannot exclude forgotten rows."
        )
        if strategy_state.adds_noise(self.strategy):
            if blocked_clients:
                raise InputError(cause, code="handler-bypasses-loader")
            if federation.request and (names := [m.name for m in methods if not m.can_retrain]):
                raise InputError(
                    f"method={names[0]} would aggregate without the noise of {name}. Use"
                    " method=auto.",
                    code="method-bypasses-strategy",
                )
        if blocked_clients:
            notes.add(f"{cause} fedunlearn's own rounds replace the app's strategy and handlers.")

    def run_rounds(
        self,
        progress: TrainingProgress,
        weights: Weights,
        completed_count: int,
        *,
        before_round: Callable[[], None] = lambda: None,
        after_round: Callable[[], None] = lambda: None,
    ) -> None:
        """Run the strategy's `start` from `weights`, for the rounds after `completed_count`."""
        assert self.record is not None
        grid, record = progress.grid, self.record
        round_count = grid.federation.train.rounds
        configs = [(number, decode_value(config)) for number, config in record.train_configs]
        options = {key: decode_value(value) for key, value in record.start_options.items()}
        options |= {key: value for key, value in self.options.items() if key not in options}
        if config := configs[-1 if completed_count else 0][1]:
            options["train_config"] = config
        if grid.is_retraining:
            options.pop("should_stop", None)  # the round count is the one at which it stopped

        def prepare_round() -> None:
            before_round()
            grid.failures.clear()
            strategy_state.limit_node_counts(self.strategy, len(grid.node_ids), node_counts)

        def record_round(number: int, arrays: ArrayRecord | None, loss: float) -> None:
            if grid.is_retraining and grid.failures:
                raise FedUnlearnError(
                    f"Retraining failed in round {number}: {format_failures(grid.failures)}."
                    " The model is unchanged.",
                    code="client-failed",
                )
            # A copy, since a strategy may clear the record that it has returned.
            progress.arrays = ArrayRecord(dict(arrays)) if arrays else progress.arrays
            failures = dict(grid.failures)
            progress.rounds.append(RoundRecord(number=number, loss=loss, excluded_clients=failures))
            grid.federation.transport.cost.rounds += 1
            after_round()

        attributes: dict[str, Any] = {}
        tensors, self.schedule = Weights(), {}
        if completed_count:
            attributes, tensors, self.schedule = self._read_state()
        is_current = completed_count > 0 and self.state.model_hash == self._get_model_hash()
        hooks = RoundHooks(
            grid=grid,
            skipped_count=completed_count,
            config_changes=_compute_config_changes(configs),
            schedule=self.schedule,
            before_round=prepare_round,
            after_round=record_round,
        )
        initial_arrays = convert_to_arrays(weights, record.array_names)
        with self.state.track_training(resets=not is_current):
            if not is_current:
                self.state.import_attributes(attributes, tensors)
            with (
                strategy_state.restore_node_counts(self.strategy) as node_counts,
                hooks.install(self.strategy),
            ):
                strategy_state.limit_node_counts(self.strategy, len(grid.node_ids), node_counts)
                self.result = self.start(
                    grid=grid,
                    initial_arrays=initial_arrays,
                    num_rounds=round_count,
                    **hooks.adapt_callbacks(options),
                )
        arrays = getattr(self.result, "arrays", None)
        if arrays and grid.reports and (progress.arrays or not progress.rounds):
            progress.arrays = arrays  # which may be the best round's, and not the last one's
        if progress.arrays is None:
            raise FedUnlearnError(
                "No round gave a model, so there is none to keep. The last one left out:"
                f" {format_failures(grid.failures) or 'no client'}.",
                code="no-training-replies",
            )
        if not progress.rounds:  # `start` does not call the strategy's round methods
            numbers = range(completed_count + 1, round_count + 1)
            progress.rounds = [RoundRecord(number=number, loss=0.0) for number in numbers]

    def evaluate_round(
        self, round_number: int, weights: Weights, loss: float | None = None
    ) -> None:
        """Add a model that the strategy has not trained to the `result` of the current `start`."""
        if self.start_record is None:
            return
        result = self.result
        result.arrays = convert_to_arrays(weights, self.start_record.array_names)
        if loss is not None:
            result.train_metrics_clientapp[round_number] = MetricRecord({"loss": loss})
        evaluate_fn = self.options.get("evaluate_fn")
        if evaluate_fn and (metrics := evaluate_fn(round_number, result.arrays)) is not None:
            result.evaluate_metrics_serverapp[round_number] = metrics

    def convert_to_weights(self, progress: TrainingProgress, start_weights: Weights) -> Weights:
        """Return `start_weights` with the latest aggregate of `progress`."""
        assert self.record is not None and progress.arrays is not None
        weights = merge_arrays(start_weights, progress.arrays, self.record.array_names)
        return norms.restore_frozen_tensors(progress.grid.federation.model, weights, start_weights)

    def retrain(
        self, federation: Federation, initial: Weights
    ) -> tuple[Weights, list[RoundRecord]]:
        """Purge the app's state, and repeat its training. Return the weights and the rounds."""
        clients = sorted(federation.clients.keys() - set(federation.request.clients))
        list(federation.query_each_client(BeginRetraining(), clients, ReplySpec(StateReport)))
        if self.purge:
            self.purge()
        self.has_retrained = True
        progress = TrainingProgress(AppGrid(federation, is_retraining=True))
        with federation.progress.stage("Retraining", federation.train.rounds) as advance:
            self.run_rounds(progress, initial, 0, after_round=advance)
        return self.convert_to_weights(progress, initial), progress.rounds

    def finish_request(
        self, federation: Federation, unavailable: Sequence[str], *, is_exact: bool
    ) -> list[str]:
        """Purge what a retraining has not, and return the names of the state that is left."""
        was_retrained, self.has_retrained = self.has_retrained and is_exact, False
        if not was_retrained:
            self.schedule = self._read_state()[2]
            with self.state.track_training(resets=True):
                if self.purge:
                    self.purge()
        reports, failures = query_state(federation, federation.clients, was_retrained)
        clients_by_state: dict[str, list[str]] = {}
        for client, report in reports.items():
            names = [f"context.state['{name}']" for name in report.record_names]
            for name in names if report.has_purge_hook else [*names, "any files of the ClientApp"]:
                clients_by_state.setdefault(name, []).append(client)
        if unreached := [*failures, *unavailable]:
            clients_by_state["all state"] = unreached
        unpurged = [
            f"{name} (at {format_list(sorted(clients))})"
            for name, clients in clients_by_state.items()
        ]
        return unpurged if self.purge else [*unpurged, "any files of the ServerApp"]

    def write_state(self, model_hash: str) -> list[str]:
        """Store the strategy's state for that model, and return the state files that are stale."""
        tensors = Weights()
        attributes = self.state.export_attributes(tensors)
        if attributes or self.schedule:
            text = json.dumps([attributes, encode_value(self.schedule)])
            tensors[STATE_KEY] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        return server_state.write_server_state(self.directory, model_hash, tensors)

    def write_committed_state(self) -> None:
        """Store the strategy's state for the model that a request has just committed."""
        self.state.model_hash = self._get_model_hash()
        self.write_state(self.state.model_hash)

    def _read_state(self) -> tuple[dict[str, Any], Weights, dict[int, dict[str, Any]]]:
        """Return the stored attributes, their tensors, and the schedule."""
        tensors = server_state.read_server_state(self.directory)
        if STATE_KEY not in tensors:
            return {}, {}, {}
        attributes, schedule = json.loads(tensors[STATE_KEY].numpy().tobytes())
        return attributes, tensors, decode_value(schedule)

    def _get_model_hash(self) -> str:
        manifest = self.directory.read_manifest()
        return manifest.hashes[manifest.current_weights_file]

    def _find_blocked_clients(self, federation: Federation) -> list[str]:
        """Return the clients that must exclude rows, if the app's handler cannot do that."""
        if not ((record := self.record) and record.unplanned_clients):
            return []
        return sorted(set(list_restricted_clients(federation)) & set(list_app_clients(federation)))


def query_state(
    federation: Federation, clients: Iterable[str], was_retrained: bool
) -> tuple[dict[str, StateReport], dict[str, str]]:
    """Send `FinishRequest`, and return the reports and the reason for each client that failed."""
    query, failures = FinishRequest(was_retrained=was_retrained), dict[str, str]()
    channel, expected = federation.channel, ReplySpec(StateReport)
    return dict(channel.query_each_client(query, sorted(clients), expected, failures)), failures


def record_start(
    record: AppRecord | None, array_names: dict[str, str], first_round: int, options: dict[str, Any]
) -> AppRecord:
    """Return `record` with the arguments of a `start` whose new rounds begin at `first_round`."""
    configs = [pair for pair in record.train_configs if pair[0] < first_round] if record else []
    previous = decode_value(configs[-1][1]) if configs else {}
    config = ConfigRecord({**previous, **(options.get("train_config") or {})})
    if not configs or dict(config) != dict(previous):
        configs.append((first_round if configs else 1, encode_value(config)))
    start_options = {}
    for key, value in options.items():
        with suppress(TypeError):  # a function applies in this process only
            if key != "train_config" and value is not None:
                start_options[key] = encode_value(value)
    return AppRecord(
        array_names=array_names,
        train_configs=configs,
        start_options=start_options,
        unplanned_clients=record.unplanned_clients if record else [],
    )


def _compute_config_changes(configs: list[tuple[int, ConfigRecord]]) -> dict[int, dict[str, Any]]:
    return {
        number: {key: value for key, value in config.items() if previous.get(key) != value}
        for (_, previous), (number, config) in pairwise(configs)
    }
