"""The command `salt`: give the salts with which one person can verify that receipts cover them."""

from dataclasses import dataclass

from fedunlearn.core.commitments import derive_salt, normalize_id
from fedunlearn.core.errors import InputError
from fedunlearn.core.receipt_names import get_signed_receipt_name
from fedunlearn.reporting.receipt_statements import derive_salt_secret, list_named_ids
from fedunlearn.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class Salt:
    """The salt of one id in the file `receipt`. `client` is None if the id applies everywhere."""

    receipt: str
    client: str | None
    salt: str


def list_salts(run_path: str, subject_id: str) -> list[Salt]:
    """Return the salt of `subject_id` for each ledger entry and client that names it."""
    directory, subject_id = RunDirectory.from_setting(run_path, "salt"), normalize_id(subject_id)
    manifest = directory.read_manifest()
    salts = [
        Salt(
            receipt=get_signed_receipt_name(line.entry.number),
            client=client or None,
            salt=derive_salt(derive_salt_secret(manifest, line), client, subject_id),
        )
        for line in directory.read_ledger_lines()
        for client, named_id in list_named_ids(line.entry)
        if normalize_id(named_id) == subject_id
    ]
    if not salts:
        raise InputError(
            f"No completed request in {directory.path} names the id {subject_id}. Write it as the"
            " ledger does.",
            code="id-not-in-ledger",
        )
    return salts
