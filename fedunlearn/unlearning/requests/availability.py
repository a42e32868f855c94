"""Find the clients and the forget data that a command cannot access, and account for them."""

from collections.abc import Collection
from dataclasses import replace

import torch

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import format_list
from fedunlearn.core.requests import Request
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.encoding import CODES, DISABLED_SCALE, MEAN, SCALE, UNUSED
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.storage import snapshots
from fedunlearn.storage.run_state import RunState

FORGETTING_CHECKS = ("class", "marks", "membership")


def find_unavailable_clients(run: RunState, federation: Federation) -> list[str]:
    """Return the contributors that are not connected, and neither forgotten nor in the request."""
    withdrawn_clients = {*run.forgotten.clients, *federation.request.clients}
    return sorted(set(run.contributors) - federation.transport.nodes.keys() - withdrawn_clients)


def find_unsearched_clients(run: RunState, federation: Federation) -> list[str]:
    """Return the contributors that were not queried, and may have rows of a requested subject."""
    if not federation.request.subject_ids:
        return []
    unqueried = set(run.contributors) - federation.clients.keys() - set(run.forgotten.clients)
    has_ids = run.has_ids_by_client if unqueried else {}
    return sorted(name for name in unqueried if has_ids.get(name, True))


def find_nonparticipating_targets(federation: Federation) -> list[str]:
    """Return the clients in the request that are unavailable or below `privacy.min_samples`."""
    clients = federation.clients
    affected = {*federation.request.clients, *clients.select_names(lambda client: client.forget)}
    return sorted(affected - set(clients.target_clients))


def find_clients_without_forget_data(run: RunState, federation: Federation) -> list[str]:
    """Return the clients whose forget data is deleted, edited, unavailable or too small to use."""
    clients = federation.clients
    inaccessible = {
        *find_nonparticipating_targets(federation),
        *clients.select_names(lambda client: client.forget_rows_missing),
        *find_unsearched_clients(run, federation),
    }
    if not clients.target_clients and was_trained_on(run, federation):
        unrecorded = clients.select_names(lambda client: client.unrecorded)
        return sorted(inaccessible or unrecorded or find_unavailable_clients(run, federation))
    return sorted(inaccessible & set(run.contributors))


def find_unrecorded_clients(config: Config, federation: Federation) -> list[str]:
    """Return the clients that cannot verify that their files still contain the training data."""
    if config.data.name != "files" and config.engine.name != "superlink":
        return []  # a built-in dataset cannot change
    return sorted(federation.clients.select_names(lambda client: client.unrecorded))


def find_snapshot_clients(run: RunState, federation: Federation) -> list[str]:
    """Return the unavailable withdrawing clients that have a snapshot of the current model."""
    unavailable = [name for name in federation.request.clients if name not in federation.clients]
    return snapshots.list_snapshot_clients(run.directory, unavailable) if unavailable else []


def was_trained_on(run: RunState, federation: Federation, include_removed: bool = True) -> bool:
    """Return False only if the clients' records show that training never used the forget data.

    `include_removed` counts a subject's rows that an earlier request unlearned approximately.
    """
    request, clients = federation.request, federation.clients
    affected_clients = {
        *request.clients,
        *(request.samples.keys() - clients.keys()),
        *find_unsearched_clients(run, federation),
        *clients.select_names(lambda client: client.forget or client.may_have_forget_rows),
        *clients.select_names(lambda client: client.forget_rows_missing or client.unrecorded),
    }
    repeats_subjects = include_removed and (
        any(client.removed_subject_rows for client in clients.values())
        or not set(request.subject_ids).isdisjoint(federation.forgotten.subject_ids)
    )
    repeats_ids = any(
        set(ids) & set(federation.forgotten.get_selection(name).ids)
        for name, ids in request.samples.items()
    )
    return bool(
        request.classes
        or repeats_ids
        or repeats_subjects
        or affected_clients & set(run.contributors)
    )


def format_unavailable_clients_note(client_names: Collection[str]) -> str:
    """Return a sentence to append to a headline, or "" if `client_names` is empty."""
    if not client_names:
        return ""
    return f" These clients were unavailable, and could not be asked: {format_list(client_names)}."


def mark_unmeasured_checks(
    checks: list[Check], request: Request, unavailable_clients: Collection[str]
) -> list[Check]:
    """Make passed forgetting checks inconclusive if an unavailable client may have forget data."""
    unmeasured_clients = set(unavailable_clients)
    if not (request.classes or request.subject_ids):
        unmeasured_clients &= {*request.clients, *request.samples}
    if not unmeasured_clients:
        return list(checks)
    client_list = format_list(sorted(unmeasured_clients))
    note = f"It was within its limit, but could not be measured at {client_list}."
    return [
        replace(check, status=Status.INCONCLUSIVE, note=note)
        if check.name in FORGETTING_CHECKS and check.status is Status.PASS
        else check
        for check in checks
    ]


def keep_unavailable_columns(
    federation: Federation, weights: Weights, statistics: Weights
) -> Weights:
    """Copy into `statistics` the categories and columns that only unavailable clients have.

    Those are the entries of `weights` that the connected clients lack even with the forget data.
    """
    unfiltered = federation.exclude_pending(Request()).collect_metadata(Request())
    available = unfiltered.compute_table_statistics(weights)
    is_empty = available[SCALE] == DISABLED_SCALE
    masks = {CODES: available[CODES] == UNUSED, MEAN: is_empty, SCALE: is_empty}
    return statistics | {
        key: torch.where(mask, weights[key], statistics[key]) for key, mask in masks.items()
    }
