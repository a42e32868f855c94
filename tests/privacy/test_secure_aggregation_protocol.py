"""The secure aggregation protocol, against a coordinator that records every reply."""

import math
import shutil
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from typing import ClassVar
from unittest import mock

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from flwr.app import Context, RecordDict
from hypothesis import given
from hypothesis import strategies as st

import fedunlearn
from fedunlearn.core.config.fields import define_record
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.federation.server.aggregation import AggregationSpec
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import (
    Curvature,
    Diagonals,
    Masked,
    Masking,
    Query,
    Reply,
    Seeds,
    Train,
    Unmask,
    Update,
    serialization,
)
from fedunlearn.numerics.models.weights import Weights, copy_weights
from fedunlearn.privacy.secure_aggregation import fixed_point, lookup_table, ring
from fedunlearn.privacy.secure_aggregation.ring import Vector
from fedunlearn.runtime.engines import inline
from tests.federations import CLIENT_NAMES, Run
from tests.privacy.recording import (
    RecordedReply,
    assert_models_close,
    assert_replies_masked,
    assert_uncorrelated,
    flatten_weights,
    record_replies,
)

SECURE = "privacy.secure=true"


@define_record
class CustomQuery(Query):
    kind: ClassVar[str] = "query.custom"


@define_record
class SumsReply(Reply):
    tensors: Weights | None = None
    counts: list[int]


@define_record
class TextReply(Reply):
    text: str


@pytest.fixture
def nodes(tmp_path, data, monkeypatch):
    """A federation of nodes with separate configs, and the replaceable handler of CustomQuery."""
    handler, configs = mock.Mock(), {}
    app = fedunlearn.client_app(
        fedunlearn.node_rows, handlers={CustomQuery: lambda site, _: handler(site)}
    )
    for node, name in enumerate(CLIENT_NAMES, inline.FIRST_NODE):
        path, state = tmp_path / "clients" / f"{name}.npz", tmp_path / f"{name}-state"
        configs[node] = {"data": str(path), "state": str(state), "secure": True, "min-samples": 1}

    def deliver_message(_, message):
        node = message.metadata.dst_node_id
        return app(message, Context(0, node, configs[node], RecordDict(), {}))

    monkeypatch.setattr(inline, "deliver_message", deliver_message)
    grid = inline.InlineGrid(dict.fromkeys(CLIENT_NAMES), 60)
    with fedunlearn.Run(data="files", grid=grid, nodes=3).federation() as federation:
        yield federation, handler, configs


def build_train_query(federation):
    """Return a query for one training round from the initial weights."""
    return Train(
        weights=copy_weights(federation.model),
        local_config=build_local_config(TrainConfig()),
        seed=0,
    )


def start_masked_sum(federation, min_reply_count=None):
    """Return the aggregator of a training round, and its unsent messages."""
    spec = AggregationSpec(
        build_train_query(federation), CLIENT_NAMES, ReplySpec(Update), min_reply_count
    )
    aggregator = federation.privacy.create_aggregator(federation.channel, federation.clients, spec)
    return aggregator, aggregator.build_messages()


def read_first_row(site):
    """Read one sample, as any handler that contributes to a sum does."""
    site.inputs.index_select(0, torch.tensor([0]))


def test_custom_reply_is_masked_or_refused(nodes):
    federation, handler, _ = nodes

    def compute_sums(site):
        read_first_row(site)
        tensors = {"a": torch.tensor([1e-9, -3.0])} if site.name == "east" else None
        return SumsReply(tensors=tensors, counts=[7] * (len(site.name) - 3))

    handler.side_effect = compute_sums
    total = federation.aggregate_replies(
        CustomQuery(), CLIENT_NAMES, ReplySpec(SumsReply, {"a": torch.zeros(2)})
    )
    assert total.counts == [21, 7]
    assert total.tensors["a"].tolist() == pytest.approx([1e-9, -3.0], rel=1e-4)
    assert federation.transport.disclosure_log.single_contributor_fields["CustomQuery"] == {
        "tensors"
    }
    with pytest.raises(InputError, match="plaintext-refused"):
        list(federation.query_each_client(CustomQuery(), CLIENT_NAMES, ReplySpec(SumsReply)))
    handler.side_effect = lambda site: TextReply(text="a row")
    with pytest.raises(InputError, match=r"\btext\b.*\[unmaskable-field\]"):
        federation.aggregate_replies(CustomQuery(), CLIENT_NAMES, ReplySpec(TextReply))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e100])
def test_unencodable_value_raises_error(nodes, value):
    federation, handler, _ = nodes
    tensors = {"a": torch.tensor([value], dtype=torch.float64)}
    handler.side_effect = lambda site: read_first_row(site) or SumsReply(tensors=tensors, counts=[])
    with pytest.raises(FedUnlearnError, match=r"\[(non-finite-reply|invalid-masked-total)\]"):
        federation.aggregate_replies(CustomQuery(), CLIENT_NAMES, ReplySpec(SumsReply))


def test_constant_tensors_round_trip_exactly():
    constants = {
        "mask": torch.tensor([0, -math.inf, torch.finfo().min, 1e-30]),
        "flags": torch.tensor([True, False]),
        "positions": torch.tensor([2**40 + 1]),
        "half": torch.tensor([0.1], dtype=torch.bfloat16),
        "empty": torch.zeros(0, 3),
    }
    query = Train(weights=constants, local_config=build_local_config(TrainConfig()), seed=0)
    masking = Masking(
        nonce="",
        public_keys=["0" * 64],
        sample_count=77,
        list_length=0,
        shapes={},
        extra_range_bits={},
    )
    layout, vector = fixed_point.encode_reply(Update(values=constants, weight=77), query, masking)
    total = fixed_point.decode_total(vector, layout, Update, query, masking).total
    torch.testing.assert_close(total.compute_mean(constants), constants, rtol=0, atol=0)


def test_node_config_overrides_server_privacy_settings(nodes):
    federation, _, configs = nodes
    privacy = replace(federation.query_context.privacy, reveal=["history", "snapshot", "alone"])
    revealing_federation = federation.with_query_context(privacy=privacy)
    with pytest.raises(InputError, match=r"history.*\[consent-required\]"):
        list(
            revealing_federation.query_each_client(
                build_train_query(federation), ["east"], ReplySpec(Update)
            )
        )
    query = Curvature(weights=copy_weights(federation.model), estimator="probe", seed=0)
    with pytest.raises(InputError, match="plaintext-refused"):
        list(revealing_federation.query_each_client(query, ["east"], ReplySpec(Diagonals)))
    revealing_federation.clients["east"].reveal.append("alone")
    with pytest.raises(InputError, match=r"alone.*\[consent-required\]"):
        revealing_federation.aggregate_replies(
            build_train_query(federation), ["east"], ReplySpec(Update)
        )
    configs[2]["peers"] = federation.clients["north"].public_key
    assert (
        federation.aggregate_replies(
            build_train_query(federation), ["east", "north"], ReplySpec(Update)
        ).weight
        > 500
    )
    with pytest.raises(InputError, match="unknown-peer"):
        federation.aggregate_replies(build_train_query(federation), CLIENT_NAMES, ReplySpec(Update))


def test_sum_fails_if_clients_receive_different_models(nodes):
    federation = nodes[0]
    aggregator, messages = start_masked_sum(federation)
    query = aggregator.spec.query
    zero_weights = {name: 0 * tensor for name, tensor in query.weights.items()}
    messages[0].content.update(
        serialization.encode_record(replace(query, weights=zero_weights), "query")
    )
    with pytest.raises(FedUnlearnError, match="incomplete-sum"):
        aggregator.aggregate_replies(federation.transport.send_messages(messages))


def test_repeated_nonce_is_refused_and_gets_new_masks_after_state_restore(nodes, tmp_path):
    federation, state_directory = nodes[0], tmp_path / "east-state"
    shutil.copytree(state_directory, tmp_path / "backup")
    message = start_masked_sum(federation)[1][0]
    first_reply, second_reply = (inline.deliver_message(None, message) for _ in range(2))
    assert "nonce-reused" in second_reply.error.reason
    shutil.copytree(tmp_path / "backup", state_directory, dirs_exist_ok=True)
    restored_reply = inline.deliver_message(None, message)
    words = [
        RecordedReply(Train.kind, reply).decode_vector().decode_words().astype(float)
        for reply in (first_reply, restored_reply)
    ]
    assert_uncorrelated(*words)


def test_late_reply_stays_masked_after_sum_without_it(nodes):
    federation = nodes[0]
    aggregator, messages = start_masked_sum(federation, min_reply_count=0)
    abandoned_masking, replies = (
        aggregator.masking,
        list(federation.transport.send_messages(messages)),
    )
    result = aggregator.aggregate_replies(replies[:2])
    assert result.failures == {"west": "timed out"} and result.clients == ["east", "north"]
    assert result.total.weight == sum(federation.clients[name].retained for name in result.clients)

    masked_replies = [RecordedReply(Train.kind, reply) for reply in replies]
    total = masked_replies[0].decode_vector()
    for reply in masked_replies[1:]:
        total.add(reply.decode_vector())
    secret = flatten_weights(
        federation.aggregate_replies(
            build_train_query(federation), CLIENT_NAMES, ReplySpec(Update)
        ).values
    )
    secret -= flatten_weights(aggregator.spec.query.weights) * federation.clients.retained_rows
    assert_uncorrelated(total.decode_words().astype(float), secret)
    encrypted_seeds = [reply.decode(Masked).encrypted_seeds[0] for reply in masked_replies]
    query = Unmask(
        nonce=abandoned_masking.nonce,
        public_keys=abandoned_masking.public_keys,
        encrypted_seeds=encrypted_seeds,
    )
    with pytest.raises(InputError, match="unknown-sum"):
        list(federation.query_each_client(query, ["east"], ReplySpec(Seeds)))


def inject_failures(monkeypatch, kind, node_id, failure_count):
    """Make the node answer its next `failure_count` queries of `kind` with an error."""
    deliver_message = inline.deliver_message

    def deliver_or_fail(app, message):
        nonlocal failure_count
        metadata = message.metadata
        if failure_count and (metadata.message_type, metadata.dst_node_id) == (kind, node_id):
            failure_count -= 1
            return serialization.create_error_reply(message, "crashed")
        return deliver_message(app, message)

    monkeypatch.setattr(inline, "deliver_message", deliver_or_fail)


@pytest.mark.integration
def test_training_tolerates_client_failure_and_resumes(run, data, tmp_path, monkeypatch):
    with record_replies(monkeypatch) as plaintext_replies:
        Run(tmp_path / "plaintext").train(*data)
    inject_failures(monkeypatch, Train.kind, 3, failure_count=1)
    with record_replies(monkeypatch) as replies:
        run.train(*data, SECURE, "train.rounds=2")
        run.train("train.rounds=4")
    assert [record["left_out"] for record in run.manifest["rounds"]] == [
        {"north": "crashed"},
        {},
        {},
        {},
    ]
    assert run.results["original"]["metrics"]["retain_test_accuracy"] > 85
    assert_replies_masked(replies, plaintext_replies)


def test_sum_includes_client_that_fails_during_unmasking(run, data, tmp_path, monkeypatch):
    (plaintext_run := Run(tmp_path / "plaintext")).train(*data, "train.rounds=1")
    for node in (2, 3):
        inject_failures(monkeypatch, Unmask.kind, node, failure_count=99)
    run.train(*data, SECURE, "train.rounds=1")
    assert_models_close(run.model, plaintext_run.model)


def test_round_with_single_remaining_client_fails(run, data, monkeypatch):
    for node in (2, 3):
        inject_failures(monkeypatch, Train.kind, node, failure_count=1)
    run.train(*data, SECURE, "train.quorum=0.1", expect=1).assert_error("single-client-sum")


def test_repeated_round_without_client_does_not_reveal_its_update(nodes):
    """Two totals differ by one client when a run resumes, or retrains after a withdrawal."""
    federation, _, configs = nodes
    query = build_train_query(federation)
    full_total, partial_total, repeated_total = (
        flatten_weights(federation.aggregate_replies(query, clients, ReplySpec(Update)).values)
        for clients in (CLIENT_NAMES, CLIENT_NAMES[:2], CLIENT_NAMES[:2])
    )
    configs[4]["reveal"] = "history"
    ((_, update),) = federation.query_each_client(query, ["west"], ReplySpec(Update))
    secret = update.weight * (flatten_weights(update.values) - flatten_weights(query.weights))
    error = full_total - partial_total - update.weight * flatten_weights(update.values)
    assert np.linalg.norm(error) > 0.05 * np.linalg.norm(secret)
    assert np.array_equal(partial_total, repeated_total)


@given(
    st.lists(
        st.tuples(st.integers(-(2**52), 2**52), st.floats(-1e87, 1e87)), min_size=1, max_size=7
    )
)
def test_masks_cancel_in_sum(client_values):
    client_count, vectors = len(client_values), []
    for index, (word, scalar) in enumerate(client_values):
        vector = Vector.from_values(np.array([word, -word] * 9).view("<u8"), 7, [scalar, -index])
        next_index = (index + 1) % client_count
        vector.add_masks([(bytes([index] * 32), 1), (bytes([next_index] * 32), -1)])
        vectors.append(Vector.from_tensors(vector.to_tensors(), 18, 7, 2))
    total = vectors[0]
    for vector in vectors[1:]:
        total.add(vector)
    words, scalars = zip(*client_values, strict=True)
    assert total.decode_words().tolist() == [sum(words), -sum(words)] * 9
    scalar_total, index_total = total.decode_scalars(client_count)
    assert abs(scalar_total - sum(map(Fraction, scalars))) <= client_count * 2.0**-201
    assert index_total == -sum(range(client_count))


@given(st.lists(st.dictionaries(st.integers(0, 300), st.integers(1, 10**6)), min_size=1))
def test_lookup_table_decodes_exact_counts_or_none(client_counts):
    def aggregate_counts(cell_count):
        tables = [lookup_table.encode_counts(counts, cell_count) for counts in client_counts]
        return lookup_table.decode_counts([sum(cells) for cells in zip(*tables, strict=True)])

    expected_counts = sum(map(Counter, client_counts), Counter())
    assert aggregate_counts(2) in (None, expected_counts)
    assert aggregate_counts(256) == expected_counts


@pytest.mark.parametrize("mode", ring.COUNTER_MODES)
def test_every_cipher_mode_gives_same_keystream(mode, monkeypatch):
    monkeypatch.setattr(ring, "_find_fastest_mode", lambda: mode)
    key, block_count = bytes(range(32)), 70_000
    counters = b"".join(number.to_bytes(16) for number in range(2, 2 + block_count))
    expected = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
    stream = ring.create_keystream(key)
    assert b"".join(stream.update(bytes(size)) for size in (24, 16 * block_count - 24)) == expected
