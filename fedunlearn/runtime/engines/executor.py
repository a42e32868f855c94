"""The client executor of a simulation, which trains small clients in cohorts."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, groupby
from typing import Any

from flwr.app import Error

from fedunlearn.core.errors import FAILED
from fedunlearn.core.progress import log
from fedunlearn.federation.server.aggregation import AggregationResult, AggregationSpec, Aggregator
from fedunlearn.federation.server.exchange import order_replies
from fedunlearn.federation.server.executor import MessageExecutor
from fedunlearn.federation.server.transport import decode_reply
from fedunlearn.messages import Reply, Train, Update, serialization
from fedunlearn.numerics.models.batching import choose_device
from fedunlearn.numerics.models.weights import copy_to_cpu
from fedunlearn.runtime.engines.simulated_clients import (
    Cohort,
    build_cohort_message,
    encode_context_changes,
)
from fedunlearn.runtime.engines.simulation import Simulation
from fedunlearn.runtime.engines.workload import Workload


@dataclass(frozen=True)
class SimulationExecutor(MessageExecutor):
    """Runs a simulation's plaintext training in cohorts, and sends all other queries as messages.

    A cohort is one client or several, and sends one update. Cohorts do not depend on the engine:
    inline, each is a function call, and on Ray one message. The cost is counted as if each client
    had received and sent a message. If a cohort of several fails, its clients are run one by one
    after all other cohorts, so that only the client at fault is left out.
    """

    # By client, its entry in a `Cohort`, and the size of its whole query context.
    _encoded_contexts: dict[str, tuple[bytes, int]] = field(default_factory=dict)

    def execute_query[R: Reply](self, spec: AggregationSpec[R]) -> AggregationResult[R]:
        """Run `spec.query` on `spec.clients`, and sum the replies."""
        grid, query_context = self.channel.transport.grid, self.channel.query_context
        is_plaintext = not (query_context.privacy.secure or query_context.budget)
        if isinstance(grid, Simulation) and type(spec.query) is Train and is_plaintext:
            return self._execute_training(grid, spec)
        return super().execute_query(spec)

    def _execute_training(
        self, grid: Simulation, spec: AggregationSpec[Any]
    ) -> AggregationResult[Any]:
        transport, query = self.channel.transport, self.channel.drop_frozen_weights(spec.query)
        query_size = serialization.compute_encoded_size(query)
        transport.cost.round_trips += 1
        transport.cost.bytes += sum(query_size + self._encode_context(c)[1] for c in spec.clients)
        workload, cohorts = self._get_workload(grid), [[name] for name in spec.clients]
        if workload and not spec.on_reply:
            cohorts = workload.group_clients(spec.clients, self.metadata, query.local_config)
        result = Aggregator(self.channel, spec).aggregate_valid_replies(
            lambda failures: self._read_updates(grid, spec, query, cohorts, failures)
        )
        if total := result.total:
            total.values = {name: t.cpu().contiguous() for name, t in total.values.items()}
        return result

    def _read_updates(
        self,
        grid: Simulation,
        spec: AggregationSpec[Update],
        query: Train,
        cohorts: Sequence[list[str]],
        failures: dict[str, str] | None,
    ) -> Iterator[tuple[list[str], Update]]:
        """Yield each cohort's clients and valid update. See `Transport.accept_reply`."""
        transport, retried_clients = self.channel.transport, list[str]()
        run_cohorts = self._run_on_ray if grid.pool else self._run_inline
        for names, reply in zip(cohorts, run_cohorts(grid, query, cohorts), strict=True):
            tolerated_failures = failures if len(names) == 1 else {}
            update = transport.accept_reply(names[0], reply, spec.expected, tolerated_failures)
            if update is None and len(names) > 1:
                log.info("A cohort failed, so its %d clients train one by one.", len(names))
                retried_clients += names
            elif isinstance(reply, Update):
                transport.cost.bytes += len(names) * serialization.compute_encoded_size(reply)
            if update is not None:
                for name in names[1:]:
                    transport.disclosure_log.record_reply(name, update)
                if spec.on_reply:
                    update.values = copy_to_cpu(update.values)
                yield names, update
        if retried_clients:
            single_clients = [[name] for name in retried_clients]
            yield from self._read_updates(grid, spec, query, single_clients, failures)

    def _run_inline(
        self, grid: Simulation, query: Train, cohorts: Sequence[list[str]]
    ) -> Iterator[Any]:
        """Yield each cohort's update or error. The weights are copied to the device only once."""
        query_context = self.channel.query_context
        device = choose_device(query_context.device)
        query = replace(query, weights={name: t.to(device) for name, t in query.weights.items()})
        replies = self._iterate_inline_replies(grid, query, cohorts)
        for _ in cohorts:
            started_at, reply = time.monotonic(), next(replies)
            if isinstance(reply, Update):
                reply.values = {name: tensor.detach() for name, tensor in reply.values.items()}
            is_late = time.monotonic() - started_at > grid.timeout
            yield Error(FAILED, "timed out") if is_late else reply

    def _iterate_inline_replies(
        self, grid: Simulation, query: Train, cohorts: Sequence[list[str]]
    ) -> Iterator[Reply | Error]:
        """Yield each cohort's reply. On a GPU, consecutive single clients train concurrently."""
        clients, query_context = grid.simulated_clients, self.channel.query_context
        workload = self._get_workload(grid)
        replica_count = workload.count_replicas(query) if workload else 0
        for is_single, run in groupby(cohorts, lambda names: len(names) == 1):
            for group in batched(run, replica_count or 1, strict=False):
                replies = None
                if is_single and replica_count:
                    members = self._build_cohort([name for (name,) in group])
                    replies = clients.train_concurrently(query, query_context, members)
                yield from replies or (
                    clients.train_clients(query, query_context, self._build_cohort(names))
                    for names in group
                )

    def _get_workload(self, grid: Simulation) -> Workload | None:
        """Return the workload of `grid`, if it describes the model of this executor's queries."""
        workload, model = grid.workload, self.channel.query_context.model
        return workload if workload and workload.federation.spec == model else None

    def _run_on_ray(
        self, grid: Simulation, query: Train, cohorts: Sequence[list[str]]
    ) -> Iterator[Any]:
        """Yield each cohort's update or error. A cohort has the node id of its first client."""
        transport = self.channel.transport
        shared_records = serialization.encode_record(query, "query")
        shared_records |= serialization.encode_record(self.channel.query_context, "query_context")
        nodes = [transport.nodes[names[0]] for names in cohorts]
        messages = [
            build_cohort_message(shared_records, self._build_cohort(names), node)
            for names, node in zip(cohorts, nodes, strict=True)
        ]
        for message in order_replies(transport.exchange_messages(messages), nodes):
            yield decode_reply(message, Update)

    def _build_cohort(self, names: Sequence[str]) -> Cohort:
        return {name: self._encode_context(name)[0] for name in names}

    def _encode_context(self, client: str) -> tuple[bytes, int]:
        if client not in self._encoded_contexts:
            query_context = self.channel.build_query_context(client)
            self._encoded_contexts[client] = (
                encode_context_changes(self.channel.query_context, query_context),
                serialization.compute_encoded_size(query_context),
            )
        return self._encoded_contexts[client]
