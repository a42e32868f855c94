"""Load a run's weights and history into the `UnlearningContext` that a method receives."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

from fedunlearn.commands.context import Context
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.config.stored_settings import MUTABLE_KEYS
from fedunlearn.core.errors import InputError
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.storage.model_files import read_weights
from fedunlearn.storage.run_directory import INITIAL, Manifest, RunDirectory
from fedunlearn.storage.snapshots import read_snapshot
from fedunlearn.unlearning.checks.probe import build_probe_check
from fedunlearn.unlearning.checks.server_evaluation import evaluate_on_test_data
from fedunlearn.unlearning.checks.watermarks import find_underpowered_requests
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.requests import availability


def build_unlearning_context(context: Context, federation: Federation) -> UnlearningContext:
    """Return the input of a method that processes the request of `federation`."""
    config, run, data, directory = context.config, context.run, context.data, context.run.directory
    manifest, entries = read_corrected_manifest(directory, config.train), directory.read_ledger()
    if not manifest.total_round_count:
        raise InputError(
            f"Training has not begun. Run: fedunlearn train dir={directory.path}",
            code="training-not-started",
        )
    unavailable_clients = availability.find_unavailable_clients(run, federation)
    snapshot_clients = availability.find_snapshot_clients(run, federation)
    clients_without_data = {
        *availability.find_clients_without_forget_data(run, federation),
        *availability.find_unrecorded_clients(config, federation),
    }
    weights = read_weights(directory, manifest.current_weights_file, federation.model)
    statistics = federation.compute_table_statistics(weights)
    if federation.spec.columns and unavailable_clients and not clients_without_data:
        statistics = availability.keep_unavailable_columns(federation, weights, statistics)
    records, is_adopted = federation.scope.records, manifest.external_round_count > 0
    evaluate_on_test = partial(evaluate_on_test_data, data, federation, weights)

    def read_snapshots() -> Iterator[Weights]:
        return (read_snapshot(directory, name) for name in snapshot_clients)

    return UnlearningContext(
        federation=federation.with_train(rounds=manifest.total_round_count),
        original=weights,
        weights=weights | statistics,
        initial=read_weights(directory, INITIAL, federation.model) | statistics,
        checks=config.checks,
        history=context.history,
        seed=derive_seed(config.seed, "request", len(entries)),
        training_seed=config.seed,
        forget_data_unavailable=bool(clients_without_data - set(snapshot_clients)),
        trained_elsewhere=is_adopted and not (records and records.retrained_at),
        has_supplied_initial=is_adopted and not manifest.has_generated_initial,
        has_unavailable_clients=bool(unavailable_clients),
        given_model=context.supplied.model,
        trained_loss=manifest.rounds[-1].loss if manifest.rounds else 0.0,
        mark_pool=[
            (entry.statistics_before.row_watermarks, entry.statistics_after.row_watermarks)
            for entry in find_underpowered_requests(entries)
        ],
        probe=build_probe_check(data, federation, weights),
        stored=read_snapshots if snapshot_clients else None,
        on_test_data=evaluate_on_test if data.test else None,
    )


def read_corrected_manifest(directory: RunDirectory, train: TrainConfig) -> Manifest:
    """Return the manifest, in which `train` replaces the stored settings of an adopted run."""
    manifest = directory.read_manifest()
    if manifest.external_round_count:
        stored = manifest.config["train"]
        added_rounds = train.rounds - stored["rounds"]
        manifest.external_round_count = max(1, manifest.external_round_count + added_rounds)
        stored |= {
            key: value for key, value in asdict(train).items() if f"train.{key}" not in MUTABLE_KEYS
        }
        stored["rounds"] = max(stored["rounds"], manifest.total_round_count)
    return manifest
