"""The command `admit`: allow training on forgotten data again, and record that in the ledger."""

from dataclasses import replace
from functools import cache

from fedunlearn.commands.context import CommandOptions, Context, RequiredClients
from fedunlearn.commands.setup.connection import connect_clients
from fedunlearn.commands.setup.labels import restore_admitted_labels
from fedunlearn.core.config.stored_settings import get_immutable_settings
from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.notes import Notes
from fedunlearn.core.requests import Request
from fedunlearn.core.results import Cost, Results
from fedunlearn.federation.server.federation import Federation
from fedunlearn.storage import ledger, snapshots
from fedunlearn.storage.ledger import LedgerEntry
from fedunlearn.storage.run_directory import Manifest
from fedunlearn.storage.run_state import RunState
from fedunlearn.unlearning.requests.parsing import (
    REQUEST_SYNTAX,
    parse_request,
    read_request_ids,
    require_ticket_not_in_ledger,
)

OPTIONS = CommandOptions(
    estimate_rounds=lambda config, directory: 0,
    required_clients=RequiredClients.ANY,
    changes_model=False,
)


def run_admit(context: Context) -> Results:
    """Record the admission. Clients are queried only for row numbers and for erased labels."""
    config, run, notes, directory = (
        context.config,
        context.run,
        context.notes,
        context.run.directory,
    )
    manifest, entries = directory.read_manifest(), directory.read_ledger()
    settings, forgotten = config.request, run.forgotten
    run.queue.require_unused_ticket(settings.ticket)
    known_clients = {*manifest.clients, *forgotten.clients}
    request = parse_request(
        settings, read_request_ids(settings, config.data), manifest.model, known_clients
    )
    samples = request.samples
    if not request.exclusions or settings.fraction or settings.subclass is not None:
        raise InputError(f"Say what to admit: {REQUEST_SYNTAX}.", code="empty-request")

    # The clients in this request are returning, so they are neither forgotten nor withdrawing.
    still_forgotten = forgotten - Request(clients=request.clients)
    readmitted_run = replace(run, forgotten=still_forgotten, requested_clients=frozenset())
    get_federation = cache(lambda: connect_clients(replace(context, run=readmitted_run)))
    row_numbers = {
        name: ids for name, ids in samples.items() if manifest.has_ids.get(name) is False
    }
    if row_numbers:
        request = replace(
            request, samples=samples | _look_up_digests(get_federation(), row_numbers)
        )
    ever_forgotten = ledger.collect_forgotten(
        (entry for entry in entries if not entry.admitted), run.inheritance.request
    )
    if never_forgotten := request - ever_forgotten:
        raise InputError(
            f"No request has forgotten {never_forgotten.describe(manifest.model.labels)} of those"
            " named. Name them as the request did. Nothing was changed.",
            code="never-forgotten",
        )
    if not (admitted := request & forgotten):
        return Results(command="admit", headline="All of this was admitted before.")
    require_ticket_not_in_ledger(settings.ticket, entries)

    _note_remaining_exclusions(run, notes, admitted)
    if None in (manifest.model.labels or ()) and admitted.names_rows:
        federation = get_federation().with_scope(forgotten=forgotten - admitted, pending=Request())
        manifest = replace(manifest, model=restore_admitted_labels(federation, admitted))
    manifest = replace(manifest, epsilon=_restore_reported_epsilon(manifest, entries, admitted))
    entry = build_admission_entry(manifest, len(entries) + 1, admitted, settings.ticket, notes)
    commit_admission(context, manifest, entry)

    description = admitted.describe(manifest.model.labels)
    headline = (
        f"Admitted {description} again, as number {entry.number} in the ledger. The model is"
        " unchanged. Later training uses all such rows in the clients' files, old and new."
    )
    return Results(command="admit", request=description, headline=headline, notes=notes)


def commit_admission(context: Context, manifest: Manifest, entry: LedgerEntry) -> None:
    """Commit `manifest` and `entry`, which leaves the model unchanged."""
    directory, queue = context.run.directory, context.run.queue
    snapshot_directory = directory.derived / snapshots.get_current_snapshot_id(directory)
    with queue.lock_if_present():
        queue.require_unused_ticket(entry.ticket)
        context.receipts.commit(manifest, {}, [entry])
    if snapshot_directory.exists():  # its id depends on the ledger, but the model is unchanged
        snapshot_directory.rename(directory.derived / snapshots.get_current_snapshot_id(directory))


def _look_up_digests(
    federation: Federation, row_numbers: dict[str, list[str]]
) -> dict[str, list[str]]:
    """Return the digests by which the ledger identifies the rows with `row_numbers`, by client."""
    replies = federation.look_up_ids(row_numbers)
    if missing := sorted(row_numbers.keys() - replies.keys()):
        raise FedUnlearnError(
            "Only their clients can resolve row numbers, and these are unavailable or forgotten:"
            f" {format_list(missing)}. Nothing was changed.",
            code="row-numbers-need-client",
        )
    return {name: reply.ids for name, reply in replies.items()}


def _restore_reported_epsilon(
    manifest: Manifest, entries: list[LedgerEntry], admitted: Request
) -> dict[str, float]:
    """Return the spent epsilon by client, with returning clients at their last reported value.

    A client that withdrew while unavailable was recorded as having spent its whole budget.
    """
    spent_epsilon = dict(manifest.epsilon)
    for name in set(admitted.clients) & spent_epsilon.keys():
        if any(
            name in entry.request.clients and name in entry.unavailable_clients for entry in entries
        ):
            spent_epsilon[name] = max(
                (entry.epsilon.get(name, 0) for entry in entries if name in entry.participants),
                default=0,
            )
    return spent_epsilon


def _note_remaining_exclusions(run: RunState, notes: Notes, admitted: Request) -> None:
    """Note the parts of `admitted` that other requests still exclude from training."""
    forgotten, labels = run.forgotten - admitted, run.directory.read_manifest().model.labels
    overlap = Request(
        clients=[name for name in forgotten.clients if name in admitted.samples],
        samples={name: ids for name, ids in forgotten.samples.items() if name in admitted.clients},
    )
    admitted_ids = {
        *admitted.subject_ids,
        *(name for ids in admitted.samples.values() for name in ids),
    }
    overlap |= forgotten & Request(
        samples=dict.fromkeys(forgotten.samples, admitted.subject_ids),
        subject_ids=sorted(admitted_ids),
    )
    if overlap:
        notes.add(f"Other requests still keep out {overlap.describe(labels)}.")
    if pending := admitted & run.pending:
        notes.add(f"A waiting request still keeps out {pending.describe(labels)}.")


def build_admission_entry(
    manifest: Manifest, number: int, admitted: Request, ticket: str | None, notes: list[str]
) -> LedgerEntry:
    """Return the ledger entry `number`, which allows training on `admitted`."""
    model_hash = manifest.hashes[manifest.current_weights_file]
    return LedgerEntry(
        number=number,
        time=ledger.get_timestamp(),
        request=Request(),
        admitted=admitted,
        ticket=ticket,
        method="none",
        settings={},
        details={},
        participants=[],
        model_before=model_hash,
        model_after=model_hash,
        checks=[],
        statistics_before=EvaluationStatistics(),
        statistics_after=EvaluationStatistics(),
        accepted=False,
        kept=False,
        notes=notes,
        cost=Cost(),
        rounds=manifest.total_round_count,
        split=get_immutable_settings(manifest.config, ("seed", "data", "partition")),
    )
