"""Keep a retraining apart from the records that earlier rounds left in `context.state`."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Context, RecordDict

PREFIX = "fedunlearn-retraining/"


@contextmanager
def use_retraining_state(context: Context) -> Iterator[None]:
    """Make `context.state` hold only the records of the current retraining inside the block."""
    state, context.state = context.state, pop_retraining_state(context)
    try:
        yield
    finally:
        state.update({PREFIX + name: record for name, record in context.state.items()})
        context.state = state


def pop_retraining_state(context: Context) -> RecordDict:
    """Remove the records of a retraining from `context.state`, and return them by their names."""
    names = [name for name in context.state if name.startswith(PREFIX)]
    return RecordDict({name.removeprefix(PREFIX): context.state.pop(name) for name in names})
