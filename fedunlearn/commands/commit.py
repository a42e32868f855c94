"""Commit a checked result: the model, its ledger entries and its receipts, all or nothing."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

from fedunlearn.commands.coefficients import list_coefficients, update_category_names
from fedunlearn.commands.context import Context
from fedunlearn.commands.joining import (
    describe_unused_data,
    find_joining_clients,
    format_joining_note,
)
from fedunlearn.commands.ledger_entries import build_ledger_entry, pair_scores, split_ledger_entry
from fedunlearn.commands.setup.labels import erase_forgotten_labels
from fedunlearn.commands.setup.unlearning_context import (
    read_corrected_manifest,
)
from fedunlearn.core import atomic
from fedunlearn.core.check_results import get_blocking_failures
from fedunlearn.core.errors import (
    FedUnlearnError,
    format_list,
)
from fedunlearn.core.removal import classify_removal
from fedunlearn.core.requests import merge_requests
from fedunlearn.core.results import Guarantee, ModelResult, Results
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.privacy.differential_privacy.budget_checks import (
    record_spent_epsilon,
)
from fedunlearn.privacy.secure_aggregation.consent import note_plaintext_rounds
from fedunlearn.reporting import headlines
from fedunlearn.reporting.plotting import Picture
from fedunlearn.reporting.receipt import describe_unavailable_clients
from fedunlearn.reporting.result_files import render_result_files
from fedunlearn.storage import ledger, server_state, snapshots
from fedunlearn.storage.model_files import serialize_weights
from fedunlearn.storage.request_queue import RequestQueue
from fedunlearn.storage.run_directory import (
    CANDIDATE,
    CHECKPOINT,
    INITIAL,
    MODEL,
    MODELS,
    QUEUE,
    RunDirectory,
)
from fedunlearn.unlearning.checked_result import CheckedResult
from fedunlearn.unlearning.curvature_snapshots import take_snapshot
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.requests.availability import (
    find_unavailable_clients,
    format_unavailable_clients_note,
    mark_unmeasured_checks,
)
from fedunlearn.unlearning.requests.batch import BatchItem

GENERATED_INITIAL_NOTE = (
    "The model was trained elsewhere and came without its initial weights, so a fresh"
    " initialisation replaced them."
)


def commit_request(
    context: Context,
    job: UnlearningContext,
    checked: CheckedResult,
    models: Sequence[ModelResult],
    keep: bool,
    pictures: Sequence[Picture] = (),
    items: Sequence[BatchItem] = (),
) -> Results:
    """Commit the model with a ledger entry and a receipt for each of `items`, in one step.

    Without `items`, the whole request is one item. If a blocking check has failed and `accept` is
    not set, only the report and the candidate weights are written. With `keep`, superseded files
    are not deleted.
    """
    config, run, notes, directory = (
        context.config,
        context.run,
        context.notes,
        context.run.directory,
    )
    federation, request = job.federation, job.federation.request
    result, method_result = checked.result, checked.method_result
    items = items or [BatchItem(request, config.request.ticket)]

    # Decide from the checks.
    is_exact = method_result.guarantee is Guarantee.EXACT
    unavailable = find_unavailable_clients(run, federation)
    if not is_exact:
        unqueried_clients = {*unavailable, *request.clients} - federation.clients.keys()
        result.checks = mark_unmeasured_checks(result.checks, request, unqueried_clients)
    is_refused = bool(get_blocking_failures(result.checks)) and not config.accept

    # Collect the notes and the spent privacy budget, and build the result.
    manifest = read_corrected_manifest(directory, config.train)
    for note in method_result.notes:
        notes.add(note)
    if manifest.has_generated_initial:
        notes.add(GENERATED_INITIAL_NOTE)
    note_plaintext_rounds(manifest, notes, federation)
    manifest = record_spent_epsilon(config, run, notes, federation, manifest)
    if not is_refused:
        privacy, clients = federation.privacy, federation.clients
        for note in privacy.describe_guarantee(request, clients, is_exact, manifest.epsilon):
            notes.add(note)
    description = request.describe(manifest.model.labels)
    was_trained = bool(result.checks)
    result.removal = classify_removal(
        request,
        result.checks,
        is_exact=is_exact or not was_trained,
        has_epsilon=bool(manifest.epsilon),
    )
    if is_refused:
        headline = headlines.format_refusal(description, result, directory.path / CANDIDATE)
    else:
        headline = headlines.format_commit(description, result)
    results = Results(
        command=context.command,
        request=description,
        headline=headline
        + _format_ticket_summary(run.queue, items, is_refused)
        + format_unavailable_clients_note(unavailable),
        failed=is_refused,
        removal=None if is_refused else result.removal,
        quality=None if is_refused else result.quality,
        score=federation.task.metric.name,
        notes=notes,
        models=list(models),
        epsilon=manifest.epsilon,
    )
    if is_refused:
        files = {CANDIDATE: serialize_weights(federation.model, method_result.weights)}
        files |= render_result_files(results, pictures)
        directory.commit(replace(directory.read_manifest(), epsilon=manifest.epsilon), files)
        return results

    # Serialize the weights. A retraining also replaces the losses, and may change the model spec.
    weights, files = method_result.weights, {}
    if retrained := method_result.retrained_model:
        federation, weights = retrained.federation, retrained.weights
        manifest = replace(manifest, rounds=retrained.replace_losses(manifest.rounds))
        if retrained.initial is not None:
            files[INITIAL] = serialize_weights(federation.model, retrained.initial)
    files[MODEL] = serialize_weights(federation.model, weights)

    # Build the ledger entries and the report.
    if joined := find_joining_clients(manifest, job.federation):
        notes.extend(
            [format_joining_note(joined), *describe_unused_data(federation, joined, weights)]
        )
    manifest = update_category_names(context, federation, manifest, weights)
    model_hash = sha256(files[MODEL]).hexdigest()
    entry = build_ledger_entry(config, run, federation, checked, manifest, model_hash)
    entry = replace(entry, kept=keep, notes=notes, scores=pair_scores(models, result))
    app = context.supplied.app if was_trained else None
    if app:
        unpurged = app.finish_request(federation, entry.unavailable_clients, is_exact=is_exact)
        entry = replace(entry, unpurged=unpurged)
    entries = split_ledger_entry(entry, items)
    entries[0] = replace(entries[0], joined=joined)
    results.notes = list(notes)
    if unavailable:
        results.notes.append(" ".join(describe_unavailable_clients(entries[0])))
    manifest = replace(
        manifest,
        model=federation.spec,
        # A client that joined after training has now contributed as well.
        contributors=sorted({*manifest.contributors, *federation.clients.training_clients}),
        has_ids=manifest.has_ids | federation.clients.has_ids,
    )
    results.coefficients = list_coefficients(manifest, weights, (run.forgotten | request).classes)
    files |= render_result_files(results, pictures)

    # Write the derived files that outlast the commit, and list the superseded ones.
    ledger_head = ledger.chain_entries(entries, manifest.ledger_head)[-1].hash
    snapshot_id = snapshots.compute_snapshot_id(model_hash, ledger_head)
    if keep:
        save_model_copy(directory, job, f"before-request-{entry.number}", job.original)
    if config.train.snapshot:
        retained = federation.with_scope(forgotten=federation.forgotten | request.exclusions)
        take_snapshot(directory, retained, weights, snapshot_id)
    if keep:
        superseded_files = [CHECKPOINT, *server_state.list_server_state_files(directory)]
    else:
        superseded_files = directory.list_superseded_files(snapshot_id)

    # Commit. The queue stays locked, since a pending request for a class needs its label.
    with run.queue.lock_if_present():
        _require_unchanged_tickets(run.queue, items)
        if not unavailable:
            requests = [item.request for item in items]
            requests += [submission.request for submission in run.queue.list_pending()]
            spec = erase_forgotten_labels(federation, merge_requests(requests).classes)
            manifest = replace(manifest, model=spec)
        queue_files = [f"{QUEUE}/{item.submission.file}" for item in items if item.submission]
        removed_files, labels = [*superseded_files, *queue_files], federation.spec.labels
        context.receipts.commit(manifest, files, entries, removed_files, labels=labels)
    if app:
        app.write_committed_state()
    return results


def save_model_copy(
    directory: RunDirectory, job: UnlearningContext, name: str, weights: Weights
) -> None:
    """Write `weights` among the run's derived files, which the next request deletes."""
    path = directory.derived / MODELS / f"{name}.safetensors"
    atomic.write_file(path, serialize_weights(job.federation.model, weights))


def _require_unchanged_tickets(queue: RequestQueue, items: Sequence[BatchItem]) -> None:
    """Raise an error if a ticket of `items` was submitted, cancelled or corrected meanwhile."""
    changed_tickets = []
    for item in items:
        if item.submission is None:
            queue.require_unused_ticket(item.ticket)
        elif not queue.is_unchanged(item.submission):
            changed_tickets.append(item.ticket)
    if changed_tickets:
        raise FedUnlearnError(
            f"These tickets were cancelled or corrected meanwhile: {format_list(changed_tickets)}."
            " Nothing was changed. Run the command again.",
            code="ticket-changed",
        )


def _format_ticket_summary(
    queue: RequestQueue, items: Sequence[BatchItem], is_refused: bool
) -> str:
    """Return the state of the submitted tickets, as sentences to append to the headline."""
    if not (tickets := format_list(item.ticket for item in items if item.submission)):
        return ""
    if is_refused:
        return (
            f" These tickets still wait: {tickets}. Use method=retrain, or take one at a time with"
            " request.ticket."
        )
    summary = f" Honoured: {tickets}."
    if (pending_count := len(queue.list_pending()) - len(items)) > 0:
        summary += f" Still waiting: {pending_count}."
    return summary
