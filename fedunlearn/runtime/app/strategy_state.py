"""Reset, export and import the attributes of any Flower strategy.

Momentum, an adaptive clipping norm or a best score derive from the clients' data. A retraining must
start without them, and a later process must continue with them.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch.utils.data import DataLoader, Dataset

from fedunlearn.numerics.models.weights import Weights
from fedunlearn.runtime.app.encoding import decode_value, encode_value

STATE_ATTRIBUTE = "_fedunlearn_state"
# A privacy accountant must keep counting, or a retraining would get a new budget.
EXEMPT_ATTRIBUTES = (STATE_ATTRIBUTE, "accountant")
SHARED_TYPES = (Strategy, Grid, DataLoader, Dataset)
DP_COUNT_ATTRIBUTE = "num_sampled_clients"  # of Flower's differential privacy wrappers
NODE_COUNT_ATTRIBUTES = (
    *("min_available_nodes", "min_train_nodes", "min_evaluate_nodes"),
    *("num_nodes_to_select", DP_COUNT_ATTRIBUTE),
)


def list_strategies(strategy: Strategy) -> list[Strategy]:
    """Return `strategy`, and all strategies that it wraps."""
    strategies = [strategy]
    for outer in strategies:
        strategies += [
            value
            for value in vars(outer).values()
            if isinstance(value, Strategy) and not any(value is known for known in strategies)
        ]
    return strategies


def adds_noise(strategy: Strategy) -> bool:
    """Return whether `strategy` is or contains one of Flower's differential privacy wrappers."""
    return any(hasattr(part, DP_COUNT_ATTRIBUTE) for part in list_strategies(strategy))


def limit_node_counts(strategy: Strategy, node_count: int, originals: dict[Any, int]) -> None:
    """Lower each count that exceeds `node_count`, and add its former value to `originals`.

    Otherwise the strategy waits forever for withdrawn nodes, and scales its noise to them.
    """
    for index, part in enumerate(list_strategies(strategy)):
        for name in NODE_COUNT_ATTRIBUTES:
            if getattr(part, name, 0) > node_count:
                originals.setdefault((index, name), getattr(part, name))
                setattr(part, name, node_count)


@contextmanager
def restore_node_counts(strategy: Strategy) -> Iterator[dict[Any, int]]:
    """Yield the `originals` for `limit_node_counts`, and set them again on exit."""
    originals: dict[Any, int] = {}
    try:
        yield originals
    finally:
        strategies = list_strategies(strategy)
        for (index, name), count in originals.items():
            setattr(strategies[index], name, count)


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


@dataclass(frozen=True)
class _InitialValue:
    """An attribute's object, and a copy of its content before any training."""

    value: Any
    content: Any


class StrategyState:
    """The attributes of a strategy, and of those that it wraps, before any training.

    Attributes:
        model_hash: Of the model to which the strategy's current attributes belong, if any.
    """

    def __init__(self, strategy: Strategy, exempt_names: tuple[str, ...]) -> None:
        self.strategies = list_strategies(strategy)
        self.exempt_names = (*EXEMPT_ATTRIBUTES, *exempt_names)
        self.initial: dict[tuple[int, str], _InitialValue] = {}
        self.after_training: dict[tuple[int, str], Any] = {}
        self.model_hash: str | None = None

    @classmethod
    def for_strategy(cls, strategy: Strategy, exempt_names: tuple[str, ...]) -> StrategyState:
        """Return the one instance for `strategy`, so that wrapping it again forgets nothing."""
        if STATE_ATTRIBUTE not in vars(strategy):
            vars(strategy)[STATE_ATTRIBUTE] = cls(strategy, exempt_names)
        return vars(strategy)[STATE_ATTRIBUTE]

    @contextmanager
    def track_training(self, *, resets: bool) -> Iterator[None]:
        """Attribute the changes inside the block to training. With `resets`, undo earlier ones."""
        for key, value in self._get_attributes().items():  # the user has set the changed ones
            if key not in self.after_training or self.after_training[key] is not value:
                content = value.state_dict() if _has_state_dict(value) else value
                self.initial[key] = _InitialValue(value, self._copy_value(content))
        self.model_hash = None
        if resets:
            self._reset_attributes()
        try:
            yield
        finally:
            self.after_training = self._get_attributes()

    def export_attributes(self, tensors: Weights) -> dict[str, Any]:
        """Encode the attributes that training may have changed, as far as their types allow."""
        encoded = {}
        for (index, name), value in self._get_attributes().items():
            initial = self.initial.get((index, name))
            if initial is None or value is not initial.value or value is not initial.content:
                with suppress(TypeError):
                    content = value.state_dict() if _has_state_dict(value) else value
                    encoded[self._format_key(index, name)] = encode_value(content, tensors)
        return encoded

    def import_attributes(self, encoded: dict[str, Any], tensors: Weights) -> None:
        """Set the attributes that `export_attributes` encoded for strategies of these classes."""
        for index, strategy in enumerate(self.strategies):
            prefix = self._format_key(index, "")
            for key in (key for key in encoded if key.startswith(prefix)):
                name, content = key.removeprefix(prefix), decode_value(encoded[key], tensors)
                _assign_content(strategy, name, vars(strategy).get(name), content)

    def _format_key(self, index: int, name: str) -> str:
        return f"{index}.{type(self.strategies[index]).__name__}.{name}"

    def _get_attributes(self) -> dict[tuple[int, str], Any]:
        return {
            (index, name): value
            for index, strategy in enumerate(self.strategies)
            for name, value in vars(strategy).items()
            if name not in self.exempt_names
        }

    def _copy_value(self, value: Any) -> Any:
        if isinstance(value, SHARED_TYPES):
            return value
        try:
            return copy.deepcopy(value, {id(strategy): strategy for strategy in self.strategies})
        except Exception:  # a handle, such as a log writer, cannot be copied
            return value

    def _reset_attributes(self) -> None:
        """Restore the initial attributes. Of those that training added, only counters stay."""
        for (index, name), value in self._get_attributes().items():
            if (index, name) not in self.initial and type(value) is not int:
                delattr(self.strategies[index], name)
        for (index, name), initial in self.initial.items():
            content = self._copy_value(initial.content)
            _assign_content(self.strategies[index], name, initial.value, content)


def _assign_content(strategy: Strategy, name: str, target: Any, content: Any) -> None:
    """Set an attribute to `content`, inside the object `target` if others may refer to that."""
    is_container = isinstance(target, list | dict | set) and isinstance(target, type(content))
    if _has_state_dict(target):
        target.load_state_dict(content)
    elif not is_container:
        target = content
    elif target is not content:
        target.clear()
        target.extend(content) if isinstance(target, list) else target.update(content)
    vars(strategy)[name] = target
