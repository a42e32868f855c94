"""The coefficients of `model=linear`, by column name and in the columns' own units."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from fedunlearn.commands.context import Context
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.config.task_settings import TASK_DEFINITIONS
from fedunlearn.core.errors import InputError
from fedunlearn.core.results import Coefficient
from fedunlearn.federation.server.category_names import collect_category_names, list_category_slots
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.storage.model_files import restore_model
from fedunlearn.storage.run_directory import Manifest, RunDirectory

LINEAR_MODEL = "linear"
INTERCEPT = "(intercept)"
MAX_LOG_RATIO = 700.0  # so that a ratio stays finite
ZERO_SUM_TOLERANCE = 1e-4

type Term = tuple[str, np.ndarray]  # a name, and its coefficient for each output


def read_coefficients(directory: RunDirectory) -> pd.DataFrame:
    """Return the coefficients of a run's current model as a table, indexed by their names."""
    manifest = directory.read_manifest()
    if manifest.model.name != LINEAR_MODEL:
        raise InputError(
            f"Only model={LINEAR_MODEL} has one coefficient for each column, and this run has"
            f" model={manifest.model.name}. Train another run with model={LINEAR_MODEL}.",
            code="coefficients-need-linear-model",
        )
    weights = restore_model(directory.path, None, master_weights=True).state_dict()
    coefficients = list_coefficients(manifest, weights, directory.read_forgotten().classes)
    table = pd.DataFrame(map(vars, coefficients)).set_index("name")
    return table.dropna(axis="columns", how="all")


def update_category_names(
    context: Context, federation: Federation, manifest: Manifest, weights: Weights
) -> Manifest:
    """Return `manifest` with the names of the categories in `weights`, if the model is linear."""
    if federation.spec.name != LINEAR_MODEL:
        return manifest
    names = collect_category_names(context.data, federation, weights, manifest.category_names)
    return replace(manifest, category_names=names)


def list_coefficients(
    manifest: Manifest, weights: Weights, forgotten_classes: Collection[int] = ()
) -> list[Coefficient]:
    """Return the coefficients of each output in turn, or none unless the model is linear.

    A classifier's coefficients are those of each class's log odds against its first class.
    """
    spec = manifest.model
    if spec.name != LINEAR_MODEL:
        return []
    task, ratio_name = get_task_class(spec.task.name), TASK_DEFINITIONS[spec.task.name].ratio_name
    arrays = {name: tensor.double().numpy() for name, tensor in weights.items()}
    matrix, intercept = arrays["head.weight"].T, arrays["head.bias"]
    if spec.scaled_targets:
        scales = arrays[encoding.TARGET_SCALE]
        matrix, intercept = matrix * scales, intercept * scales + arrays[encoding.TARGET_MEAN]
    terms = [(f"x{index}", values) for index, values in enumerate(matrix)]
    if spec.columns:
        terms, offset = _convert_to_column_units(manifest, weights, matrix)
        intercept = intercept + offset
    if task.has_intercept:
        terms.append((INTERCEPT, intercept))

    table = np.array([values for _, values in terms])
    labels = DataConfig(**manifest.config["data"]).labels
    outputs = task.get_prediction_names(spec, labels, len(intercept)) or range(len(intercept))
    if task.is_classifier and len(intercept) > 1:
        reference, *others = (i for i in range(len(intercept)) if i not in forgotten_classes)
        table = table[:, others] - table[:, [reference]]
        outputs = [f"{outputs[index]} vs {outputs[reference]}" for index in others]
    elif task.is_classifier:
        outputs = [f"{outputs[1]} vs {outputs[0]}"]
    return [
        Coefficient(
            name=name,
            coefficient=value,
            **{ratio_name: math.exp(min(value, MAX_LOG_RATIO))} if ratio_name else {},
            output=str(output) if task.is_classifier or len(intercept) > 1 else None,
        )
        for output, values in zip(outputs, table.T.tolist(), strict=True)
        for (name, _), value in zip(terms, values, strict=True)
    ]


def _convert_to_column_units(
    manifest: Manifest, weights: Weights, matrix: np.ndarray
) -> tuple[list[Term], np.ndarray]:
    """Undo the encoding of `matrix`, which is (inputs, outputs).

    Return the terms in the columns' order, and what the conversion adds to the intercept.
    """
    columns = manifest.model.columns or []
    terms: dict[str, list[Term]] = {column.name: [] for column in columns}
    rows, offset = iter(matrix), np.zeros(matrix.shape[1])
    numeric_names = [column.name for column in columns if column.is_numeric]
    means, scales = weights[encoding.MEAN].tolist(), weights[encoding.SCALE].tolist()
    for name, mean, scale, row in zip(numeric_names, means, scales, rows, strict=False):
        if scale != encoding.DISABLED_SCALE:
            terms[name].append((name, row / scale))
            offset -= row * mean / scale
    for name in (column.name for column in columns if column.has_missing_values):
        terms[name].append((f"{name} is missing", next(rows)))
    categories: dict[str, list[Term]] = {}
    for (name, code), row in zip(list_category_slots(columns, weights), rows, strict=True):
        if code != encoding.UNUSED:
            text = manifest.category_names.get(name, {}).get(code, f"#{code:06x}")
            categories.setdefault(name, []).append((f"{name}={text}", row))
    for name, levels in categories.items():
        levels.sort(key=lambda level: level[0])
        values = np.array([row for _, row in levels])
        # If every row has one of the categories, an L2 penalty makes their weights sum to 0.
        if (abs(values.sum(0)) > ZERO_SUM_TOLERANCE * abs(values).sum(0)).any():
            levels.append((f"{name} is other or missing", np.zeros_like(offset)))
        terms[name] += [(label, row - values[0]) for label, row in levels]
        offset += values[0]
    return [term for column_terms in terms.values() for term in column_terms], offset
