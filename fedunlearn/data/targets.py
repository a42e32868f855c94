"""Decode a data set's labels into the targets of a task, and validate them."""

from dataclasses import replace

import numpy as np

from fedunlearn.core.config.schema import ModelSpec, TargetForm
from fedunlearn.core.config.task_settings import TASKS
from fedunlearn.core.errors import QueryDeclinedError, format_list
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.sequences import NextTokenTargets, PackedInputs, RaggedArray
from fedunlearn.data.tokens import get_lengths, get_steps, require_usable_labels
from fedunlearn.numerics.models.packing import MASK, TOKENS
from fedunlearn.numerics.tasks.base import IGNORED
from fedunlearn.numerics.tasks.registry import get_task_class


def decode_targets(dataset: ClientDataset, task_name: str) -> ClientDataset:
    """Return `dataset` with its labels as classes in `y`, or as numbers in `targets`.

    Rows with `targets` all get class 0, so that class statistics reveal nothing about them.
    """
    task = get_task_class(task_name)
    if task.uses_class_labels(has_numeric_targets=dataset.targets is not None):
        if dataset.class_label_error:
            *names, last_name = (
                name for name in TASKS if not get_task_class(name).uses_class_labels(False)
            )
            raise QueryDeclinedError(
                f"{dataset.class_label_error} If they are not classes, set"
                f" task={', '.join(names)} or {last_name}.",
                code="labels-not-classes",
            )
        return dataset if dataset.targets is None else replace(dataset, targets=None)
    if task.has_token_targets:
        dataset = _decode_tokens(dataset, task_name)
    if dataset.targets is None:
        if dataset.numeric_label_error:
            raise QueryDeclinedError(dataset.numeric_label_error, code="targets-not-numeric")
        raise _build_mismatch_error(task_name)
    encoding = dataset.detected_mask_encoding if task.has_mask_targets else None
    return replace(dataset, y=np.zeros(len(dataset), np.int64), labels=None, mask_encoding=encoding)


def get_target_form(dataset: ClientDataset, task_name: str) -> TargetForm | None:
    """Validate the decoded targets, and return their form, or None if the labels are classes."""
    task, targets = get_task_class(task_name), dataset.targets
    if targets is None:
        return None
    if task.has_token_targets:
        form = _describe_token_targets(dataset)
    elif isinstance(targets, RaggedArray):
        form = task.describe_targets(targets.steps, list(targets.shape[2:]), is_sequence=True)
    else:
        form = task.describe_targets(
            np.asarray(targets), list(targets.shape[1:]), is_sequence=False
        )
    if form is None:
        raise _build_mismatch_error(task_name)
    return replace(form, mask_encoding=dataset.mask_encoding)


def require_known_tokens(dataset: ClientDataset, spec: ModelSpec) -> None:
    """Raise QueryDeclinedError if a language model cannot use these tokens or their labels."""
    x, targets = dataset.x, dataset.targets
    has_token_targets = get_task_class(spec.task.name).has_token_targets
    if not has_token_targets or not isinstance(x, PackedInputs) or targets is None:
        return
    input_size = spec.outputs if spec.task.predicts_next_token else spec.vocabulary_size
    label_size = 0 if isinstance(targets, NextTokenTargets) else spec.outputs
    for column, vocabulary_size in (x.inputs[TOKENS], input_size), (targets, label_size):
        if not vocabulary_size:
            continue
        token_ids = get_steps(column)
        if token_ids.max() >= vocabulary_size or ((token_ids < 0) & (token_ids != IGNORED)).any():
            raise QueryDeclinedError(
                f"It has token ids outside the model's vocabulary of {vocabulary_size}. Use the"
                " model's tokenizer.",
                code="token-out-of-range",
            )
    if spec.right_padding:  # a run from before the model was probed must still accept requests
        require_usable_labels(x, targets, spec.task.predicts_next_token)


def reject_unused_keys(dataset: ClientDataset) -> None:
    """Raise QueryDeclinedError if items with tokens have an array that nothing reads."""
    if dataset.unused_keys:
        raise QueryDeclinedError(
            f"Its items have the keys {format_list(dataset.unused_keys)}, which would not be used."
            " Name each in data.input beside input_ids to pass it to the model, or in data.ignore.",
            code="unused-item-keys",
        )


def _decode_tokens(dataset: ClientDataset, task_name: str) -> ClientDataset:
    """Return `dataset` with `input_ids`, which are also the targets unless each has a label."""
    x, labels = dataset.x, dataset.targets
    if isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind != "f":
        x = PackedInputs.from_inputs({TOKENS: x})
    elif isinstance(x, PackedInputs) and len(x.inputs) == 1:
        x = PackedInputs.from_inputs({TOKENS: next(iter(x.inputs.values()))})
    if not isinstance(x, PackedInputs) or TOKENS not in x.inputs:
        raise _build_mismatch_error(task_name)
    has_token_labels = labels is not None and len(labels.shape) > 1
    return replace(dataset, x=x, targets=labels if has_token_labels else NextTokenTargets(x))


def _describe_token_targets(dataset: ClientDataset) -> TargetForm | None:
    """Return the form of token targets, or None if a row's mask or labels differ in length."""
    assert isinstance(dataset.x, PackedInputs) and dataset.targets is not None
    columns = [dataset.x.inputs[MASK]]
    if not isinstance(dataset.targets, NextTokenTargets):
        columns.append(dataset.targets)
    token_counts = get_lengths(dataset.x.inputs[TOKENS])
    if not all(np.array_equal(get_lengths(column), token_counts) for column in columns):
        return None
    return TargetForm(shape=[], integers=True, sequence=True)


def _build_mismatch_error(task_name: str) -> QueryDeclinedError:
    description = get_task_class(task_name).target_description
    return QueryDeclinedError(
        f"task={task_name} needs {description}, which this data does not have.",
        code="targets-task-mismatch",
    )
