"""One request's printable receipt, for a privacy officer. It names no id."""

from hashlib import sha256

from fedunlearn.core.check_results import Status
from fedunlearn.core.receipt_names import get_signed_receipt_name
from fedunlearn.core.removal import Removal
from fedunlearn.core.signing import read_envelope
from fedunlearn.reporting import receipt_wording
from fedunlearn.reporting.disclosure import (
    describe_disclosure_by_client,
    describe_single_contributor_sums,
)
from fedunlearn.reporting.glossary import get_metric_info
from fedunlearn.reporting.redaction import Redactor
from fedunlearn.reporting.summaries import APPROXIMATION_CAVEAT, describe_class_residue
from fedunlearn.reporting.templates import load_template
from fedunlearn.storage.ledger import LedgerEntry, LedgerLine

STATUS_LABELS = {Status.PASS: "Passed", Status.INCONCLUSIVE: "Inconclusive", Status.FAIL: "FAILED"}


def get_receipt_name(entry: LedgerEntry) -> str:
    """Return the file name of the receipt of `entry`."""
    return f"receipt-{entry.number}.html"


def render_receipt(line: LedgerLine, signed_receipt: bytes, redactor: Redactor) -> dict[str, bytes]:
    """Return the printable page for `line` by its file name. It restates `signed_receipt`."""
    entry = line.entry
    statement, key_id = read_envelope(signed_receipt)
    text = load_template("receipt.html").render(
        entry=entry,
        signed=statement["predicate"],
        signed_name=get_signed_receipt_name(entry.number),
        signed_hash=sha256(signed_receipt).hexdigest(),
        key_id=key_id,
        wording=receipt_wording,
        redact=redactor.redact_text,
        summary=summarize_entry(entry),
        status_labels=STATUS_LABELS,
        get_metric_info=get_metric_info,
        approximation_caveat=APPROXIMATION_CAVEAT,
        unavailability_notes=describe_unavailable_clients(entry),
        describe_disclosure_by_client=describe_disclosure_by_client,
        describe_single_contributor_sums=describe_single_contributor_sums,
        class_residue=describe_class_residue(entry.checks, entry.details),
    )
    return {get_receipt_name(entry): text.encode()}


def summarize_entry(entry: LedgerEntry) -> str:
    """Return a sentence on what `entry` did, and on the results of its checks."""
    if entry.admitted and entry.joined:
        return "Joined the study: training uses this data from now on."
    if entry.admitted:
        return "Admitted again: later training may use this data."
    if not entry.request:
        return "Nothing was left to remove: other requests had removed this data."
    if entry.method == "none":
        return "Nothing to remove: the model was never trained on this data, and is unchanged."
    statuses = [check.status for check in entry.checks]
    failed_count = statuses.count(Status.FAIL)
    inconclusive_count = statuses.count(Status.INCONCLUSIVE)
    failures = f"{failed_count} of {len(statuses)} checks"
    inconclusive = f"{inconclusive_count} of {len(statuses)} checks"
    if entry.is_exact:
        summary = "Removed exactly: the model was retrained without this data."
        if entry.quality:
            summary += f" Quality: {entry.quality}."
        return f"{summary} But {failures} FAILED." if failed_count else summary
    if failed_count:
        return f"FAILED {failures}: the model was replaced, but the result has a fault."
    if entry.removal is Removal.UNVERIFIED:
        return (
            "Removal unverified: the model was replaced, but no check shows that the data has gone."
        )
    if entry.removal is Removal.BOUNDED:
        return "Removal bounded: only differential privacy limits what remains of this data."
    if inconclusive_count:
        return f"Unlearned, but inconclusive in {inconclusive}. None failed."
    return f"Unlearned, and all {len(statuses)} checks passed."


def describe_unavailable_clients(entry: LedgerEntry) -> list[str]:
    """Return sentences on what the unavailability of retained clients means for the result."""
    if not entry.unavailable_retained_clients:
        return []
    sentences = [
        "These clients were unavailable, and are not forgotten:"
        f" {', '.join(entry.unavailable_retained_clients)}."
    ]
    if entry.is_exact:
        sentences.append(
            "The new model was trained without any of their rows, so it may serve them worse until"
            " they train again. No check measured it there."
        )
    elif entry.method != "none":
        sentences.append(
            "The model was repaired and checked without their rows, so it may serve them worse"
            " until they train again."
        )
        if entry.request.classes:
            sentences.append(
                "They may hold rows of the forgotten class, and no check could see whether those"
                " have gone. Making the request again with method=retrain removes them for certain."
            )
    if entry.disclosure and entry.disclosure.secure:
        sentences.append(
            "The masked totals with and without them differ by their own counts of classes and"
            " statistics of columns, so the coordinator could work out the sum of those."
        )
    return [*sentences, "When they return, they leave out all that was forgotten meanwhile."]
