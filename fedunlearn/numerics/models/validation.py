"""Run a model on synthetic rows, so that its faults are reported before any client trains."""

import warnings
from typing import Any, get_args

import torch
from torch import Tensor, nn

from fedunlearn.core.config.schema import Activation, ModelSpec
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.numerics.curvature.diagonal import compute_hessian_diagonal
from fedunlearn.numerics.generators import create_generator, use_global_seed
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models import encoding, packing
from fedunlearn.numerics.models.batching import (
    BatchTransform,
    compute_outputs,
    use_eval_mode_with_grad,
)
from fedunlearn.numerics.models.packing import get_spec_fields
from fedunlearn.numerics.models.weights import copy_model, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.registry import get_task_class

GRADIENT_PROBE_ROW_COUNT = 16


def make_example_batch(spec: ModelSpec) -> LabeledBatch:
    """Return two synthetic rows in the form of `spec`, since the server has no real ones."""
    generator, form, y = create_generator(0, "example"), spec.targets, torch.arange(2)
    if spec.fields:
        x = packing.make_dummy_inputs(get_spec_fields(spec), spec.shape[0], generator)
    else:
        x = torch.rand(2, *spec.shape, generator=generator)
        x = x.round().long() if spec.integer_inputs else x
    if form is None:
        return LabeledBatch(x, y)
    target_shape = [spec.shape[0], *form.shape] if form.sequence else form.shape
    targets = torch.rand(2, *target_shape, generator=generator).round()
    return LabeledBatch(x, y, targets.long() if form.integers else targets)


def compute_output_shape(model: nn.Module, example: Tensor, spec: ModelSpec) -> torch.Size:
    """Call the model on `example`, and raise InputError if it fails or returns no tensor."""
    try:
        return compute_outputs(model, BatchTransform.plain(model), example).shape
    except Exception as error:  # the user's model may raise anything
        if spec.fields:
            inputs = f"the inputs {format_list(field.name for field in spec.fields)}"
        elif spec.columns:
            inputs = f"a batch of shape {(2, encoding.get_encoded_width(spec.columns))}"
        else:
            inputs = f"a batch of shape {tuple(example.shape)}"
        raise InputError(
            f"The model must turn {inputs} into one tensor of logits, or an object with .logits,"
            f" but gave {type(error).__name__}: {error}",
            code="model-forward-failed",
        ) from error


def infer_output_size(model: nn.Module, example: Tensor, spec: ModelSpec) -> ModelSpec:
    """Validate the model's output shape for the task, and return `spec` with its output size."""
    task, shape = get_task_class(spec.task.name), tuple(compute_output_shape(model, example, spec))
    if shape[0] == len(example):
        required_outputs = task.find_output_mismatch(shape[1:], spec)
    else:
        required_outputs = "an output for each row"
    if required_outputs:
        raise InputError(
            f"For {len(example)} rows the model gave outputs of shape {shape}."
            f" task={spec.task.name} needs {required_outputs}.",
            code="output-shape-mismatch",
        )
    if not get_trainable_parameters(model):
        raise InputError("The model has no trainable parameter.", code="no-trainable-parameters")
    return task.record_output_shape(shape[1:], spec)


def check_training(model: nn.Module, example: LabeledBatch, task: Task) -> None:
    """Raise InputError if one backward pass fails on a copy of `model`.

    This runs on the server, because a client hides its error messages, which may contain samples.
    """
    transform = BatchTransform.plain(model)
    try:
        with use_global_seed(0, transform.device), torch.enable_grad():
            expected_shape = compute_outputs(model, transform, example.x).shape
            outputs = copy_model(model).train()(transform(example.x))
            has_expected_shape = isinstance(outputs, Tensor) and outputs.shape == expected_shape
            if has_expected_shape:
                task.compute_losses(outputs, example.truth).sum().backward()
    except InputError:
        raise
    except Exception as error:  # the user's model may raise anything
        raise InputError(
            f"The model cannot be trained: one step gave {type(error).__name__}: {error}",
            code="training-step-failed",
        ) from error
    if not has_expected_shape:
        actual = (
            tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        )
        raise InputError(
            f"In training mode the model returns {actual}, and in eval mode a tensor of shape"
            f" {tuple(expected_shape)}. Switch off auxiliary outputs.",
            code="auxiliary-outputs",
        )
    if task.has_logits and _find_final_activation(outputs) == "sigmoid":
        raise InputError(
            "The model ends in a sigmoid. Remove it: the loss needs the logits.",
            code="final-sigmoid",
        )


def find_output_activation(model: nn.Module, example: Tensor) -> Activation | None:
    """Return the function with which `model` turns its logits into probabilities, or None."""
    with use_eval_mode_with_grad(model):
        return _find_final_activation(model(BatchTransform.plain(model)(example)))


def _find_final_activation(outputs: Tensor) -> Activation | None:
    node: Any = outputs.grad_fn
    while node and node.name().startswith(("View", "Reshape", "Squeeze", "ConstantPad")):
        node = node.next_functions[0][0]
    name = node.name().lower() if node else ""
    return next((choice for choice in get_args(Activation) if name.startswith(choice)), None)


def check_curvature(model: nn.Module, example: LabeledBatch, task: Task) -> list[str]:
    """Raise InputError if the curvature cannot be computed. Return notes on unused parameters."""
    advice = "Change the model, or choose a method that needs no curvature, such as method=retrain."
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "The logits do not depend")
            compute_hessian_diagonal(model, [(example.x, example.truth)], "probe", task=task)
    except InputError as error:
        raise InputError(f"{error} {advice}", code="curvature-unsupported") from error
    except RuntimeError as error:
        raise InputError(
            f"Cannot compute this model's curvature: {error}\n{advice}",
            code="curvature-unsupported",
        ) from error
    messages = (str(warning.message) for warning in caught)
    return [f"{text} They are never reset." for text in messages if text.startswith("The logits")]


def find_discrete_features(model: nn.Module, spec: ModelSpec) -> list[int]:
    """Return the flat indices of the input features through which no gradient flows."""
    if spec.columns or spec.fields or spec.integer_inputs or len(spec.shape) == 3:
        return []
    generator, dtype = create_generator(0, "codes"), next(model.parameters()).dtype
    x = torch.rand(GRADIENT_PROBE_ROW_COUNT, *spec.shape, generator=generator)
    x = x.to(dtype).requires_grad_()
    with use_eval_mode_with_grad(model):
        outputs = model(x.clone())
        projection = (outputs * torch.randn(outputs.shape, generator=generator)).sum()
        (gradients,) = torch.autograd.grad(projection, x, allow_unused=True)
    if gradients is None:
        return list(range(x[0].numel()))
    has_no_gradient = ~gradients.flatten(1).any(0)
    if has_no_gradient.all():  # a layer may be initialized to zero
        return []
    return has_no_gradient.nonzero()[:, 0].tolist()
