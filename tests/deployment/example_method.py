"""`examples/iterative_method.py`: a method from outside the package that sends tensors."""

import sys
from contextlib import contextmanager
from importlib import import_module

from fedunlearn.core.config.method_registry import get_method_classes
from tests.deployment.processes import PROJECT_ROOT

# Not `examples.iterative_method`, because Opacus installs a top-level package `examples`.
EXAMPLES_DIRECTORY, MODULE = PROJECT_ROOT / "examples", "iterative_method"
CLIENT_FUNCTION = f"{MODULE}:run_epoch"


@contextmanager
def register_scrub(monkeypatch):
    """Register `method=scrub` during the block."""
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    import_module(MODULE)
    try:
        yield
    finally:
        del sys.modules[MODULE], get_method_classes()["scrub"]
