"""Parse the `request` settings into clients, class indices and sample ids. It needs no PyTorch."""

from collections.abc import Collection, Iterable, Set
from dataclasses import replace
from pathlib import Path

from fedunlearn.core.config.command_settings import RequestConfig
from fedunlearn.core.config.schema import DataConfig, ModelSpec
from fedunlearn.core.config.task_settings import TASK_DEFINITIONS, build_unsupported_task_error
from fedunlearn.core.errors import InputError, build_unknown_name_error
from fedunlearn.core.names import normalize_unicode, resolve_class_index
from fedunlearn.core.requests import Request
from fedunlearn.data.sample_ids import MISSING_IDS, find_id_error
from fedunlearn.data.sample_list import SAMPLE_LIST_SUFFIXES, read_sample_list
from fedunlearn.storage.ledger import LedgerEntry

REQUEST_SYNTAX = (
    "request.clients=[a], request.classes=[7], request.subject_ids=[p17] or request.samples=FILE"
)


def parse_request(
    config: RequestConfig, ids: Request, spec: ModelSpec, known_clients: Set[str] | None
) -> Request:
    """Return the request with class indices, and with the `ids` of `read_request_ids` unchanged.

    Its clients must be in `known_clients`, unless that is None.
    """
    clients = set(map(normalize_unicode, config.clients))
    if known_clients is not None:
        require_known_clients(clients | ids.named_clients, known_clients)
    if config.classes and not TASK_DEFINITIONS[spec.task.name].allows_class_settings:
        raise build_unsupported_task_error("request.classes", spec.task.name)
    classes = {resolve_class_index(label, spec.labels, spec.classes) for label in config.classes}
    return replace(ids, clients=sorted(clients), classes=sorted(classes))


def read_request_ids(config: RequestConfig, data: DataConfig) -> Request:
    """Return the ids in `request.samples` and `request.subject_ids`, each a file or the ids."""
    samples = _read_samples(config.samples, data)
    subject_ids = sorted({*samples.subject_ids, *_read_subject_ids(config.subject_ids, data)})
    if not config.corrected:
        return replace(samples, subject_ids=subject_ids)
    has_other_selection = config.clients or config.classes or config.fraction or config.deleted
    if has_other_selection or config.subclass is not None:
        raise InputError(
            "request.corrected=true goes with request.subject_ids and request.samples only. Make"
            " a separate request for the rest.",
            code="invalid-correction",
        )
    return Request(corrected_samples=samples.samples, corrected_subject_ids=subject_ids)


def _read_samples(setting: str | dict[str, list[str]] | None, data: DataConfig) -> Request:
    if isinstance(setting, str):
        return read_sample_list(Path(setting).expanduser(), data.encoding, data.id)
    samples: dict[str, list[str]] = {}
    for client, ids in (setting or {}).items():
        for position, sample_id in enumerate(ids, start=1):
            if error := find_id_error(sample_id):
                raise InputError(
                    f"request.samples: id {position} of client {client} {error}.", code="invalid-id"
                )
            samples.setdefault(normalize_unicode(client), []).append(sample_id)
    return Request(samples=samples)


def _read_subject_ids(setting: str | list[str] | None, data: DataConfig) -> list[str]:
    """Return the ids in `setting`, which is a list of ids, one id, or the path of a sample list."""
    if isinstance(setting, str) and setting.lower().endswith(SAMPLE_LIST_SUFFIXES):
        listed = _read_samples(setting, data)
        if listed.samples:
            raise InputError(
                f"{setting} has a client column, so its ids are those of one client each. Pass it"
                " as request.samples, or remove that column.",
                code="subject-list-has-clients",
            )
        return listed.subject_ids
    ids = [name.strip() for name in ([setting] if isinstance(setting, str) else setting or ())]
    for position, subject_id in enumerate(ids, start=1):
        if error := "is missing" if subject_id in MISSING_IDS else find_id_error(subject_id):
            raise InputError(f"request.subject_ids: id {position} {error}.", code="invalid-id")
    return ids


def require_known_clients(clients: Set[str], known_clients: Collection[str]) -> None:
    """Raise InputError if one of `clients` is not in `known_clients`."""
    if unknown_clients := clients - set(known_clients):
        raise build_unknown_name_error("client", min(unknown_clients), sorted(known_clients))


def require_ticket_not_in_ledger(ticket: str | None, entries: Iterable[LedgerEntry]) -> None:
    """Raise InputError if one of the ledger's `entries` has `ticket`."""
    for entry in entries:
        if ticket and entry.ticket == ticket:
            raise InputError(
                f"Ticket {ticket} is in the ledger already, as number {entry.number}. Use a new"
                " one.",
                code="ticket-in-ledger",
            )
