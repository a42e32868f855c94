"""Read the user's data in any supported form: paths, data frames, arrays and data sets."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import StackDataset, TensorDataset

from fedunlearn.core.config.schema import MAX_CLIENT_COUNT, DataConfig
from fedunlearn.core.config.user_functions import load_user_function
from fedunlearn.core.errors import InputError
from fedunlearn.core.names import normalize_unicode
from fedunlearn.core.progress import log
from fedunlearn.data import npz
from fedunlearn.data.client_dataset import ClientDataset, SourceDataset
from fedunlearn.data.client_paths import TABLE_SUFFIXES, Note, find_client_paths
from fedunlearn.data.datasets import convert_to_array, read_dataset
from fedunlearn.data.images import read_images
from fedunlearn.data.samplers import unwrap_loader
from fedunlearn.numerics.models.packing import TOKENS

Array = Tensor | np.ndarray
CACHE_BYTES = 2**30  # for decoded images and items, of all the clients in a process together


def read_data_source(
    source: Any, config: DataConfig, source_name: str, cache_bytes: int = CACHE_BYTES
) -> SourceDataset:
    """Read one client's data, which error messages call `source_name`.

    `source` is a path, a data frame, arrays or frames `(x, y)`, a data set or its loader, or a pair
    of data sets or frames to train on and to hold out.
    """
    if isinstance(source, str | PathLike):
        source = Path(source).expanduser()
        if source.is_dir():
            return read_images(source, cache_bytes, config.image_range)
        if source.suffix.lower() == ".npz":
            return npz.read_npz(source)
        if source.suffix.lower() not in TABLE_SUFFIXES:
            raise build_unsupported_path_error(source)
    if isinstance(source, Path) or _starts_with_frame(source):
        from fedunlearn.data.frames import join_frames  # Arrow takes a while to import
        from fedunlearn.data.tables import read_table

        table = join_frames(source, config, source_name) if isinstance(source, tuple) else source
        return read_table(table, config)[""]
    if isinstance(source, Mapping) and TOKENS in source:  # as a tokenizer returns it
        source = _build_stack_dataset(source_name, source)
    if _has_several_arrays(source):
        source = _build_stack_dataset(
            source_name, (_build_stack_dataset(source_name, source[0]), *source[1:])
        )
    if isinstance(source, TensorDataset):
        source = source.tensors
    if isinstance(source, tuple) and len(source) in (2, 3) and isinstance(source[0], Array):
        source = dict(zip(("x", "y", "id"), source, strict=False))
    if isinstance(source, dict) and {"x", "y"} <= source.keys():
        return npz.read_array_source(
            source_name, {name: convert_to_array(part) for name, part in source.items()}
        )
    unwrapped = [
        unwrap_loader(part, source_name)
        for part in (source if isinstance(source, tuple) else [source])
    ]
    parts = [dataset for dataset, _ in unwrapped]
    if len(parts) not in (1, 2) or isinstance(source, dict) or not all(map(_is_dataset, parts)):
        raise InputError(
            f"{source_name} must be a Dataset with a length, arrays (x, y), a data frame or a"
            f" path, not a {type(source).__name__}.",
            code="unsupported-data-source",
        )
    dataset = read_dataset(source_name, parts, config, cache_bytes)
    if (weights := unwrapped[0][1]) is None:
        return dataset
    holdout_weights = np.ones(len(dataset.y) - len(weights))
    return replace(dataset, sampling_weights=np.concatenate([weights, holdout_weights]))


def build_unsupported_path_error(path: Path) -> InputError:
    """Build the error for a `path` that is missing, or whose type no reader takes."""
    if not path.exists():
        return InputError(f"Cannot read {path}: No such file or directory.", code="unreadable-file")
    return InputError(
        f"{path} has the unsupported file type '{path.suffix}'. Convert it to one of:"
        f" {', '.join((*TABLE_SUFFIXES, '.npz'))}.",
        code="unsupported-file-type",
    )


def read_clients(
    sources: Mapping[Any, Any] | None,
    config: DataConfig,
    seed: int,
    withdrawn_clients: Collection[str],
    note: Note = log.warning,
    withdrawing_clients: Collection[str] = (),
) -> dict[str, ClientDataset]:
    """Read each client's data set from `sources`, or if that is None from `config`.

    `withdrawn_clients` are skipped. `withdrawing_clients` are being forgotten now, and count as
    unavailable if their data cannot be read.
    """
    if sources is None and config.path and Path(config.path).suffix.lower() in TABLE_SUFFIXES:
        from fedunlearn.data.tables import read_table

        datasets = read_table(Path(config.path), config, by_client=True)
    else:
        if sources is None:
            sources = get_client_sources(config, note)
        sources = _normalize_client_names(sources)
        datasets = {}
        for name, source in sources.items():
            if name in withdrawn_clients:
                continue
            source_name = f"The data of client {name}"
            try:
                datasets[name] = read_data_source(
                    source, config, source_name, CACHE_BYTES // len(sources)
                )
            except InputError:
                if name not in withdrawing_clients:
                    raise
                note(f"{source_name} cannot be read, so it counts as unavailable.")
    return {
        name: dataset.split_holdout(config.holdout, seed)
        for name, dataset in datasets.items()
        if name not in withdrawn_clients
    }


def read_test_data(source: Any, config: DataConfig) -> ClientDataset | None:
    """Read the test set from `source` or else from `config`. Return None if there is none."""
    if source is None:
        source = call_data_function(config.test_function) if config.test_function else config.test
    if source is None:
        return None
    return read_data_source(source, config, "The test data").split_holdout(0, 0)


def get_client_sources(config: DataConfig, note: Note = log.warning) -> Mapping[Any, Any]:
    """Return each client's data source, from `data.function` or the directory `data.path`."""
    if config.function:
        return call_data_function(config.function)
    if not config.path:
        raise InputError(
            "data=files needs data.path=DIR, with one file or directory per client, or"
            " data.function. For a run that was made in Python, pass its clients again.",
            code="data-source-required",
        )
    return find_client_paths(Path(config.path), config.test, note, config)


def call_data_function(name: str) -> Any:
    """Import and call the user's function `name`, and return its result."""
    function = load_user_function(name)
    try:
        return function()
    except Exception as error:  # the user's function may raise anything
        raise DataFunctionError(
            f"{name} raised {type(error).__name__}: {error}", code="data-function-failed"
        ) from error


class DataFunctionError(InputError):
    """The user's data function raised an exception, whose text may quote the data."""

    public_message = "Its data function failed. Its log says why."


def _normalize_client_names(sources: Any) -> dict[str, Any]:
    if not isinstance(sources, Mapping) or not 0 < len(sources) <= MAX_CLIENT_COUNT:
        raise InputError(
            f"The clients must be a dict of 1 to {MAX_CLIENT_COUNT} data sets, by name.",
            code="invalid-clients-argument",
        )
    normalized = {normalize_unicode(str(name)): source for name, source in sources.items()}
    if len(normalized) < len(sources):
        raise InputError("Two clients have the same name.", code="duplicate-client-name")
    return normalized


def _has_several_arrays(source: Any) -> bool:
    """Return whether `source` is `((a, b), y)` or `({"a": a, "b": b}, y)`."""
    has_label_array = (
        isinstance(source, tuple) and len(source) in (2, 3) and isinstance(source[1], Array)
    )
    return has_label_array and isinstance(source[0], tuple | Mapping)


def _build_stack_dataset(source_name: str, arrays: Any) -> StackDataset[Any]:
    """Build a data set whose items are tuples or dicts of the rows of `arrays`."""
    try:
        return StackDataset(**arrays) if isinstance(arrays, Mapping) else StackDataset(*arrays)
    except TypeError, ValueError:
        raise InputError(
            f"{source_name}: its arrays must all have the same number of rows.",
            code="row-count-mismatch",
        ) from None


def _starts_with_frame(value: Any) -> bool:
    if isinstance(value, tuple) and value:
        return _starts_with_frame(value[0])
    return type(value).__name__ == "DataFrame"


def _is_dataset(value: Any) -> bool:
    if isinstance(value, Array) or type(value).__name__ in ("DataFrame", "Series"):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")
