"""Refer to a user's function by name, and load it by that name."""

import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fedunlearn.core.errors import InputError

SUPPLIED_FUNCTION_PREFIX = "given:"
_supplied_functions: dict[str, Callable[..., Any]] = {}


def get_import_path(function: Callable[..., Any]) -> str:
    """Return `module:qualified_name` of a function or class, or of another callable's type."""
    owner = function if hasattr(function, "__qualname__") else type(function)
    return f"{owner.__module__}:{owner.__qualname__}"


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the import path of `function`, or else register a name for this process only."""
    name = getattr(function, "__qualname__", type(function).__name__)
    module = getattr(function, "__module__", "__main__")
    importable = module != "__main__" and module.replace(".", "").isidentifier()
    if importable and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}:{name}"
    _supplied_functions[SUPPLIED_FUNCTION_PREFIX + name] = function
    return SUPPLIED_FUNCTION_PREFIX + name


def load_user_function(name: str, search_path: str | None = None) -> Callable[..., Any]:
    """Import the function `name` from a package, `search_path` or the working directory."""
    if name.startswith(SUPPLIED_FUNCTION_PREFIX):
        if name not in _supplied_functions:
            raise InputError(
                "This run's loss was passed as an object that cannot be imported. Pass it again,"
                " and let the clients run in this process.",
                code="loss-not-importable",
            )
        return _supplied_functions[name]
    sys.path += [path for path in (search_path, str(Path.cwd())) if path and path not in sys.path]
    try:
        function = resolve_name(name)
    except Exception as error:  # importing runs the user's code
        raise InputError(f"Cannot load {name}: {error}", code="import-failed") from error
    if not callable(function):
        raise InputError(f"{name} is not a function.", code="not-callable")
    return function
