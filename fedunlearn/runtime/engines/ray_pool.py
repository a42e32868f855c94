"""A pool of Ray actors that run clients, and share one copy of the data per node.

Flower's Ray backend polls for messages, keeps a dead actor in its pool, and cannot terminate a
client that hangs. This pool replaces it.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from flwr.app import Message
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.progress import log
from fedunlearn.messages import QueryContext, serialization
from fedunlearn.runtime.engines.ray_worker import BatchResult, Worker, WorkerConfig
from fedunlearn.runtime.engines.resources import Resources
from fedunlearn.runtime.engines.state_mirror import PrimaryState

START_TIMEOUT_SECONDS = 300
STRAGGLER_TIMEOUT_SECONDS = 30
CLOSE_TIMEOUT_SECONDS = 5
TARGET_BATCH_SECONDS = 0.1  # of work per call, which makes the call overhead negligible
MAX_CLUSTER_ATTEMPTS = 3  # a node failure is not the fault of the message's client


@dataclass(eq=False)
class WorkerHandle:
    """An actor, and its pending calls as pairs of the result's ObjectRef and the messages."""

    actor: Any
    pending_calls: deque[tuple[Any, list[Message]]] = field(default_factory=deque)
    is_ready: bool = False
    deadline: float = math.inf  # of the oldest call


class RayPool:
    """Handles the messages in `queue`, and enforces the timeout of each."""

    def __init__(
        self,
        queue: dict[str, Message],
        resources: Resources,
        worker_config: WorkerConfig,
        log_file: Path,
    ) -> None:
        self.queue, self.resources = queue, resources
        self.worker_config, self.log_file = worker_config, log_file
        is_cluster = worker_config.log_file is None
        self.primary_state = PrimaryState() if is_cluster else None
        self.workers: list[WorkerHandle] = []
        self.seconds_per_message: dict[str, float] = {}  # the latest value, by message type
        self.failure_counts = Counter[str]()  # by the id of each retried message
        self.failed_start_count, self.can_retry, self.last_ready_at = 0, True, time.monotonic()

    def start(self) -> None:
        """Start the workers. On a busy cluster, those that start late join when they are ready."""
        for _ in range(self.resources.workers):
            self._start_worker()
        while not any(worker.is_ready for worker in self.workers):
            self._collect_replies()
        deadline = time.monotonic() + STRAGGLER_TIMEOUT_SECONDS
        while not all(worker.is_ready for worker in self.workers) and time.monotonic() < deadline:
            self._collect_replies()

    def close(self) -> None:
        """Terminate the workers, after idle ones have deleted their state replicas."""
        idle_workers = [worker for worker in self.workers if not worker.pending_calls]
        if self.primary_state and idle_workers:
            close_refs = [worker.actor.close.remote() for worker in idle_workers]
            ray.wait(close_refs, num_returns=len(close_refs), timeout=CLOSE_TIMEOUT_SECONDS)
        for worker in self.workers:
            ray.kill(worker.actor)

    def prepare_for_message(self, message: Message) -> None:
        """Update the state versions and the retry policy for newly queued messages like this."""
        query_context = serialization.decode_record(message.content, "query_context", QueryContext)
        if self.primary_state:
            self.primary_state.scan_directory(Path(query_context.state_directory))
        # A client that has recorded a masked sum or spent epsilon on disk cannot repeat the work.
        writes_state = query_context.masking or query_context.budget
        self.can_retry = bool(self.primary_state) or not writes_state

    def wait_for_replies(self, message_ids: Sequence[str]) -> list[Message]:
        """Return at least one reply to `message_ids`, even if a new worker must start first."""
        replies: list[Message] = []
        self._dispatch_messages(message_ids)
        while not replies:
            replies = [
                reply
                for reply in self._collect_replies()
                if reply.metadata.reply_to_message_id in message_ids
            ]
            self._dispatch_messages(message_ids)  # keeps workers busy during aggregation
        return replies

    def _start_worker(self) -> None:
        requirements = {
            "num_cpus": self.resources.cpus_per_worker,
            "num_gpus": self.resources.gpus_per_worker,
        }
        actor = ray.remote(scheduling_strategy="SPREAD", **requirements)(Worker).remote()  # type: ignore[call-overload]
        self.workers.append(
            WorkerHandle(actor, deque([(actor.start.remote(self.worker_config), [])]))
        )

    def _dispatch_messages(self, message_ids: Sequence[str]) -> None:
        """Submit a batch to each idle worker, and a second one if the messages are fast."""
        queued_ids = deque(message_id for message_id in message_ids if message_id in self.queue)
        for call_count in (0, 1):
            for worker in self.workers:
                if queued_ids and worker.is_ready and len(worker.pending_calls) == call_count:
                    batch_size = self._choose_batch_size(queued_ids)
                    if batch_size > 1 or not call_count:
                        batch = [self.queue.pop(queued_ids.popleft()) for _ in range(batch_size)]
                        self._submit_batch(worker, batch)

    def _choose_batch_size(self, queued_ids: deque[str]) -> int:
        """Return a batch size that shrinks with the queue, so that the workers finish together."""
        if queued_ids[0] in self.failure_counts or not self.can_retry:
            return 1
        message_type = self.queue[queued_ids[0]].metadata.message_type
        message_seconds = self.seconds_per_message.get(message_type, math.inf)
        max_batch_size = len(queued_ids) // (2 * len(self.workers))
        return max(1, min(int(TARGET_BATCH_SECONDS / message_seconds), max_batch_size))

    def _submit_batch(self, worker: WorkerHandle, messages: list[Message]) -> None:
        if not worker.pending_calls:
            worker.deadline = time.monotonic() + self.worker_config.timeout
        changes = self.primary_state.collect_changes(worker) if self.primary_state else {}
        worker.pending_calls.append((worker.actor.handle_batch.remote(messages, changes), messages))

    def _collect_replies(self) -> list[Message]:
        """Wait briefly for results, and replace each worker that has died or timed out."""
        workers_by_ref = {
            worker.pending_calls[0][0]: worker for worker in self.workers if worker.pending_calls
        }
        result_refs = list(workers_by_ref)
        ray.wait(result_refs, timeout=0.5)
        now, replies, has_lost_worker = time.monotonic(), list[Message](), False
        finished_refs, _ = ray.wait(result_refs, num_returns=len(result_refs), timeout=0)
        for result_ref, worker in workers_by_ref.items():
            if result_ref in finished_refs or worker.deadline < now:
                timeout = START_TIMEOUT_SECONDS if result_ref in finished_refs else 0
                try:
                    result = ray.get(result_ref, timeout=timeout)
                except RayError as error:
                    replies += self._replace_worker(worker, error)
                    has_lost_worker = True
                else:
                    replies += self._process_result(worker, result)
        for worker in self.workers:
            if has_lost_worker and not worker.pending_calls:  # probe it: its node may be down too
                self._submit_batch(worker, [])
        if any(worker.is_ready for worker in self.workers):
            self.last_ready_at = now
        elif not has_lost_worker and now - self.last_ready_at > START_TIMEOUT_SECONDS:
            raise FedUnlearnError(
                f"No Ray worker started within {START_TIMEOUT_SECONDS} s. 'ray status' shows"
                " whether the cluster has free CPUs and GPUs.",
                code="ray-start-timeout",
            )
        return replies

    def _process_result(self, worker: WorkerHandle, result: BatchResult) -> list[Message]:
        _, messages = worker.pending_calls.popleft()
        worker.is_ready, worker.deadline = True, time.monotonic() + self.worker_config.timeout
        if messages:
            message_type = messages[0].metadata.message_type
            self.seconds_per_message[message_type] = max(result.seconds / len(messages), 1e-6)
        if self.primary_state:
            self.primary_state.apply_changes(worker, result.state_changes)
        if result.log:
            with self.log_file.open("ab") as file:
                file.write(result.log)
        return result.replies

    def _replace_worker(self, worker: WorkerHandle, error: RayError) -> list[Message]:
        """Replace `worker`. Requeue its messages, or return an error reply for the one at fault."""
        log.error("A worker was lost: %s", error)
        ray.kill(worker.actor)
        self.workers.remove(worker)
        if worker.is_ready:
            self.last_ready_at = time.monotonic()
        else:
            self._record_failed_start(error)
        self._start_worker()
        error_replies, is_timeout = [], isinstance(error, GetTimeoutError)
        max_attempts = MAX_CLUSTER_ATTEMPTS if self.primary_state and not is_timeout else 1
        for index, (_, messages) in enumerate(worker.pending_calls):
            for message in messages:
                message_id = message.metadata.message_id
                self.failure_counts.setdefault(message_id, 0)  # so that it is retried alone
                if index == 0 and len(messages) == 1:  # the worker was handling this message
                    self.failure_counts[message_id] += 1
                if self.failure_counts[message_id] < max_attempts:
                    self.queue[message_id] = message
                else:
                    reason = "timed out" if is_timeout else "crashed"
                    error_replies.append(serialization.create_error_reply(message, reason))
        return error_replies

    def _record_failed_start(self, error: RayError) -> None:
        self.failed_start_count += 1
        max_failure_count = (
            MAX_CLUSTER_ATTEMPTS * self.resources.workers if self.primary_state else 0
        )
        if isinstance(error, RayTaskError) or self.failed_start_count > max_failure_count:
            cause = str(error).strip().splitlines()[-1]
            raise FedUnlearnError(
                f"A Ray worker did not start: {cause} See {self.log_file}.",
                code="ray-worker-failed",
            )
