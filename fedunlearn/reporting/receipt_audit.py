"""Compare the receipts in a run directory with the hashes that `run.json` recorded for them."""

from dataclasses import dataclass, field
from fnmatch import filter as filter_names
from hashlib import sha256

from fedunlearn.core.errors import format_list
from fedunlearn.core.receipt_names import (
    PUBLIC_KEY,
    SIGNED_RECEIPT_PATTERN,
    TRAINING_RECORD_PATTERN,
    get_signed_receipt_name,
)
from fedunlearn.reporting.receipt import get_receipt_name, render_receipt
from fedunlearn.reporting.receipt_issuer import ReceiptIssuer
from fedunlearn.storage.run_directory import Manifest


@dataclass
class ReceiptAudit:
    """The file names of the receipts with each finding, and the manifest and files to commit."""

    manifest: Manifest
    edited: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unrecoverable: list[str] = field(default_factory=list)  # missing training records
    unverified: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)

    def format_failure(self) -> str:
        """Return sentences to prepend to the headline, or "" if no receipt was edited."""
        if not self.edited:
            return ""
        return (
            f"The run fails its audit. These receipts were edited: {format_list(self.edited)}."
            " Restore them, or move them elsewhere so that audit writes them again from the"
            " ledger. "
        )

    def format_notes(self) -> list[str]:
        """Return a note for each finding that does not fail the audit."""
        notes = []
        if self.missing:
            notes.append(
                "These receipts were missing, and were written from the ledger:"
                f" {format_list(self.missing)}."
            )
        if self.unrecoverable:
            notes.append(f"These training records are missing: {format_list(self.unrecoverable)}.")
        if self.unverified:
            notes.append(
                "An earlier release recorded no hash of these receipts, so they cannot be verified:"
                f" {format_list(self.unverified)}. They were written again from the ledger, and the"
                " previous files kept as unverified-receipt-N.html."
            )
        return notes


def audit_receipts(issuer: ReceiptIssuer) -> ReceiptAudit:
    """Verify the run's receipts, training records and key file, and restore missing receipts.

    A receipt with a recorded hash is never rendered again while it exists, so a change of the
    template is no finding, and an edited file remains as evidence.
    """
    directory = issuer.directory
    manifest, lines = directory.read_manifest(), directory.read_ledger_lines()
    builder = issuer.create_builder(manifest, [line.entry for line in lines])
    result = ReceiptAudit(manifest)

    def read_file(name: str) -> bytes | None:
        """Return the content of `name` if it exists, and record whether it was edited."""
        if not (path := directory.path / name).exists():
            return None
        content = path.read_bytes()
        if manifest.hashes.get(name) not in (None, sha256(content).hexdigest()):
            result.edited.append(name)
        return content

    for line in lines:
        signed_name, name = get_signed_receipt_name(line.entry.number), get_receipt_name(line.entry)
        if (signed_receipt := read_file(signed_name)) is None:
            signed_receipt = issuer.sign_past_entry(builder, line, manifest.hashes)
            result.files[signed_name] = signed_receipt
            result.missing.append(signed_name)
        page = read_file(name)
        if signed_name in result.edited or (page is not None and name in manifest.hashes):
            continue
        result.files |= render_receipt(line, signed_receipt, builder.redactor)
        if page is None:
            result.missing.append(name)
        else:
            result.unverified.append(name)
            result.files[f"unverified-{name}"] = page
    for name in filter_names(manifest.hashes, TRAINING_RECORD_PATTERN):
        if read_file(name) is None:
            result.unrecoverable.append(name)
    if read_file(PUBLIC_KEY) is None and manifest.public_keys:
        result.files[PUBLIC_KEY] = "".join(manifest.public_keys).encode()
        result.missing.append(PUBLIC_KEY)
    if filter_names(result.files, SIGNED_RECEIPT_PATTERN):
        result.manifest, key_file = issuer.register_key(manifest)
        result.files |= key_file
    return result
