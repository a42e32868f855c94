"""Exclude samples from training, and report them: pending, too few, or under a forgotten id."""

from contextlib import suppress

from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.notes import Notes
from fedunlearn.core.requests import Request
from fedunlearn.federation.server.federation import Federation
from fedunlearn.storage.request_queue import RequestQueue, merge_submissions

PENDING_REQUESTS_NOTE = (
    "Training excluded the rows of waiting requests. The model still holds what it had learnt from"
    " them, until you run forget."
)


def exclude_pending_requests(
    queue: RequestQueue, notes: Notes, federation: Federation
) -> Federation:
    """Return the federation for the next round, with the requests that are now in `queue`."""
    pending = merge_submissions(queue.list_submissions(), federation.clients.has_ids)
    if pending != federation.scope.pending:
        federation = federation.exclude_pending(pending)
        # The new counts show which clients still have enough samples. A round can run without
        # them, and without a client that has gone offline, so a failure must not stop training.
        with suppress(FedUnlearnError):
            federation = federation.collect_metadata(Request())
        require_training_samples(notes, federation)
    if pending:
        notes.add(PENDING_REQUESTS_NOTE)
    return federation


def require_training_clients(notes: Notes, federation: Federation) -> None:
    """Raise InputError if no client can train, and note those below `privacy.min_samples`."""
    clients = federation.clients
    training_clients = clients.training_clients
    small_clients = sorted(
        set(clients.select_names(lambda client: client.retained)) - set(training_clients)
    )
    min_samples = federation.query_context.privacy.min_samples
    shortfall = f"fewer retained rows or distinct ids than privacy.min_samples={min_samples}"
    if not training_clients:
        raise InputError(
            f"Every client has {shortfall}. Use fewer clients, or lower privacy.min_samples if the"
            " server may learn about single rows."
            if small_clients
            else "No training rows are left to learn from.",
            code="no-training-clients",
        )
    if len(training_clients) == 1:
        cause = "With one client left to train, the model is that client's own update"
        federation.privacy.require_consent(clients, "alone", training_clients, cause)
    if small_clients:
        notes.add(
            f"These clients have {shortfall}, so they did not train: {format_list(small_clients)}."
        )


def require_training_samples(notes: Notes, federation: Federation) -> None:
    """Run `require_training_clients`, and name pending requests as a cause if there are any."""
    try:
        require_training_clients(notes, federation)
    except InputError as error:
        if not federation.scope.pending:
            raise
        raise InputError(
            f"{error} Training excludes the rows of waiting requests: see fedunlearn status.",
            code="no-training-clients",
        ) from None


def note_reused_ids(notes: Notes, federation: Federation) -> None:
    """Note the new or changed samples that clients exclude because their ids were forgotten."""
    counts = {
        name: client.reused_id_count
        for name, client in sorted(federation.clients.items())
        if client.reused_id_count
    }
    if total := sum(counts.values()):
        noun = "rows" if total > 1 else "row"
        count_list = federation.clients.format_counts(counts)
        notes.add(
            f"Left out {total} new or changed {noun} under ids that were forgotten before"
            f" ({count_list}). To train on them, admit the ids with fedunlearn admit."
        )
