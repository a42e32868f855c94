"""The queue of pending requests: one file for each, readable by the run's owner only.

The queue has a separate lock, held only briefly, so it accepts requests while a command runs.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from fedunlearn.core import atomic
from fedunlearn.core.config.fields import define_record, dump_record
from fedunlearn.core.errors import InputError
from fedunlearn.core.requests import Request, merge_requests, pin_row_numbers
from fedunlearn.storage.ledger import LedgerEntry
from fedunlearn.storage.run_directory import LOCK, QUEUE, RunDirectory


@define_record
class Submission:
    """A queued request. Its ids are unresolved, since only their client can look them up."""

    file: str
    ticket: str
    submitted: str
    order: int = 0  # the time of arrival, in nanoseconds since the epoch
    request: Request
    deleted: bool = False  # the setting `request.deleted`
    problem: str = ""  # why the last `forget` skipped it
    cancelled: str | None = None  # the time of cancellation; `request` is then empty

    def get_pinned_request(self, has_ids: Mapping[str, bool]) -> Request:
        """Return `request` with its row numbers pinned to the time of submission.

        `has_ids` says of each client whether its file has ids.
        """
        clients = [name for name in self.request.named_clients if has_ids.get(name) is False]
        return pin_row_numbers(self.request, clients, self.order)


def get_submission_file_name(ticket: str) -> str:
    """Return the queue file's name. It is a hash, since a ticket may be no valid file name."""
    return f"{sha256(ticket.encode()).hexdigest()[:32]}.json"


def merge_submissions(submissions: Iterable[Submission], has_ids: Mapping[str, bool]) -> Request:
    """Return what the submitted requests exclude from training, with their row numbers pinned."""
    requests = (submission.get_pinned_request(has_ids) for submission in submissions)
    return merge_requests(requests).exclusions


def filter_unprocessed(
    submissions: Iterable[Submission], entries: Iterable[LedgerEntry]
) -> list[Submission]:
    """Return those of `submissions` that have no entry in the ledger."""
    processed = {(entry.ticket, entry.submitted) for entry in entries}
    return [
        submission
        for submission in submissions
        if (submission.ticket, submission.submitted) not in processed
    ]


class RequestQueue:
    """The pending requests of one run directory."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory, self.path = run_directory, run_directory.path / QUEUE

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create and lock the queue directory, and finish an interrupted write."""
        self.path.mkdir(0o700, exist_ok=True)
        with FileLock(self.path / LOCK):
            atomic.recover_commit(self.path)
            yield

    def lock_if_present(self) -> AbstractContextManager[None]:
        """Return the queue's lock, without creating a queue for a run that has none."""
        return self.acquire_lock() if self.path.exists() else nullcontext()

    def list_submissions(self) -> list[Submission]:
        """Return the submissions in order of arrival.

        An interrupted commit may have left some that are already in the ledger.
        """
        submissions = filter(None, map(_read_submission, self.path.glob("*.json")))
        return sorted(submissions, key=lambda submission: (submission.order, submission.file))

    def list_pending(self) -> list[Submission]:
        """Return the submissions that are neither cancelled nor in the ledger."""
        submissions = [
            submission for submission in self.list_submissions() if not submission.cancelled
        ]
        return (
            filter_unprocessed(submissions, self.run_directory.read_ledger()) if submissions else []
        )

    def find_pending(self, ticket: str) -> Submission | None:
        """Return the pending submission with `ticket`, if any. No other queue file is read."""
        submission = _read_submission(self.path / get_submission_file_name(ticket))
        if submission is None or submission.cancelled:
            return None
        return next(iter(filter_unprocessed([submission], self.run_directory.read_ledger())), None)

    def require_unused_ticket(self, ticket: str | None) -> None:
        """Raise InputError if a pending request has `ticket`."""
        if ticket is not None and self.find_pending(ticket):
            raise InputError(
                f"Ticket {ticket} already has a pending request. Use a new ticket, or process"
                " that request by passing only request.ticket to forget.",
                code="ticket-pending",
            )

    def write(self, submission: Submission) -> None:
        """Add `submission`, or replace the one with its ticket. The caller must hold the lock."""
        content = json.dumps(dump_record(submission, mode="json"), indent=1).encode()
        atomic.commit_files(self.path, {submission.file: content}, [], private=[submission.file])

    def is_unchanged(self, submission: Submission) -> bool:
        """Return whether `submission` was neither cancelled nor corrected since it was read."""
        stored = _read_submission(self.path / submission.file)
        if stored is None:
            return False
        return stored.request == submission.request and stored.order == submission.order


def _read_submission(path: Path) -> Submission | None:
    try:
        return replace(Submission(**json.loads(path.read_bytes())), file=path.name)
    except FileNotFoundError:  # a concurrent commit has removed it
        return None
    except TypeError, ValueError, RecursionError:
        problem = f"Its file {QUEUE}/{path.name} is damaged. Cancel it, and submit it again."
        return Submission(
            file=path.name, ticket=path.stem, submitted="", request=Request(), problem=problem
        )
