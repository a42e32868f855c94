"""The ledger: one JSON line for each committed request or admission, chained by hashes."""

import json
import secrets
from collections.abc import Iterable
from dataclasses import field
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from pydantic import SkipValidation

from fedunlearn.core.check_results import Check
from fedunlearn.core.config.fields import define_record, dump_record, store_as
from fedunlearn.core.countersignatures import Countersignature, CountersignatureRequest
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.core.quality import Quality, classify_quality
from fedunlearn.core.removal import Removal, classify_removal
from fedunlearn.core.requests import Request, merge_requests
from fedunlearn.core.results import Cost, Disclosure, Guarantee
from fedunlearn.storage import migrations

GENESIS = "0" * 64
# Only the first line of a batch stores these fields. The others have `first_of_batch` instead.
BATCH_FIELDS = {
    *("batch", "settings", "participants", "checks", "statistics_before", "statistics_after"),
    *("notes", "split", "disclosure", "epsilon", "scores", "quality", "kept"),
    *("row_count", "unpurged", "countersignature_request", "countersignatures"),
}


class BrokenLedgerError(ValueError):
    """The ledger's hash chain is invalid, or does not end at the manifest's `ledger_head`."""


@define_record
class LedgerEntry:
    """One line of the ledger."""

    number: int
    time: str
    request: Request
    method: str
    settings: dict[str, Any]
    details: dict[str, Any]
    participants: list[str]
    model_before: str
    model_after: str
    checks: list[Check]
    statistics_before: Annotated[EvaluationStatistics, store_as("tally_before")]
    statistics_after: Annotated[EvaluationStatistics, store_as("tally_after")]
    accepted: bool  # committed although a check failed
    kept: bool  # superseded weights were not deleted
    notes: list[str]
    cost: Cost
    rounds: int | None = None  # of training, before this request
    unavailable_clients: Annotated[list[str], store_as("absent")] = field(default_factory=list)
    split: dict[str, Any] = field(default_factory=dict)  # the run's seed, data and partition
    disclosure: Disclosure | None = None
    epsilon: dict[str, float] = field(default_factory=dict)  # spent so far, by client
    ticket: str | None = None
    submitted: str | None = None  # the time when it was queued
    # The numbers of the requests in one batch, which share its checks and cost.
    # Validation would copy the list for each of them.
    batch: Annotated[list[int], SkipValidation] = field(default_factory=list)
    covered: Request = field(default_factory=Request)  # named, but removed by another request
    # The `unavailable_clients` that were not withdrawing.
    unavailable_retained_clients: Annotated[list[str], store_as("absent_staying")] = field(
        default_factory=list
    )
    admitted: Request = field(default_factory=Request)  # if this line is an admission
    # The clients that take part for the first time: those admitted, or those new in a request.
    joined: list[str] = field(default_factory=list)
    # The held-out and test metrics by key, each before and after the request.
    scores: dict[str, tuple[float, float]] = field(default_factory=dict)
    removal: Removal | None = None  # None for an admission
    quality: Quality | None = None  # None if the model was not changed
    row_count: int | None = None  # of the whole batch, if the clients reported exact counts
    unpurged: list[str] = field(default_factory=list)  # app state that may derive from the data
    countersignature_request: CountersignatureRequest | None = None
    countersignatures: dict[str, Countersignature] = field(default_factory=dict)  # by client
    # Keeps the line's hash, which receipts publish, from confirming a guess of its ids.
    nonce: str = field(default_factory=lambda: secrets.token_hex(16))

    def __post_init__(self) -> None:
        """Derive `removal` and `quality`, which a new entry and those of earlier formats lack."""
        self.quality = self.quality or classify_quality(self.checks)
        if self.removal is None and not self.admitted:
            self.removal = classify_removal(
                self.request,
                self.checks,
                is_exact=self.is_exact or self.method == "none",
                has_epsilon=bool(self.epsilon),
            )

    @property
    def is_exact(self) -> bool:
        """Whether the method guaranteed exact removal."""
        return Guarantee.from_details(self.details) is Guarantee.EXACT

    @property
    def first_of_batch(self) -> int:
        """The number of the first entry in this entry's batch."""
        return self.batch[0] if self.batch else self.number


class LedgerLine(NamedTuple):
    """An entry with its stored bytes, including the line break, and its hash."""

    entry: LedgerEntry
    content: bytes
    hash: str


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def collect_forgotten(entries: Iterable[LedgerEntry], inherited: Request) -> Request:
    """Return `inherited` and all that `entries` have removed, without what they admitted again."""
    forgotten = inherited
    for is_admission, group in groupby(entries, lambda entry: bool(entry.admitted)):
        if is_admission:
            forgotten -= merge_requests(entry.admitted for entry in group)
        else:
            forgotten |= merge_requests(entry.request | entry.covered for entry in group)
    return forgotten.exclusions


def chain_entries(entries: Iterable[LedgerEntry], head: str) -> list[LedgerLine]:
    """Return the lines that `entries` become after the line with the hash `head`."""
    lines: list[LedgerLine] = []
    for entry in entries:
        lines.append(_serialize_entry(entry, lines[-1].hash if lines else head))
    return lines


def _serialize_entry(entry: LedgerEntry, previous_hash: str) -> LedgerLine:
    is_first = entry.number == entry.first_of_batch
    excluded_fields = None if is_first else BATCH_FIELDS
    content = dump_record(entry, mode="json", exclude=excluded_fields)
    if not is_first:
        content["first_of_batch"] = entry.first_of_batch
    content["previous"] = previous_hash
    digest = _hash_line(content)
    return LedgerLine(entry, json.dumps(content | {"hash": digest}).encode() + b"\n", digest)


@lru_cache(maxsize=1)
def parse_ledger(text: bytes, head: str) -> tuple[LedgerEntry, ...]:
    """Parse the ledger `text`, whose hash chain must be intact and end at `head`.

    A command reads one ledger many times, so the result is cached. Do not modify its entries.
    """
    entries: list[LedgerEntry] = []
    previous_hash = GENESIS
    for line_number, line in enumerate(text.splitlines(), start=1):
        try:
            content = dict(json.loads(line))
            digest = content.pop("hash")
            is_valid = digest == _hash_line(content) and content.pop("previous") == previous_hash
            migrations.upgrade_ledger_line(content)
            if first_number := content.pop("first_of_batch", None):
                content |= {name: getattr(entries[first_number - 1], name) for name in BATCH_FIELDS}
            entries.append(LedgerEntry(**content))
        except LookupError, TypeError, ValueError:
            is_valid = False
        if not is_valid:
            raise BrokenLedgerError(f"line {line_number} of the ledger was edited or moved")
        previous_hash = digest
    if previous_hash != head:
        raise BrokenLedgerError("the ledger does not end with the last committed request")
    return tuple(entries)


def _hash_line(content: dict[str, Any]) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
