"""The simulated clients of one process, which keep their sites between rounds of training."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedunlearn.core.config.fields import get_type_adapter
from fedunlearn.core.progress import log
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client.cohort import CohortMember, train_cohort
from fedunlearn.federation.client.handlers import handle_train
from fedunlearn.federation.client.mechanisms import answer_query
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.client.replica_pool import ReplicaPool
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import QueryContext, Reply, Train, serialization
from fedunlearn.privacy.min_sample_count import MinSampleCount
from fedunlearn.runtime.client_app import client_app, describe_error

FIRST_NODE = serialization.SERVER_NODE + 1
COHORT_ACTION, COHORT_KEY = "cohort", "cohort"
MAX_KEPT_BYTES = 2**29  # of all sites; those beyond it are built again in each round
SITE_BYTES, ROW_BYTES = 20_000, 100  # that a site takes for itself, and for each of its rows
# By client name, the JSON of the fields in which its query context differs from the shared one.
type Cohort = Mapping[str, bytes]


def encode_context_changes(shared: QueryContext, query_context: QueryContext) -> bytes:
    """Return a client's entry in a `Cohort`, given its `query_context`."""
    names = {name for name, value in vars(shared).items() if value != vars(query_context)[name]}
    return get_type_adapter(QueryContext).dump_json(query_context, include=names)


def build_cohort_message(shared_records: Mapping[str, Any], cohort: Cohort, node: int) -> Message:
    """Return the message for `SimulatedClients.train_clients`, given its encoded arguments."""
    content = RecordDict({**shared_records, COHORT_KEY: ConfigRecord(dict(cohort))})
    return serialization.create_message(content, node, f"train.{COHORT_ACTION}")


def _estimate_bytes(site: Site) -> int:
    """Return the memory that `site` takes beside its data set, whose masks it may have decoded."""
    targets = site.dataset.targets
    is_copy = (
        isinstance(targets, np.ndarray) and targets is not site.partition.source_dataset.targets
    )
    return (
        SITE_BYTES + ROW_BYTES * len(site.dataset) + (np.asarray(targets).nbytes if is_copy else 0)
    )


class SimulatedClients:
    """Trains clients without secure aggregation or differential privacy, alone or in cohorts."""

    def __init__(self, datasets: Mapping[str, ClientDataset], model: nn.Module | None) -> None:
        self.datasets, self.cache = datasets, ModelCache(model)
        self._query_context: QueryContext | None = None
        self._members: dict[str, tuple[bytes, CohortMember]] = {}
        self._kept_byte_count = 0
        self._replica_pool: ReplicaPool | None = ReplicaPool()  # None once it has failed

    def build_app(self) -> ClientApp:
        """Build one ClientApp for all clients, whose node ids start at `FIRST_NODE`."""
        named_datasets = list(self.datasets.items())

        def get_client_data(
            context: Context, query_context: QueryContext
        ) -> tuple[str, ClientDataset, QueryContext]:
            return *named_datasets[context.node_id - FIRST_NODE], query_context

        app = client_app(get_client_data, simulated=True, cache=self.cache)
        app.train(COHORT_ACTION)(lambda message, _: self._handle_cohort_message(message))
        return app

    def train_clients(
        self, query: Train, query_context: QueryContext, cohort: Cohort
    ) -> Reply | Error:
        """Return the update of `cohort`. Its tensors are the model's, until the next query."""
        try:
            with self._use_members(query_context, cohort) as members:
                if len(members) > 1:
                    return train_cohort(members, query, MinSampleCount())
                return answer_query(members[0].site, query, handle_train, [MinSampleCount()])
        except Exception as error:
            return describe_error(error, query.kind, ClientPolicy.for_simulation(query_context))

    def train_concurrently(
        self, query: Train, query_context: QueryContext, clients: Cohort
    ) -> list[Reply] | None:
        """Return the update of each of `clients`, from replicas on a GPU, or None if any fails."""
        if self._replica_pool is None:
            return None
        try:
            with self._use_members(query_context, clients) as members:
                return self._replica_pool.train_members(members, query, MinSampleCount())
        except Exception:  # for example, the GPU is out of memory
            log.info("Concurrent training failed, so clients train one by one.", exc_info=True)
            self._replica_pool = None
            return None

    @contextmanager
    def _use_members(
        self, query_context: QueryContext, cohort: Cohort
    ) -> Iterator[list[CohortMember]]:
        """Yield the members of `cohort` for one query, and keep them if it succeeds."""
        if query_context != self._query_context:
            self._members, self._kept_byte_count = {}, 0
            self._query_context = query_context
        try:
            members = [self._get_member(name, query_context, cohort[name]) for name in cohort]
            yield members
        except Exception:
            for name in cohort:  # its record or audit may differ from the one on disk
                self._remove_member(name)
            raise
        for member in members:
            member.site.reset_query_state()

    def clear_members(self) -> None:
        """Release all sites and replicas that are kept."""
        self._members, self._kept_byte_count, self._replica_pool = {}, 0, ReplicaPool()

    def _get_member(self, name: str, shared: QueryContext, changes: bytes) -> CohortMember:
        if (entry := self._members.get(name)) and entry[0] == changes:
            return entry[1]
        self._remove_member(name)
        dataset, query_context = self.datasets[name], replace(shared, **json.loads(changes))
        policy = ClientPolicy.for_simulation(query_context)
        partition = RowPartition(name, dataset, query_context, policy)
        member = CohortMember(Site(partition, self.cache, use_features=Train.accepts_features))
        if (byte_count := self._kept_byte_count + _estimate_bytes(member.site)) <= MAX_KEPT_BYTES:
            self._members[name], self._kept_byte_count = (changes, member), byte_count
        return member

    def _remove_member(self, name: str) -> None:
        if entry := self._members.pop(name, None):
            self._kept_byte_count -= _estimate_bytes(entry[1].site)

    def _handle_cohort_message(self, message: Message) -> Message:
        content: Any = message.content
        reply = self.train_clients(
            serialization.decode_record(content, "query", Train),
            serialization.decode_record(content, "query_context", QueryContext),
            content[COHORT_KEY],
        )
        if isinstance(reply, Error):
            return Message(reply, reply_to=message)
        return Message(
            RecordDict({**serialization.encode_record(reply, "reply")}), reply_to=message
        )
