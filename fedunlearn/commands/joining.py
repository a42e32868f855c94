"""Clients that first take part after a run has started, and what the model cannot use of them."""

from collections.abc import Sequence
from dataclasses import replace

from fedunlearn.commands.admit import build_admission_entry, commit_admission
from fedunlearn.commands.context import Context
from fedunlearn.core.errors import format_list
from fedunlearn.core.requests import Request
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.encoding import CODES
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.storage.model_files import read_weights
from fedunlearn.storage.run_directory import Manifest


def find_joining_clients(manifest: Manifest, federation: Federation) -> list[str]:
    """Return the clients of `federation` that a started run has not seen, and does not exclude."""
    if not manifest.clients:
        return []
    scope = federation.scope
    excluded = {*scope.forgotten.clients, *scope.pending.clients, *federation.request.clients}
    return sorted(federation.clients.keys() - manifest.clients - excluded)


def record_joining_clients(context: Context, federation: Federation) -> None:
    """Append a ledger entry for the clients that are about to train for the first time."""
    directory = context.run.directory
    manifest = directory.read_manifest()
    if not (names := find_joining_clients(manifest, federation)):
        return
    weights = read_weights(directory, manifest.current_weights_file, federation.model)
    notes = describe_unused_data(federation, names, weights)
    context.notes.extend([format_joining_note(names), *notes])
    has_ids = {name: federation.clients[name].has_ids for name in names}
    manifest = replace(manifest, has_ids=manifest.has_ids | has_ids)
    number = len(directory.read_ledger()) + 1
    entry = build_admission_entry(manifest, number, Request(clients=names), None, notes)
    commit_admission(context, manifest, replace(entry, joined=names))


def format_joining_note(names: Sequence[str]) -> str:
    """Return the note that the clients `names` have joined."""
    return f"These clients have joined the run, and the ledger records it: {format_list(names)}."


def describe_unused_data(
    federation: Federation, names: Sequence[str], weights: Weights
) -> list[str]:
    """Return notes on the columns and categories of the clients `names` that `weights` ignore."""
    clients, columns = federation.clients, federation.spec.columns or []
    notes = [
        f"Client {name} has columns that the model lacks, so they are not used:"
        f" {format_list(clients[name].extra_columns)}."
        for name in names
        if clients[name].extra_columns
    ]
    owners = {f"Client {name} has": [name] for name in names}
    if any(client.public_key for client in clients.values()):  # only the totals are known
        owners = {"The clients now have": list(clients)}
    known_codes = weights[CODES].split([c.category_count for c in columns]) if columns else ()
    for owner, members in owners.items():
        tables, counts = [clients[name].columns or {} for name in members], []
        for column, codes in zip(columns, known_codes, strict=True):
            present = {code for table in tables for code in table[column.name].categories}
            if new_codes := present - set(codes.tolist()):
                counts.append(f"{len(new_codes)} in '{column.name}'")
        if counts:
            notes.append(
                f"{owner} categories that the model lacks, so they count as missing:"
                f" {format_list(counts)}. To use them, train a new run with inherit_requests."
            )
    return notes
