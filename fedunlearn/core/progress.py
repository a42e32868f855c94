"""The callbacks through which a long command reports its progress."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("fedunlearn")


class Progress:
    """Writes progress to the log. The command line's subclass also draws progress bars."""

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Start a stage, and yield a function to call after each of its `total` steps."""
        log.info(title)
        yield lambda: None

    def note(self, text: str) -> None:
        """Report a warning to the user."""
        log.warning(text)

    def round_finished(self, number: int, loss: float) -> None:
        """Report the mean training `loss` of round `number` of the current stage."""
