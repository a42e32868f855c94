"""Resolve a request to the samples that it selects at each client, and validate it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.notes import Notes
from fedunlearn.core.requests import Request, pin_row_numbers, require_row_numbers
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.local_data import LocalData
from fedunlearn.federation.server.round_history import RoundHistory
from fedunlearn.messages import ClientMetadata, MetadataQuery
from fedunlearn.storage import snapshots
from fedunlearn.storage.run_directory import HISTORY
from fedunlearn.storage.run_state import RunState
from fedunlearn.unlearning.methods.interface import Method
from fedunlearn.unlearning.requests.availability import (
    find_clients_without_forget_data,
    find_nonparticipating_targets,
    find_snapshot_clients,
    find_unavailable_clients,
    find_unrecorded_clients,
)
from fedunlearn.unlearning.requests.exclusions import require_training_clients
from fedunlearn.unlearning.requests.parsing import parse_request, read_request_ids
from fedunlearn.unlearning.requests.subjects import (
    drop_removed_subjects,
    find_unmatched_error,
    note_unverified_subjects,
)

STALE_SNAPSHOT = "The stored curvature is that of an earlier model"


@dataclass(frozen=True)
class RequestResolver:
    """Resolves and validates requests against one run. The defaults are the strictest."""

    config: Config
    run: RunState
    notes: Notes
    # The method that will process the request. None resolves it so that any method can.
    method: Method | None = None
    accepts_quorum: bool = False  # `train.quorum` of the retained clients suffices
    accepts_removed_classes: bool = False  # those that may have left with a forgotten client

    def parse_settings(self, federation: Federation, ids: Request) -> Request:
        """Return the request in the settings, with the `ids` of `read_configured_ids`.

        Row numbers are pinned at unavailable clients, which resolve them when they reconnect.
        """
        known_clients = self.get_known_clients(federation)
        request = parse_request(self.config.request, ids, federation.spec, known_clients)
        has_ids = self.run.has_ids_by_client
        unverified = self.select_unverified_ids(federation, request).samples
        clients_without_ids = [name for name in unverified if has_ids.get(name) is False]
        require_row_numbers(request, clients_without_ids)
        return pin_row_numbers(request, clients_without_ids, time.time_ns())

    def collect_metadata(
        self, federation: Federation, request: Request, *, deleted: bool
    ) -> Federation:
        """Return `federation` with the clients' metadata under the new part of `request`.

        The result's request is empty if earlier requests cover all of it. With `deleted`, a client
        without a complete training record accepts ids that match nothing.
        """
        forgotten, is_exact = self.run.forgotten, self._is_exact
        # An exact method may repeat a request, to replace an approximate result.
        new = request if is_exact else replace(request - forgotten, samples=request.samples)
        self.require_target_clients(federation, new)
        query = MetadataQuery(
            fraction=self.config.request.fraction,
            fraction_classes=self.config.request.among,
            deleted=deleted,
            repeat=is_exact,
            needs_labels=self.method is None or self.method.needs_labels,
        )
        resolved = federation.collect_metadata(new, query)
        unverified_ids = self.select_unverified_ids(federation, request).samples
        unverified = Request(
            samples={
                name: ids for name, ids in unverified_ids.items() if name not in forgotten.clients
            }
        )
        if not is_exact:
            unverified -= forgotten
        resolved = resolved.with_scope(request=resolved.request | unverified)
        if self._accepts_empty_classes and not is_exact:
            removed = Request(classes=self._find_empty_classes(resolved))
            resolved = resolved.with_scope(request=resolved.request - removed)
        return resolved if is_exact else drop_removed_subjects(self.run, resolved)

    def require_matched_ids(self, federation: Federation, request: Request, deleted: bool) -> None:
        """Raise an error if no client has a subject id or a correction that `request` names."""
        if error := find_unmatched_error(self.run, federation, request, deleted=deleted):
            raise error

    def validate(self, federation: Federation, methods: Sequence[Method]) -> None:
        """Raise InputError unless each of `methods` can process the request of `federation`."""
        self._require_matches(federation)
        if federation.request:
            require_training_clients(self.notes, federation)
            self._require_forget_data(federation, methods)
            self._require_history(federation, methods)
            note_unverified_subjects(self.run, self.notes, federation)

    def get_known_clients(self, federation: Federation) -> set[str]:
        """Return the client names that a request may contain."""
        return {*federation.transport.nodes, *self.run.contributors, *self.run.forgotten.clients}

    def select_unverified_ids(self, federation: Federation, request: Request) -> Request:
        """Return the ids and row references of `request` at the clients that are not queried."""
        queried_clients = federation.transport.nodes.keys() - set(self.run.forgotten.clients)
        return Request(
            samples={
                name: ids for name, ids in request.samples.items() if name not in queried_clients
            }
        )

    def require_quorum(self, federation: Federation) -> None:
        """Raise an error if too few of the retained clients are connected."""
        run, quorum = self.run, self.config.train.quorum
        retained = set(run.contributors) - {*run.forgotten.clients, *run.withdrawing_clients}
        if not (missing := sorted(retained - federation.transport.nodes.keys())):
            return
        cause = f"These clients took part in training, but are missing now: {format_list(missing)}."
        if not self.accepts_quorum:
            raise FedUnlearnError(
                f"{cause} Reconnect them, or add them to request.clients. Nothing was changed.",
                code="clients-unavailable",
            )
        connected_count = len(retained) - len(missing)
        if connected_count / len(retained) < quorum:
            raise FedUnlearnError(
                f"{cause} That leaves {connected_count} of {len(retained)}, below"
                f" train.quorum={quorum:g}. Reconnect them, forget them too, or lower train.quorum."
                " Nothing was changed.",
                code="below-quorum",
            )

    def require_target_clients(self, federation: Federation, request: Request) -> None:
        """Raise an error if `request` has new ids at an unavailable client.

        Only that client can verify the ids or compute on their samples. An exact method needs
        neither, unless the ids are row numbers.
        """
        unavailable = find_unavailable_clients(self.run, federation.with_scope(request=request))
        new_ids = (request - self.run.forgotten).samples
        if not (missing := [name for name in unavailable if name in new_ids]):
            return
        all_have_ids = all(map(self.run.has_ids_by_client.get, missing))
        if all_have_ids and self._is_exact:
            self.notes.add(
                f"The ids at {format_list(missing)} were recorded as typed, since no client was"
                " available to verify them. A mistyped id does not exclude its rows from later"
                " training."
            )
            return
        alternative = ", use method=retrain to train anew without them" if all_have_ids else ""
        raise FedUnlearnError(
            f"The request names rows of clients that are unavailable: {format_list(missing)}. Wait"
            f" for them{alternative}, or forget them as a whole.",
            code="target-clients-unavailable",
        )

    @property
    def _is_exact(self) -> bool:
        return self.method is not None and self.method.always_exact

    @property
    def _accepts_empty_classes(self) -> bool:
        """Return whether a requested class without samples is recorded as removed, not rejected."""
        return self.accepts_removed_classes and bool(self.run.forgotten.clients)

    def _find_empty_classes(self, federation: Federation) -> list[int]:
        """Return the newly requested classes of which no remaining client has ever had a sample."""
        request, clients = federation.request, federation.clients
        expected_clients = {*request.clients, *find_unavailable_clients(self.run, federation)}
        if expected_clients - clients.keys() or find_unrecorded_clients(self.config, federation):
            return []
        matched = {index for client in clients.values() for index in client.matched_classes}
        return sorted({*request.classes} - {*matched, *self.run.forgotten.classes})

    def _require_matches(self, federation: Federation) -> None:
        """Raise InputError if the request has unknown ids, or matches no sample or all of them."""
        clients = federation.clients
        if messages := [
            describe_unknown_ids(name, client)
            for name, client in clients.items()
            if client.unknown_count
        ]:
            raise InputError("\n".join(messages), code="unknown-ids")
        empty_classes = self._find_empty_classes(federation)
        if empty_classes and not self._accepts_empty_classes:
            description = Request(classes=empty_classes).describe(federation.spec.labels)
            raise InputError(
                f"The request matches nothing: no client has {description}.",
                code="request-matches-nothing",
            )
        fraction = self.config.request.fraction
        if fraction and not federation.request and not self.run.forgotten:
            raise InputError(
                f"The request matches nothing: request.fraction={fraction:g} is too small.",
                code="request-matches-nothing",
            )
        if not any(client.retained for client in clients.values()):
            condition = ", given the requests that wait" if federation.scope.pending else ""
            raise InputError(
                f"The request matches everything: no training row would be left{condition}.",
                code="request-matches-everything",
            )

    def _require_forget_data(self, federation: Federation, methods: Sequence[Method]) -> None:
        """Raise InputError if a method needs inaccessible forget data. Note any limits."""
        run, notes, directory = self.run, self.notes, self.run.directory
        snapshot_clients = find_snapshot_clients(run, federation)
        without_data = find_clients_without_forget_data(run, federation)
        without_curvature = sorted(set(without_data) - set(snapshot_clients))
        has_stale_snapshot = bool(
            without_curvature
            and directory.exists
            and snapshots.list_stale_snapshots(
                directory, snapshots.get_current_snapshot_id(directory)
            )
        )
        for method in methods:
            blocking_clients = without_curvature if method.needs_curvature else without_data
            if blocking_clients and not method.can_retrain:
                snapshot_hint = f" {STALE_SNAPSHOT}." if has_stale_snapshot else ""
                client_list = format_list(blocking_clients)
                if federation.clients.has_masked_counts:
                    client_list = f"at least one of {client_list}"
                raise InputError(
                    f"method={method.name} needs the forget data, but these clients have deleted or"
                    " edited some of it, are unavailable, or have fewer rows than"
                    f" privacy.min_samples: {client_list}.{snapshot_hint} Use"
                    " method=auto or method=retrain.",
                    code="forget-data-unavailable",
                )

        if has_stale_snapshot:
            notes.add(f"{STALE_SNAPSHOT}, so it was not used.")
        if methods and all(method.can_retrain for method in methods):
            return  # the other notes concern methods that compute on the forget data
        if snapshot_clients:
            notes.add(
                f"These clients did not take part: {format_list(snapshot_clients)}. The membership"
                " check could not run on their rows. A reset uses their stored curvature, which"
                " removes less of their influence than their participation would."
            )
        unrecorded = find_unrecorded_clients(self.config, federation)
        if unrecorded and methods:
            notes.add(
                "These clients have no record of the rows that they trained on:"
                f" {format_list(unrecorded)}. The result holds only if their files are unchanged."
                " method=auto does not assume that."
            )
        nonparticipants = set(find_nonparticipating_targets(federation))
        if unreported := sorted(nonparticipants - {*snapshot_clients, *run.forgotten.clients}):
            notes.add(
                "These clients sent no statistic of their forget data, being unavailable or below"
                f" privacy.min_samples: {format_list(unreported)}."
            )
        padding_clients = federation.clients.select_names(
            lambda client: 0 < client.forget < client.min_samples <= client.forget + client.retained
        )
        is_solved = federation.is_convex and all(method.solves_convex_models for method in methods)
        has_estimates = (
            federation.privacy.has_public_metadata or federation.clients.has_masked_counts
        )
        if padding_clients and not (is_solved or has_estimates):
            notes.add(
                "These clients had fewer forget rows than privacy.min_samples, so they padded them"
                f" with retained rows to hide them: {format_list(sorted(padding_clients))}."
            )

    def _require_history(self, federation: Federation, methods: Sequence[Method]) -> None:
        """Raise InputError if a method replays past rounds, and the run has no usable ones."""
        run, train = self.run, self.config.train
        method_names = sorted({method.name for method in methods if method.needs_history})
        if method_names and federation.request.subject_ids and federation.privacy.masks_replies:
            raise InputError(
                f"method={format_list(method_names)} reads single clients' models, which would"
                " reveal the clients that have request.subject_ids. Use method=auto.",
                code="method-reveals-subjects",
            )
        if not (method_names and run.directory.exists):
            return
        history = RoundHistory(run.directory.derived / HISTORY, train)
        is_trained = run.directory.read_manifest().total_round_count == train.rounds
        has_requests = run.forgotten - run.inheritance.request
        if has_requests or not (history.is_complete if is_trained else history.rounds):
            raise InputError(
                f"method={format_list(method_names)} needs the clients' models from past rounds,"
                " and this run has none that it may use. Train with train.history=2. A request"
                " deletes them.",
                code="history-unavailable",
            )


def read_configured_ids(config: Config, data: LocalData) -> Request:
    """Return the ids that the settings list, and those that `request.subclass` selects."""
    request = read_request_ids(config.request, config.data)
    if (subclass := config.request.subclass) is None:
        return request
    samples = dict(request.samples)
    subclasses = data.simulated.subclasses if config.data.name == "blobs" else None
    if subclasses is None or subclass not in subclasses[0]:
        raise InputError(
            "request.subclass is for data=blobs, which has the subclasses 0 to 3.",
            code="invalid-subclass",
        )
    training_subclasses, _ = subclasses
    for name, dataset in data.clients.items():
        ids = dataset.ids[training_subclasses[dataset.ids.astype(int)] == subclass].tolist()
        samples[name] = [*samples.get(name, []), *ids]
    return replace(request, samples=samples)


def describe_unknown_ids(client_name: str, metadata: ClientMetadata) -> str:
    """Return the error message for the requested ids that a client does not have."""
    id_list = format_list(
        f"'{sample_id}' (the nearest is '{hint}')" if hint else f"'{sample_id}'"
        for sample_id, hint in metadata.unknown_id_hints.items()
    )
    message = f"Client {client_name} lacks {metadata.unknown_count} of the ids: {id_list}."
    if not metadata.has_ids:
        message += " Its file has no ids, so name rows by number, from 0."
    if metadata.unrecorded:
        message += " If it has deleted those rows, add request.deleted=true."
    return message
