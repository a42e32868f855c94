"""The command `cancel`: remove a pending request. It works while another command runs."""

from dataclasses import replace

from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import InputError, build_unknown_name_error
from fedunlearn.core.requests import Request
from fedunlearn.core.results import Results
from fedunlearn.storage.ledger import get_timestamp
from fedunlearn.storage.request_queue import RequestQueue
from fedunlearn.storage.run_directory import RunDirectory


def run_cancel(config: Config, explicit_keys: frozenset[str]) -> Results:
    """Erase the request of `request.ticket` from the queue, and keep only its ticket and dates."""
    directory, ticket = RunDirectory.from_setting(config.dir, "cancel"), config.request.ticket
    directory.read_manifest()  # raises if there is no run
    if ticket is None or not config.request.is_empty:
        raise InputError(
            "Name the request by its ticket alone: request.ticket=TEXT.", code="ticket-required"
        )
    queue = RequestQueue(directory)
    with queue.acquire_lock():
        # A damaged file has lost its ticket, so it is listed under its file name.
        pending = queue.find_pending(ticket) or next(
            (submission for submission in queue.list_pending() if submission.ticket == ticket), None
        )
        if pending:
            queue.write(replace(pending, request=Request(), problem="", cancelled=get_timestamp()))
        elif entries := [entry for entry in directory.read_ledger() if entry.ticket == ticket]:
            raise InputError(
                f"Ticket {ticket} is in the ledger already, as number {entries[0].number}. To train"
                " on forgotten data again, use fedunlearn admit.",
                code="ticket-in-ledger",
            )
        elif ticket not in {submission.ticket for submission in queue.list_submissions()}:
            raise build_unknown_name_error(
                "ticket", ticket, (submission.ticket for submission in queue.list_pending())
            )
    headline = f"Ticket {ticket} is cancelled. Training may use its rows again."
    return Results(command="cancel", headline=headline)
