"""The engine that runs all clients sequentially in this process."""

import time
from collections.abc import Iterable, Mapping
from itertools import count

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from torch import nn

from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.server.exchange import exchange_messages
from fedunlearn.messages import serialization
from fedunlearn.runtime.engines.simulated_clients import FIRST_NODE, SimulatedClients


def deliver_message(app: ClientApp, message: Message) -> Message:
    """Call `app` as the message's destination node, and return the reply."""
    node_id = message.metadata.dst_node_id
    context = Context(run_id=0, node_id=node_id, node_config={}, state=RecordDict(), run_config={})
    return app(message, context)


def deliver_with_timeout(app: ClientApp, message: Message, timeout: float) -> Message:
    """Deliver `message`, and return an error reply if it took over `timeout` seconds."""
    started_at = time.monotonic()
    reply = deliver_message(app, message)
    if time.monotonic() - started_at > timeout:
        return serialization.create_error_reply(message, "timed out")
    return reply


class InlineGrid(Grid):
    """A grid that handles a message when its reply is pulled, so one reply exists at a time."""

    def __init__(
        self, clients: Mapping[str, ClientDataset], timeout: float, model: nn.Module | None = None
    ) -> None:
        self.clients, self.timeout, self.model = clients, timeout, model
        self.simulated_clients = SimulatedClients(clients, model)
        self.app = self.simulated_clients.build_app()
        self.queue: dict[str, Message] = {}
        self._message_counter, self._run = count(), Run.create_empty(0)

    def set_run(self, run: Run) -> None:
        """Set the Flower run."""
        self._run = run

    @property
    def run(self) -> Run:
        """The Flower run."""
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Create a message to `dst_node_id`. `group_id` and `ttl` are ignored."""
        return serialization.create_message(content, dst_node_id, message_type)

    @property
    def nodes(self) -> dict[str, int]:
        """The node ids, by client name."""
        return dict(zip(self.clients, self.get_node_ids(), strict=True))

    def get_node_ids(self) -> list[int]:
        """Return the node ids, in the order of `clients`."""
        return list(range(FIRST_NODE, FIRST_NODE + len(self.clients)))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue `messages`, and return their ids."""
        messages_by_id = {
            serialization.assign_message_id(message, next(self._message_counter)): message
            for message in messages
        }
        self.queue |= messages_by_id
        return list(messages_by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:  # type: ignore[override]
        """Handle the first of `message_ids`, and return its reply."""
        return [
            deliver_with_timeout(self.app, self.queue.pop(next(iter(message_ids))), self.timeout)
        ]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Send `messages`, and return all replies."""
        return list(
            exchange_messages(self, list(messages), timeout or self.timeout, len(self.clients))
        )
