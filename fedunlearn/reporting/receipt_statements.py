"""The content of signed receipts and training records. Every field is listed here by name.

Notes, check titles, and a method's settings and details are free text, so none is included.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedunlearn.core import signing
from fedunlearn.core.check_results import Check
from fedunlearn.core.commitments import ANY_CLIENT, compute_commitment, derive_salt
from fedunlearn.core.config.fields import dump_record
from fedunlearn.core.requests import Request
from fedunlearn.reporting.redaction import Redactor
from fedunlearn.storage.ledger import LedgerEntry, LedgerLine
from fedunlearn.storage.run_directory import MODEL, Manifest

CHECK_FIELDS = ("name", "code", "status", "value", "low", "high", "least", "most", "unit", "blocks")


def get_named_data(entry: LedgerEntry) -> Request:
    """Return all that `entry` removes or admits, including what earlier entries had removed."""
    return entry.admitted or entry.request | entry.covered


def list_named_ids(entry: LedgerEntry) -> list[tuple[str, str]]:
    """Return each id that `entry` names, after the name of the client at which it applies."""
    named_data = get_named_data(entry)
    groups = *named_data.samples.items(), *named_data.corrected_samples.items()
    return [
        (client, value)
        for client, ids in (*groups, (ANY_CLIENT, named_data.all_subject_ids))
        for value in ids
    ]


def derive_salt_secret(manifest: Manifest, line: LedgerLine) -> bytes:
    """Return the secret from which an entry's salts derive. It needs `run.json` and the ledger."""
    return hmac.digest(manifest.key.encode(), line.content, "sha256")


@dataclass(frozen=True)
class StatementBuilder:
    """Builds the statements about one run. `entries` are those whose ids are redacted."""

    manifest: Manifest
    study_name: str
    entries: Sequence[LedgerEntry]
    labels: Sequence[str | None] | None

    @cached_property
    def redactor(self) -> Redactor:
        """The redactor for the ids of all `entries`."""
        return Redactor(value for entry in self.entries for _, value in list_named_ids(entry))

    def build_receipt(self, line: LedgerLine, previous_receipt: str | None) -> signing.Statement:
        """Return the statement of one ledger line. `previous_receipt` is a file's SHA-256."""
        entry, secret = line.entry, derive_salt_secret(self.manifest, line)
        named_data = get_named_data(entry)
        predicate = {
            "study": self._describe_study(),
            "number": entry.number,
            "kind": "admission" if entry.admitted else "removal",
            "ticket": entry.ticket and self.redactor.redact_text(entry.ticket),
            "submitted": entry.submitted,
            "completed": entry.time,
            "batch": {"first": entry.first_of_batch, "last": (entry.batch or [entry.number])[-1]},
            "clients": named_data.clients,
            "classes": [
                (self.labels and self.labels[index]) or str(index) for index in named_data.classes
            ],
            "id_clients": sorted({*named_data.samples, *named_data.corrected_samples}),
            "people": self._count_people(entry),
            "corrected_ids": len(named_data.corrected_subject_ids)
            + sum(map(len, named_data.corrected_samples.values())),
            "rows": entry.row_count,
            "method": entry.method,
            "removal": entry.removal,
            "removed_before": not (entry.request or entry.admitted),
            "gradient_norm": _get_number(entry.details.get("gradient_norm")),
            "quality": entry.quality,
            "checks": [self._describe_check(check) for check in entry.checks],
            "failed_check_accepted": entry.accepted,
            "superseded_model_kept": entry.kept,
            "unpurged": list(map(self.redactor.redact_text, entry.unpurged)),
            "epsilon": entry.epsilon,
            "participants": entry.participants,
            "joined": entry.joined,
            "unavailable": entry.unavailable_clients,
            "rounds": entry.rounds,
            "model_before": entry.model_before,
            "model_after": entry.model_after,
            # Without a nonce, the line's hash would let anyone test guesses of its ids.
            "ledger_hash": line.hash if entry.nonce else None,
            "previous_receipt": previous_receipt,
            "request_id": entry.countersignature_request
            and entry.countersignature_request.request_id,
            "countersignatures": {
                client: dump_record(value) for client, value in entry.countersignatures.items()
            },
            "commitments": sorted(
                compute_commitment(derive_salt(secret, client, value), client, value)
                for client, value in list_named_ids(entry)
            ),
            "signed_later": False,
            "signed": entry.time,
            "replaces": None,
        }
        return signing.build_statement(signing.RECEIPT, MODEL, entry.model_after, predicate)

    def describe_model(self, receipt_hashes: Sequence[str]) -> dict[str, Any]:
        """Return the predicate of a training or export record: the requests before the model."""
        return {
            "study": self._describe_study(),
            "rounds": self.manifest.total_round_count,
            "participants": self.manifest.contributors,
            "requests": [
                {
                    "number": entry.number,
                    "kind": "admission" if entry.admitted else "removal",
                    "ticket": entry.ticket and self.redactor.redact_text(entry.ticket),
                    "removal": entry.removal,
                    "receipt": receipt_hash,
                }
                for entry, receipt_hash in zip(self.entries, receipt_hashes, strict=True)
            ],
            "previous_receipt": receipt_hashes[-1] if receipt_hashes else None,
        }

    def _describe_study(self) -> dict[str, str]:
        return {"id": self.manifest.study_id, "name": self.redactor.redact_text(self.study_name)}

    def _count_people(self, entry: LedgerEntry) -> int | None:
        """Return the number of named ids, or None if none is named or rows have no ids."""
        named_ids = list_named_ids(entry)
        has_ids = all(self.manifest.has_ids.get(client, True) for client, _ in named_ids)
        return len(named_ids) if named_ids and has_ids else None

    def _describe_check(self, check: Check) -> dict[str, Any]:
        values = dump_record(check)
        names = {key: self.redactor.redact_text(values[key]) for key in ("name", "code")}
        return {key: values[key] for key in CHECK_FIELDS} | names


def _get_number(value: object) -> float | None:
    """Return `value` if it is a number. A custom method may store anything in its details."""
    return value if isinstance(value, int | float) else None
