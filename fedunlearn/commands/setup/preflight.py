"""Set up a command's federation, and validate its data, model and methods before any long work."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from fedunlearn.commands.context import Context
from fedunlearn.commands.setup import masks
from fedunlearn.commands.setup.app_model import complete_app_spec, validate_app_rounds
from fedunlearn.commands.setup.client_validation import validate_clients
from fedunlearn.commands.setup.connection import connect_clients
from fedunlearn.commands.setup.model_spec import build_model_spec
from fedunlearn.commands.setup.private_inputs import choose_sequence_inputs
from fedunlearn.commands.setup.solver import choose_default_model, validate_convex_problem
from fedunlearn.commands.setup.tokens import configure_tokens
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.requests import Request
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.frozen_weights import distribute_frozen_weights
from fedunlearn.federation.server.schema_validation import validate_server_dataset
from fedunlearn.messages import FixedInputs
from fedunlearn.numerics.models import norms
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.validation import (
    check_curvature,
    check_training,
    find_discrete_features,
    infer_output_size,
    make_example_batch,
)
from fedunlearn.numerics.models.weights import copy_weights, get_live_state, select_frozen_weights
from fedunlearn.numerics.tasks.registry import get_task_class
from fedunlearn.privacy.differential_privacy import validation
from fedunlearn.privacy.secure_aggregation.consent import require_consent
from fedunlearn.storage.model_files import read_weights
from fedunlearn.storage.run_directory import INITIAL, RunDirectory
from fedunlearn.unlearning.methods.interface import Method
from fedunlearn.unlearning.requests.inheritance import add_inherited_classes
from fedunlearn.unlearning.requests.parsing import REQUEST_SYNTAX
from fedunlearn.unlearning.requests.resolution import RequestResolver, read_configured_ids


def prepare_federation(context: Context, methods: Sequence[Method]) -> Federation:
    """Connect, collect the clients' metadata under no new request, and build the model."""
    federation = connect_federation(context, methods).collect_metadata(Request())
    return prepare_model(context, federation, methods)


def connect_federation(context: Context, methods: Sequence[Method]) -> Federation:
    """Validate `methods` against the settings, and connect to the clients."""
    for method in methods:
        method.validate()
    validation.check_settings(context.config, context.run.directory, methods)
    task_name = context.config.task["name"]
    if context.config.train.batch_size < 2 and get_task_class(task_name).compares_rows:
        raise InputError(
            f"task={task_name} compares the rows of a batch, so train.batch_size must be above 1.",
            code="batch-too-small",
        )
    for method in methods:
        if task_name not in method.tasks:
            raise InputError(
                f"method={method.name} is for task={format_list(method.tasks)}, and this is"
                f" task={task_name}. Use method=auto.",
                code="method-task-mismatch",
            )
    return choose_sequence_inputs(context, connect_clients(context))


def prepare_model(
    context: Context, federation: Federation, methods: Sequence[Method]
) -> Federation:
    """Return `federation`, which has its clients' metadata, with the model built and validated."""
    data, notes, options = context.data, context.notes, context.options
    config = choose_default_model(context, federation, methods)
    if config is not context.config:
        federation = federation.with_train(**vars(config.train))
    train, directory = config.train, context.run.directory
    is_new_run = not directory.exists
    if options.changes_model:
        stores_rounds = options.creates_run and bool(train.history)
        require_consent(train, federation, methods, stores_rounds=stores_rounds)
    validation.require_public_facts(config, directory, data, federation)
    mask_forms = masks.collect_mask_forms(federation, data.test)
    if is_new_run:
        masks.reject_lossy_masks(mask_forms, config.data.mask_255)

    # Build the model, and complete its spec from its behavior.
    spec = federation.query_context.model or build_model_spec(context, federation, config)
    if is_new_run and context.supplied.app:
        spec = complete_app_spec(context, spec)
    model, example = build_model(spec, context.supplied.model), make_example_batch(spec)
    if changed_norms := _find_changed_norms(directory, model):
        norms.unfreeze_norm_layers(model, changed_norms)
        spec = replace(
            spec, unfrozen_norm_layers=[*(spec.unfrozen_norm_layers or ()), *changed_norms]
        )
    if is_new_run:
        spec = configure_tokens(model, example.x, spec)
    spec = masks.resolve_mask_255(
        infer_output_size(model, example.x, spec),
        mask_forms,
        config.data.mask_255,
        notes,
        is_new_run=is_new_run,
        has_public_metadata=federation.privacy.has_public_metadata,
    )
    if is_new_run:
        spec = replace(spec, code_features=find_discrete_features(model, spec))

    federation = add_inherited_classes(federation, spec)

    # Validate the data against the spec.
    validate_clients(context.run, notes, federation.clients, spec)
    if data.test is not None:
        validate_server_dataset(data.test, spec, "The test data")
    if (train.shift or train.flip) and len(spec.shape) != 3:
        raise InputError(
            "train.shift and train.flip need images: (channels, height, width).",
            code="augmentation-needs-images",
        )
    fixed_inputs = None
    if not (train.shift or train.flip or config.privacy.epsilon):
        fixed_inputs = FixedInputs(command_id=secrets.token_hex(16), watermark_strength=train.marks)
    federation = federation.with_query_context(model=spec, fixed_inputs=fixed_inputs)
    federation = federation.with_model(model)

    # Validate the model against the training step, the privacy mechanism and the methods.
    validate_convex_problem(context, federation, methods, example)
    if app := context.supplied.app:
        validate_app_rounds(context, app, federation, methods)
    if _needs_training_check(context, methods):
        check_training(model, example, federation.task)
    federation.privacy.validate_model(model, example, federation.task)
    if federation.privacy.has_public_metadata:
        validation.validate_client_rows(directory, federation)
    needs_curvature = train.snapshot or any(method.needs_curvature for method in methods)
    if needs_curvature and federation.privacy.sends_curvature:
        notes.extend(check_curvature(model, example, federation.task))

    if options.imports_weights or not select_frozen_weights(model, get_live_state(model)):
        return federation
    if is_new_run:
        return distribute_frozen_weights(federation, copy_weights(model))
    weights = read_weights(directory, directory.read_manifest().current_weights_file, model)
    return distribute_frozen_weights(federation, weights)


def resolve_request(
    context: Context, federation: Federation, methods: Sequence[Method]
) -> Federation:
    """Return `federation` under the request in the settings, to compare `methods` on it."""
    config = context.config
    if config.request.is_empty:
        raise InputError(f"Say what to forget: {REQUEST_SYNTAX}.", code="empty-request")
    if config.request.corrected:
        raise InputError(
            "An experiment needs the forget rows, and the old rows of a correction are in no file."
            " Use request.corrected with forget or submit.",
            code="invalid-correction",
        )
    resolver = RequestResolver(config, context.run, context.notes)
    request = resolver.parse_settings(federation, read_configured_ids(config, context.data))
    resolver.require_quorum(federation)
    federation = resolver.collect_metadata(federation, request, deleted=config.request.deleted)
    resolver.require_matched_ids(federation, request, config.request.deleted)
    resolver.validate(federation, methods)
    return federation


def _find_changed_norms(directory: RunDirectory, model: nn.Module) -> list[str]:
    """Return the frozen norm layers that external training, or an older release, has updated."""
    if not (directory.exists and norms.find_frozen_norms(model)):
        return []
    initial = read_weights(directory, INITIAL, model)
    current = read_weights(directory, directory.read_manifest().current_weights_file, model)
    return norms.find_changed_norms(model, initial, current)


def _needs_training_check(context: Context, methods: Sequence[Method]) -> bool:
    """Return whether the command runs the built-in training step on a model for the first time."""
    supplied, options, directory = context.supplied, context.options, context.run.directory
    if supplied.grid is not None and supplied.model is not None:
        return False  # a Flower app may have a training step of its own
    if options.imports_weights or (directory.exists and directory.read_manifest().rounds):
        return False
    return options.trains_model or any(method.uses_training_mode for method in methods)
