"""Fit a new run to the model of a Flower app, and validate the rounds that will train it."""

from collections.abc import Sequence
from dataclasses import replace

from fedunlearn.commands.context import Context
from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.validation import (
    compute_output_shape,
    find_output_activation,
    make_example_batch,
)
from fedunlearn.numerics.models.weights import get_trainable_parameters
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.runtime.app.settings import get_setting_name
from fedunlearn.runtime.app.training import AppTraining
from fedunlearn.unlearning.methods.interface import Method


def complete_app_spec(context: Context, spec: ModelSpec) -> ModelSpec:
    """Return `spec` with the app's final activation and the parameters that it exchanges."""
    if spec.columns:
        raise InputError(
            "fedunlearn scales and encodes a table, and the app's model expects another encoding."
            " Return the app's DataLoader from add_unlearning's data.",
            code="adopt-table-unsupported",
        )
    model, example = build_model(spec, context.supplied.model), make_example_batch(spec)
    compute_output_shape(model, example.x, spec)
    trainable_names = list(get_trainable_parameters(model))
    if len(trainable_names) < len(list(model.parameters())):
        spec = replace(spec, trainable_parameters=trainable_names)
    if get_task_class(spec.task.name).has_logits:
        spec = replace(spec, output_activation=find_output_activation(model, example.x))
    return spec


def validate_app_rounds(
    context: Context, app: AppTraining, federation: Federation, methods: Sequence[Method]
) -> None:
    """Raise InputError if fedunlearn's rounds must replace the app's, and would differ silently."""
    app.validate(federation, methods, context.notes)
    if not context.options.extends_training:
        return
    if app.can_train(federation):
        if federation.train.history:
            raise InputError(
                "train.history stores each client's update, which an app's own strategy does not"
                " provide. Leave it out, or choose a method that does not need it.",
                code="history-unsupported",
            )
        return
    if app.options.get("should_stop"):
        raise InputError(
            "should_stop does not apply to fedunlearn's own rounds, which this run needs.",
            code="should-stop-unsupported",
        )
    unused_keys = [key for key in app.get_train_config() if not get_setting_name(key)]
    if not (context.run.directory.exists or "train.lr" in context.explicit_keys):
        raise InputError(
            "With privacy settings the app's train handler is not called, and train_config has no"
            ' lr or learning-rate. Set the rate in settings={"train": {"lr": ...}}.',
            code="learning-rate-required",
        )
    if unused_keys:
        context.notes.add(f"These rounds took no {format_list(unused_keys)} from train_config.")
