"""Merge the requests of one `forget` into a single request, and set aside the invalid ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.core.notes import Notes
from fedunlearn.core.requests import Request, merge_requests
from fedunlearn.federation.server.federation import Federation
from fedunlearn.messages import ClientMetadata
from fedunlearn.privacy.differential_privacy.budget_checks import require_request_budget
from fedunlearn.storage.request_queue import Submission
from fedunlearn.unlearning.requests.availability import find_unavailable_clients, was_trained_on
from fedunlearn.unlearning.requests.parsing import (
    require_known_clients,
    require_ticket_not_in_ledger,
)
from fedunlearn.unlearning.requests.resolution import RequestResolver, describe_unknown_ids

REUSED_SAMPLES_NOTE = (
    "The rows of a request that was set aside were trained on once more, since too few would"
    " have been left without them."
)


@dataclass(frozen=True)
class BatchItem:
    """The request of one ledger entry, with its ids as their clients resolved them."""

    request: Request
    ticket: str | None = None
    submission: Submission | None = None  # if it came from the queue


@dataclass
class Batch:
    """The requests to process together. `collect_metadata` sorts them into `items` and `errors`.

    Without `submissions`, the batch is the single request in the settings.
    """

    resolver: RequestResolver
    submissions: Sequence[Submission] = ()
    unselected: Sequence[Submission] = ()  # pending submissions that stay in the queue
    configured_ids: Request = field(default_factory=Request)  # of the settings
    items: list[BatchItem] = field(default_factory=list)
    errors: dict[str, FedUnlearnError] = field(default_factory=dict)  # by ticket
    # Invalid tickets whose samples stay in training, since the valid ones need them.
    _trainable_tickets: set[str] = field(default_factory=set)

    def collect_metadata(self, federation: Federation) -> Federation:
        """Return `federation` under all valid requests. If all are valid, that takes one query."""
        if not self.submissions:
            return self._resolve_configured_request(federation)
        self.resolver.require_quorum(federation)
        requests = self._look_up_requests(federation)
        valid = [submission for submission in self.submissions if submission.ticket in requests]
        resolved = self._resolve_submissions(federation, valid)
        if self._set_aside_unmatched(resolved, valid):
            valid = [submission for submission in valid if submission.ticket not in self.errors]
            resolved = self._resolve_submissions(federation, valid)
        if self._find_error(resolved):
            valid = self._filter_valid(federation, [], valid)
            resolved = self._resolve_submissions(federation, valid)
            if valid and self._find_error(resolved):  # too few samples remain without the others
                self._trainable_tickets.update(self.errors)
                resolved = self._resolve_submissions(federation, valid)
        self._write_errors_to_queue()
        if not valid:
            error_type = type(next(iter(self.errors.values())))
            raise error_type("\n".join(["No request could be honoured.", *self.describe_errors()]))
        if self._trainable_tickets:
            self.resolver.notes.add(REUSED_SAMPLES_NOTE)
        self.items = [
            BatchItem(requests[submission.ticket], submission.ticket, submission)
            for submission in valid
        ]
        return resolved

    def describe_errors(self) -> list[str]:
        """Return a note for each invalid ticket. It may quote ids, so it is never stored."""
        return [
            f"Ticket {ticket} was set aside. {self._format_error(ticket)}" for ticket in self.errors
        ]

    def _resolve_configured_request(self, federation: Federation) -> Federation:
        """Collect metadata under the request in the settings. It gets no item if it is a repeat.

        One request needs no separate lookup of its ids, which saves a round trip.
        """
        resolver, run, settings = self.resolver, self.resolver.run, self.resolver.config.request
        request = resolver.parse_settings(federation, self.configured_ids)
        resolver.require_quorum(federation)
        resolved = resolver.collect_metadata(federation, request, deleted=settings.deleted)
        resolver.require_matched_ids(resolved, request, settings.deleted)
        # What left with a forgotten client is recorded too, so that no admission restores it.
        unverified = resolver.select_unverified_ids(resolved, request)
        covered = replace(unverified, classes=request.classes, subject_ids=request.subject_ids)
        recorded = resolved.request | (covered - run.forgotten)
        if recorded.corrections and not was_trained_on(run, resolved):  # a repeat changes nothing
            recorded -= merge_requests(entry.request for entry in run.directory.read_ledger())
        is_new = bool(recorded - run.forgotten)
        if is_new:
            require_ticket_not_in_ledger(settings.ticket, run.directory.read_ledger())
        if is_new or (recorded and not self._is_repeated_retraining(resolved)):
            self.items = [BatchItem(recorded, settings.ticket)]
        return resolved

    def _is_repeated_retraining(self, federation: Federation) -> bool:
        """Return whether the ledger ends with this same retraining, as after a crash and rerun."""
        config, directory = self.resolver.config, self.resolver.run.directory
        manifest, entries = directory.read_manifest(), directory.read_ledger()
        if not (federation.request and entries):
            return False
        last = entries[-1]
        return (
            (last.method, last.request) == (config.method.name, federation.request)
            and last.is_exact
            and last.rounds == manifest.total_round_count
            and not federation.clients.keys() & set(last.unavailable_retained_clients)
            and bool(last.split)  # earlier releases could retrain on forgotten samples
            and TrainConfig(**manifest.config["train"]) == config.train
        )

    def _look_up_requests(self, federation: Federation) -> dict[str, Request]:
        """Return, by ticket, the resolved requests whose clients and ids exist."""
        resolver = replace(self.resolver, notes=Notes())  # the final resolution adds the notes
        known_clients = resolver.get_known_clients(federation)
        unavailable_clients = set(find_unavailable_clients(resolver.run, federation))
        requests = {}
        for deleted in (False, True):
            group = [submission for submission in self.submissions if submission.deleted == deleted]
            submitted_ids = self._merge_requests(group).samples
            replies = federation.look_up_ids(submitted_ids, deleted)
            id_maps = {
                client: dict(zip(submitted_ids[client], reply.ids, strict=True))
                for client, reply in replies.items()
            }
            for submission in group:
                request = self._pinned_requests[submission.ticket]
                try:
                    if not request:
                        message = submission.problem or "It names nothing."
                        raise InputError(message, code="empty-request")
                    require_known_clients(request.named_clients, known_clients)
                    if unavailable_clients & request.samples.keys():
                        resolver.require_target_clients(federation, request)
                    samples = {
                        client: [id_maps[client][sample_id] for sample_id in ids]
                        for client, ids in request.samples.items()
                        if client in id_maps
                    }
                    for client, resolved_ids in samples.items():
                        _require_known_ids(client, replies[client], submission, resolved_ids)
                except FedUnlearnError as error:
                    self.errors[submission.ticket] = error
                    continue
                unverified = resolver.select_unverified_ids(federation, request)
                requests[submission.ticket] = replace(request, samples=samples) | unverified
        return requests

    def _set_aside_unmatched(self, federation: Federation, submissions: list[Submission]) -> bool:
        """Store an error for each submission with an id that no client has. Return if any has."""
        error_count = len(self.errors)
        for submission in submissions:
            request = self._pinned_requests[submission.ticket]
            try:
                self.resolver.require_matched_ids(federation, request, submission.deleted)
            except FedUnlearnError as error:
                self.errors[submission.ticket] = error
        return len(self.errors) > error_count

    def _filter_valid(
        self, federation: Federation, accepted: list[Submission], candidates: list[Submission]
    ) -> list[Submission]:
        """Return `accepted`, extended by those `candidates` that are valid on top of it.

        A group of candidates is divided further only if it fails as a whole, so the number of
        metadata queries for each invalid request is logarithmic in the number of candidates.
        """
        for group in _split_candidates(candidates):
            trial = self._resolve_submissions(federation, [*accepted, *group], exclude_others=False)
            if not (error := self._find_error(trial)):
                accepted = [*accepted, *group]
            elif len(group) > 1:
                accepted = self._filter_valid(federation, accepted, group)
            else:
                self.errors[group[0].ticket] = error
                if not trial.clients.training_clients:
                    self._trainable_tickets.add(group[0].ticket)
        return accepted

    def _resolve_submissions(
        self, federation: Federation, submissions: list[Submission], exclude_others: bool = True
    ) -> Federation:
        """Collect metadata under `submissions`, by default without other pending samples."""
        excluded_tickets = self.errors.keys() - self._trainable_tickets
        invalid = [other for other in self.submissions if other.ticket in excluded_tickets]
        pending = self._merge_requests([*invalid, *self.unselected] if exclude_others else [])
        return self.resolver.collect_metadata(
            federation.with_scope(pending=pending.exclusions),
            self._merge_requests(submissions),
            deleted=any(submission.deleted for submission in submissions),
        )

    def _find_error(self, federation: Federation) -> InputError | None:
        """Return the error that would reject the request of `federation`. It adds no note."""
        config, run = self.resolver.config, self.resolver.run
        round_count = max(1, run.directory.read_manifest().total_round_count)
        try:
            replace(self.resolver, notes=Notes()).validate(federation, [config.method])
            if was_trained_on(run, federation):
                trained = federation.with_train(rounds=round_count)
                require_request_budget(config, run.directory, trained, config.method)
        except InputError as error:
            return error
        return None

    def _write_errors_to_queue(self) -> None:
        """Store each submission's error, or its absence, for `status` to show."""
        queue = self.resolver.run.queue
        with queue.acquire_lock():
            for submission in self.submissions:
                updated = replace(submission, problem=self._format_error(submission.ticket))
                if submission.request and updated != submission and queue.is_unchanged(submission):
                    queue.write(updated)

    def _format_error(self, ticket: str) -> str:
        return str(self.errors.get(ticket, ""))

    @cached_property
    def _pinned_requests(self) -> dict[str, Request]:
        """Return the request of each pending ticket, with its row numbers pinned."""
        has_ids = self.resolver.run.has_ids_by_client
        pending = [*self.submissions, *self.unselected]
        return {submission.ticket: submission.get_pinned_request(has_ids) for submission in pending}

    def _merge_requests(self, submissions: Sequence[Submission]) -> Request:
        return merge_requests(
            self._pinned_requests[submission.ticket] for submission in submissions
        )


def _split_candidates(candidates: list[Submission]) -> list[list[Submission]]:
    """Divide `candidates` into consecutive groups, which are smaller unless there is just one.

    Requests for clients and classes are the usual causes of an error, so the middle one of those
    gets a separate group. Without any, the groups are the two halves.
    """
    indices = [
        index
        for index, submission in enumerate(candidates)
        if submission.request.clients or submission.request.classes
    ]
    start = indices[(len(indices) - 1) // 2] if indices else len(candidates) // 2
    stop = start + 1 if indices else start
    groups = candidates[:start], candidates[start:stop], candidates[stop:]
    return [group for group in groups if group]


def _require_known_ids(
    client: str, reply: ClientMetadata, submission: Submission, resolved_ids: list[str]
) -> None:
    """Raise InputError if the client resolved one of the submitted ids to an empty string."""
    pairs = zip(submission.request.samples[client], resolved_ids, strict=True)
    if unknown_ids := dict.fromkeys(submitted for submitted, resolved in pairs if not resolved):
        reply = replace(reply, ids=[], unknown_id_hints=unknown_ids, unknown_count=len(unknown_ids))
        raise InputError(describe_unknown_ids(client, reply), code="unknown-ids")
