"""Send messages and wait for the replies, with a deadline and in bounded memory."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

from flwr.app import Message
from flwr.serverapp import Grid

from fedunlearn.messages import serialization

MAX_BYTES_IN_FLIGHT, MAX_MESSAGES_IN_FLIGHT = 128 * 2**20, 1024
POLL_SECONDS, LATECOMER_SECONDS = 0.02, 10.0
NODE_CHECK_SECONDS = 1.0


@runtime_checkable
class CancellableGrid(Protocol):
    """A grid that can delete the messages whose replies are no longer awaited."""

    def cancel_messages(self, message_ids: list[str]) -> None:
        """Delete the messages with `message_ids`."""


def wait_for_nodes[T](
    poll: Callable[[], T],
    has_enough: Callable[[T], bool],
    has_all: Callable[[T], bool],
    timeout: float,
) -> T:
    """Poll for nodes until `has_all` holds or `timeout` seconds pass, and return the last result.

    Once `has_enough` holds, the other nodes get at most `LATECOMER_SECONDS`.
    """
    deadline = time.monotonic() + timeout
    while not has_all(nodes := poll()) and time.monotonic() < deadline:
        if has_enough(nodes):
            deadline = min(deadline, time.monotonic() + LATECOMER_SECONDS)
        time.sleep(0.1)
    return nodes


def exchange_messages(
    grid: Grid, messages: Sequence[Message], timeout: float, workers: int
) -> Iterator[Message]:
    """Send `messages`, and yield one reply for each as it arrives. A timeout gives an error reply.

    Only a window of messages after the oldest unanswered one is sent, so that a reader that needs
    the replies in order buffers few. Clients may be queued behind each other, so each reply
    restarts `timeout`.
    """
    if not messages:
        return
    window = max(
        workers + 2,
        min(
            MAX_MESSAGES_IN_FLIGHT,
            MAX_BYTES_IN_FLIGHT // serialization.get_message_size(messages[0]),
        ),
    )
    sent_count, pending = 0, dict[str, int]()  # from a message's id to its index in `messages`
    while sent_count < len(messages) or pending:
        oldest_index = next(iter(pending.values()), sent_count)
        if batch := messages[sent_count : oldest_index + window]:
            ids = list(grid.push_messages(batch))
            if len(ids) != len(batch):
                raise ConnectionError("Flower did not accept all the messages.")
            pending |= {message_id: index for index, message_id in enumerate(ids, sent_count)}
            sent_count += len(batch)
        oldest_id, oldest_index = next(iter(pending.items()))
        node_id = messages[oldest_index].metadata.dst_node_id
        replies, is_offline = _wait_for_replies(grid, list(pending), node_id, timeout)
        if not replies:
            failed_ids = [oldest_id] if is_offline else list(pending)
            if isinstance(grid, CancellableGrid):
                grid.cancel_messages(failed_ids)
            reason = serialization.OFFLINE_REASON if is_offline else "timed out"
            yield from (
                serialization.create_error_reply(messages[pending.pop(key)], reason)
                for key in failed_ids
            )
        while replies:
            if pending.pop(replies[0].metadata.reply_to_message_id, None) is None:
                replies.popleft()  # the SuperLink accepts a second reply to one message
            else:
                yield replies.popleft()


def _wait_for_replies(
    grid: Grid, message_ids: list[str], node_id: int, timeout: float
) -> tuple[deque[Message], bool]:
    """Poll until there are replies, `timeout` passes, or the node `node_id` goes offline.

    Return the replies and whether the node is offline. The SuperLink does not report that itself.
    """
    checked_at = time.monotonic()
    deadline, is_offline = checked_at + timeout, False
    while not (replies := deque(grid.pull_messages(message_ids))):
        if is_offline or time.monotonic() > deadline:
            break
        time.sleep(POLL_SECONDS)
        if time.monotonic() - checked_at > NODE_CHECK_SECONDS:
            checked_at, is_offline = time.monotonic(), node_id not in grid.get_node_ids()
    return replies, is_offline


def order_replies(replies: Iterable[Message], nodes: Iterable[int]) -> Iterator[Message | None]:
    """Yield each node's reply or None, in the order of `nodes`, on which float sums depend."""
    buffered: dict[int, Message] = {}
    source = iter(replies)
    for node in nodes:
        while node not in buffered and (reply := next(source, None)) is not None:
            buffered[reply.metadata.src_node_id] = reply
        yield buffered.pop(node, None)
