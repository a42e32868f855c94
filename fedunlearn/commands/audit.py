"""The command `audit`: verify the run, and check the current model against every past request."""

from collections.abc import Sequence
from dataclasses import replace

from fedunlearn.commands.context import CommandOptions, Context, RequiredClients
from fedunlearn.commands.setup.preflight import connect_federation, prepare_model
from fedunlearn.core.check_results import Check, Status, get_worst_status
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.evaluation_statistics import WatermarkSums
from fedunlearn.core.notes import Notes
from fedunlearn.core.quality import classify_quality
from fedunlearn.core.removal import Removal, classify_removal
from fedunlearn.core.requests import Request, merge_requests
from fedunlearn.core.results import ModelResult, Results
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.privacy.differential_privacy.budget_checks import (
    explain_unmeasured_checks,
    record_spent_epsilon,
)
from fedunlearn.reporting import summaries
from fedunlearn.reporting.receipt_audit import audit_receipts
from fedunlearn.reporting.result_files import render_result_files
from fedunlearn.storage.ledger import LedgerEntry
from fedunlearn.storage.model_files import read_weights
from fedunlearn.storage.run_directory import INITIAL, MODEL, IntegrityError
from fedunlearn.storage.run_state import RunState
from fedunlearn.unlearning.checked_result import set_blocking_checks
from fedunlearn.unlearning.checks import evaluation, retraining
from fedunlearn.unlearning.checks.forgetting import run_forgetting_checks
from fedunlearn.unlearning.checks.probe import build_probe_check
from fedunlearn.unlearning.checks.watermarks import find_underpowered_requests
from fedunlearn.unlearning.requests.availability import (
    find_unavailable_clients,
    format_unavailable_clients_note,
    mark_unmeasured_checks,
)
from fedunlearn.unlearning.requests.exclusions import note_reused_ids

INTEGRITY_SUMMARY = "The ledger is whole, and the model is the one that the run recorded."
SUMMARY_BY_STATUS = {
    Status.PASS: "The current model passes the checks of every past request.",
    Status.INCONCLUSIVE: "No check of a past request fails, but some are inconclusive.",
    Status.FAIL: "The current model fails a check of a past request.",
}
FAILURE_ADVICE = (
    "Make the request again with method=retrain, which removes all that the ledger names."
)

OPTIONS = CommandOptions(
    estimate_rounds=lambda config, directory: 0,
    required_clients=RequiredClients.ANY,
    changes_model=False,
    reads_forgotten_clients=True,
    reports_integrity_errors=True,
)


def run_audit(context: Context) -> Results:
    """Verify the run's files and receipts, and repeat the forgetting checks of its requests."""
    config, run, notes, directory = (
        context.config,
        context.run,
        context.notes,
        context.run.directory,
    )
    manifest, entries = directory.read_manifest(), directory.read_ledger()
    if MODEL not in manifest.hashes:
        raise InputError(
            f"Training has not finished. Run: fedunlearn train dir={directory.path}",
            code="training-unfinished",
        )
    for name in (INITIAL, MODEL):  # before any client is needed
        directory.read_verified_file(name)
    expected_hash = config.audit.ledger_hash
    if expected_hash and expected_hash not in directory.read_ledger_hashes():
        raise IntegrityError(
            "The ledger has no line with audit.ledger_hash. It was rebuilt, or a backup has undone"
            " that request. Restore the latest backup, or make the request again.",
            code="ledger-hash-not-found",
        )

    # In a simulation, a withdrawn client is queried too if its data is still present.
    federation = connect_federation(context, []).with_scope(
        forgotten=replace(run.forgotten, clients=[]), pending=Request()
    )
    federation = prepare_model(context, federation.collect_metadata(Request()), [])
    weights = read_weights(directory, MODEL, federation.model)
    unavailable_note = format_unavailable_clients_note(find_unavailable_clients(run, federation))
    if not federation.privacy.has_budget:
        notes.clear()  # the notes of the setup concern training, and not the audit
    note_reused_ids(notes, federation)
    _note_missing_trained_rows(run, notes, federation)
    receipts = audit_receipts(context.receipts)
    manifest = receipts.manifest
    notes.extend(receipts.format_notes())
    if withdrawn := sorted(set(run.forgotten.clients) - federation.clients.keys()):
        notes.add(f"These clients have left, and could not be asked: {format_list(withdrawn)}.")
    if pending_count := len(run.queue.list_pending()):
        notes.add(f"Requests that wait, and that the model may still hold: {pending_count}.")
    if not entries:
        if receipts.files:
            directory.commit(manifest, receipts.files)
        summary = f"{INTEGRITY_SUMMARY} No request has been honoured yet.{unavailable_note}"
        headline = receipts.format_failure() + summary
        return Results(
            command="audit", headline=headline, notes=notes, failed=bool(receipts.edited)
        )

    labels = manifest.model.labels
    models = _check_past_requests(run, notes, federation, weights, entries, labels)
    if probe := build_probe_check(context.data, federation, None):
        models.append(ModelResult(name="probe", checks=[probe(weights)]))
    checks = [check for model in models for check in model.checks]
    blocking_checks = [check for check in checks if check.blocks]
    status = get_worst_status(blocking_checks) if blocking_checks else Status.PASS
    summary = (
        SUMMARY_BY_STATUS[status] if models else "All that was forgotten has been admitted again."
    )
    if removals := [model.removal for model in models if model.removal]:
        counts = (f"{removals.count(value)} {value}" for value in Removal if value in removals)
        summary += f" Removal: {', '.join(counts)}."
    summary += summaries.describe_class_residue(checks, {})
    manifest = record_spent_epsilon(config, run, notes, federation, manifest)
    results = Results(
        command="audit",
        request=run.forgotten.describe(labels),
        score=federation.task.metric.name,
        headline=f"{receipts.format_failure()}{INTEGRITY_SUMMARY} {summary}{unavailable_note}",
        failed=status is Status.FAIL or bool(receipts.edited),
        notes=notes,
        models=models,
        epsilon=manifest.epsilon,
    )
    directory.commit(manifest, render_result_files(results) | receipts.files)
    return results


def _check_past_requests(
    run: RunState,
    notes: Notes,
    federation: Federation,
    weights: Weights,
    entries: Sequence[LedgerEntry],
    labels: Sequence[str | None] | None,
) -> list[ModelResult]:
    """Return the forgetting checks and metrics of `weights` for each request that is in effect."""
    unavailable = find_unavailable_clients(run, federation)
    records, retrained_at = federation.scope.records, 0
    if records:  # the checks need the samples that a retraining has removed, too
        records, retrained_at = replace(records, retrained_at=0), records.retrained_at
    underpowered_entries, models = find_underpowered_requests(entries), []
    watermark_pool: list[tuple[WatermarkSums, WatermarkSums]] = []
    for entry, request in _list_effective_requests(entries):
        scoped = federation.with_scope(
            records=records, forgotten=run.forgotten - request, request=request
        )
        (by_client,) = evaluation.evaluate_models(scoped, [weights], training_classes=[])
        before, after = entry.statistics_before, evaluation.sum_statistics(by_client.values())
        is_underpowered = entry in underpowered_entries
        checks = run_forgetting_checks(
            request,
            before,
            after,
            federation.options.checks,
            list(watermark_pool) if is_underpowered else [],
            bool(federation.train.marks),
            scoped.task.metric,
        )
        if is_underpowered and after.row_watermarks.squares:
            watermark_pool.append((before.row_watermarks, after.row_watermarks))
        unqueried = sorted({*request.clients, *request.samples} - federation.clients.keys())
        is_exact = entry.method == "none" or entry.number <= retrained_at
        if is_exact:
            # An exact removal needs no evidence, so a check that does not pass decides nothing.
            for check in checks:
                if check.status is Status.FAIL:
                    notes.add(f"Request {entry.number}: {retraining.describe_finding(check)}")
            checks = [check for check in checks if check.status is Status.PASS]
        else:
            checks = set_blocking_checks(checks, entry.method)
            checks = mark_unmeasured_checks(checks, request, [*unavailable, *unqueried])
        checks = explain_unmeasured_checks(checks, federation)
        title = (
            f"requests {entry.batch[0]} to {entry.batch[-1]}"
            if entry.batch
            else f"request {entry.number}"
        )
        models.append(
            ModelResult(
                name=f"{title}: {request.describe(labels)}",
                removal=classify_removal(
                    request, checks, is_exact=is_exact, has_epsilon=bool(entry.epsilon)
                ),
                quality=classify_quality(entry.checks),
                checks=[_set_audit_note(check, unqueried) for check in checks],
                metrics=evaluation.compute_metrics(scoped, by_client),
            )
        )
    return models


def _set_audit_note(check: Check, unqueried_clients: Sequence[str]) -> Check:
    """Return `check` with the cause of a missing value, or with the remedy for a failure."""
    if unqueried_clients and check.value is None:
        note = (
            f"Not measured at {format_list(unqueried_clients)}, which could not be asked. The"
            " receipt has the last check."
        )
        return replace(check, note=note)
    return replace(check, note=FAILURE_ADVICE) if check.status is Status.FAIL else check


def _note_missing_trained_rows(run: RunState, notes: Notes, federation: Federation) -> None:
    """Report rows that remain in the model although their client has deleted or edited them."""
    clients = federation.clients
    counts = {
        name: client.missing_trained_count
        for name, client in clients.items()
        if clients.has_masked_counts or name not in run.forgotten.clients
    }
    if any(counts.values()):
        notes.add(
            "The model was trained on rows that were since deleted or edited, and that no honoured"
            f" request names: {clients.format_counts(counts)}. Deleting a row does not remove it"
            " from the model. Request these rows with forget, and edited ones with"
            " request.corrected=true. Any retraining removes them too."
        )


def _list_effective_requests(entries: Sequence[LedgerEntry]) -> list[tuple[LedgerEntry, Request]]:
    """Return the first entry of each batch, with what it removed and no later entry admitted."""
    effective, admitted = [], Request()
    for entry in reversed(entries):
        if entry.admitted:
            admitted |= entry.admitted
        elif entry.number == entry.first_of_batch:
            batch = [entries[number - 1] for number in entry.batch or [entry.number]]
            if request := merge_requests(member.request for member in batch) - admitted:
                effective.append((entry, request))
    return effective[::-1]
