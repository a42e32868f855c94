"""Sum the clients' replies to one query."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import zip_longest
from typing import Any

from flwr.app import Message

from fedunlearn.core.errors import format_list
from fedunlearn.federation.server.channel import Channel
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import Query, Reply, serialization
from fedunlearn.numerics.models.weights import WeightedSum


@dataclass(frozen=True)
class AggregationSpec[R: Reply]:
    """A query, the clients that are to answer it, and the conditions on their replies."""

    query: Query
    clients: Sequence[str]
    expected: ReplySpec[R]
    min_reply_count: int | None = None  # None makes the failure of any client an error
    plaintext: bool = False  # do not mask the replies, even under secure aggregation
    on_reply: Callable[[str, R], None] | None = None  # gets each reply that is not masked


@dataclass(frozen=True)
class AggregationResult[R: Reply]:
    """The total of the valid replies to one query."""

    total: R | None  # None if fewer than `min_reply_count` replies were valid
    clients: list[str]  # whose replies are in the total
    failures: dict[str, str]  # the reason for each client that failed
    masked: bool = False

    def get_total(self) -> R:
        """Return the total of a query that had no `min_reply_count`."""
        assert self.total is not None
        return self.total


class Aggregator[R: Reply]:
    """Sums plaintext replies. The caller sends the messages, as Flower's `Strategy.start` does."""

    def __init__(self, channel: Channel, spec: AggregationSpec[R]) -> None:
        self.channel, self.spec = channel, spec

    def build_messages(self) -> list[Message]:
        """Return the query's message for each client."""
        return self.channel.build_messages(self.spec.query, self.spec.clients)

    def aggregate_replies(self, messages: Iterable[Message]) -> AggregationResult[R]:
        """Validate and sum the replies in `messages`, one at a time."""
        transport, spec = self.channel.transport, self.spec
        return self.aggregate_valid_replies(
            lambda failures: (
                ([name], reply)
                for name, reply in transport.read_replies(
                    messages, spec.clients, spec.expected, failures
                )
            )
        )

    def aggregate_valid_replies(
        self, read_replies: Callable[[dict[str, str] | None], Iterable[tuple[Sequence[str], R]]]
    ) -> AggregationResult[R]:
        """Sum the replies that `read_replies` yields, each with the clients that it comes from.

        `read_replies` gets the dict in which to store failures, or None if none is tolerated.
        """
        spec, contributors, failures = self.spec, list[str](), dict[str, str]()

        def read_valid_replies() -> Iterator[R]:
            for names, reply in read_replies(None if spec.min_reply_count is None else failures):
                contributors.extend(names)
                if spec.on_reply:
                    (name,) = names
                    spec.on_reply(name, reply)
                yield reply

        total = sum_replies(read_valid_replies(), spec.expected.type)
        has_quorum = len(contributors) >= (spec.min_reply_count or 0)
        return AggregationResult(total if has_quorum else None, contributors, failures)


def format_failures(failures: dict[str, str]) -> str:
    """Return a list of the clients in `failures`, each with its reason."""
    return format_list(f"client {name} ({reason})" for name, reason in failures.items())


def sum_replies[R: Reply](replies: Iterable[R], reply_type: type[R]) -> R:
    """Sum `replies`. Tensors count `weight` times, in float64, and all other fields count once."""
    tensor_sums = {name: WeightedSum() for name in serialization.get_tensor_fields(reply_type)}
    totals: dict[str, Any] = {}
    for reply in replies:
        for name, value in vars(reply).items():
            if name in tensor_sums:
                tensor_sums[name].add(value or {}, reply.weight)
            else:
                totals[name] = add_values(totals.get(name), value)
    totals |= {name: tensor_sum.total for name, tensor_sum in tensor_sums.items()}
    return reply_type(**totals)


def add_values(first: Any, second: Any) -> Any:
    """Add two numbers, or two lists or dataclasses of them. None counts as zero."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, list):
        return [add_values(*pair) for pair in zip_longest(first, second)]
    if not is_dataclass(first):
        return first + second
    names = [field.name for field in fields(first)]
    return type(second)(
        **{name: add_values(getattr(first, name), getattr(second, name)) for name in names}
    )
