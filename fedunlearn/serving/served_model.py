"""A run's current model, and its predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from fedunlearn.core.config.schema import Column, DataConfig, ModelSpec
from fedunlearn.core.errors import InputError
from fedunlearn.core.progress import log
from fedunlearn.numerics.models import adapter
from fedunlearn.numerics.models.batching import BatchTransform, Inputs, compute_outputs
from fedunlearn.numerics.models.encoding import CODES, UNUSED
from fedunlearn.numerics.models.packing import get_spec_fields
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.storage.model_files import restore_model
from fedunlearn.storage.run_directory import MODEL, Manifest, RunDirectory

# Fewer values may all belong to categories that were too rare to get an input.
MIN_VALUES_TO_REJECT_COLUMN = 10


@dataclass(frozen=True)
class ServedModel:
    """A run's model in eval mode and with its adapter, and the manifest of those weights."""

    module: nn.Module
    manifest: Manifest
    # By column: the values in all predictions so far that were no category of the model.
    unknown_counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def load(cls, directory: RunDirectory, given_model: nn.Module | None = None) -> ServedModel:
        """Load the current model without the run's lock. A concurrent commit causes a retry."""
        manifest = directory.read_manifest()
        module = restore_model(directory.path, given_model, master_weights=True)
        if directory.read_manifest().hashes.get(MODEL) != manifest.hashes.get(MODEL):
            return cls.load(directory, given_model)
        served = cls(module, manifest)
        fields, activation = get_spec_fields(served.spec), served.spec.output_activation
        adapter.attach_adapter(module, fields, served.task.is_classifier, activation)
        return served

    @property
    def spec(self) -> ModelSpec:
        """The form of the model's inputs and outputs."""
        return self.manifest.model

    @property
    def data_config(self) -> DataConfig:
        """The run's stored `data` settings."""
        return DataConfig(**self.manifest.config["data"])

    @property
    def task(self) -> type[Task]:
        """The class of the run's task."""
        return get_task_class(self.spec.task.name)

    @property
    def has_tabular_outputs(self) -> bool:
        """Whether a row's predictions can be the columns of a table."""
        return self.task.has_tabular_outputs or bool(self.spec.columns)

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        """Return the task's predictions as (rows, columns), or `outputs` if they are no table."""
        if not self.has_tabular_outputs:
            return outputs
        return self.task.compute_predictions(outputs.reshape(outputs.shape[0], -1))

    def get_prediction_names(self, column_count: int) -> list[Any]:
        """Return the names of the `column_count` columns of predictions."""
        names = self.task.get_prediction_names(self.spec, self.data_config.labels, column_count)
        return list(range(column_count)) if names is None else names

    def compute_predictions(self, x: Inputs) -> Tensor:
        """Return the predictions for the model inputs `x`, computed in batches."""
        if self.spec.columns and isinstance(x, Tensor):
            codes = self.module.get_buffer(CODES).cpu()
            self.unknown_counts.update(_count_unknown_categories(x, self.spec.columns, codes))
        transform = BatchTransform.for_model(self.module, x)
        return self.convert_outputs(compute_outputs(self.module, transform, x))

    def require_tabular_outputs(self, advice: str) -> None:
        """Raise an InputError that ends with `advice`, unless the predictions are a table."""
        if not self.has_tabular_outputs:
            raise InputError(
                f"The outputs of task={self.spec.task.name} are not a table. {advice}",
                code="predict-unsupported",
            )

    def compute_prediction_table(self, x: Inputs, index: pd.Index | None = None) -> pd.DataFrame:
        """Return the predictions for `x`, with a named column for each class or target."""
        predictions = self.compute_predictions(x).numpy()
        return pd.DataFrame(predictions, index, self.get_prediction_names(predictions.shape[1]))


def _count_unknown_categories(
    x: Tensor, columns: Sequence[Column], codes: Tensor
) -> dict[str, int]:
    """Count each column's unknown values. Reject one without a known value: it would be ignored."""
    counts = {}
    codes_by_column = codes.split([column.category_count for column in columns])
    for column, values, known_codes in zip(columns, x.T, codes_by_column, strict=True):
        values, known_codes = values[~values.isnan()], known_codes[known_codes != UNUSED]
        if not len(known_codes) or not (count := int((~torch.isin(values, known_codes)).sum())):
            continue
        counts[column.name] = count
        if count == len(values):
            message = f"No value in column '{column.name}' is a category that the model knows."
            if len(values) >= MIN_VALUES_TO_REJECT_COLUMN:
                raise InputError(
                    f"{message} Spell the values as in the training data, or leave them empty to"
                    " predict without that column.",
                    code="no-known-category",
                )
            log.warning(f"{message} They are treated as missing.")
    return counts
