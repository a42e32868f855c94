"""Read what earlier runs have forgotten or have pending, so that a new run leaves it out."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedunlearn.core.config.schema import Config, ModelSpec
from fedunlearn.core.config.stored_settings import (
    get_immutable_settings,
    get_stored_settings,
    merge_stored_settings,
)
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.notes import Notes
from fedunlearn.core.requests import Request, merge_requests, parse_row_reference
from fedunlearn.data.client_dataset import get_class_indices
from fedunlearn.federation.server.federation import Federation
from fedunlearn.storage.inheritance import Inheritance, InheritedRun, derive_record_key
from fedunlearn.storage.request_queue import RequestQueue, filter_unprocessed, merge_submissions
from fedunlearn.storage.run_directory import CLIENT_STATE, RunDirectory


def load_inheritance(config: Config, directory: RunDirectory, notes: Notes) -> Inheritance:
    """Return the inheritance of the run in `directory`: for a new run, from `inherit_requests`."""
    paths = [Path(path).expanduser().resolve() for path in config.inherit_requests]
    if directory.exists:
        inheritance = directory.read_inheritance()
        for path in paths:
            _compare_with_source(config, directory, inheritance, RunDirectory(path), notes)
        return inheritance
    sources = [RunDirectory(path) for path in paths]
    inheritance = _merge_inheritances([_read_source(config, source) for source in sources])
    for source in sources:
        _copy_training_records(source, directory)
    if sources:
        labels = inheritance.class_labels
        request = replace(inheritance.request, classes=list(range(len(labels))))
        notes.add(
            f"Left out {request.describe(labels)}, as in {format_list(paths)}."
            if request
            else f"There were no requests to inherit from {format_list(paths)}."
        )
    return inheritance


def add_inherited_classes(federation: Federation, spec: ModelSpec) -> Federation:
    """Return `federation` with the inherited classes, as indices of a new run's `spec`."""
    indices = get_class_indices(federation.query_context.excluded_labels, spec)
    classes = Request(classes=[index for index in indices if 0 <= index < spec.classes])
    return (
        federation.with_scope(forgotten=federation.forgotten | classes) if classes else federation
    )


def _read_source(config: Config, source: RunDirectory) -> Inheritance:
    """Return all that `source` excludes from training. It is neither locked nor changed."""
    if not source.exists:
        raise InputError(f"inherit_requests={source.path} contains no run.", code="run-not-found")
    source.verify()
    # Read the queue first: a request that leaves it meanwhile is then in the ledger.
    submissions = RequestQueue(source).list_submissions()
    submissions = filter_unprocessed(submissions, source.read_ledger())
    if damaged := [item for item in submissions if not (item.request or item.cancelled)]:
        raise InputError(
            f"{source.path} has a request that cannot be inherited. {damaged[0].problem}",
            code="inherited-request-damaged",
        )
    manifest, inherited = source.read_manifest(), source.read_inheritance()
    request = source.read_forgotten() | merge_submissions(submissions, manifest.has_ids)
    spec, has_ids = manifest.model, inherited.has_ids | manifest.has_ids
    indices = zip(
        inherited.class_labels, get_class_indices(inherited.class_labels, spec), strict=True
    )
    labels = {label for label, index in indices if not 0 <= index < spec.classes}
    labels.update(str(spec.labels[index] if spec.labels else index) for index in request.classes)
    samples = {
        client: ids if has_ids.get(client, True) else _tag_references(ids, manifest.key, client)
        for client, ids in request.samples.items()
    }
    request = replace(request, classes=[], samples=samples)
    if config.data.name != "files":  # its ids are unique, and another split moves them elsewhere
        ids = [name for client_ids in samples.values() for name in client_ids]
        if _find_changed_settings(config, source, ("seed", "partition.", "data.limit")):
            request = replace(request, samples={}) | Request(subject_ids=ids)
    _require_same_meaning(config, source, request, has_classes=bool(labels))
    run = InheritedRun(path=str(source.path), key=manifest.key, ledger_head=manifest.ledger_head)
    return Inheritance(
        runs=[run, *inherited.runs],
        request=request,
        class_labels=sorted(labels),
        has_ids={
            name: flag
            for name, flag in has_ids.items()
            if name in request.samples or (flag and request.subject_ids)
        },
    )


def _tag_references(ids: list[str], run_key: str, client: str) -> list[str]:
    """Append to each row reference the key of the only training record that can resolve it."""
    record_key = derive_record_key(run_key, client)
    return [f"{name}@{record_key}" if parse_row_reference(name) else name for name in ids]


def _require_same_meaning(
    config: Config, source: RunDirectory, request: Request, has_classes: bool
) -> None:
    """Raise InputError if a setting of the new run makes `request` select other rows."""
    prefixes = ["data.name"] if request or has_classes else []
    if has_classes:
        prefixes += ["data.label", "task.name"]
    if request.samples or request.subject_ids:
        prefixes.append("data.id")
    if request.named_clients:
        prefixes.append("data.client")
    if request.clients and config.data.name != "files":
        prefixes += ["seed", "partition.", "data.limit"]
    if changes := _find_changed_settings(config, source, prefixes):
        raise InputError(
            f"The requests of {source.path} would select other rows under this run's settings."
            f" Use that run's {format_list(changes)}.",
            code="inherited-requests-mismatch",
        )


def _find_changed_settings(
    config: Config, source: RunDirectory, prefixes: Sequence[str]
) -> list[str]:
    """Return `key=value` for each setting of `source`, under `prefixes`, that `config` changes."""
    stored = merge_stored_settings(source.read_manifest().config, config, (), False, False)
    old, new = (get_immutable_settings(get_stored_settings(part)) for part in (stored, config))
    return [
        f"{key}={value}"
        for key, value in old.items()
        if key.startswith(tuple(prefixes)) and new.get(key) != value
    ]


def _merge_inheritances(parts: Sequence[Inheritance]) -> Inheritance:
    runs = {run.key: run for part in parts for run in part.runs}
    return Inheritance(
        runs=list(runs.values()),
        request=merge_requests(part.request for part in parts),
        class_labels=sorted({label for part in parts for label in part.class_labels}),
        has_ids={name: flag for part in parts for name, flag in part.has_ids.items()},
    )


def _copy_training_records(source: RunDirectory, directory: RunDirectory) -> None:
    """Copy simulated clients' records. A real client keeps those of all runs in one directory."""
    for path in (source.path / CLIENT_STATE).glob("*.rows"):
        (directory.path / CLIENT_STATE).mkdir(exist_ok=True)
        shutil.copy(path, directory.path / CLIENT_STATE)


def _compare_with_source(
    config: Config,
    directory: RunDirectory,
    inheritance: Inheritance,
    source: RunDirectory,
    notes: Notes,
) -> None:
    """Require that an existing run has inherited from `source`, and note its later requests."""
    if not source.exists and any(run.path == str(source.path) for run in inheritance.runs):
        return
    if not source.exists or source.read_manifest().key not in {run.key for run in inheritance.runs}:
        raise InputError(
            f"{directory.path} was not started with inherit_requests={source.path}, so its model"
            " may hold that data. Make those requests with forget, or use a new dir.",
            code="inherit-needs-new-run",
        )
    stored = merge_stored_settings(directory.read_manifest().config, config, (), False, False)
    try:
        current = _read_source(stored, source)
    except InputError as error:  # the state of another run must not block this one's commands
        notes.add(f"Could not look for later requests in {source.path}: {error.message}")
        return
    later = current.request - inheritance.request - directory.read_forgotten()
    if later or set(current.class_labels) - set(inheritance.class_labels):
        notes.add(
            f"{source.path} has had further requests since this run inherited from it. They do"
            " not apply here until you submit them to this run too."
        )
