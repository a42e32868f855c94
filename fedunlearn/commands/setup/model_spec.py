"""Derive a new run's `ModelSpec` from the settings and the clients' metadata."""

import importlib.util
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from fedunlearn.commands.context import Context
from fedunlearn.commands.setup.client_validation import validate_client_names
from fedunlearn.commands.setup.labels import merge_class_labels
from fedunlearn.core.config.model_settings import BUILT_IN_MODELS
from fedunlearn.core.config.schema import (
    Column,
    Config,
    DataConfig,
    InputField,
    ModelSpec,
    TargetForm,
)
from fedunlearn.core.errors import InputError, build_unknown_name_error, format_list
from fedunlearn.core.names import normalize_name
from fedunlearn.core.notes import Notes
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server import table_statistics
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.participants import Participants
from fedunlearn.numerics.models.encoding import get_encoded_width
from fedunlearn.numerics.tasks.registry import get_task_class


def build_model_spec(context: Context, federation: Federation, config: Config) -> ModelSpec:
    """Return the spec of the model in `config` for the inputs and targets of the clients."""
    clients, task = federation.clients, federation.query_context.task
    validate_client_names(context.run, context.notes, clients)
    arguments = dict(config.model)
    name, import_path = arguments.pop("name"), arguments.pop("_target_", None)

    input_forms = Counter(
        (tuple(client.shape), client.integer_inputs) for client in clients.values()
    )
    (shape, integer_inputs), _ = input_forms.most_common(1)[0]
    columns = None
    if clients.tables:
        columns = _merge_columns(config.data, context.notes, clients)
        shape = (len(columns),)
    elif any(client.resizable for client in clients.values()):
        channel_count = max(client.shape[0] for client in clients.values())
        shape = tuple(config.data.image_shape or (channel_count, *shape[1:]))
    fields, task_class = _merge_input_fields(clients), get_task_class(task.name)
    if fields and name in BUILT_IN_MODELS:
        raise InputError(
            f"model={name} takes rows of one fixed shape, and these have several inputs or differ"
            " in length. Give a model of your own.",
            code="model-needs-fixed-shape",
        )
    if name in BUILT_IN_MODELS and not task_class.supports_model(name):
        raise InputError(
            f"model={name} does not fit task={task.name}. model=unet is the one for masks.",
            code="model-task-mismatch",
        )

    if (targets := _merge_target_forms(clients)) is None:
        labels, class_count = merge_class_labels(config.data, clients, context.data.test)
        class_count, output_count = max(2, class_count), 0
    else:
        task_class.require_learnable_targets(targets)
        output_count = task_class.count_outputs(targets, shape)
        labels, class_count = None, task_class.count_classes(targets)
    # A user's model for arrays, or an adopted one, predicts in the targets' units by itself.
    has_output_scaling = (
        bool(columns or name in BUILT_IN_MODELS) and not context.options.imports_weights
    )
    if fields:
        shape = (max(client.shape[0] for client in clients.values()),)
    return ModelSpec(
        name=name,
        target=import_path,
        arguments=arguments,
        search_path=_find_search_path(import_path) or _find_search_path(task.target),
        shape=list(shape),
        integer_inputs=integer_inputs,
        classes=class_count,
        seed=derive_seed(config.seed, "initial weights"),
        labels=None if labels is None else [*labels],
        columns=columns,
        task=task,
        fields=fields,
        targets=targets,
        outputs=output_count,
        scaled_targets=task_class.scales_targets and has_output_scaling,
    )


def _merge_columns(config: DataConfig, notes: Notes, clients: Participants) -> list[Column]:
    """Return the columns of the clients' tables, and note those that the model cannot use."""
    columns = table_statistics.merge_column_schemas(clients.tables)
    index_columns = format_list(sorted(table_statistics.find_row_number_columns(clients.tables)))
    names = [*(column.name for column in columns), *map(normalize_name, config.labels)]
    for category in config.categories:
        if normalize_name(category) not in names:
            raise build_unknown_name_error("column in data.categories:", category, names)
    if not columns:
        raise InputError(
            f"The tables hold only row numbers to learn from: {index_columns}.",
            code="only-row-number-columns",
        )
    if index_columns:
        notes.add(f"These columns count the rows, so they are not used: {index_columns}.")
    if unused := [column.name for column in columns if not get_encoded_width([column])]:
        cause = "No client has enough rows with a number, or with one category, in"
        if len(unused) == len(columns):
            raise InputError(
                f"{cause} any column. See privacy.min_samples.", code="no-usable-column"
            )
        notes.add(f"{cause} these columns, so they are not used: {format_list(unused)}.")
    return columns


def _merge_input_fields(clients: Participants) -> list[InputField]:
    """Return the input fields. A field is a sequence if its length varies at any client."""
    fields: dict[str, InputField] = {}
    for client in clients.values():
        for field in client.fields:
            if field.sequence or field.name not in fields:
                fields[field.name] = field
    return list(fields.values())


def _merge_target_forms(clients: Participants) -> TargetForm | None:
    """Return the most common target form, preferring sequences. Class labels have no form."""
    forms = [client.targets for client in clients.values() if client.targets]
    if not forms:
        return None
    common_form = max(forms, key=lambda form: (form.sequence, forms.count(form)))
    return replace(common_form, classes=max(form.classes for form in forms))


def _find_search_path(import_path: str | None) -> str | None:
    """Return the working directory, if it contains the module and the module is not installed."""
    directory = Path.cwd()
    package = (import_path or "").replace(":", ".").partition(".")[0]
    if not package.isidentifier():
        return None
    if not ((directory / package).is_dir() or (directory / f"{package}.py").exists()):
        return None
    is_local = str(directory) in sys.path or importlib.util.find_spec(package) is None
    return str(directory) if is_local else None
