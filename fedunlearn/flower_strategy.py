"""Add unlearning to any Flower strategy, whose training then becomes a run that can forget."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy
from torch import nn

from fedunlearn import api
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import InputError
from fedunlearn.core.progress import log
from fedunlearn.federation.server.training import build_local_config, build_server_optimizer
from fedunlearn.messages import serialization
from fedunlearn.numerics.models.weights import get_live_state
from fedunlearn.runtime.app.arrays import build_initial_model, match_array_names
from fedunlearn.runtime.app.grid import AppGrid
from fedunlearn.runtime.app.settings import select_train_settings
from fedunlearn.runtime.app.strategy_state import StrategyState
from fedunlearn.runtime.app.training import AppTraining, record_start
from fedunlearn.storage.run_directory import RunDirectory

type EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]
type PurgeHook = Callable[[], object]


class _Unlearning:
    """The commands of a strategy with unlearning. A subclass says which strategy trains."""

    model: nn.Module
    dir: str | PathLike[str]
    nodes: int
    settings: dict[str, Any]
    purge: PurgeHook | None
    _options: dict[str, Any]  # of the latest `start`

    def forget(self, grid: Grid, **request: Any) -> api.Result:
        """Process a request on the nodes of `grid`. The arguments are those of `Run.forget`."""
        return self.run(grid).forget(**request)

    def run(self, grid: Grid) -> api.Run:
        """Return the run on the nodes of `grid`, for its `model`, `ledger` and `audit`."""
        # A failed check can be accepted for one request only, as an argument of `forget`.
        settings = {key: value for key, value in self.settings.items() if key != "accept"}
        run = api.Run(self.model, dir=self.dir, grid=grid, nodes=self.nodes, **settings)
        run.settings.append({"data": "files"})
        run.supplied = replace(run.supplied, app=self._create_training(RunDirectory(run.dir)))
        return run

    def _create_training(self, directory: RunDirectory) -> AppTraining:
        raise NotImplementedError

    def _train(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int, options: dict[str, Any]
    ) -> Result:
        """Create the run if necessary, and train it up to `num_rounds` rounds in total."""
        directory = RunDirectory(Path(self.dir).expanduser())
        directory.delete_untrained_run()
        self._options = options
        run, array_names = self.run(grid), match_array_names(self.model, initial_arrays)
        app = run.supplied.app
        assert app is not None
        completed_count = directory.read_manifest().total_round_count if directory.exists else 0
        app.start_record = record_start(app.record, array_names, completed_count + 1, options)
        if not directory.exists:
            model = build_initial_model(self.model, initial_arrays, array_names)
            run.supplied = replace(run.supplied, model=model)
            train = select_train_settings(options.get("train_config") or {})
            train["fraction"] = getattr(app.strategy, "fraction_train", 0) or 1.0
            run.settings.insert(0, {"train": train, "data": {"holdout": 0}})
        if num_rounds > completed_count:
            for note in run.train(rounds=num_rounds).details.notes:
                log.warning(note)
        else:
            app.evaluate_round(completed_count, get_live_state(run.model))
        if isinstance(result := app.result, Result):  # an overridden `start` may return anything
            for number in range(completed_count):
                result.evaluate_metrics_serverapp.pop(number, None)
        return result


class UnlearningStrategy(_Unlearning):
    """A strategy with `forget` and `run`. All other attributes are the wrapped strategy's."""

    def __init__(self, strategy: Strategy, **arguments: Any) -> None:
        vars(self).update(arguments, strategy=strategy, _options={})

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.strategy, name, value)

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **kw: Any
    ) -> Result:
        """Train as the wrapped strategy's `start` does, up to `num_rounds` rounds in total.

        If the run exists, training continues from its model, and `initial_arrays` only say which
        tensors are exchanged.
        """
        names = list(inspect.signature(self.strategy.start).parameters)
        if "train_config" not in names:  # it passes its arguments on
            names = list(inspect.signature(Strategy.start).parameters)
        options = dict(zip(names[names.index("num_rounds") + 1 :], args, strict=False)) | kw
        return self._train(grid, initial_arrays, num_rounds, options)

    def _create_training(self, directory: RunDirectory) -> AppTraining:
        return AppTraining(
            strategy=self.strategy,
            start=self.strategy.start,
            state=StrategyState.for_strategy(self.strategy, ()),
            is_fedavg=type(self.strategy) is FedAvg,
            purge=self.purge,
            directory=directory,
            options=self._options,
        )


Strategy.register(UnlearningStrategy)


def wrap_strategy(
    strategy: Strategy,
    *,
    model: nn.Module,
    dir: str | PathLike[str],
    nodes: int,
    settings: dict[str, Any] | None = None,
    purge: PurgeHook | None = None,
) -> UnlearningStrategy:
    """Return `strategy` with the methods `forget` and `run`. Its `start` keeps the model in `dir`.

    Args:
        strategy: Any of Flower's strategies, or a subclass. It also runs each retraining.
        model: The app's whole model, even if only a part of it is exchanged.
        dir: The run directory.
        nodes: The number of nodes to wait for.
        settings: Those of `fedunlearn.Run`.
        purge: Deletes what the ServerApp has derived from the data, such as its checkpoints. It is
            called once for each request.
    """
    if not isinstance(strategy, Strategy) or isinstance(strategy, _Unlearning):
        raise InputError(
            "strategy must be a flwr.serverapp.strategy.Strategy without unlearning, not a"
            f" {type(strategy).__module__}.{type(strategy).__name__}.",
            code="invalid-strategy",
        )
    return UnlearningStrategy(
        strategy, model=model, dir=dir, nodes=nodes, settings=settings or {}, purge=purge
    )


class UnlearningFedAvg(_Unlearning, FedAvg):
    """`FedAvg` with unlearning. It takes the arguments of `wrap_strategy` and those of `FedAvg`.

    `train.strategy` in `settings` adds a server optimizer, or the key `proximal-mu` to the config.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        dir: str | PathLike[str],
        nodes: int,
        settings: dict[str, Any] | None = None,
        purge: PurgeHook | None = None,
        **fedavg: Any,
    ) -> None:
        fedavg.setdefault("min_available_nodes", nodes)
        fedavg.setdefault("min_train_nodes", max(1, int(nodes * fedavg.get("fraction_train", 1))))
        super().__init__(**fedavg)
        self.model, self.dir, self.nodes, self.settings = model, dir, nodes, settings or {}
        self.purge, self._options, self._train_config = purge, {}, TrainConfig()

    def start(  # type: ignore[override]
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        train_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        **options: Any,
    ) -> Result:
        """Train as `FedAvg` does, up to `num_rounds` rounds in total, and keep the model."""
        options |= {"train_config": train_config, "evaluate_fn": evaluate_fn}
        return self._train(grid, initial_arrays, num_rounds, options)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Build the round's messages as `FedAvg` does, with the settings of `train.strategy`."""
        self._sent_arrays = arrays
        if isinstance(grid, AppGrid):
            self._train_config = grid.federation.train
        if proximal := build_local_config(self._train_config).proximal:
            config["proximal-mu"] = proximal  # the key of Flower's FedProx
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Average the replies as `FedAvg` does, then apply the optimizer of `train.strategy`."""
        arrays, metrics = super().aggregate_train(server_round, replies)
        optimizer, sent_arrays = build_server_optimizer(self._train_config), self._sent_arrays
        del self._sent_arrays
        if arrays is None or not optimizer.has_state:
            return arrays, metrics
        sent, mean = map(serialization.from_array_record, (sent_arrays, arrays))
        state = get_live_state(self.model)
        names = match_array_names(self.model, sent_arrays)
        trainable = {key: sent[key] for key, name in names.items() if state[name].requires_grad}
        updated, self._moments = optimizer.step(trainable, mean, getattr(self, "_moments", {}))
        return serialization.to_array_record(mean | updated), metrics

    def _create_training(self, directory: RunDirectory) -> AppTraining:
        cls, exempt_names = type(self), ("model", "settings", "purge", "_options")
        return AppTraining(
            strategy=self,
            start=partial(FedAvg.start, self),
            state=StrategyState.for_strategy(self, exempt_names),
            is_fedavg=cls.configure_train is UnlearningFedAvg.configure_train
            and cls.aggregate_train is UnlearningFedAvg.aggregate_train,
            purge=self.purge,
            directory=directory,
            options=self._options,
        )
