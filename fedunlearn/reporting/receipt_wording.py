"""Plain sentences for the facts in a signed statement, shared by `verify` and the HTML receipt."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from fedunlearn.core import signing
from fedunlearn.core.errors import format_list

type Predicate = Mapping[str, Any]

# By the value of `removal`: the short answer, and its meaning.
REMOVAL_ANSWERS = {
    "exact": (
        "Yes, exactly.",
        "No part of the new model was computed from this data.",
    ),
    "tested": (
        "Probably: the tests found no trace.",
        "The model was adjusted, not trained anew. A test that could have detected the data has"
        " passed. That is evidence, and no proof.",
    ),
    "bounded": (
        "Only within a bound.",
        "Differential privacy limits what the model can reveal about each row. No test shows more.",
    ),
    "unverified": (
        "Not shown.",
        "The model was replaced, but no check shows that the data has gone. The operator can"
        " repeat the request with method=retrain, which is exact.",
    ),
}
NEVER_TRAINED_ANSWER = (
    "Yes: nothing to remove.",
    "The model was never trained on this data, and later training leaves it out.",
)
REMOVED_BEFORE_ANSWER = (
    "See the earlier receipts.",
    "Nothing was left to remove: other requests had removed this data.",
)
QUALITY_ANSWERS = {
    "preserved": (
        "Yes.",
        "On the remaining data, it scores within the set limits of the old model.",
    ),
    "unconfirmed": (
        "Not certain.",
        "No test shows that it is worse, but none could rule that out, often for lack of rows.",
    ),
    "degraded": ("No: it is worse.", "On the remaining data, it scores below the set limits."),
    None: ("Not measured.", "No check of its accuracy could run."),
}
CORRECTION_NOTE = (
    "Rows were corrected: the old rows are what was removed, and the corrected rows stay in"
    " training."
)
UNCHANGED_ANSWER = ("It is unchanged.", "This request did not alter the model.")


def format_count(count: int, singular: str, plural: str) -> str:
    """Return `count` followed by the matching noun."""
    return f"{count:,} {singular if count == 1 else plural}"


def format_time(timestamp: str) -> str:
    """Return the UTC `timestamp` of a ledger entry as "2 January 2027, 09:30 UTC"."""
    time = datetime.fromisoformat(timestamp)
    return f"{time.day} {time:%B %Y, %H:%M} UTC"


def describe_named_data(predicate: Predicate) -> str:
    """Return what a receipt's request named, such as "the records of 2 people"."""
    parts = []
    if clients := predicate["clients"]:
        parts.append(f"all data of client{'s' * (len(clients) > 1)} {format_list(clients)}")
    if classes := predicate["classes"]:
        parts.append(f"all rows of class{'es' * (len(classes) > 1)} {format_list(classes)}")
    nouns = ("person", "people") if predicate["people"] else ("listed row", "listed rows")
    if removed_count := len(predicate["commitments"]) - predicate["corrected_ids"]:
        prefix = "the records of " if predicate["people"] else ""
        parts.append(prefix + format_count(removed_count, *nouns))
    if corrected_count := predicate["corrected_ids"]:
        parts.append(f"the records of {format_count(corrected_count, *nouns)} before a correction")
    return ", and ".join(parts)


def describe_row_count(predicate: Predicate) -> str:
    """Return the number of removed rows with its scope, or "" if it is unknown."""
    if predicate["rows"] is None:
        return ""
    text = format_count(predicate["rows"], "row", "rows")
    first, last = predicate["batch"]["first"], predicate["batch"]["last"]
    if first != last:
        text += f" for requests {first} to {last} together"
    return f"{text} at the available clients" if predicate["unavailable"] else text


def get_removal_answer(predicate: Predicate) -> tuple[str, str]:
    """Return the answer to "has the data gone from the model?", and its meaning."""
    if predicate["removed_before"]:
        return REMOVED_BEFORE_ANSWER
    if predicate["method"] == "none":
        return NEVER_TRAINED_ANSWER
    return REMOVAL_ANSWERS[predicate["removal"]]


def get_quality_answer(predicate: Predicate) -> tuple[str, str]:
    """Return the answer to "is the model still good?", and its meaning."""
    if predicate["method"] == "none":
        return UNCHANGED_ANSWER
    return QUALITY_ANSWERS[predicate["quality"]]


def list_warnings(predicate: Predicate) -> list[str]:
    """Return a sentence for each fact that weakens a receipt."""
    warnings = []
    if predicate["failed_check_accepted"]:
        warnings.append("A check FAILED, and the operator committed the result all the same.")
    if predicate["superseded_model_kept"]:
        warnings.append("The operator kept the superseded model, which still holds this data.")
    if names := predicate["unpurged"]:
        warnings.append(
            f"This app state was not purged, and may derive from the data: {', '.join(names)}."
        )
    return warnings


def describe_signing_time(predicate: Predicate) -> str:
    """Return a sentence if the record was signed after its event, or else ""."""
    if not predicate.get("signed_later"):
        return ""
    return (
        f"Signed later, on {predicate['signed']}, from the run's records. The signature does not"
        " show that they were unchanged until then."
    )


def describe_statement(statement: signing.Statement) -> list[str]:
    """Return the lines that `verify` prints for a statement, without control characters."""
    predicate = statement["predicate"]
    is_receipt = statement["predicateType"] == signing.RECEIPT
    lines = [
        f"Study: {predicate['study']['name']} ({predicate['study']['id']})",
        *(_describe_receipt(predicate) if is_receipt else _describe_model_record(predicate)),
        f"Model: SHA-256 {signing.get_subject_hash(statement)}",
        describe_signing_time(predicate),
    ]
    return ["".join(filter(str.isprintable, line)) for line in lines if line]


def _describe_receipt(predicate: Predicate) -> list[str]:
    ticket = f", ticket {predicate['ticket']}" if predicate["ticket"] else ""
    submitted = f", submitted {predicate['submitted']}" if predicate["submitted"] else ""
    heading = (
        f"Request {predicate['number']}{ticket}{submitted}, completed {predicate['completed']}"
    )
    if predicate["kind"] == "admission":
        action = "Joined the study" if predicate["joined"] else "Admitted to training again"
        return [heading, f"{action}: {describe_named_data(predicate)}"]
    rows, norm = describe_row_count(predicate), predicate["gradient_norm"]
    clients = ", ".join(predicate["countersignatures"])
    return [
        heading,
        f"Asked to remove: {describe_named_data(predicate)}" + (f" ({rows})" if rows else ""),
        CORRECTION_NOTE if predicate["corrected_ids"] else "",
        f"Has the data gone? {get_removal_answer(predicate)[0]} (removal={predicate['removal']},"
        f" method={predicate['method']})",
        "" if norm is None else f"Gradient norm on the retained rows: {norm:.2g}",
        f"Is the model still good? {get_quality_answer(predicate)[0]}",
        *(f"Warning: {text}" for text in list_warnings(predicate)),
        clients and f"Countersigned by: {clients}",
    ]


def _describe_model_record(predicate: Predicate) -> list[str]:
    requests = predicate["requests"]
    counts = Counter(request["removal"] or "admission" for request in requests)
    summary = ", ".join(f"{count} {removal}" for removal, count in counts.items())
    tickets = format_list(request["ticket"] for request in requests if request["ticket"])
    action = "Exported" if "model" in predicate else "Trained"
    return [
        f"{action}: a model of {predicate['rounds']} rounds, signed {predicate['signed']}",
        f"Requests before it: {len(requests)}" + (f" ({summary})" if summary else ""),
        tickets and f"Their tickets: {tickets}",
        *(f"It inherits the requests of study {study}" for study in predicate["inherited_from"]),
    ]
