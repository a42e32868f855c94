"""Record the replies that reach the coordinator, and assert that they reveal no plaintext."""

import json
import math
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Message
from safetensors.torch import load

from fedunlearn.federation.server import transport
from fedunlearn.messages import ClientMetadata, Diagonals, Masked, Seeds, Update, serialization
from fedunlearn.privacy.secure_aggregation.ring import Vector
from fedunlearn.runtime.engines.executor import SimulationExecutor

# The reply's type and its field of tensors, by the kind of query.
TENSOR_FIELDS = {"train.retained": (Update, "values"), "query.curvature": (Diagonals, "retain")}


@dataclass
class RecordedReply:
    """A client's reply to a query of `kind`."""

    kind: str
    message: Message

    def decode(self, reply_type):
        """Return the reply as a `reply_type`."""
        return serialization.decode_record(self.message.content, "reply", reply_type)

    def decode_vector(self):
        """Return the vector of a masked reply."""
        reply, word_size = self.decode(Masked), 7 if self.kind.startswith("train") else 8
        word_count = sum(map(math.prod, reply.layout.tensors.values()))
        scalar_count = sum(reply.layout.numbers.values())
        return Vector.from_tensors(reply.data, word_count, word_size, scalar_count)


@contextmanager
def record_replies(monkeypatch):
    """Yield a list that collects a RecordedReply for each successful reply during the block."""
    replies, exchange_messages = [], transport.exchange_messages

    def exchange_and_record(grid, messages, *options):
        for reply in exchange_messages(grid, messages, *options):
            if reply.has_content():
                replies.append(RecordedReply(messages[0].metadata.message_type, reply))
            yield reply

    with monkeypatch.context() as patch:
        patch.delattr(SimulationExecutor, "execute_query")  # so that training uses messages too
        patch.setattr(transport, "exchange_messages", exchange_and_record)
        yield replies


def flatten_weights(weights):
    """Return all values of `weights` as one float64 array, in the order of their names."""
    return torch.cat([weights[name].flatten().double() for name in sorted(weights)]).numpy()


def assert_uncorrelated(observed, secret):
    """Assert a correlation bound that independent values exceed with probability below 1e-9."""
    assert abs(np.corrcoef(observed, secret)[0, 1]) < 6.2 / np.sqrt(len(secret))


def assert_replies_masked(replies, plaintext_replies):
    """Assert that each reply is metadata without sums, or seeds, or random-looking bytes.

    No masked reply may correlate with one of `plaintext_replies`, which come from the same
    commands without secure aggregation.
    """
    secrets_by_kind = {kind: [] for kind in TENSOR_FIELDS}
    for reply in plaintext_replies:
        if reply.kind in TENSOR_FIELDS:
            reply_type, field = TENSOR_FIELDS[reply.kind]
            if tensors := getattr(reply.decode(reply_type), field):
                secrets_by_kind[reply.kind].append(flatten_weights(tensors))
    comparison_count = 0
    for reply in replies:
        if reply.kind == "query.survey":
            metadata = reply.decode(ClientMetadata)
            assert metadata.retained_by_class == metadata.forget_by_class == []
            columns = (metadata.columns or {}).values()
            assert not any(column.count or column.categories for column in columns)
        elif reply.kind == "query.unmask":
            assert reply.decode(Seeds).seeds
        else:
            _assert_only_random_bytes(reply)
            if secrets := secrets_by_kind.get(reply.kind):
                words = reply.decode_vector().decode_words().astype(float)
                for secret in secrets:
                    if len(secret) <= len(words):
                        assert_uncorrelated(words[-len(secret) :], secret)
                        comparison_count += 1
    assert comparison_count


def _assert_only_random_bytes(reply):
    """Assert that a masked reply has no informative field, and that half of its bits are set."""
    masked = reply.decode(Masked)
    assert (masked.weight, masked.samples_passed) == (1, 0)
    fields = json.loads(reply.message.content["reply"]["json"]).keys()
    assert fields == {"weight", "samples_passed", "layout", "encrypted_seeds"}
    bits = np.unpackbits(np.concatenate([data.numpy().ravel() for data in masked.data.values()]))
    assert abs(bits.mean() - 0.5) < 3.1 / np.sqrt(len(bits))


def assert_models_close(actual, expected):
    """Assert that the contents of two safetensors files differ by at most 1e-6."""
    torch.testing.assert_close(load(actual), load(expected), rtol=0, atol=1e-6)
