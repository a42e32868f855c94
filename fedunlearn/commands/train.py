"""The command `train`: federated training into a run, from the start or from a checkpoint."""

import time
from dataclasses import replace
from hashlib import sha256

from fedunlearn.commands.app_rounds import run_app_rounds
from fedunlearn.commands.coefficients import list_coefficients, update_category_names
from fedunlearn.commands.context import CommandOptions, Context, RequiredClients
from fedunlearn.commands.joining import record_joining_clients
from fedunlearn.commands.setup.preflight import prepare_federation
from fedunlearn.core.config.defaults import resolve_auto_model
from fedunlearn.core.config.fields import get_type_adapter
from fedunlearn.core.config.model_settings import NEWTON
from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.stored_settings import get_stored_settings
from fedunlearn.core.errors import format_list
from fedunlearn.core.requests import Request
from fedunlearn.core.results import ORIGINAL, ModelResult, Results, build_loss_curves
from fedunlearn.federation.server.aggregation import add_values
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.newton_training import NewtonTraining, create_training_strategy
from fedunlearn.federation.server.record_index import RecordIndex
from fedunlearn.messages import MetadataQuery
from fedunlearn.numerics.models.weights import Weights, copy_weights, drop_unchanged_weights
from fedunlearn.privacy.differential_privacy.budget_checks import (
    record_spent_epsilon,
    require_training_budget,
)
from fedunlearn.reporting.result_files import render_result_files
from fedunlearn.runtime.engines.simulation import start_engine
from fedunlearn.storage import server_state, snapshots
from fedunlearn.storage.inheritance import Inheritance
from fedunlearn.storage.model_files import read_weights, serialize_weights
from fedunlearn.storage.run_directory import (
    CHECKPOINT,
    INHERITANCE,
    INITIAL,
    MODEL,
    Manifest,
    RunDirectory,
)
from fedunlearn.unlearning.checks.server_evaluation import compute_test_metrics
from fedunlearn.unlearning.curvature_snapshots import take_snapshot
from fedunlearn.unlearning.requests.availability import find_unavailable_clients
from fedunlearn.unlearning.requests.exclusions import (
    exclude_pending_requests,
    note_reused_ids,
    require_training_samples,
)

MIN_CHECKPOINT_INTERVAL_SECONDS = 3.0
CHECKPOINT_INTERVAL_FACTOR = 20  # the interval is at least this many times the last write's time


def _count_remaining_rounds(config: Config, directory: RunDirectory) -> int:
    if config.train.optimizer == NEWTON:
        return config.train.rounds  # a whole solve, however many rounds the run has
    return config.train.rounds - (
        directory.read_manifest().total_round_count if directory.exists else 0
    )


OPTIONS = CommandOptions(
    estimate_rounds=_count_remaining_rounds,
    required_clients=RequiredClients.QUORUM,
    creates_run=True,
    trains_model=True,
    extends_training=True,
)


def run_train(context: Context) -> Results:
    """Train until the run has `train.rounds` rounds or a convex model's optimum, and report."""
    context = context.enable_history_for([context.config.method])
    directory = context.run.directory
    federation = prepare_federation(context, [context.config.method])
    has_trained = ensure_trained(context, federation)
    has_new_snapshot = context.config.train.snapshot and ensure_snapshot(directory, federation)
    if not has_trained:
        advice = "To continue, raise train.rounds."
        if federation.is_convex:
            advice = "Its model is the optimum on the clients' current rows."
        headline = f"{directory.path} is trained already, and unchanged. {advice}"
        if has_new_snapshot:
            headline = f"Stored the clients' curvature in {directory.path}."
        return Results(command="train", headline=headline)
    manifest, weights = directory.read_manifest(), read_weights(directory, MODEL, federation.model)
    result = build_training_result(manifest)
    result.metrics = compute_test_metrics(context.data, federation, weights)
    results = Results(
        command="train",
        headline=f"Trained for {manifest.total_round_count} rounds into {directory.path}.",
        score=federation.task.metric.name,
        notes=context.notes,
        models=[result],
        epsilon=manifest.epsilon,
        coefficients=list_coefficients(manifest, weights, context.run.forgotten.classes),
    )
    directory.commit(manifest, render_result_files(results))
    return results


def ensure_trained(context: Context, federation: Federation) -> bool:
    """Create the run if necessary, run its remaining rounds, and return whether there were any."""
    run, notes, directory = context.run, context.notes, context.run.directory
    config = resolve_auto_model(context.config, context.explicit_keys, federation.spec.name)
    is_solved = (
        federation.is_convex
        and directory.exists
        and directory.read_manifest().current_weights_file == MODEL
    )
    if is_solved and not context.options.extends_training:
        return False
    if directory.exists and not _count_remaining_rounds(config, directory):
        return False
    require_training_samples(notes, federation)
    require_training_budget(config, directory, federation)
    model, settings = federation.model, get_stored_settings(config)
    if not directory.exists:
        manifest = Manifest(config=settings, model=federation.spec, has_ids={}, key=run.key)
        files = {INITIAL: serialize_weights(model, copy_weights(model))}
        if run.inheritance.runs:
            inheritance = replace(run.inheritance, request=federation.forgotten)
            files[INHERITANCE] = get_type_adapter(Inheritance).dump_json(inheritance, indent=1)
        directory.commit(manifest, files)

    record_joining_clients(context, federation)
    manifest = directory.read_manifest()
    federation = federation.with_scope(records=RecordIndex.from_directory(directory))
    federation = federation.collect_metadata(Request(), MetadataQuery(count_as_trained=True))
    weights = stored_weights = read_weights(directory, manifest.current_weights_file, model)
    if manifest.current_weights_file == INITIAL or federation.is_convex:
        weights = weights | federation.compute_table_statistics()
    has_ids = manifest.has_ids | federation.clients.has_ids
    manifest = replace(manifest, config=settings, has_ids=has_ids)
    unavailable = set(find_unavailable_clients(run, federation)) - run.withdrawing_clients
    if unavailable:
        client_list = format_list(sorted(unavailable))
        notes.add(f"These clients were unavailable, so they did not train: {client_list}.")
    note_reused_ids(notes, federation)

    context.history.delete_rounds_after(manifest.total_round_count)
    start_engine(federation)
    has_same_statistics = not drop_unchanged_weights(weights, stored_weights)
    if is_solved and has_same_statistics and NewtonTraining(federation).is_optimal(weights):
        return False
    manifest = update_category_names(context, federation, manifest, weights)
    if (app := context.supplied.app) and app.can_train(federation):
        run_app_rounds(context, app, federation.reset_cost(), manifest, weights)
    else:
        _run_rounds(context, federation.reset_cost(), manifest, weights)
    if federation.privacy.has_budget:
        manifest = record_spent_epsilon(config, run, notes, federation, directory.read_manifest())
        directory.commit(manifest, {})
    return True


def _run_rounds(
    context: Context, federation: Federation, start: Manifest, start_weights: Weights
) -> None:
    """Train from the state `start`. Save checkpoints periodically, and when training stops."""
    directory, queue, notes = context.run.directory, context.run.queue, context.notes
    first_round, contributors = start.total_round_count + 1, set(start.contributors)
    # A table's statistics and a solver's class counts also depend on clients that no round uses.
    if federation.is_convex or federation.compute_table_statistics():
        contributors.update(federation.clients.training_clients)
    strategy = create_training_strategy(exclude_pending_requests(queue, notes, federation))
    strategy.server_state = server_state.read_server_state(directory)
    strategy.on_update, strategy.plaintext_rounds = (
        context.history.record_update,
        context.history.rounds,
    )

    def save_checkpoint(weights: Weights, optimizer_state: Weights, round_count: int) -> None:
        federation.transport.cost.seconds = time.perf_counter() - start_time
        manifest = replace(
            start,
            contributors=sorted(contributors | strategy.contributors),
            rounds=start.rounds + strategy.records[:round_count],
            cost=add_values(start.cost, federation.transport.cost),
        )
        content = serialize_weights(federation.model, weights)
        model_hash = sha256(content).hexdigest()
        stale_files = server_state.write_server_state(directory, model_hash, optimizer_state)
        if strategy.is_finished and round_count == len(strategy.records):
            context.receipts.commit(manifest, {MODEL: content}, remove=[CHECKPOINT, *stale_files])
        else:
            directory.commit(manifest, {CHECKPOINT: content}, remove=stale_files)

    if app := context.supplied.app:
        app.evaluate_round(start.total_round_count, start_weights)
    start_time = next_checkpoint_time = time.perf_counter()
    unsaved_state: tuple[Weights, Weights, int] | None = None
    try:
        with context.progress.stage("Training", strategy.count_rounds(first_round)) as advance:
            for weights in strategy.iterate_rounds(start_weights, first_round):
                unsaved_state = weights, strategy.server_state, len(strategy.records)
                if (write_start_time := time.perf_counter()) > next_checkpoint_time:
                    save_checkpoint(*unsaved_state)
                    unsaved_state, now = None, time.perf_counter()
                    interval = CHECKPOINT_INTERVAL_FACTOR * (now - write_start_time)
                    next_checkpoint_time = now + max(MIN_CHECKPOINT_INTERVAL_SECONDS, interval)
                advance()
                if app:
                    record = strategy.records[-1]
                    app.evaluate_round(record.number, weights, record.loss)
                if not strategy.is_finished:
                    strategy.federation = exclude_pending_requests(
                        queue, notes, strategy.federation
                    )
    finally:
        if unsaved_state:
            save_checkpoint(*unsaved_state)
    if excluded := sorted(
        {name for record in strategy.records for name in record.excluded_clients}
    ):
        notes.add(f"Some rounds left out {format_list(excluded)}. run.json says when and why.")


def ensure_snapshot(directory: RunDirectory, federation: Federation) -> bool:
    """Store the clients' curvature at the current model, and return whether any was missing."""
    clients = federation.clients.training_clients
    if snapshots.list_snapshot_clients(directory, clients) == clients:
        return False
    manifest, snapshot_id = directory.read_manifest(), snapshots.get_current_snapshot_id(directory)
    start_engine(federation)
    federation = federation.with_scope(records=RecordIndex.from_directory(directory))
    weights = read_weights(directory, MODEL, federation.model)
    take_snapshot(directory, federation, weights, snapshot_id)
    manifest.config["train"]["snapshot"] = True
    directory.commit(manifest, {}, remove=snapshots.list_stale_snapshots(directory, snapshot_id))
    return True


def build_training_result(manifest: Manifest) -> ModelResult:
    """Return the trained model's cost, and its loss curves."""
    return ModelResult(name=ORIGINAL, cost=manifest.cost, curves=build_loss_curves(manifest.rounds))
