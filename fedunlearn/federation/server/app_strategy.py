"""The interface through which a retraining uses the strategy of a Flower app."""

from typing import Any, Protocol

from fedunlearn.core.results import RoundRecord
from fedunlearn.numerics.models.weights import Weights


class AppStrategy(Protocol):
    """A Flower app's own strategy, which trains through the app's own handlers."""

    def can_train(self, federation: Any) -> bool:
        """Return whether it can train the retained rows of the `Federation`."""
        ...

    def retrain(self, federation: Any, initial: Weights) -> tuple[Weights, list[RoundRecord]]:
        """Repeat the app's training from `initial`. Return the weights, and the rounds."""
        ...
