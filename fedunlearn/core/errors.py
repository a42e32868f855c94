"""Errors that reach the user as one message, a stable error code and an exit code."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

# Codes of clients' error replies, apart from Flower's. Only replies with these show their text.
BAD_INPUT, FAILED = 1001, 1002
CODE_SUFFIX = re.compile(r" \[([a-z]+(?:-[a-z0-9]+)+)\]")


class FedUnlearnError(Exception):
    """The command failed. `code` identifies the cause, and stays the same between releases.

    The text of an error is its `message`, followed by its code in brackets. If a message quotes
    the text of another error, as of a client's, the code of that root cause replaces `code`.
    """

    exit_code = 1

    def __init__(self, message: str, *, code: str = "command-failed") -> None:
        quoted_code = CODE_SUFFIX.search(message)
        self.code = quoted_code[1] if quoted_code else code
        self.message = CODE_SUFFIX.sub("", message)
        super().__init__(f"{self.message} [{self.code}]")


class InputError(FedUnlearnError, ValueError):
    """Bad input or config."""

    exit_code = 2
    # What a real client sends instead of the message, which may name its files, columns or rows.
    public_message = "Its data or settings do not fit the task. Its log says why."


class QueryDeclinedError(InputError):
    """A client declines a query. The message reveals nothing of its samples, so it is public."""

    def __init__(self, message: str, *, code: str = "query-declined") -> None:
        super().__init__(message, code=code)
        self.public_message = str(self)


class Refused(FedUnlearnError):
    """A check failed or a result could not be committed, so the model is unchanged."""

    exit_code = 3

    def __init__(self, message: str, result: Any = None, *, code: str = "checks-failed") -> None:
        super().__init__(message, code=code)
        self.result = result  # the `Result` with the failed checks, if any were run


class VerificationError(FedUnlearnError):
    """A receipt is not authentic, or does not describe the given model or id."""

    exit_code = 3


class DivergenceError(FedUnlearnError, ArithmeticError):
    """A model's output stopped being finite."""


def format_list(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and count the others."""
    names = list(names)
    shown = ", ".join(str(name) for name in names[:max_count])
    return shown + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def find_nearest_name(name: object, valid: Iterable[object]) -> str | None:
    """Return the name in `valid` that is most similar to `name`, ignoring case."""
    names = {str(item).casefold(): str(item) for item in valid}
    matches = get_close_matches(str(name).casefold(), names, n=1, cutoff=0)
    return names[matches[0]] if matches else None


def build_unknown_name_error(kind: str, name: object, valid: Iterable[object]) -> InputError:
    """Build the error for an unknown `name`, with the nearest and the other `valid` names."""
    valid = list(valid)
    hint = f" The nearest is '{find_nearest_name(name, valid)}'. Choices: {format_list(valid, 14)}."
    return InputError(f"Unknown {kind} '{name}'.{hint if valid else ''}", code="unknown-name")
