"""The command `submit`: queue a request. It needs no client, and works during another command."""

import secrets
import shlex
import time
from contextlib import suppress
from dataclasses import replace

from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.stored_settings import merge_stored_settings, resolve_paths
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.requests import Request, require_row_numbers
from fedunlearn.core.results import Results
from fedunlearn.reporting.receipt_issuer import ReceiptIssuer
from fedunlearn.storage import ledger
from fedunlearn.storage.request_queue import RequestQueue, Submission, get_submission_file_name
from fedunlearn.storage.run_directory import FORMAT, Manifest, RunDirectory, RunLockedError
from fedunlearn.unlearning.requests.parsing import (
    REQUEST_SYNTAX,
    parse_request,
    read_request_ids,
    require_ticket_not_in_ledger,
)


def run_submit(config: Config, explicit_keys: frozenset[str]) -> Results:
    """Add the request in `config` to the queue. Submitting it again changes nothing."""
    directory, settings = RunDirectory.from_setting(config.dir, "submit"), config.request
    manifest, queue = directory.read_manifest(), RequestQueue(directory)
    config = merge_stored_settings(
        manifest.config,
        resolve_paths(config),
        explicit_keys,
        False,
        manifest.external_round_count > 0,
    )
    config.validate_consistency()
    request = _read_request(config, manifest, directory.read_forgotten())
    ticket = settings.ticket or f"{ledger.get_timestamp()[:10]}-{secrets.token_hex(4)}"
    submission = Submission(
        file=get_submission_file_name(ticket),
        ticket=ticket,
        submitted=ledger.get_timestamp(),
        order=time.time_ns(),
        request=request,
        deleted=settings.deleted,
    )
    description, directory_argument = (
        request.describe(manifest.model.labels),
        f"dir={directory.path}",
    )
    notes = _upgrade_format(directory, config) if manifest.format < FORMAT else []

    with queue.acquire_lock():
        # A commit may have erased a label since the request was parsed. None can under this lock.
        if request.classes and directory.read_manifest().model.labels != manifest.model.labels:
            parse_request(settings, Request(), directory.read_manifest().model, None)
        entries = directory.read_ledger()
        if (
            (entry := next((entry for entry in entries if entry.ticket == ticket), None))
            and request == entry.request | entry.covered
            and not request.exclusions - directory.read_forgotten()
        ):
            headline = f"Ticket {ticket} was honoured before, as request {entry.number}."
            return Results(command="submit", request=description, headline=headline)
        require_ticket_not_in_ledger(ticket, entries)
        if previous := queue.find_pending(ticket):
            if (previous.request, previous.deleted) == (request, settings.deleted):
                headline = f"Ticket {ticket} is waiting already, since {previous.submitted}."
                return Results(command="submit", request=description, headline=headline)
            if not previous.problem:
                arguments = shlex.join([directory_argument, f"request.ticket={ticket}"])
                raise InputError(
                    f"Ticket {ticket} is waiting with another request. Use a new ticket, or first"
                    f" run: fedunlearn cancel {arguments}",
                    code="ticket-pending",
                )
            submission = replace(submission, submitted=previous.submitted or submission.submitted)
        queue.write(submission)

    if {"method.name", "accept", "keep"} & explicit_keys:
        notes.append("The queue keeps neither method, accept nor keep. Give those to forget.")
    if clients_without_ids := _find_clients_without_ids(request, manifest):
        notes.append(
            f"The rows at {format_list(clients_without_ids)} have no ids. A row number means the"
            " row in the file as this run last saw it, even if the file is sorted or edited since"
            " or later."
        )
    state = "Training leaves it out from its next round on, but the model still holds it."
    if request.corrections:
        state = "Training uses the rows as they are in the files, but the model holds the old ones."
    headline = (
        f"{'Corrected' if previous else 'Queued'} ticket {ticket}: {description}. {state}"
        " To remove it, run:"
        f" fedunlearn forget {shlex.quote(directory_argument)}"
    )
    return Results(command="submit", request=description, headline=headline, notes=notes)


def _read_request(config: Config, manifest: Manifest, forgotten: Request) -> Request:
    """Parse the request, and validate it against the manifest. Its ids are copied from the file."""
    settings = config.request
    if settings.fraction or settings.subclass is not None:
        raise InputError(
            "request.fraction and request.subclass are for experiments, not submit.",
            code="experiment-only-request",
        )
    ids = read_request_ids(settings, config.data)
    # The manifest lists no clients until the first round is saved.
    known_clients = {*manifest.clients, *forgotten.clients} or None
    if not (request := parse_request(settings, ids, manifest.model, known_clients)):
        raise InputError(f"Say what to forget: {REQUEST_SYNTAX}.", code="empty-request")
    require_row_numbers(request, _find_clients_without_ids(request, manifest))
    if request.all_subject_ids and manifest.has_ids and not any(manifest.has_ids.values()):
        raise InputError(
            "No client's file has ids, so request.subject_ids can match nothing. Name rows by"
            " client and number, in request.samples.",
            code="unknown-ids",
        )
    removes_all_clients = known_clients and known_clients <= {*forgotten.clients, *request.clients}
    class_count = len({*forgotten.classes, *request.classes})
    if removes_all_clients or 0 < class_count == manifest.model.classes:
        raise InputError(
            "The request matches everything: no training row would be left.",
            code="request-matches-everything",
        )
    return request | Request()  # sorted, as in the ledger


def _find_clients_without_ids(request: Request, manifest: Manifest) -> list[str]:
    return [
        name
        for name in sorted({*request.samples, *request.corrected_samples})
        if manifest.has_ids.get(name) is False
    ]


def _upgrade_format(directory: RunDirectory, config: Config) -> list[str]:
    """Raise the format version, so that no release without a queue opens the run. Return notes."""
    # Taking the lock upgrades the format, so a command of this release that holds it has done so.
    with suppress(RunLockedError), directory.acquire_lock():
        ReceiptIssuer(directory, config.signing_key).sign_unsigned_records()
    if (format_version := directory.read_manifest().format) == FORMAT:
        return []
    return [
        f"Another command holds {directory.path} at format {format_version}. If it is of an earlier"
        " release, it may ignore this request. Use only this release from now on."
    ]
