"""The command `status`. It reads the run directory without locking it, and queries no client."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from fedunlearn.core.config.model_settings import NEWTON
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import format_list
from fedunlearn.core.requests import Request
from fedunlearn.core.results import Results
from fedunlearn.reporting.receipt import get_receipt_name, summarize_entry
from fedunlearn.storage import ledger
from fedunlearn.storage.ledger import LedgerEntry
from fedunlearn.storage.request_queue import (
    RequestQueue,
    Submission,
    filter_unprocessed,
    merge_submissions,
)
from fedunlearn.storage.run_directory import MODEL, Manifest, RunDirectory

if TYPE_CHECKING:
    import pandas as pd

# The documented values of `RequestRow.state`.
PENDING, SET_ASIDE, HONOURED = "waiting", "set aside", "honoured"
ADMITTED, JOINED, CANCELLED = "admitted", "joined", "cancelled"
STATES_BY_SECTION = {
    "Waiting": (PENDING, SET_ASIDE),
    "In the ledger": (HONOURED, ADMITTED, JOINED),
    "Cancelled": (CANCELLED,),
}


@dataclass(frozen=True)
class ClientRow:
    """One row of `RunStatus.clients`."""

    client: str
    state: str  # active, leaving or forgotten
    forgotten_ids: int
    epsilon: float | None
    note: str
    joined: str | None  # the time, if it was after the run had started


@dataclass(frozen=True, kw_only=True)
class RequestRow:
    """One row of `RunStatus.requests`."""

    ticket: str | None
    state: str
    request: str  # a description without ids
    submitted: str | None
    closed: str | None = None  # when it entered the ledger, or was cancelled
    receipt: str | None = None
    removal: str | None = None
    quality: str | None = None
    note: str = ""


@dataclass(frozen=True)
class RunStatus:
    """The state of a run's training, clients and requests."""

    headline: str
    client_rows: Sequence[ClientRow]
    request_rows: Sequence[RequestRow]

    @property
    def clients(self) -> pd.DataFrame:
        """Return a table with one row for each client, indexed by its name."""
        return _build_data_frame(self.client_rows, ClientRow).set_index("client")

    @property
    def requests(self) -> pd.DataFrame:
        """Return a table of the requests in the ledger, followed by those in the queue."""
        return _build_data_frame(self.request_rows, RequestRow)

    def __repr__(self) -> str:
        sections = {"Clients": _format_client_rows(self.client_rows)}
        for title, states in STATES_BY_SECTION.items():
            rows = [row for row in self.request_rows if row.state in states]
            sections[title] = [line for row in rows for line in _format_request_row(row)]
        lines = [self.headline]
        for title, section_lines in sections.items():
            if section_lines:
                lines += ["", title, *(f"  {line}" for line in section_lines)]
        return "\n".join(lines)


def run_status(config: Config, explicit_keys: frozenset[str]) -> Results:
    """Return the status of the run in `config.dir` as a headline."""
    return Results(command="status", headline=str(get_status(config.dir)))


def get_status(path: str | None) -> RunStatus:
    """Read the status of the run in the directory `path`."""
    directory = RunDirectory.from_setting(path, "status")
    # Read the queue first: a request that leaves it meanwhile is then in the ledger.
    submissions = RequestQueue(directory).list_submissions()
    entries, manifest = directory.read_ledger(), directory.read_manifest()
    submissions, labels = filter_unprocessed(submissions, entries), manifest.model.labels
    forgotten = ledger.collect_forgotten(entries, directory.read_inheritance().request)
    pending = merge_submissions(submissions, manifest.has_ids)
    request_rows = [
        *(_build_entry_row(entry, labels) for entry in entries),
        *(_build_submission_row(submission, labels) for submission in submissions),
    ]
    return RunStatus(
        _format_headline(directory, manifest, forgotten, request_rows),
        list(_build_client_rows(manifest, entries, forgotten, pending)),
        request_rows,
    )


def _format_headline(
    directory: RunDirectory, manifest: Manifest, forgotten: Request, rows: list[RequestRow]
) -> str:
    states, train = [row.state for row in rows], manifest.config["train"]
    round_count, invalid_count = manifest.total_round_count, states.count(SET_ASIDE)
    progress = f"trained for {round_count} of {train['rounds']} rounds"
    if train.get("optimizer") == NEWTON:
        state = "solved" if manifest.current_weights_file == MODEL else "not solved yet"
        progress = f"{state}, after {round_count} rounds"
    pending_count = states.count(PENDING) + invalid_count
    invalid_text = f" ({invalid_count} set aside)" if invalid_count else ""
    lines = [
        f"Run {directory.path}: {progress}.",
        f"Requests: {pending_count} waiting{invalid_text}, {states.count(HONOURED)} honoured.",
    ]
    if forgotten:
        lines.append(f"Forgotten: {forgotten.describe(manifest.model.labels)}.")
    if (inheritance := directory.read_inheritance()).runs:
        description = inheritance.request.describe(manifest.model.labels) or "no requests"
        paths = format_list(run.path for run in inheritance.runs)
        lines.append(f"Inherited from {paths}: {description}.")
    if pending_count:
        lines.append("The model may hold the data of waiting requests until you run forget.")
    return "\n".join(lines)


def _build_client_rows(
    manifest: Manifest, entries: list[LedgerEntry], forgotten: Request, pending: Request
) -> Iterator[ClientRow]:
    removals = [entry for entry in entries if not entry.admitted]
    join_times = {name: entry.time for entry in entries for name in entry.joined}
    for name in sorted({*manifest.clients, *forgotten.clients}):
        state, note = "leaving" if name in pending.clients else "active", ""
        if name in forgotten.clients:
            state = "forgotten"
        elif removals and name in removals[-1].unavailable_retained_clients:
            note = f"absent from request {removals[-1].number}"
        elif manifest.rounds and name in (last_round := manifest.rounds[-1]).excluded_clients:
            note = f"left out of round {last_round.number}: {last_round.excluded_clients[name]}"
        id_count = len(forgotten.get_selection(name).ids)
        yield ClientRow(
            name, state, id_count, manifest.epsilon.get(name), note, join_times.get(name)
        )


def _build_entry_row(entry: LedgerEntry, labels: Sequence[str | None] | None) -> RequestRow:
    state, note = HONOURED, summarize_entry(entry)
    if entry.admitted:
        state, note = (JOINED, "\n".join(entry.notes)) if entry.joined else (ADMITTED, "")
    if entry.unavailable_clients:
        note += f" Absent: {format_list(entry.unavailable_clients)}."
    return RequestRow(
        ticket=entry.ticket,
        state=state,
        request=(entry.admitted or entry.request | entry.covered).describe(labels),
        submitted=entry.submitted,
        closed=entry.time,
        receipt=get_receipt_name(entry),
        removal=entry.removal,
        quality=entry.quality,
        note=note,
    )


def _build_submission_row(
    submission: Submission, labels: Sequence[str | None] | None
) -> RequestRow:
    return RequestRow(
        ticket=submission.ticket,
        state=CANCELLED if submission.cancelled else SET_ASIDE if submission.problem else PENDING,
        request=submission.request.describe(labels),
        submitted=submission.submitted or None,
        closed=submission.cancelled,
        note=submission.problem,
    )


def _format_client_rows(rows: Sequence[ClientRow]) -> list[str]:
    name_width, lines = max((len(row.client) for row in rows), default=0), []
    for row in rows:
        details = [row.state]
        if row.joined:
            details.append(f"joined {row.joined}")
        if row.forgotten_ids:
            noun = "ids" if row.forgotten_ids > 1 else "id"
            details.append(f"{row.forgotten_ids} {noun} forgotten")
        if row.epsilon is not None:
            details.append(f"has spent ε={row.epsilon:.2f}")
        if row.note:
            details.append(row.note)
        lines.append(f"{row.client:{name_width}}  {'; '.join(details)}")
    return lines


def _format_request_row(row: RequestRow) -> list[str]:
    details = [f"submitted {row.submitted}"] if row.submitted else []
    details.append(f"{row.state} {row.closed}" if row.closed else row.state)
    if row.receipt:
        details.append(row.receipt)
    return [
        ": ".join(filter(None, (row.ticket or "No ticket", row.request))),
        f"  {', '.join(details)}",
        *(f"  {line}" for line in row.note.splitlines()),
    ]


def _build_data_frame(rows: Sequence[Any], row_type: type) -> pd.DataFrame:
    import pandas as pd  # slow to import, and the command line does not need it

    return pd.DataFrame(list(map(asdict, rows)), columns=[field.name for field in fields(row_type)])
