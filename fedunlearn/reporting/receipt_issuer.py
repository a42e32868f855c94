"""Sign receipts, training records and exports, and commit them with the files they describe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import filter as filter_names
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from securesystemslib.signer import CryptoSigner

from fedunlearn.core import atomic, signing
from fedunlearn.core.config.schema import EngineConfig
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.notes import Notes
from fedunlearn.core.receipt_names import (
    EXPORT_RECORD_SUFFIX,
    PUBLIC_KEY,
    TRAINING_RECORD_PATTERN,
    get_signed_receipt_name,
    get_training_record_name,
)
from fedunlearn.reporting.receipt import render_receipt
from fedunlearn.reporting.receipt_statements import StatementBuilder
from fedunlearn.storage import ledger
from fedunlearn.storage.ledger import LedgerEntry, LedgerLine
from fedunlearn.storage.receipt_backups import back_up_receipts
from fedunlearn.storage.run_directory import MODEL, Manifest, RunDirectory
from fedunlearn.storage.signing_keys import load_signer, validate_key_setting

KEY_CHANGE_NOTE = (
    f"Another key than before has signed. {PUBLIC_KEY} now has both public keys, so earlier"
    " receipts stay verifiable. Send the new file to those who verify receipts."
)


class ReceiptIssuer:
    """Signs for one run during one command. The key is loaded when it is first needed.

    Attributes:
        notes: For the command's result. They may name paths, so they stay out of the ledger.
    """

    def __init__(
        self, directory: RunDirectory, key_path: str | None, engine: EngineConfig | None = None
    ) -> None:
        self.directory, self.engine, self.notes = directory, engine, Notes()
        self.key_path = key_path and str(validate_key_setting(key_path, directory.path))
        if not self.key_path and directory.exists:
            self.key_path = directory.read_manifest().signing_key_path

    @cached_property
    def signer(self) -> CryptoSigner:
        """The key that signs."""
        return load_signer(self.key_path, self.notes)

    def commit(
        self,
        manifest: Manifest,
        files: Mapping[str, bytes],
        entries: Sequence[LedgerEntry] = (),
        remove: Sequence[str] = (),
        *,
        labels: Sequence[str | None] | None = None,
    ) -> None:
        """Commit as `RunDirectory.commit` does, with the receipts of `entries` in the same step.

        A model in `files` that no entry describes gets a training record. `labels` are the class
        names for the receipts, by default those of `manifest`.
        """
        records: dict[str, bytes] = {}
        builder, hashes = self.create_builder(manifest, entries, labels), dict(manifest.hashes)
        for line in ledger.chain_entries(entries, manifest.ledger_head):
            name = get_signed_receipt_name(line.entry.number)
            statement = builder.build_receipt(line, _get_previous_hash(hashes, line))
            records[name] = signing.sign_statement(statement, self.signer)
            hashes[name] = sha256(records[name]).hexdigest()
            records |= render_receipt(line, records[name], builder.redactor)
        if MODEL in files:
            model_hash = sha256(files[MODEL]).hexdigest()
            if not entries or entries[-1].model_after != model_hash:
                records |= self._sign_training(manifest, hashes, model_hash, entries)
            manifest = replace(manifest, signed_model=model_hash)
        if records:
            manifest, key_file = self.register_key(manifest)
            files = {**files, **records, **key_file}
        self.directory.commit(manifest, files, entries, remove)
        if entries and self.engine:
            back_up_receipts(self.engine, self.directory, records)

    def sign_unsigned_records(self) -> None:
        """Sign the entries and the model that an earlier release left unsigned. Needs the lock."""
        manifest, lines = self.directory.read_manifest(), self.directory.read_ledger_lines()
        builder = self.create_builder(manifest, [line.entry for line in lines])
        hashes, files = dict(manifest.hashes), {}
        for line in lines:
            if (name := get_signed_receipt_name(line.entry.number)) not in hashes:
                files[name] = self.sign_past_entry(builder, line, hashes)
                hashes[name] = sha256(files[name]).hexdigest()
        if (model_hash := hashes.get(MODEL)) and model_hash != manifest.signed_model:
            if all(line.entry.model_after != model_hash for line in lines):
                files |= self._sign_training(manifest, hashes, model_hash, is_later=True)
            manifest = replace(manifest, signed_model=model_hash)
        if files:
            manifest, key_file = self.register_key(manifest)
            self.directory.commit(manifest, files | key_file)

    def sign_past_entry(
        self, builder: StatementBuilder, line: LedgerLine, hashes: Mapping[str, str]
    ) -> bytes:
        """Return the receipt with its recorded hash in `hashes`, or else one marked as later."""
        statement = builder.build_receipt(line, _get_previous_hash(hashes, line))
        content = signing.sign_statement(statement, self.signer)
        recorded_hash = hashes.get(get_signed_receipt_name(line.entry.number))
        if sha256(content).hexdigest() == recorded_hash:
            return content
        statement["predicate"].update(
            signed_later=True, signed=ledger.get_timestamp(), replaces=recorded_hash
        )
        return signing.sign_statement(statement, self.signer)

    def register_key(self, manifest: Manifest) -> tuple[Manifest, dict[str, bytes]]:
        """Return `manifest` with the signer's public key, and the key file if that is new."""
        manifest = replace(manifest, signing_key_path=self.key_path)
        public_key = signing.format_public_key(self.signer)
        if public_key in manifest.public_keys and (self.directory.path / PUBLIC_KEY).exists():
            return manifest, {}
        if public_key not in manifest.public_keys:
            if manifest.public_keys:
                self.notes.add(KEY_CHANGE_NOTE)
            manifest = replace(manifest, public_keys=[public_key, *manifest.public_keys])
        return manifest, {PUBLIC_KEY: "".join(manifest.public_keys).encode()}

    def create_builder(
        self,
        manifest: Manifest,
        entries: Sequence[LedgerEntry],
        labels: Sequence[str | None] | None = None,
    ) -> StatementBuilder:
        """Return the builder of this run's statements about `entries`."""
        study_name = self.directory.path.resolve().name
        return StatementBuilder(manifest, study_name, entries, labels or manifest.model.labels)

    def describe_model(
        self, manifest: Manifest, hashes: Mapping[str, str], new_entries: Sequence[LedgerEntry] = ()
    ) -> dict[str, object]:
        """Return the predicate for a model that follows the ledger and `new_entries`."""
        directory = self.directory
        entries = [*(directory.read_ledger() if directory.exists else ()), *new_entries]
        inherited_runs = directory.read_inheritance().runs if directory.exists else []
        # An export holds no lock, so the ledger may have grown since `hashes` were read.
        entries = [entry for entry in entries if get_signed_receipt_name(entry.number) in hashes]
        receipt_hashes = [hashes[get_signed_receipt_name(entry.number)] for entry in entries]
        predicate = self.create_builder(manifest, entries).describe_model(receipt_hashes)
        inherited_from = [replace(manifest, key=run.key).study_id for run in inherited_runs]
        return predicate | {"inherited_from": inherited_from, "signed": ledger.get_timestamp()}

    def _sign_training(
        self,
        manifest: Manifest,
        hashes: Mapping[str, str],
        model_hash: str,
        new_entries: Sequence[LedgerEntry] = (),
        *,
        is_later: bool = False,
    ) -> dict[str, bytes]:
        number = len(filter_names(hashes, TRAINING_RECORD_PATTERN)) + 1
        predicate = self.describe_model(manifest, hashes, new_entries) | {
            "number": number,
            "adopted": manifest.external_round_count > 0,
            "model_before": None if is_later else hashes.get(MODEL),
            "signed_later": is_later,
        }
        statement = signing.build_statement(signing.TRAINING, MODEL, model_hash, predicate)
        return {get_training_record_name(number): signing.sign_statement(statement, self.signer)}


def sign_export(
    directory: RunDirectory, output_path: Path, model_hash: str, *, key_path: str | None = None
) -> Path:
    """Sign that `output_path` was exported from the model `model_hash`. Return the record's path.

    The run is locked only if it has unsigned records, or has not used the signing key before.
    """
    issuer, manifest = ReceiptIssuer(directory, key_path), directory.read_manifest()
    if signing.format_public_key(issuer.signer) not in manifest.public_keys:
        with directory.acquire_lock():
            directory.verify()
            issuer.sign_unsigned_records()
            manifest, key_file = issuer.register_key(directory.read_manifest())
            directory.commit(manifest, key_file)
    if manifest.hashes[MODEL] != model_hash:
        raise FedUnlearnError(
            f"Another command changed the model in {directory.path} during the export. Repeat it.",
            code="model-changed-during-export",
        )
    predicate = issuer.describe_model(manifest, manifest.hashes) | {"model": model_hash}
    statement = signing.build_statement(
        signing.EXPORT, output_path.name, signing.hash_file(output_path), predicate
    )
    record_path = output_path.with_name(output_path.name + EXPORT_RECORD_SUFFIX)
    atomic.write_file(record_path, signing.sign_statement(statement, issuer.signer))
    return record_path


def _get_previous_hash(hashes: Mapping[str, str], line: LedgerLine) -> str | None:
    return hashes.get(get_signed_receipt_name(line.entry.number - 1))
