"""Read rows without labels, from a file or a Python object, as the inputs of a run's model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from pyarrow import parquet

from fedunlearn.core.config.schema import DataConfig, ModelSpec
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import normalize_unicode
from fedunlearn.core.progress import log
from fedunlearn.data import images, npz
from fedunlearn.data.client_paths import TABLE_SUFFIXES, find_client_paths
from fedunlearn.data.datasets import convert_to_array, read_dataset
from fedunlearn.data.inputs import convert_features
from fedunlearn.data.sequences import SINGLE_INPUT_NAME
from fedunlearn.data.sources import CACHE_BYTES, build_unsupported_path_error
from fedunlearn.data.tables import translate_table_errors
from fedunlearn.numerics.models.architectures import BUILT_IN
from fedunlearn.numerics.models.batching import Inputs
from fedunlearn.numerics.models.packing import MASK
from fedunlearn.serving.table_inputs import read_table_inputs


class KeyedInputs(NamedTuple):
    """Model inputs, and the text columns that identify each row: its client and id, if known."""

    x: Inputs
    keys: pd.DataFrame


def read_inputs(path: Path, spec: ModelSpec, config: DataConfig) -> Iterator[KeyedInputs]:
    """Yield the rows of a table, an `.npz` file or images, or of each client's file in `path`."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise build_unsupported_path_error(path)
    if path.is_dir():
        if not spec.columns and (names := images.list_image_names(path)):
            yield _read_images(path, names, spec, config)
            return
        # A text file or workbook counts as a client's table if it has a feature column.
        table_config = replace(config, label=spec.columns[0].name) if spec.columns else config
        for client, client_path in find_client_paths(path, None, log.warning, table_config).items():
            for x, keys in read_inputs(client_path, spec, config):
                keys = keys.drop(columns=config.client, errors="ignore")
                keys.insert(0, config.client, client)
                yield KeyedInputs(x, keys)
    elif suffix in images.IMAGE_SUFFIXES:
        yield _read_images(path.parent, [path.name], spec, config)
    elif suffix == ".npz":
        yield _read_npz(path, spec)
    elif suffix == ".parquet" and spec.fields:
        yield _read_parquet_fields(path, spec, config)
    elif suffix not in TABLE_SUFFIXES:
        raise build_unsupported_path_error(path)
    elif spec.columns:
        matrix, keys = read_table_inputs(path, spec.columns, config)
        yield KeyedInputs(torch.from_numpy(matrix), keys)
    else:
        raise InputError(
            f"{path} is a table, and the model was not trained on tables. Give an .npz file or a"
            " directory of images.",
            code="data-type-mismatch",
        )


def convert_inputs(rows: Any, spec: ModelSpec, config: DataConfig, source_name: str) -> Inputs:
    """Return a data frame, an array, or the values of several inputs, in the form of `spec`."""
    if spec.fields:
        return _convert_fields(rows, spec, source_name)
    if spec.columns and isinstance(rows, pd.DataFrame):
        return torch.from_numpy(read_table_inputs(rows, spec.columns, config)[0])
    x = torch.from_numpy(convert_features(source_name, convert_to_array(rows)))
    if (shape := tuple(x.shape[1:])) != tuple(spec.shape):
        raise InputError(
            f"{source_name} has rows of shape {shape}, and the model expects {tuple(spec.shape)}.",
            code="input-shape-mismatch",
        )
    if not spec.integer_inputs:
        return x if x.is_floating_point() else x.float()
    if x.is_floating_point() and spec.name not in BUILT_IN:
        raise InputError(
            f"{source_name} has floats, and the model expects integers.",
            code="input-dtype-mismatch",
        )
    return x


def _convert_fields(rows: Any, spec: ModelSpec, source_name: str) -> Inputs:
    """Pack `rows`: a sequence of samples, or a dict or tuple with each input's values."""
    is_tuple_of_inputs = (
        isinstance(rows, tuple) and len(rows) == len(spec.fields) > 1 and hasattr(rows[0], "shape")
    )
    if isinstance(rows, Mapping) or is_tuple_of_inputs:
        columns = list(rows.values() if isinstance(rows, Mapping) else rows)
        if len(set(map(len, columns))) > 1:
            raise InputError(
                f"{source_name}: its arrays must all have the same number of rows.",
                code="row-count-mismatch",
            )
        samples = zip(*columns, strict=True)
        rows = samples if is_tuple_of_inputs else [dict(zip(rows, v, strict=True)) for v in samples]
    items = [(row, 0) for row in rows]
    dataset = read_dataset(source_name, [items], DataConfig(), CACHE_BYTES).split_holdout(0, 0)
    return dataset.align_to_spec(replace(spec, labels=None)).inputs


def _get_array_names(spec: ModelSpec) -> dict[str, str]:
    """Return the model's input for each array name. A single positional input is the array `x`."""
    names = [field.name for field in spec.fields] or [SINGLE_INPUT_NAME]
    if names == [SINGLE_INPUT_NAME]:
        return {"x": SINGLE_INPUT_NAME}
    return {name.lower(): name for name in names}


def _read_npz(path: Path, spec: ModelSpec) -> KeyedInputs:
    names = _get_array_names(spec)
    arrays = npz.read_arrays(path, [name for name in names if name != MASK], [MASK, "id"])
    values = {field: arrays[name] for name, field in names.items() if name in arrays}
    if any(not array.ndim for array in values.values()):
        raise InputError(f"{path} has a scalar in place of rows.", code="invalid-input-shape")
    rows = values if spec.fields else values[SINGLE_INPUT_NAME]
    x = convert_inputs(rows, spec, DataConfig(), str(path))
    ids = {"id": npz.decode_ids(path, arrays["id"], len(x))} if "id" in arrays else {}
    return KeyedInputs(x, pd.DataFrame(ids, pd.RangeIndex(len(x))))


def _read_parquet_fields(path: Path, spec: ModelSpec, config: DataConfig) -> KeyedInputs:
    """Read a column of lists for each input. Unlike arrays, the lists may differ in length."""
    with translate_table_errors(path, config.encoding):
        table = parquet.read_table(path)
    columns = dict(zip(map(str.lower, table.column_names), table.columns, strict=True))
    names, id_name = _get_array_names(spec), config.id or "id"
    if missing := [name for name in names if name not in (*columns, MASK)]:
        raise InputError(
            f"{path} lacks the columns {format_list(missing)}.", code="missing-columns"
        )
    values = {field: columns[name].to_pylist() for name, field in names.items() if name in columns}
    keys = pd.DataFrame(index=pd.RangeIndex(len(table)))
    if (ids := columns.get(id_name.lower())) is not None:
        keys[id_name] = ids.cast("string").to_pandas()
    return KeyedInputs(_convert_fields(values, spec, str(path)), keys)


def _read_images(
    directory: Path, names: list[str], spec: ModelSpec, config: DataConfig
) -> KeyedInputs:
    if len(spec.shape) != 3 or spec.shape[0] not in (1, 3) or spec.fields:
        raise InputError(
            f"{directory / names[0]} is an image, and the model was not trained on images.",
            code="data-type-mismatch",
        )
    files = images.open_image_files(directory, names, 0, config.image_range)
    ids = pd.DataFrame({"id": list(map(normalize_unicode, names))})
    return KeyedInputs(replace(files, size=tuple(spec.shape)), ids)
