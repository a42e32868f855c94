"""Send typed queries to clients by name, and read validated replies in a fixed order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid
from safetensors import SafetensorError

from fedunlearn.core.countersignatures import Countersignature
from fedunlearn.core.errors import BAD_INPUT, FAILED, FedUnlearnError, InputError
from fedunlearn.core.progress import log
from fedunlearn.core.results import Cost
from fedunlearn.federation.server.disclosure_log import DisclosureLog
from fedunlearn.federation.server.exchange import exchange_messages, order_replies
from fedunlearn.messages import Query, QueryContext, Reply, serialization
from fedunlearn.numerics.models.weights import Weights

GRACE_SECONDS = 30.0  # lets a SuperLink report the late client before the others time out


@dataclass(frozen=True)
class ReplySpec[R: Reply]:
    """The expected type of a reply, the shapes of its tensors, and any further validation."""

    type: type[R]
    reference_tensors: Weights | None = None
    validator: Callable[[R], str | None] = lambda _: None  # returns why a reply is invalid

    def find_error(self, reply: R) -> str | None:
        """Return why `reply` is invalid, or None if it is valid."""
        if self.reference_tensors:
            for name in serialization.get_tensor_fields(self.type):
                if error := find_tensor_error(getattr(reply, name), self.reference_tensors):
                    return error
        return self.validator(reply)


@dataclass(frozen=True)
class Transport:
    """A Flower grid with the clients' node ids. `cost` accumulates all of its traffic."""

    grid: Grid
    nodes: Mapping[str, int]
    timeout: float
    workers: int = 1
    cost: Cost = field(default_factory=Cost)
    disclosure_log: DisclosureLog = field(default_factory=DisclosureLog)
    # By reply type and tensor, the bits of range that masked sums have needed after an overflow.
    extra_range_bits: dict[str, dict[str, int]] = field(default_factory=dict)
    countersignatures: dict[str, Countersignature] = field(default_factory=dict)  # the latest ones

    def build_messages(
        self, query: Query, query_contexts: Mapping[str, QueryContext]
    ) -> list[Message]:
        """Return a message for each client in `query_contexts`. `query` is encoded once."""
        shared = serialization.encode_record(query, "query")
        return [
            serialization.create_message(
                RecordDict(
                    {**shared, **serialization.encode_record(query_context, "query_context")}
                ),
                self.nodes[name],
                query.kind,
            )
            for name, query_context in query_contexts.items()
        ]

    def send_messages(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Send `messages`, and yield the replies as they arrive."""
        self.cost.round_trips += 1
        self.cost.bytes += sum(serialization.get_message_size(message) for message in messages)
        return self.exchange_messages(messages)

    def exchange_messages(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Do `send_messages` for a caller that counts the cost itself."""
        workers = getattr(self.grid, "workers", self.workers)  # a simulation sets it on start
        return exchange_messages(self.grid, messages, self.timeout + GRACE_SECONDS, workers)

    def read_replies[R: Reply](
        self,
        messages: Iterable[Message],
        clients: Sequence[str],
        expected: ReplySpec[R],
        failures: dict[str, str] | None = None,
    ) -> Iterator[tuple[str, R]]:
        """Yield each client's name and decoded reply, in order. See `accept_reply` on failures."""
        ordered_messages = order_replies(messages, (self.nodes[name] for name in clients))
        for name, message in zip(clients, ordered_messages, strict=True):
            self.cost.bytes += serialization.get_message_size(message) if message else 0
            reply = decode_reply(message, expected.type)
            if accepted_reply := self.accept_reply(name, reply, expected, failures):
                self._store_countersignature(name, message)
                yield name, accepted_reply

    def _store_countersignature(self, client: str, message: Any) -> None:
        """Keep the countersignature in `message`. A missing or malformed one is no failure."""
        with suppress(KeyError, TypeError, ValueError):
            self.countersignatures[client] = serialization.decode_record(
                message.content, "countersignature", Countersignature
            )

    def accept_reply[R: Reply](
        self, client: str, reply: R | Error, expected: ReplySpec[R], failures: dict[str, str] | None
    ) -> R | None:
        """Validate and record the `reply` of `client`, and return it.

        An invalid or missing reply raises an error. Given `failures`, its reason is stored there
        instead, and the result is None.
        """
        if isinstance(reply, Error):
            reason = str(reply.reason)
        else:
            self.cost.samples += reply.samples_passed
            if not (reason := expected.find_error(reply) or ""):
                self.disclosure_log.record_reply(client, reply)
                return reply
        if failures is not None:
            failures[client] = reason
            return None
        if isinstance(reply, Error) and reply.code == BAD_INPUT:
            raise InputError(f"Client {client}: {reason}", code="client-input-error")
        raise FedUnlearnError(
            f"Client {client} {reason}. Nothing was changed.", code="client-failed"
        )


def decode_reply[R: Reply](message: Message | None, reply_type: type[R]) -> R | Error:
    """Return the reply in `message`, or else an error with the reason why there is none."""
    if message is None:
        return Error(FAILED, "timed out")
    if message.has_error():
        if message.error.code in (BAD_INPUT, FAILED):
            return message.error
        log.error("Flower reported: %s", message.error.reason)
        return Error(FAILED, serialization.describe_flower_error(message.error.code))
    try:
        return serialization.decode_record(message.content, "reply", reply_type)
    except KeyError, TypeError, ValueError, SafetensorError:
        return Error(FAILED, "sent a malformed reply")


def find_tensor_error(tensors: Weights | None, reference_tensors: Weights) -> str | None:
    """Return how `tensors` differ from the reference in names, shapes, types or finiteness."""
    if tensors is None:
        return None
    if tensors.keys() != reference_tensors.keys():
        return "sent other tensors than were asked for"
    for name, tensor in tensors.items():
        reference = reference_tensors[name]
        if (
            tensor.shape != reference.shape
            or tensor.is_floating_point() != reference.is_floating_point()
        ):
            return f"sent {name} with a wrong shape or type"
    # The sums are a fast first test, which waits for a GPU only once.
    sums = [tensor.sum().float() for tensor in tensors.values()]
    if len({total.device for total in sums}) == 1 and torch.stack(sums).isfinite().all():
        return None
    for name, tensor in tensors.items():
        # A constant buffer, like an attention mask, may be infinite.
        if not (tensor.isfinite().cpu() | (tensor.cpu() == reference_tensors[name].cpu())).all():
            return f"sent NaN or infinite values in {name}"
    return None
