"""The array files that a client stores between commands, readable by their owner only."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedunlearn.core import atomic
from fedunlearn.core.errors import QueryDeclinedError


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays in `path`, or return an empty dict if it does not exist."""
    try:
        return load(path.read_bytes())
    except FileNotFoundError:
        return {}
    except SafetensorError as error:
        raise QueryDeclinedError(
            f"Its state file {path.name} is damaged. Restore or delete it.",
            code="damaged-client-state",
        ) from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` to `path` atomically, with owner-only permissions."""
    content = save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    atomic.write_file(path, content, private=True)
