"""The engine whose clients run on the SuperNodes of a deployment.

The ServerApp runs in this process, which keeps the run directory, progress output and exit code.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Message
from flwr.superlink.grid import HttpGrid

from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.messages import serialization
from fedunlearn.runtime.deployment.coordinator import create_control_client
from fedunlearn.runtime.deployment.flower_internals import (
    SUPERLINK_ERRORS,
    Backoff,
    TaskExecutor,
    attach_grid,
    delete_messages,
    pull_reply,
)
from fedunlearn.runtime.deployment.registry import EXECUTOR_SECRET_FILE, Deployment


class SuperLinkGrid(HttpGrid):
    """A grid that leaves replies on the SuperLink, and fetches them one at a time, in order."""

    def __init__(self, token: str, registered_keys: dict[str, str], timeout: float) -> None:
        super().__init__(token=token)
        self.registered_keys, self.timeout, self.backoff = registered_keys, timeout, Backoff()
        self.rejections: dict[str, Message] = {}  # error replies, by the rejected message's id

    def get_online_nodes(self) -> dict[str, int]:
        """Return the online nodes' ids, by the name registered for each node's key."""
        names = {key.encode(): name for name, key in self.registered_keys.items()}
        nodes = (node for node in self.get_nodes() if node.public_key in names)
        return {names[node.public_key]: node.node_id for node in nodes}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send `messages` and return their ids. A rejected message gets an error reply."""
        messages = list(messages)
        for message in messages:
            message.metadata.ttl = self.timeout
        self.backoff.reset()
        for message, accepted in zip(messages, super().push_messages(messages), strict=True):
            if not accepted:
                rejection = serialization.create_error_reply(
                    message, "was not reached: the SuperLink refused the message"
                )
                self.rejections[message.metadata.message_id] = rejection
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, reply_to_message_ids: Iterable[str]) -> list[Message]:  # type: ignore[override]
        """Return the reply to the first of these messages, if it has arrived."""
        message_id = next(iter(reply_to_message_ids))
        reply = self.rejections.pop(message_id, None) or pull_reply(self, message_id)
        if reply is None:
            self.backoff.sleep(0.5)
            return []
        self.cancel_messages([message_id])
        return [reply]

    def cancel_messages(self, message_ids: list[str]) -> None:
        """Delete these messages and their replies, so that nodes stop working on them."""
        delete_messages(self, message_ids)


@contextmanager
def open_superlink_grid(path: Path, timeout: float) -> Iterator[SuperLinkGrid]:
    """Start a Flower run on the deployment in `path`, and yield its grid."""
    deployment = Deployment(path)
    registry = deployment.read_registry()
    if not registry.clients:
        raise InputError(
            f"{path} has no clients. Add them with: fedunlearn deploy prepare NAME",
            code="no-registered-clients",
        )
    try:
        control_client = create_control_client(deployment)
        control_client.set_registered_keys(registry.clients)
        control_client.start_run()
        secret_path = deployment.coordinator_directory / EXECUTOR_SECRET_FILE
        executor = TaskExecutor(
            registry.superlink_address, secret_path, deployment.read_ca_certificate()
        )
        token = executor.claim_task()
    except SUPERLINK_ERRORS as error:
        raise FedUnlearnError(
            f"The SuperLink of {path} does not respond at {registry.superlink_address}. Start it"
            " with 'fedunlearn deploy serve' or 'fedunlearn deploy local'.",
            code="superlink-unreachable",
        ) from error
    try:
        with executor.run_task(token) as client:
            grid = SuperLinkGrid(token, registry.clients, timeout)
            attach_grid(grid, client)
            yield grid
    except SUPERLINK_ERRORS as error:
        raise FedUnlearnError(
            "The connection to the SuperLink was lost; it may have restarted. The model and the"
            " ledger are intact: run the command again.",
            code="superlink-connection-lost",
        ) from error
