"""The command `adopt`: create a run from a model that was trained elsewhere."""

from pathlib import Path

import torch
from torch import nn

from fedunlearn.commands.context import CommandOptions, Context, RequiredClients
from fedunlearn.commands.setup.preflight import prepare_federation
from fedunlearn.commands.train import ensure_snapshot
from fedunlearn.core.config.stored_settings import get_stored_settings
from fedunlearn.core.errors import InputError
from fedunlearn.core.requests import Request
from fedunlearn.core.results import ORIGINAL, ModelResult, Results
from fedunlearn.federation.server.frozen_weights import distribute_frozen_weights
from fedunlearn.federation.server.record_index import RecordIndex
from fedunlearn.messages import MetadataQuery
from fedunlearn.numerics.models import norms
from fedunlearn.numerics.models.building import reinitialize_parameters
from fedunlearn.numerics.models.weights import (
    Weights,
    copy_weights,
    get_trainable_parameters,
    load_weights,
)
from fedunlearn.reporting.result_files import render_result_files
from fedunlearn.storage.checkpoints import match_state_dict, read_checkpoint
from fedunlearn.storage.model_files import serialize_weights
from fedunlearn.storage.run_directory import INITIAL, MODEL, Manifest
from fedunlearn.unlearning.checks.adoption import require_model_fits_data
from fedunlearn.unlearning.checks.server_evaluation import compute_test_metrics
from fedunlearn.unlearning.requests.exclusions import require_training_clients

OPTIONS = CommandOptions(
    estimate_rounds=lambda config, _: 0.1 * config.train.rounds,
    required_clients=RequiredClients.ALL,
    creates_run=True,
    imports_weights=True,
)


def run_adopt(context: Context) -> Results:
    """Validate the trained weights against the clients' data, and store them as a new run."""
    config, directory, supplied = context.config, context.run.directory, context.supplied
    if directory.exists:
        raise InputError(
            f"{directory.path} holds a run already. Use another dir.", code="run-exists"
        )
    if supplied.weights is None and not config.weights:
        raise InputError(
            "Name the trained model: weights=FILE, such as a .safetensors or .pt file.",
            code="weights-required",
        )
    if config.inherit_requests:
        raise InputError(
            "inherit_requests cannot keep data out of a model that was trained elsewhere. Adopt the"
            " model, and then make those requests with forget.",
            code="inherit-needs-new-run",
        )
    if config.privacy.epsilon is not None:
        raise InputError(
            "privacy.epsilon cannot cover a model that was trained elsewhere.",
            code="dp-adopt-unsupported",
        )
    trained_state = supplied.weights or read_checkpoint(Path(config.weights or "").expanduser())
    initial_state = (
        read_checkpoint(Path(config.initial).expanduser()) if config.initial else supplied.initial
    )
    if "data.holdout" not in context.explicit_keys:
        context = context.replace_settings("data", holdout=0)  # the model was trained on all rows

    federation = prepare_federation(context, [config.method])
    require_training_clients(context.notes, federation)
    if federation.clients.tables:
        raise InputError(
            "fedunlearn scales and encodes a table, and a model from elsewhere expects another"
            " encoding. Give its inputs as arrays, in .npz files or from data.function.",
            code="adopt-table-unsupported",
        )
    model, built_weights = federation.model, copy_weights(federation.model)
    weights = match_state_dict(model, trained_state, "weights")
    if initial_state is None:
        initial = _generate_initial_weights(
            model, built_weights, weights, federation.spec.seed, supplied.model is not None
        )
    else:
        initial = match_state_dict(model, initial_state, "initial")
    weights = norms.restore_frozen_tensors(model, weights, initial)
    if _have_equal_parameters(model, initial, weights):
        raise InputError(
            "The initial weights are the trained ones, so a reset would do nothing.",
            code="initial-equals-trained",
        )
    federation = distribute_frozen_weights(federation, weights)
    if not config.accept:
        require_model_fits_data(federation, weights)
    if not federation.clients.can_score:
        context.notes.add(
            "No client has held-out rows, so the checks of a request will be inconclusive. Mark"
            " rows that the model never saw as holdout. data.test can still detect model collapse."
        )

    manifest = Manifest(
        config=get_stored_settings(context.config),
        model=federation.spec,
        has_ids=federation.clients.has_ids,
        contributors=sorted(federation.clients),
        external_round_count=config.train.rounds,
        has_generated_initial=initial_state is None,
    )
    metrics = compute_test_metrics(context.data, federation, weights)
    client_count = len(federation.clients)
    results = Results(
        command="adopt",
        headline=f"Adopted the model into {directory.path}, with {client_count} clients.",
        score=federation.task.metric.name,
        notes=context.notes,
        models=[ModelResult(name=ORIGINAL, metrics=metrics)],
    )
    files = {INITIAL: serialize_weights(model, initial), MODEL: serialize_weights(model, weights)}
    federation = federation.with_scope(records=RecordIndex(manifest.key, frozenset(), 0, 0))
    federation = federation.collect_metadata(Request(), MetadataQuery(count_as_trained=True))
    context.receipts.commit(manifest, files | render_result_files(results))
    if config.train.snapshot:
        ensure_snapshot(directory, federation)
    return results


def _generate_initial_weights(
    model: nn.Module, built: Weights, trained: Weights, seed: int, is_supplied_model: bool
) -> Weights:
    """Return the `built` weights, which may be pretrained, unless they may depend on the data."""
    frozen = {
        name: trained[name]
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad
    }
    is_built_trained = _have_equal_parameters(model, built, trained)
    # If training started from `built`, its frozen statistics also predate the clients' data.
    started_from_built = not is_built_trained and all(
        norms.is_close(built[name], tensor) for name, tensor in frozen.items()
    )
    load_weights(model, built | frozen)
    if not started_from_built:
        for name, norm in norms.find_frozen_norms(model).items():
            if norm.training:  # its statistics may have tracked the clients' data
                norm.reset_running_stats()
            else:
                for key, tensor in norm.named_buffers(name):
                    tensor.copy_(trained[key])
    if is_supplied_model or is_built_trained:
        reinitialize_parameters(model, seed)
    return copy_weights(model)


def _have_equal_parameters(model: nn.Module, first: Weights, second: Weights) -> bool:
    return all(torch.equal(first[name], second[name]) for name in get_trainable_parameters(model))
