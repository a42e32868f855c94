"""Validate the subject ids and corrections of a request against what the clients have matched."""

from collections.abc import Mapping

from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.notes import Notes
from fedunlearn.core.requests import Request
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.server.federation import Federation
from fedunlearn.storage.run_state import RunState
from fedunlearn.unlearning.requests.availability import find_unsearched_clients, was_trained_on


def find_unmatched_error(
    run: RunState, federation: Federation, request: Request, *, deleted: bool
) -> FedUnlearnError | None:
    """Return the error for the ids of `request`, a part of the federation's, that nobody has.

    A subject id is accepted if a client that could not be queried may have it. `deleted` is the
    setting `request.deleted`.
    """
    if not federation.scope.unmatched:
        return None
    unmatched, clients = request & federation.scope.unmatched, federation.clients
    if corrections := unmatched.corrections:
        return _build_correction_error(corrections, federation)
    unknown_ids = (unmatched - run.forgotten).subject_ids
    may_be_deleted = bool(run.forgotten.clients or clients.select_names(lambda c: c.unrecorded))
    if not unknown_ids or find_unsearched_clients(run, federation) or (deleted and may_be_deleted):
        return None
    message = f"No client has {len(unknown_ids)} of the subject ids: {_quote_ids(unknown_ids)}."
    if without_ids := _list_clients_without_ids(federation):
        message += f" The files of these clients have no ids: {format_list(without_ids)}."
    if may_be_deleted:
        message += (
            " If only a forgotten client had them, or their rows were deleted, add"
            " request.deleted=true."
        )
    return InputError(message, code="unknown-ids")


def _build_correction_error(corrections: Request, federation: Federation) -> FedUnlearnError:
    if unavailable := sorted(corrections.corrected_samples.keys() - federation.clients.keys()):
        return FedUnlearnError(
            "The correction names rows of clients that are unavailable or forgotten:"
            f" {format_list(unavailable)}.",
            code="target-clients-unavailable",
        )
    local_ids = (name for ids in corrections.corrected_samples.values() for name in ids)
    return InputError(
        "No available client has a corrected row of these ids:"
        f" {_quote_ids([*corrections.corrected_subject_ids, *local_ids])}. First edit the row in"
        " the client's file. A correction does not apply to a forgotten row.",
        code="nothing-corrected",
    )


def drop_removed_subjects(run: RunState, federation: Federation) -> Federation:
    """Return `federation` without its subject ids, if earlier requests unlearned all their rows."""
    clients = federation.clients.values()
    if not any(client.removed_subject_rows for client in clients):
        return federation
    if was_trained_on(run, federation, include_removed=False):
        return federation
    subjects = Request(subject_ids=federation.request.subject_ids)
    return federation.with_scope(request=federation.request - subjects)


def note_unverified_subjects(run: RunState, notes: Notes, federation: Federation) -> None:
    """Note the subject ids that no client has verified, and the clients that could not look."""
    if not federation.request.subject_ids:
        return
    if unverified_ids := (federation.scope.unmatched - run.forgotten).subject_ids:
        notes.add(
            f"No available client has {len(unverified_ids)} of the subject ids, so they were"
            " recorded as typed. A mistyped id does not exclude its rows from later training."
        )
    if without_ids := _list_clients_without_ids(federation):
        notes.add(
            "These clients have no ids, so they cannot tell whether they have rows of a subject:"
            f" {format_list(without_ids)}."
        )


def describe_shared_ids(
    federation: Federation, datasets: Mapping[str, ClientDataset] | None
) -> list[str]:
    """Return a note if other clients retain ids of `request.samples`, or may.

    Only a simulation has `datasets`. A real client cannot be asked without learning the ids.
    """
    request, clients = federation.request, federation.clients
    samples = {name: ids for name, ids in request.samples.items() if clients.has_ids.get(name)}
    others = [
        name for name in sorted(clients) if clients[name].has_ids and name not in request.clients
    ]
    advice = "To forget a person at every client, use request.subject_ids."
    if not samples or len(others) < 2:
        return []
    if datasets is None:
        return [f"request.samples covers only the clients that it names. {advice}"]
    removed = request | federation.forgotten
    requested_ids = {name for ids in samples.values() for name in ids} - set(removed.subject_ids)
    shared_ids = {}
    for name in others:
        if candidates := requested_ids.difference(removed.samples.get(name, ())):
            shared_ids[name] = candidates.intersection(datasets[name].ids.tolist())
    if not (id_count := len(set[str]().union(*shared_ids.values()))):
        return []
    client_list = format_list(name for name, ids in shared_ids.items() if ids)
    location = "" if federation.privacy.masks_replies else f" ({client_list})"
    return [
        f"Other clients{location} also have {id_count} of the ids, and keep those rows. {advice}"
    ]


def _list_clients_without_ids(federation: Federation) -> list[str]:
    return sorted(federation.clients.select_names(lambda client: not client.has_ids))


def _quote_ids(ids: list[str]) -> str:
    return format_list(f"'{name}'" for name in ids)
