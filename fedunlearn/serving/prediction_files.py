"""Predictions for the rows in a file, as a table or as the content of an output file."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import csv

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.serving.inputs import read_inputs
from fedunlearn.serving.served_model import ServedModel

PREDICTION = "prediction"
# What a spreadsheet evaluates. A signed number is left as it is.
FORMULA, NUMBER = r"\s*[=+\-@]", r"[+-]?\d+(\.\d+)?"


def predict_file(
    model: ServedModel, path: Path, config: DataConfig
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the client and id columns of the rows in `path`, and their table of predictions."""
    parts = [
        (keys, model.compute_prediction_table(x))
        for x, keys in read_inputs(path, model.spec, config)
    ]
    keys, predictions = (pd.concat(part, ignore_index=True) for part in zip(*parts, strict=True))
    return keys, predictions


def render_predictions(
    model: ServedModel, path: Path, config: DataConfig, suffix: str
) -> tuple[bytes, pd.DataFrame]:
    """Return the predictions for `path` as a file of the type `suffix`, and the rows' keys."""
    if suffix == ".npz":
        return _render_arrays(model, path, config)
    model.require_tabular_outputs("Write them to output=FILE.npz.")
    keys, predictions = predict_file(model, path, config)
    names = list(map(str, predictions))
    predictions.columns = names
    if model.task.is_classifier:
        predicted = np.array(names)[predictions.to_numpy().argmax(1)]
        predictions.insert(0, PREDICTION, predicted, allow_duplicates=True)
    table = pd.concat([keys, predictions], axis=1)
    table.columns = make_names_unique(table.columns)
    content = table.to_parquet(index=False) if suffix == ".parquet" else _render_csv(table)
    return content, keys


def make_names_unique(names: Iterable[str]) -> list[str]:
    """Return `names`, with underscores appended to each that repeats an earlier one."""
    unique: dict[str, None] = {}
    for name in names:
        while name in unique:
            name += "_"
        unique[name] = None
    return list(unique)


def _render_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as CSV, with an apostrophe before text that a spreadsheet would evaluate."""

    def escape_formulas(text: pd.Series) -> pd.Series:
        return text.mask(text.str.match(FORMULA) & ~text.str.fullmatch(NUMBER), "'" + text)

    columns = [
        column if pd.api.types.is_numeric_dtype(column) else escape_formulas(column.astype(str))
        for _, column in table.items()
    ]
    names = make_names_unique(escape_formulas(table.columns.to_series()))
    file = io.BytesIO()
    csv.write_csv(pa.table(list(map(pa.array, columns)), names), file)
    return file.getvalue()


def _render_arrays(
    model: ServedModel, path: Path, config: DataConfig
) -> tuple[bytes, pd.DataFrame]:
    keys, parts = [], []
    for x, part_keys in read_inputs(path, model.spec, config):
        lengths = getattr(x, "lengths", None)
        if not model.has_tabular_outputs and lengths is not None:
            raise InputError(
                f"The sequences in {path} differ in length, so their outputs are not one array."
                " Pad them, and give an attention_mask.",
                code="predict-unsupported",
            )
        keys.append(part_keys)
        parts.append(model.compute_predictions(x))
    predictions = torch.cat(parts).numpy()
    all_keys = pd.concat(keys)
    arrays = {name: column.to_numpy(str) for name, column in all_keys.items()}
    if model.has_tabular_outputs:
        arrays["columns"] = np.array(model.get_prediction_names(predictions.shape[1]), str)
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays | {"predictions": predictions})
    return file.getvalue(), all_keys
