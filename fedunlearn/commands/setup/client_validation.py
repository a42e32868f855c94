"""Validate the clients' names and data against the run. Every command that connects does so."""

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import find_similar_names
from fedunlearn.core.notes import Notes
from fedunlearn.data.client_dataset import get_class_indices
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.schema_validation import validate_input_form, validate_target_form
from fedunlearn.federation.server.table_statistics import check_kinds
from fedunlearn.storage.run_state import RunState


def validate_clients(run: RunState, notes: Notes, clients: Participants, spec: ModelSpec) -> None:
    """Raise InputError if a client's inputs, targets or ids do not match `spec` or the run."""
    validate_client_names(run, notes, clients)
    had_ids = run.has_ids_by_client
    for name, client in clients.items():
        if name in run.forgotten.clients:
            continue
        owner = f"Client {name}"
        if (client.columns is None) != (spec.columns is None):
            raise InputError(
                f"{owner} and the others must all have tables, or none of them.",
                code="data-type-mismatch",
            )
        if client.labels is None and spec.labels is not None:
            raise InputError(
                f"{owner} has class numbers, and the others have labels in text.",
                code="label-type-mismatch",
            )
        labels = client.labels or []
        indices = get_class_indices(labels, spec)
        if unknown := [label for label, index in zip(labels, indices, strict=True) if index < 0]:
            raise InputError(
                f"{owner} has labels for which the model has no class: {format_list(unknown)}.",
                code="unknown-label",
            )
        validate_target_form(owner, client.targets, spec)
        if client.fields and not spec.fields:
            raise InputError(
                f"{owner} has several inputs or sequences, and the run one fixed shape.",
                code="input-fields-mismatch",
            )
        class_count = client.classes if client.labels is None else max(indices, default=0) + 1
        shape = spec.shape if client.resizable or client.columns else client.shape
        validate_input_form(owner, shape, client.integer_inputs, class_count, spec)
        if had_ids.get(name, client.has_ids) != client.has_ids:
            raise InputError(
                f"{owner} has {'gained' if client.has_ids else 'lost'} its ids since training, so"
                " its held-out and forgotten rows cannot be identified. Restore them.",
                code="id-presence-changed",
            )
    check_kinds(clients.tables, spec.columns or [])


def validate_client_names(run: RunState, notes: Notes, clients: Participants) -> None:
    """Reject a new client whose name nearly equals another, since a request could miss one."""
    known = {*run.contributors, *run.forgotten.clients, *run.has_ids_by_client}
    for first, second in find_similar_names([*sorted(known), *sorted(clients.keys() - known)]):
        if second not in known:
            raise InputError(
                f"The clients '{first}' and '{second}' may be one client or two."
                " Give them identical or clearly different names.",
                code="ambiguous-client-names",
            )
        notes.add(
            f"This run has '{first}' and '{second}' as two clients. Name both to forget both."
        )
