"""The rounds of `train` that a Flower app's own strategy and handlers run."""

import time
from dataclasses import replace
from hashlib import sha256

from fedunlearn.commands.context import Context
from fedunlearn.core.errors import format_list
from fedunlearn.federation.server.aggregation import add_values
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.runtime.app.grid import AppGrid, list_app_clients
from fedunlearn.runtime.app.settings import select_train_settings
from fedunlearn.runtime.app.training import AppTraining, TrainingProgress, query_state
from fedunlearn.storage.model_files import serialize_weights
from fedunlearn.storage.run_directory import CHECKPOINT, MODEL, Manifest
from fedunlearn.unlearning.requests.exclusions import exclude_pending_requests

MIN_CHECKPOINT_INTERVAL_SECONDS = 10.0
CHECKPOINT_INTERVAL_FACTOR = 200  # the interval is at least this many times the last write's time


def run_app_rounds(
    context: Context, app: AppTraining, federation: Federation, start: Manifest, weights: Weights
) -> None:
    """Train from the state `start`. Commit the model periodically, and however training ends."""
    run, notes = context.run, context.notes
    if returned_clients := federation.transport.nodes.keys() & set(run.forgotten.clients):
        query_state(federation, returned_clients, False)  # they may have missed their request
    grid = AppGrid(federation, is_retraining=False)
    progress, unplanned_clients = TrainingProgress(grid), set[str]()
    # A retraining adds only the clients above the minimum sample count to the contributors.
    small_clients = set(list_app_clients(federation)) - set(federation.clients.training_clients)
    observed_settings: dict[str, object] = {}
    start_time = time.perf_counter()
    next_commit_time = start_time + MIN_CHECKPOINT_INTERVAL_SECONDS

    def exclude_pending() -> None:
        grid.set_federation(exclude_pending_requests(run.queue, notes, grid.federation))

    def collect_reports() -> None:
        reports = grid.reports
        unplanned_clients.update(name for name in reports if not reports[name].uses_planned_rows)
        if reports and not observed_settings:
            observed_settings.update(select_train_settings(reports[min(reports)].settings))

    def commit_model(*, is_final: bool) -> str:
        assert app.record is not None
        collect_reports()
        federation.transport.cost.seconds = time.perf_counter() - start_time
        train = start.config["train"] | {
            key: value
            for key, value in observed_settings.items()
            if f"train.{key}" not in context.explicit_keys
        }
        train["rounds"] = start.total_round_count + len(progress.rounds)
        unsampled = set(app.record.unplanned_clients) - grid.reports.keys()
        manifest = replace(
            start,
            config=start.config | {"train": train},
            contributors=sorted({*start.contributors, *grid.reports, *small_clients}),
            rounds=start.rounds + progress.rounds,
            cost=add_values(start.cost, federation.transport.cost),
            app=replace(app.record, unplanned_clients=sorted(unplanned_clients | unsampled)),
        )
        content = serialize_weights(federation.model, app.convert_to_weights(progress, weights))
        stale_files = app.write_state(model_hash := sha256(content).hexdigest())
        if is_final:
            context.receipts.commit(manifest, {MODEL: content}, remove=[CHECKPOINT, *stale_files])
        else:
            run.directory.commit(manifest, {CHECKPOINT: content}, remove=stale_files)
        return model_hash

    def commit_if_due() -> None:
        nonlocal next_commit_time
        collect_reports()
        commit_time = time.perf_counter()
        is_last = start.total_round_count + len(progress.rounds) >= federation.train.rounds
        if progress.arrays and commit_time > next_commit_time and not is_last:
            commit_model(is_final=False)
            interval = CHECKPOINT_INTERVAL_FACTOR * (time.perf_counter() - commit_time)
            next_commit_time = commit_time + max(MIN_CHECKPOINT_INTERVAL_SECONDS, interval)

    try:
        app.run_rounds(
            progress,
            weights,
            start.total_round_count,
            before_round=exclude_pending,
            after_round=commit_if_due,
        )
    finally:
        if progress.arrays:
            app.state.model_hash = commit_model(is_final=True)
    if unplanned_clients:
        notes.add(
            f"The train handlers of {format_list(sorted(unplanned_clients))} do not read the rows"
            " of add_unlearning's data through a DataLoader, so those rows have no watermarks."
        )
