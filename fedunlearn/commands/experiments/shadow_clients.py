"""The simulated clients that train the shadow models, and each shadow model's request."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from fedunlearn.commands.experiments.audit_sets import AuditSets
from fedunlearn.core.requests import Request
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.sequences import PackedInputs
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models.packing import get_spec_fields, unpack_inputs

# Prefixes of the ids of the rows that a shadow client has in addition to its retained ones.
CANDIDATE, HOLDOUT_CANDIDATE, UNAUDITED = "candidate", "holdout candidate", "unaudited"


@dataclass(frozen=True)
class ShadowClients:
    """Copies of the run's clients, in which the *candidates* replace the audited forget rows.

    The candidates are those rows, followed by their matched unseen rows. A shadow model trains on
    some of them, its members. At a withdrawing client, the others are its holdout rows.

    Attributes:
        candidate_clients: The name of each candidate's client.
        unaudited_ids: By client, the other forget rows. Every shadow model trains on them.
        request: The run's request.
    """

    datasets: dict[str, ClientDataset]
    candidate_clients: list[str]
    unaudited_ids: dict[str, list[str]]
    request: Request

    def select_excluded_rows(self, is_member: np.ndarray) -> Request:
        """Return the rows that a shadow model with the members `is_member` must not use."""
        holdout_copies = is_member & np.isin(self.candidate_clients, self.request.clients)
        return self._select_candidates(CANDIDATE, ~is_member) | self._select_candidates(
            HOLDOUT_CANDIDATE, holdout_copies
        )

    def build_request(self, is_member: np.ndarray) -> Request:
        """Return the run's request, with the members `is_member` as its audited forget rows."""
        rows = self._select_candidates(CANDIDATE, is_member) | Request(samples=self.unaudited_ids)
        withdrawing = self.request.clients
        return Request(
            clients=[name for name in withdrawing if name in self.datasets],
            classes=self.request.classes,
            samples={name: ids for name, ids in rows.samples.items() if name not in withdrawing},
        )

    def _select_candidates(self, id_prefix: str, mask: np.ndarray) -> Request:
        ids_by_client = defaultdict(list)
        for index in np.flatnonzero(mask).tolist():
            ids_by_client[self.candidate_clients[index]].append(f"{id_prefix} {index}")
        return Request(samples=ids_by_client)


def build_shadow_clients(
    federation: Federation, partitions: list[RowPartition], audit_sets: AuditSets
) -> ShadowClients:
    """Return the shadow clients for the request of `federation`, from its clients' `partitions`."""
    candidates = LabeledBatch.concatenate(
        [audit_sets.forget.take(audit_sets.member_indices), audit_sets.unseen]
    )
    candidate_clients = [name for name, _ in audit_sets.member_names] * 2
    audited_names, client_array = set(audit_sets.member_names), np.array(candidate_clients)
    datasets, unaudited_ids = {}, {}
    for client in partitions:
        rows, indices = client.dataset, np.flatnonzero(client_array == client.name)
        is_audited = np.array([(client.name, name) in audited_names for name in rows.ids.tolist()])
        kept = np.flatnonzero(client.retained_mask | client.retained_holdout_mask)
        unaudited = np.flatnonzero(client.forget_mask & ~is_audited)
        holdout_indices = indices if client.name in federation.request.clients else indices[:0]
        if len(unaudited):
            unaudited_ids[client.name] = _format_ids(UNAUDITED, unaudited)
        ids = [
            *rows.ids[kept],
            *_format_ids(UNAUDITED, unaudited),
            *_format_ids(CANDIDATE, indices),
            *_format_ids(HOLDOUT_CANDIDATE, holdout_indices),
        ]
        if not ids:
            continue
        holdout = np.arange(len(ids)) >= len(ids) - len(holdout_indices)
        holdout[: len(kept)] = client.holdout_mask[kept]
        batch = LabeledBatch.concatenate(
            [
                rows.select_batch(np.concatenate([kept, unaudited])),
                candidates.take(torch.from_numpy(np.concatenate([indices, holdout_indices]))),
            ]
        )
        datasets[client.name] = ClientDataset(
            _convert_inputs(federation, batch),
            batch.y.numpy(),
            np.array(ids),
            holdout,
            columns=rows.columns,
            targets=None if batch.targets is None else batch.targets.numpy(),
        )
    return ShadowClients(datasets, candidate_clients, unaudited_ids, federation.request)


def _format_ids(id_prefix: str, indices: np.ndarray) -> list[str]:
    return [f"{id_prefix} {index}" for index in indices.tolist()]


def _convert_inputs(federation: Federation, batch: LabeledBatch) -> np.ndarray | PackedInputs:
    if not (fields := get_spec_fields(federation.spec)):
        return batch.x.numpy()
    inputs = unpack_inputs(fields, batch.x, torch.float32)
    return PackedInputs({name: tensor.numpy() for name, tensor in inputs.items()}, fields)
