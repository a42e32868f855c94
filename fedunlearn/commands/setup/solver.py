"""Choose a new run's default model, and validate a model that Newton's method is to solve."""

from collections.abc import Sequence

from fedunlearn.commands.context import Context
from fedunlearn.core.config.defaults import find_local_training_keys, resolve_auto_model
from fedunlearn.core.config.model_settings import NETWORK_MODEL, NEWTON, TABLE_MODEL
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.convex.head import has_linear_head
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models.batching import BatchTransform
from fedunlearn.numerics.models.norms import find_updating_norms
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.unlearning.methods.interface import Method


def choose_default_model(
    context: Context, federation: Federation, methods: Sequence[Method]
) -> Config:
    """Return the config with `model=auto` resolved: convex for tables, if `methods` allow it."""
    is_convex = (
        federation.clients.tables
        and get_task_class(context.config.task["name"]).has_convex_loss
        and all(method.solves_convex_models for method in methods)
    )
    name = TABLE_MODEL if is_convex else NETWORK_MODEL
    return resolve_auto_model(context.config, context.explicit_keys, name)


def validate_convex_problem(
    context: Context, federation: Federation, methods: Sequence[Method], example: LabeledBatch
) -> None:
    """Raise InputError if the run or one of `methods` needs a convex problem, and it is none."""
    settings = [f"method={method.name}" for method in methods if method.needs_convex_model]
    if federation.is_convex:
        settings.append(f"train.optimizer={NEWTON}")
    if not settings:
        return
    model, train = federation.model, federation.train
    has_fixed_inputs = federation.query_context.fixed_inputs and all(
        client.fixed_inputs for client in federation.clients.values()
    )
    if context.config.privacy.epsilon:
        cause = "sends sums without noise, so it cannot run under privacy.epsilon"
    elif not federation.task.has_convex_loss:
        cause = f"needs a convex loss, which task={federation.spec.task.name} does not declare"
    elif find_updating_norms(model) or not has_linear_head(
        model, BatchTransform.plain(model)(example.x)
    ):
        cause = (
            "needs model=linear, model=random_features, or a model in which only a final"
            " nn.Linear trains"
        )
    elif not has_fixed_inputs:
        cause = "needs the same inputs in each round, without augmentation or a custom step"
    elif federation.is_convex and train.history:
        cause = "has no client models to store in train.history. Use train.optimizer=sgd"
    else:
        if federation.is_convex and (unused := find_local_training_keys(context.explicit_keys)):
            context.notes.add(f"Newton's method does not use {format_list(unused)}.")
        return
    raise InputError(f"{settings[0]} {cause}.", code="not-convex")
