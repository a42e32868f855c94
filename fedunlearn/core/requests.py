"""What a request removes, across all clients and at one client."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property

from fedunlearn.core.config.fields import define_record
from fedunlearn.core.errors import InputError, format_list

type IdsByClient = dict[str, list[str]]


@define_record
class Selection:
    """The samples of one client that a request selects. The fields are those of `Request`."""

    everything: bool = False
    classes: list[int] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    subject_ids: list[str] = field(default_factory=list)
    corrected_ids: list[str] = field(default_factory=list)
    corrected_subject_ids: list[str] = field(default_factory=list)

    @property
    def all_subject_ids(self) -> list[str]:
        """Return the subject ids to forget, followed by those to correct."""
        return [*self.subject_ids, *self.corrected_subject_ids]

    @property
    def corrections(self) -> Selection:
        """Return a selection of all rows, old and new, of the corrected ids."""
        return Selection(ids=self.corrected_ids, subject_ids=self.corrected_subject_ids)


@define_record
class Request:
    """A set of samples: those whose client, class or id is listed.

    `samples` are ids at one client each, and `subject_ids` are ids at whichever clients have them.
    Of the ids in a `corrected_` field, only the rows from before an edit are in the set.
    """

    clients: list[str] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)
    samples: dict[str, list[str]] = field(default_factory=dict)
    subject_ids: list[str] = field(default_factory=list)
    corrected_samples: dict[str, list[str]] = field(default_factory=dict)
    corrected_subject_ids: list[str] = field(default_factory=list)

    def get_selection(self, client: str) -> Selection:
        """Return the part of this request that applies to `client`."""
        return Selection(
            everything=client in self.clients,
            classes=self.classes,
            ids=self.samples.get(client, []),
            subject_ids=self.subject_ids,
            corrected_ids=self.corrected_samples.get(client, []),
            corrected_subject_ids=self.corrected_subject_ids,
        )

    @property
    def names_rows(self) -> bool:
        """Return whether the request removes rows by their client or id, and not by class alone."""
        return bool(self.clients or self.samples or self.subject_ids)

    @property
    def named_clients(self) -> set[str]:
        """Return the clients that withdraw, or whose local ids are listed."""
        return {*self.clients, *self.samples, *self.corrected_samples}

    @property
    def all_subject_ids(self) -> list[str]:
        """Return the subject ids to forget, followed by those to correct."""
        return [*self.subject_ids, *self.corrected_subject_ids]

    @property
    def exclusions(self) -> Request:
        """Return the part that later training excludes, which is all but the corrections."""
        return replace(self, corrected_samples={}, corrected_subject_ids=[])

    @property
    def corrections(self) -> Request:
        """Return the part whose old rows leave the model, while the new ones stay in training."""
        return Request(
            corrected_samples=self.corrected_samples,
            corrected_subject_ids=self.corrected_subject_ids,
        )

    @cached_property
    def _id_sets(self) -> dict[str, frozenset[str]]:
        """Index the ids by client, so that subtracting a large request many times stays cheap."""
        return {client: frozenset(ids) for client, ids in self.samples.items()}

    @cached_property
    def _subject_id_set(self) -> frozenset[str]:
        return frozenset(self.subject_ids)

    def __or__(self, other: Request) -> Request:
        return merge_requests([self, other])

    def __sub__(self, other: Request) -> Request:
        return Request(
            clients=sorted({*self.clients} - {*other.clients}),
            classes=sorted({*self.classes} - {*other.classes}),
            samples=_subtract_ids(self.samples, other._id_sets),
            subject_ids=sorted({*self.subject_ids} - other._subject_id_set),
            corrected_samples=_subtract_ids(self.corrected_samples, other.corrected_samples),
            corrected_subject_ids=sorted(
                {*self.corrected_subject_ids} - {*other.corrected_subject_ids}
            ),
        )

    def __and__(self, other: Request) -> Request:
        return self - (self - other)

    def __bool__(self) -> bool:
        has_corrections = self.corrected_samples or self.corrected_subject_ids
        return bool(self.names_rows or self.classes or has_corrections)

    def __str__(self) -> str:
        return self.describe(None)

    def describe(self, labels: Sequence[str | None] | None) -> str:
        """Summarize the request in words. `labels` are the class names, if there are any."""
        classes = [labels[index] or index for index in self.classes] if labels else self.classes
        parts = []
        if self.clients:
            noun = "clients" if len(self.clients) > 1 else "client"
            parts.append(f"{noun} {format_list(self.clients)}")
        if classes:
            noun = "classes" if len(classes) > 1 else "class"
            parts.append(f"{noun} {format_list(classes)}")
        parts += _describe_ids(self.samples, self.subject_ids, "")
        if corrected := _describe_ids(
            self.corrected_samples, self.corrected_subject_ids, "corrected "
        ):
            parts.append(f"the old rows of {' and '.join(corrected)}")
        return " and ".join(parts)


def _describe_ids(samples: IdsByClient, subject_ids: list[str], adjective: str) -> list[str]:
    counts = {"sample": sum(map(len, samples.values())), "subject": len(subject_ids)}
    return [
        f"{count} {adjective}{noun}{'s' if count > 1 else ''}"
        for noun, count in counts.items()
        if count
    ]


def _subtract_ids(samples: IdsByClient, removed: Mapping[str, Collection[str]]) -> IdsByClient:
    remaining = {
        client: sorted(set(ids).difference(removed.get(client, ())))
        for client, ids in samples.items()
    }
    return {client: ids for client, ids in remaining.items() if ids}


def _merge_ids(parts: Iterable[IdsByClient]) -> IdsByClient:
    merged: defaultdict[str, set[str]] = defaultdict(set)
    for samples in parts:
        for client, ids in samples.items():
            merged[client].update(ids)
    return {client: sorted(merged[client]) for client in sorted(merged)}


def merge_requests(requests: Iterable[Request]) -> Request:
    """Return the sorted union of `requests`, in time that is linear in their total size."""
    parts = list(requests)
    return Request(
        clients=sorted({name for part in parts for name in part.clients}),
        classes=sorted({index for part in parts for index in part.classes}),
        samples=_merge_ids(part.samples for part in parts),
        subject_ids=sorted({name for part in parts for name in part.subject_ids}),
        corrected_samples=_merge_ids(part.corrected_samples for part in parts),
        corrected_subject_ids=sorted(
            {name for part in parts for name in part.corrected_subject_ids}
        ),
    )


def require_row_numbers(request: Request, clients: Collection[str]) -> None:
    """Raise InputError if `request` names a row of `clients` by anything but a row number."""
    samples = _merge_ids([request.samples, request.corrected_samples])
    for client in sorted(samples.keys() & clients):
        if invalid := [f"'{name}'" for name in samples[client] if not name.isdecimal()]:
            raise InputError(
                f"The file of client {client} has no ids, so name its rows by number, from 0."
                f" These are not row numbers: {format_list(invalid)}.",
                code="row-number-expected",
            )


def pin_row_numbers(request: Request, clients: Collection[str], timestamp_ns: int) -> Request:
    """Replace each row number at `clients` by the row reference `NUMBER@TIMESTAMP_NS`.

    A client resolves a row reference in the row order that the run had last seen at that time, so
    it identifies one row however the file changes afterwards.
    """

    def pin_ids(samples: IdsByClient) -> IdsByClient:
        return samples | {
            client: [f"{row_number}@{timestamp_ns}" for row_number in samples[client]]
            for client in samples.keys() & clients
        }

    return replace(
        request,
        samples=pin_ids(request.samples),
        corrected_samples=pin_ids(request.corrected_samples),
    )


def parse_row_reference(name: str) -> tuple[int, int] | None:
    """Return the row number and the timestamp in `name`, or None if it is no row reference."""
    row_number, _, timestamp_ns = name.partition("@")
    is_reference = row_number.isdecimal() and timestamp_ns.isdecimal()
    return (int(row_number), int(timestamp_ns)) if is_reference else None
