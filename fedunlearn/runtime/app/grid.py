"""The grid that an app's strategy gets: the retained nodes only, each under its training plan."""

import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedunlearn.core.errors import BAD_INPUT, FAILED, FedUnlearnError
from fedunlearn.core.requests import Selection
from fedunlearn.federation.server.federation import Federation
from fedunlearn.messages import Update, serialization
from fedunlearn.messages.app import HEADER_KEY, RoundHeader, RoundReport

# A strategy that polls all nodes this often and this long, without sending, waits for more nodes.
MAX_IDLE_POLL_COUNT, MAX_IDLE_SECONDS = 30, 60.0


def list_restricted_clients(federation: Federation) -> list[str]:
    """Return the clients at which a committed, current or pending request may name rows."""
    scope = federation.scope
    return [
        name
        for name in federation.clients
        if any(
            request.get_selection(name) != Selection()
            for request in (scope.forgotten, scope.request, scope.pending)
        )
    ]


def list_app_clients(federation: Federation) -> list[str]:
    """Return the clients that train. The minimum sample count binds those that a request names."""
    clients = federation.clients
    idle = set(list_restricted_clients(federation)) - set(clients.training_clients)
    return sorted(set(clients.select_names(lambda client: client.retained)) - idle)


class AppGrid(Grid):
    """Forwards a strategy's messages to the grid of `federation`, and records the train replies.

    Attributes:
        reports: The latest report of each client that has trained.
        failures: The reason for each client whose train message is unanswered or has failed.
    """

    def __init__(self, federation: Federation, *, is_retraining: bool) -> None:
        self.grid, self.is_retraining = federation.transport.grid, is_retraining
        self.names = {node_id: name for name, node_id in federation.transport.nodes.items()}
        self.reports: dict[str, RoundReport] = {}
        self.failures: dict[str, str] = {}
        self.idle_poll_count, self.idle_since = 0, 0.0
        self.set_federation(federation)

    def set_federation(self, federation: Federation) -> None:
        """Show the strategy the clients of `federation` from now on."""
        self.federation, nodes = federation, federation.transport.nodes
        self.node_ids = [nodes[name] for name in list_app_clients(federation)]

    def set_run(self, run: Any) -> None:
        """Set the Flower run."""
        self.grid.set_run(run)

    @property
    def run(self) -> Any:
        """The Flower run."""
        return self.grid.run

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        """Create a message, as the underlying grid does."""
        return self.grid.create_message(*args, **kwargs)

    def get_node_ids(self) -> list[int]:
        """Return the connected nodes that train, in the order of their names."""
        connected = set(self.grid.get_node_ids())
        node_ids = [node_id for node_id in self.node_ids if node_id in connected]
        if not self.idle_poll_count:
            self.idle_since = time.monotonic()
        self.idle_poll_count = self.idle_poll_count + 1 if node_ids == self.node_ids else 0
        is_late = time.monotonic() - self.idle_since > MAX_IDLE_SECONDS
        if self.idle_poll_count > MAX_IDLE_POLL_COUNT and is_late:
            raise FedUnlearnError(
                f"The strategy waits for more than the {len(node_ids)} nodes that can train. Lower"
                " its minimum node count.",
                code="connection-timeout",
            )
        return node_ids

    def get_nodes(self) -> list[Any]:
        """Return the details of the nodes in `get_node_ids`."""
        node_ids = set(self.get_node_ids())
        return [node for node in self.grid.get_nodes() if node.node_id in node_ids]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send `messages`, each with its header."""
        return self.grid.push_messages(self._add_headers(messages))

    def pull_messages(self, *args: Any, **kwargs: Any) -> list[Message]:
        """Return the replies that have arrived, without their headers."""
        return self._read_headers(self.grid.pull_messages(*args, **kwargs))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Send `messages`, and return their replies."""
        if not (messages := self._add_headers(messages)):
            return []
        return self._read_headers(self.grid.send_and_receive(messages, timeout=timeout))

    def _add_headers(self, messages: Iterable[Message]) -> list[Message]:
        federation, cost = self.federation, self.federation.transport.cost
        assert federation.scope.records is not None
        messages = list(messages)
        if messages:
            self.idle_poll_count, cost.round_trips = 0, cost.round_trips + 1
        for message in messages:
            name = self.names[message.metadata.dst_node_id]
            header = RoundHeader(
                record_key=federation.scope.records.derive_record_key(name),
                is_retraining=self.is_retraining,
                watermark_strength=federation.train.marks,
            )
            # A strategy's messages share one content, so each gets a shallow copy.
            header_record = serialization.encode_record(header, HEADER_KEY)
            message.content = RecordDict({**message.content, **header_record})
            cost.bytes += serialization.get_message_size(message)
            if _is_training(message):
                self.failures[name] = "timed out"
        return messages

    def _read_headers(self, replies: Iterable[Message]) -> list[Message]:
        transport, self.idle_poll_count = self.federation.transport, 0
        for reply in (replies := list(replies)):
            transport.cost.bytes += serialization.get_message_size(reply)
            name = self.names.get(reply.metadata.src_node_id)
            if name is None or not _is_training(reply):
                continue
            if reply.has_error():
                is_ours = reply.error.code in (BAD_INPUT, FAILED)
                self.failures[name] = "" if is_ours else "its handler failed: "
                self.failures[name] += str(reply.error.reason).strip().rpartition("\n")[2]
            elif HEADER_KEY in reply.content:
                report = serialization.decode_record(reply.content, HEADER_KEY, RoundReport)
                del reply.content[HEADER_KEY]
                self.reports[name] = report
                self.failures.pop(name, None)
                transport.cost.samples += report.sample_count
                transport.disclosure_log.record_reply(name, Update(values={}))
        return replies


def _is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == "train"
