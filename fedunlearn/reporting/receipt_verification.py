"""Verify signed receipts without their run. Files are hashed or parsed as JSON, never loaded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any

from securesystemslib.signer import Key

from fedunlearn.core import receipt_names, signing
from fedunlearn.core.commitments import ANY_CLIENT, SALT_LENGTH, compute_commitment
from fedunlearn.core.countersignatures import Countersignature, verify_countersignature
from fedunlearn.core.errors import InputError, VerificationError, format_list
from fedunlearn.reporting.receipt_wording import describe_statement

type FilePath = str | PathLike[str]


@dataclass(frozen=True)
class SignedRecord:
    """A receipt, training record or export record whose signature is valid."""

    path: Path
    file_hash: str
    key_id: str
    statement: signing.Statement
    client_key_ids: dict[str, str]  # of the valid countersignatures, by client

    @property
    def predicate(self) -> dict[str, Any]:
        """The signed facts."""
        return self.statement["predicate"]

    @property
    def is_receipt(self) -> bool:
        """Whether the record is that of a ledger entry."""
        return self.statement["predicateType"] == signing.RECEIPT


@dataclass(frozen=True, repr=False)
class Verification:
    """The verified records, and a sentence for each further test that has passed."""

    records: list[SignedRecord]
    findings: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = []
        for record in self.records:
            lines.append(f"{record.path.name} is authentic: key {record.key_id[:16]} signed it.")
            lines += (f"  {line}" for line in describe_statement(record.statement))
        return "\n".join([*lines, *self.findings])


def verify_receipt(
    receipt: FilePath,
    public_key: FilePath,
    weights: FilePath | None = None,
    *,
    subject_id: str | int | None = None,
    salt: str | None = None,
    client_keys: FilePath | None = None,
) -> Verification:
    """Verify a signed receipt, or all records in a directory. Raise VerificationError otherwise.

    Args:
        receipt: A receipt, training record or export record, or a directory of them.
        public_key: A PEM file. Any of its keys may have signed.
        weights: A model file or an exported file, which must be the one that a record describes.
        subject_id: An id that a receipt must cover. It needs `salt`.
        salt: The output of the command `salt` for that id.
        client_keys: A PEM file of clients' keys, each of which must have countersigned.
    """
    if (subject_id is None) != (salt is None):
        raise InputError(
            "subject_id and salt go together. The run's operator gets the salt with: fedunlearn"
            " salt dir=RUN subject_id=ID",
            code="salt-required",
        )
    if salt is not None and not re.fullmatch(f"[0-9a-fA-F]{{{SALT_LENGTH}}}", salt.strip()):
        raise InputError(f"salt must be {SALT_LENGTH} hexadecimal digits.", code="invalid-salt")
    keys, path = _read_keys(public_key, "public_key"), Path(receipt).expanduser()
    weights_path = None if weights is None else _require_file(weights, "weights")
    required_keys = [] if client_keys is None else _read_keys(client_keys, "client_keys")

    if path.is_dir():
        records = _read_directory(path, keys)
        findings = [_verify_chain(records)]
    else:
        records, findings = [_read_record(_require_file(path, "receipt"), keys)], []
    if weights_path:
        findings.append(_verify_weights(records, weights_path, keys))
    if salt is not None:
        findings.append(_verify_coverage(records, str(subject_id), salt.strip().lower()))
    findings += (_verify_client_key(records, key) for key in required_keys)
    return Verification(records, findings)


def _require_file(value: FilePath, setting: str) -> Path:
    if not (path := Path(value).expanduser()).is_file():
        raise InputError(f"{setting}={value} is not a file.", code="file-not-found")
    return path


def _read_keys(value: FilePath, setting: str) -> list[Key]:
    try:
        return signing.parse_public_keys(_require_file(value, setting).read_text("latin-1"))
    except InputError:
        raise
    except ValueError:
        raise InputError(
            f"{setting}={value} has no PEM public key, such as {receipt_names.PUBLIC_KEY}.",
            code="invalid-public-key",
        ) from None


def _read_record(path: Path, keys: Sequence[Key]) -> SignedRecord:
    """Verify the signature of the file at `path`, and the countersignatures in it."""
    if path.suffix == ".html":
        raise InputError(
            f"{path} is the printable page, which is not signed. Verify {path.stem}.json.",
            code="unsigned-page",
        )
    content = path.read_bytes()
    try:
        statement, key_id = signing.verify_envelope(content, keys)
    except signing.SignatureError as error:
        raise VerificationError(f"{path} {error}.", code="invalid-signature") from None
    if statement.get("predicateType") not in (signing.RECEIPT, signing.TRAINING, signing.EXPORT):
        raise VerificationError(
            f"{path} is signed, but is no record that this release of fedunlearn knows.",
            code="unknown-record-type",
        )
    predicate, client_key_ids = statement["predicate"], {}
    for client, values in predicate.get("countersignatures", {}).items():
        try:
            client_key_ids[client] = verify_countersignature(
                Countersignature(**values),
                study=predicate["study"]["id"],
                number=predicate["batch"]["first"],
                request_id=predicate["request_id"],
                client=client,
            )
        except ValueError:
            raise VerificationError(
                f"In {path}, the countersignature of client {client!r} is invalid.",
                code="invalid-countersignature",
            ) from None
    return SignedRecord(path, sha256(content).hexdigest(), key_id, statement, client_key_ids)


def _read_directory(directory: Path, keys: Sequence[Key]) -> list[SignedRecord]:
    """Return the receipts and training records in `directory`, in the order of their events."""
    patterns = receipt_names.SIGNED_RECEIPT_PATTERN, receipt_names.TRAINING_RECORD_PATTERN
    records = [_read_record(path, keys) for name in patterns for path in directory.glob(name)]
    if not records:
        raise InputError(f"{directory} contains no signed receipt.", code="file-not-found")

    def get_position(record: SignedRecord) -> tuple[int, int]:
        number = record.predicate.get("number", 0)
        return (number, 0) if record.is_receipt else (len(record.predicate["requests"]), number)

    return sorted(records, key=get_position)


def _verify_chain(records: Sequence[SignedRecord]) -> str:
    """Require that each record follows the receipt before it, in one study."""
    previous_hashes: set[str | None] = {None}
    receipt_count = 0
    for record in records:
        predicate = record.predicate
        is_same_study = predicate["study"]["id"] == records[0].predicate["study"]["id"]
        if not is_same_study or predicate["previous_receipt"] not in previous_hashes:
            raise VerificationError(
                f"{record.path} does not follow the records before it: a receipt is missing, was"
                " reformatted, or is of another run.",
                code="receipt-chain-broken",
            )
        if record.is_receipt:
            previous_hashes = {record.file_hash, predicate["replaces"] or record.file_hash}
            receipt_count += 1
    return f"The records form one chain without a gap. Receipts in it: {receipt_count}."


def _verify_weights(records: Sequence[SignedRecord], path: Path, keys: Sequence[Key]) -> str:
    """Require that a record describes the file `path`, or the model that it was exported from."""
    names = {signing.get_subject_hash(record.statement): record.path.name for record in records}
    file_hash = signing.hash_file(path)
    if file_hash in names:
        _require_no_later_removal(records, file_hash)
        return f"{path.name} is the model that {names[file_hash]} describes."
    export_path = path.with_name(path.name + receipt_names.EXPORT_RECORD_SUFFIX)
    if export_path.is_file():
        export = _read_record(export_path, keys)
        model_hash = export.predicate.get("model", "")
        if signing.get_subject_hash(export.statement) == file_hash and model_hash in names:
            _require_no_later_removal(records, model_hash)
            return f"{path.name} was exported from the model that {names[model_hash]} describes."
    if any(record.predicate.get("model_before") == file_hash for record in records):
        advice = "It is the model from before, which this record has superseded."
    else:
        advice = (
            "A model from later training or a later request has its own record: give the"
            " directory of all records as receipt."
        )
    raise VerificationError(
        f"{path} is not the model that the signed record describes. {advice}", code="other-model"
    )


def _require_no_later_removal(records: Sequence[SignedRecord], model_hash: str) -> None:
    """Raise VerificationError if a removal follows the last record of `model_hash`."""
    hashes = [signing.get_subject_hash(record.statement) for record in records]
    later_records = records[len(hashes) - hashes[::-1].index(model_hash) :]
    if names := [item.path.name for item in later_records if item.predicate.get("removal")]:
        raise VerificationError(
            f"The model is superseded: it predates {format_list(names)}, so it may contain data"
            " that was removed since.",
            code="superseded-model",
        )


def _verify_coverage(records: Sequence[SignedRecord], subject_id: str, salt: str) -> str:
    """Require that a receipt has the commitment to `subject_id` with `salt`."""
    for record in (record for record in records if record.is_receipt):
        predicate = record.predicate
        commitments = set(predicate["commitments"])
        for client in (ANY_CLIENT, *predicate["id_clients"]):
            if compute_commitment(salt, client, subject_id) in commitments:
                scope = f"at client {client}" if client else "at every client"
                verb = "admits again" if predicate["kind"] == "admission" else "covers"
                return f"{record.path.name} {verb} the id {subject_id}, {scope}."
    raise VerificationError(
        f"The receipt does not cover the id {subject_id} with this salt. Each id has another salt"
        " for each receipt.",
        code="id-not-covered",
    )


def _verify_client_key(records: Sequence[SignedRecord], key: Key) -> str:
    """Require that `key` has countersigned one of `records`."""
    matches = [
        (client, record.path.name)
        for record in records
        for client, key_id in record.client_key_ids.items()
        if key_id == key.keyid
    ]
    if not matches:
        raise VerificationError(
            f"The key {key.keyid[:16]} in client_keys has not countersigned.",
            code="countersignature-missing",
        )
    clients, names = (format_list(dict.fromkeys(values)) for values in zip(*matches, strict=True))
    return f"The key {key.keyid[:16]} in client_keys countersigned {names} as client {clients}."
