"""A Ray actor that handles batches of messages for any client."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch
from flwr.app import Message
from torch import nn

from fedunlearn.core.errors import InputError
from fedunlearn.core.process_settings import redirect_logs, retain_freed_memory
from fedunlearn.messages import QueryContext, serialization
from fedunlearn.runtime.engines.inline import deliver_with_timeout
from fedunlearn.runtime.engines.simulated_clients import SimulatedClients
from fedunlearn.runtime.engines.state_mirror import FileChanges, StateReplica


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """What a worker needs in order to start."""

    shared_data_ref: Any  # an ObjectRef to the client datasets and the model object
    warm_up: Callable[[nn.Module | None], None]
    threads: int
    timeout: float
    import_paths: list[str]
    release: str
    # Both are None on a cluster, where the worker may be on another machine.
    home: Path | None
    log_file: Path | None


@dataclass(frozen=True)
class BatchResult:
    """The result of one call. Only workers on a cluster return state changes and a log."""

    replies: list[Message] = field(default_factory=list)
    seconds: float = 0.0
    state_changes: FileChanges = field(default_factory=dict)
    log: bytes = b""


class Worker:
    """The actor class."""

    def start(self, config: WorkerConfig) -> BatchResult:
        """Load the clients' data, and warm up the process."""
        if (node_release := version("fedunlearn")) != config.release:
            raise InputError(
                f"The worker's node has fedunlearn {node_release}, but the driver has"
                f" {config.release}.",
                code="version-mismatch",
            )
        sys.path += [entry for entry in config.import_paths if entry not in sys.path]
        if config.home is not None:
            os.environ["HOME"] = str(config.home)  # a user's model may need its caches
        torch.set_num_threads(config.threads)
        self.cleanup, self.timeout = ExitStack(), config.timeout
        self.cleanup.enter_context(retain_freed_memory())
        self.state_replica: StateReplica | None = None
        if config.log_file is None:
            temp_directory = Path(
                self.cleanup.enter_context(TemporaryDirectory(prefix="fedunlearn"))
            )
            self.state_replica, self.local_log_file = (
                StateReplica(temp_directory / "state"),
                temp_directory / "log",
            )
            self.local_log_file.touch()
        self.cleanup.enter_context(redirect_logs(config.log_file or self.local_log_file))
        clients, model = ray.get(config.shared_data_ref)
        self.app = SimulatedClients(clients, model).build_app()
        config.warm_up(model)
        return BatchResult()

    def handle_batch(self, messages: list[Message], state_changes: FileChanges) -> BatchResult:
        """Apply `state_changes` to the replica, if there is one, and handle `messages`."""
        if self.state_replica is None:
            return self._deliver_messages(messages)
        self.state_replica.apply_changes(state_changes)
        for message in messages:
            query_context = serialization.decode_record(
                message.content, "query_context", QueryContext
            )
            query_context = replace(
                query_context, state_directory=str(self.state_replica.directory)
            )
            message.content.update(serialization.encode_record(query_context, "query_context"))
        result, log = self._deliver_messages(messages), self.local_log_file.read_bytes()
        self.local_log_file.write_bytes(b"")
        return replace(result, state_changes=self.state_replica.collect_changes(), log=log)

    def close(self) -> None:
        """Delete the worker's temporary directory."""
        self.cleanup.close()

    def _deliver_messages(self, messages: list[Message]) -> BatchResult:
        started_at = time.perf_counter()
        replies = [deliver_with_timeout(self.app, message, self.timeout) for message in messages]
        return BatchResult(replies, time.perf_counter() - started_at)
