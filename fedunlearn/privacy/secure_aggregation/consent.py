"""Require the operators' consent to what secure aggregation cannot mask, and record it."""

from collections.abc import Sequence

from fedunlearn.core.config.method_registry import MethodSettings
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import format_list
from fedunlearn.core.notes import Notes
from fedunlearn.core.results import Disclosure
from fedunlearn.federation.server.federation import Federation
from fedunlearn.messages import Diagonals
from fedunlearn.storage.run_directory import Manifest


def require_consent(
    train: TrainConfig,
    federation: Federation,
    methods: Sequence[MethodSettings],
    *,
    stores_rounds: bool,
) -> None:
    """Raise an `InputError` if `train` or `methods` need plaintext that a client does not allow."""
    clients = federation.clients
    if train.snapshot:
        cause = "train.snapshot stores each client's curvature"
        federation.privacy.require_consent(
            federation.clients, "snapshot", clients.training_clients, cause
        )
    if stores_rounds or any(method.needs_history for method in methods):
        cause = "train.history, and the methods that replay it, read each client's models"
        federation.privacy.require_consent(
            federation.clients, "history", clients.eligible_clients, cause
        )


def note_plaintext_rounds(manifest: Manifest, notes: Notes, federation: Federation) -> None:
    """Under secure aggregation, add a note on each part of the training that was not masked."""
    if not federation.privacy.masks_replies:
        return
    if rounds := [record.number for record in manifest.rounds if not record.masked]:
        notes.add(f"The coordinator saw each client's model in rounds {format_list(rounds)}.")
    if manifest.external_round_count:
        notes.add("The model was first trained elsewhere, outside this secure aggregation.")


def build_disclosure(train: TrainConfig, federation: Federation) -> Disclosure:
    """Return the ledger's record of what the server has learned about single clients."""
    log = federation.transport.disclosure_log
    reply_types = {name: set(log.plaintext_replies[name]) for name in sorted(federation.clients)}
    if train.snapshot:  # the snapshot is taken after the ledger entry is built
        for name in federation.clients.training_clients:
            reply_types[name].add(Diagonals.get_ledger_name())
    return Disclosure(
        secure=federation.privacy.masks_replies,
        unmasked={name: sorted(types) for name, types in reply_types.items()},
        one_contributor={
            query_type: sorted(field_names)
            for query_type, field_names in log.single_contributor_fields.items()
        },
    )
