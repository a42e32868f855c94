"""Observe, resume and configure the rounds of a strategy whose `start` may be any loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp.strategy import Strategy

from fedunlearn.runtime.app.grid import AppGrid

HOOKED_METHODS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
ROUND_KEY = "server-round"


@dataclass(kw_only=True)
class RoundHooks:
    """Shadows the four round methods of a strategy during one `start`.

    To resume, `start` runs from round 1, and the first `skipped_count` rounds send nothing. Round
    numbers, and any schedule inside `start`, are thus the same as without the interruption.

    Attributes:
        config_changes: By round, the values that the app changed in `train_config` between calls.
        schedule: By round, the values that `configure_train` has written into `train_config`.
        before_round: Called before each round that is not skipped.
        after_round: Called with each such round's number, new arrays and loss.
    """

    grid: AppGrid
    skipped_count: int
    config_changes: Mapping[int, Mapping[str, Any]]
    schedule: dict[int, dict[str, Any]]
    before_round: Callable[[], None]
    after_round: Callable[[int, ArrayRecord | None, float], None]
    round_number: int = 0
    methods: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @property
    def is_skipping(self) -> bool:
        """Whether the current round was completed before this `start`."""
        return self.skipped_count > 0 and self.round_number <= self.skipped_count

    @contextmanager
    def install(self, strategy: Strategy) -> Iterator[None]:
        """Make `strategy` call this object's round methods inside the block."""
        attributes = vars(strategy)
        shadowed = {name: attributes[name] for name in HOOKED_METHODS if name in attributes}
        self.methods = {name: getattr(strategy, name) for name in HOOKED_METHODS}
        attributes.update({name: getattr(self, name) for name in HOOKED_METHODS})
        try:
            yield
        finally:
            for name in HOOKED_METHODS:
                del attributes[name]
            attributes.update(shadowed)

    def adapt_callbacks(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `start`, with callbacks that ignore the skipped rounds."""
        evaluate_fn, should_stop = options.get("evaluate_fn"), options.get("should_stop")
        resumed_metrics: list[MetricRecord | None] = []

        def evaluate_model(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
            assert evaluate_fn is not None
            if self.is_skipping and not resumed_metrics:
                resumed_metrics.append(evaluate_fn(self.skipped_count, arrays))
            return resumed_metrics[0] if self.is_skipping else evaluate_fn(server_round, arrays)

        adapted = dict(options)
        if evaluate_fn:
            adapted["evaluate_fn"] = evaluate_model
        if should_stop:
            adapted["should_stop"] = lambda *args: not self.is_skipping and should_stop(*args)
        return adapted

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, *args: Any, **kw: Any
    ) -> list[Message]:
        """Apply the stored changes to `config`, and return the strategy's messages."""
        self.round_number += 1
        config.update(self.config_changes.get(self.round_number, {}))
        if self.is_skipping:
            config.update(self.schedule.get(self.round_number, {}))
            return []
        self.before_round()
        previous = dict(config)
        messages = list(self.methods["configure_train"](server_round, arrays, config, *args, **kw))
        if changes := {k: v for k, v in config.items() if previous.get(k) != v and k != ROUND_KEY}:
            self.schedule[self.round_number] = changes
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message], *args: Any, **kwargs: Any
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Aggregate `replies` in the order of the clients' names, on which float sums depend."""
        if self.is_skipping:
            return None, None
        names = self.grid.names
        ordered = sorted(replies, key=lambda reply: names.get(reply.metadata.src_node_id, ""))
        arrays, metrics = self.methods["aggregate_train"](server_round, ordered, *args, **kwargs)
        self.after_round(self.round_number, arrays, _find_loss(metrics))
        return arrays, metrics

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> Iterable[Message]:
        """Return the strategy's evaluation messages, or none in a skipped round."""
        return [] if self.is_skipping else self.methods["configure_evaluate"](*args, **kwargs)

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> MetricRecord | None:
        """Return the strategy's evaluation metrics, or none in a skipped round."""
        return None if self.is_skipping else self.methods["aggregate_evaluate"](*args, **kwargs)


def _find_loss(metrics: MetricRecord | None) -> float:
    """Return the first finite metric that has "loss" in its name, or else 0."""
    losses = (value for key, value in (metrics or {}).items() if "loss" in key.lower())
    return next((loss for loss in losses if isinstance(loss, float) and math.isfinite(loss)), 0.0)
