"""The strategies against scripted clients: no Ray, and no learning."""

import gc
import random
import weakref
from dataclasses import replace

import pytest
import torch
from flwr.app import Message, RecordDict
from flwr.serverapp.strategy import Strategy
from torch import nn

import fedunlearn
from fedunlearn.core.config.schema import ModelSpec, TrainConfig
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.federation.server import exchange
from fedunlearn.federation.server.aggregation import AggregationResult, sum_replies
from fedunlearn.federation.server.federation import Federation, ModelSetup, ServerOptions
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.relearning import Relearning
from fedunlearn.federation.server.training import Training
from fedunlearn.federation.server.transport import Transport
from fedunlearn.messages import (
    ClientMetadata,
    Curvature,
    Diagonals,
    QueryContext,
    Train,
    Update,
    serialization,
)
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.runtime.engines.inline import InlineGrid

ONE_ROUND = TrainConfig(rounds=1)


class ScriptedGrid(InlineGrid):
    """Each script maps a query to an update, or to None for a timeout. Replies are shuffled."""

    def __init__(self, scripts, order_seed):
        super().__init__(scripts, 1)
        self.scripts, self.random = list(scripts.values()), random.Random(order_seed)
        self.queried_nodes, self.max_open_count = [], 0

    def pull_messages(self, message_ids):
        self.max_open_count = max(self.max_open_count, len(self.queue))
        if not self.queue:
            return []
        message = self.queue.pop(self.random.choice(list(self.queue)))
        node = self.get_node_ids().index(message.metadata.dst_node_id)
        self.queried_nodes.append(node)
        query_type = Curvature if message.metadata.message_type == Curvature.kind else Train
        update = self.scripts[node](
            serialization.decode_record(message.content, "query", query_type)
        )
        if update is None:
            return []
        return [Message(RecordDict(serialization.encode_record(update, "reply")), reply_to=message)]


def build_federation(scripts, model, order_seed=0):
    grid, metadata = ScriptedGrid(scripts, order_seed), ClientMetadata(retained=32, min_samples=32)
    return Federation(
        transport=Transport(grid, grid.nodes, 1),
        query_context=QueryContext(seed=0),
        setup=ModelSetup(model),
        clients=Participants.fromkeys(scripts, metadata),
    )


def create_script(value, rows=1, counter=0):
    """Return a client that sets every weight to `value`."""

    def script(query):
        values = {
            name: torch.full(tensor.shape, float(value)) for name, tensor in query.weights.items()
        }
        return Update(values=values | {"num_batches_tracked": torch.tensor(counter)}, weight=rows)

    return script


def run_training(scripts, order_seed=0, config=ONE_ROUND):
    model = nn.BatchNorm1d(2)
    strategy = Training(build_federation(scripts, model, order_seed), config)
    return strategy.run_rounds(copy_weights(model), ""), strategy


def test_round_averages_models_weighted_by_row_count():
    weights, _ = run_training(
        {"a": create_script(1, rows=30, counter=7), "b": create_script(5, rows=10, counter=6)}
    )
    assert weights["weight"].tolist() == weights["running_var"].tolist() == [2, 2]
    assert weights["num_batches_tracked"].dtype == torch.int64
    assert weights["num_batches_tracked"] == 7


def test_result_is_independent_of_reply_order():
    # Even in float64, the sum of these depends on their order.
    scripts = {
        str(n): create_script(value) for n, value in enumerate([1e30, 1, -1e30, 3, 1e20, -1e20, 5])
    }
    results = [run_training(scripts, order_seed) for order_seed in range(10)]
    assert (
        len({tuple(strategy.federation.transport.grid.queried_nodes) for _, strategy in results})
        > 1
    )
    assert len({weights["bias"][0].item() for weights, _ in results}) == 1


def test_flower_start_runs_training():
    model = nn.BatchNorm1d(2)
    federation = build_federation(
        {"a": create_script(1), "b": create_script(3)}, model, order_seed=1
    )
    result = Training(federation).start(
        federation.transport.grid, serialization.to_array_record(copy_weights(model)), 2
    )
    assert result.arrays["weight"].numpy().tolist() == [2, 2]


FAULTS = {
    "NaN or infinite": create_script(torch.nan),
    "wrong shape": lambda query: Update(values=query.weights | {"bias": torch.ones(3)}, weight=1),
    "other tensors": lambda query: Update(values={}, weight=1),
    "no rows": create_script(9, rows=0),
    "timed out": lambda query: None,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_invalid_reply_is_excluded_within_quorum_and_fails_below_it(reason, monkeypatch):
    monkeypatch.setattr("fedunlearn.federation.server.transport.GRACE_SECONDS", -0.9)
    scripts = {"a": create_script(1), "bad": FAULTS[reason], "c": create_script(3)}
    weights, strategy = run_training(scripts)
    assert weights["weight"].tolist() == [2, 2]
    assert reason in strategy.records[0].excluded_clients["bad"]
    with pytest.raises(FedUnlearnError, match=f"below train.quorum=0.9: client bad.*{reason}"):
        run_training(scripts, config=replace(ONE_ROUND, quorum=0.9))
    model = nn.BatchNorm1d(2)
    with pytest.raises(FedUnlearnError, match=f"Client bad .*{reason}"):
        Relearning(build_federation(scripts, model), [1], 0, None).run_rounds(
            copy_weights(model), ""
        )


def test_sampling_is_seeded_and_varies_by_round():
    scripts, config = (
        {str(n): create_script(n) for n in range(10)},
        TrainConfig(rounds=4, fraction=0.3),
    )
    first, second = (
        run_training(scripts, order_seed, config)[1].federation.transport.grid.queried_nodes
        for order_seed in (0, 1)
    )
    rounds = [
        [frozenset(queried_nodes[n : n + 3]) for n in range(0, 12, 3)]
        for queried_nodes in (first, second)
    ]
    assert len(first) == 12 and rounds[0] == rounds[1] and len(set(rounds[0])) > 1


def test_messages_in_flight_are_bounded(monkeypatch):
    monkeypatch.setattr(exchange, "MAX_BYTES_IN_FLIGHT", 0)
    weights, strategy = run_training({f"{n:03}": create_script(n) for n in range(101)})
    assert weights["weight"].tolist() == [50, 50]
    assert strategy.federation.transport.grid.max_open_count == 3


def test_relearning_sends_packed_mask_and_receives_masked_entries():
    model = nn.Linear(8, 4)
    mask, before = {"weight": torch.eye(4, 8).bool()}, copy_weights(model)

    def script(query):
        assert query.packed_mask["weight"].nbytes == 4
        return Update(values={"weight": torch.tensor([1.0, 2, 3, 4])}, weight=5)

    after = Relearning(build_federation({"a": script}, model), [1], 0, mask).run_rounds(before, "")
    assert after["weight"].diag().tolist() == [1, 2, 3, 4]
    assert torch.equal(after["weight"] != before["weight"], mask["weight"])
    assert torch.equal(after["bias"], before["bias"])


def test_reset_relearn_matches_hand_computed_values():
    """In sum, Hf = (3, 0, 1, 4) and Hr = (1, 2, 3, 0), so the scores are (9, 0, 1, 16) / 32."""

    def build_weights(*values):
        return {"weight": torch.tensor([values], dtype=torch.float32)}

    def create_client(forget, retain, relearned, rows):
        def script(query):
            if isinstance(query, Curvature):
                return Diagonals(forget=build_weights(*forget), retain=build_weights(*retain))
            received.append(query.weights["weight"].tolist())
            return Update(values={"weight": torch.tensor(relearned)}, weight=rows)

        return script

    received, model = [], nn.Linear(4, 1, bias=False)
    scripts = {
        "a": create_client([3, 0, 0, 1], [0, 2, 1, 0], [1.0, 2.0], rows=30),
        "b": create_client([0, 0, 1, 3], [1, 0, 2, 0], [5.0, 10.0], rows=10),
    }
    sizes = {"shape": [4], "classes": 1, "integer_inputs": False, "seed": 0}
    spec = ModelSpec(name="given", target=None, arguments={}, search_path=None, **sizes)
    federation = build_federation(scripts, model).with_query_context(model=spec)
    strategy = fedunlearn.ResetRelearn(
        federation, serialization.to_array_record(build_weights(-1, -2, -3, -4)), alpha=0.5
    )
    result = strategy.start(
        federation.transport.grid, serialization.to_array_record(build_weights(10, 20, 30, 40)), 3
    )
    assert isinstance(strategy, Strategy) and result.train_metrics_clientapp[1]["reset"] == 2
    assert received == [[[-1, 20, 30, -4]]] * 2 + [[[2, 20, 30, 4]]] * 2
    assert result.arrays["weight"].numpy().tolist() == [[2, 20, 30, 4]]


def test_reply_is_freed_after_it_is_summed(monkeypatch):
    pack, references, live_counts = serialization._pack_tensors, [], []

    def pack_and_track(weights):
        record = pack(weights)
        references.append(weakref.ref(record))
        live_counts.append(sum(reference() is not None for reference in references))
        return record

    monkeypatch.setattr(serialization, "_pack_tensors", pack_and_track)
    monkeypatch.setattr(exchange, "MAX_BYTES_IN_FLIGHT", 0)
    gc.disable()
    try:
        run_training({f"{n:02}": create_script(n) for n in range(50)})
    finally:
        gc.enable()
    assert len(live_counts) == 51 and max(live_counts) <= 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flower_loop_and_tensor_loop_give_identical_weights(dtype):
    def add_offset(query):
        # Each offset is below the resolution of bfloat16 at 1, so the server must keep float32.
        return Update(values={name: t.float() + 0.003 for name, t in query.weights.items()})

    model = nn.LayerNorm(2, dtype=dtype)
    federation, weights = build_federation({"a": add_offset}, model), copy_weights(model)
    actual = Training(federation, TrainConfig(rounds=3)).run_rounds(weights, "")
    result = Training(federation).start(
        federation.transport.grid, serialization.to_array_record(weights), 3
    )
    expected = serialization.from_array_record(result.arrays)
    assert actual["weight"].dtype == dtype and (actual["weight"] > 1).all()
    assert all(torch.equal(actual[name], expected[name].to(dtype)) for name in weights)


def test_another_executor_runs_rounds_without_messages(monkeypatch):
    scripts = {"a": create_script(1, rows=30), "b": create_script(5, rows=10)}

    class InProcessExecutor:
        def __init__(self, channel, metadata, privacy):
            pass

        def execute_query(self, spec):
            total = sum_replies((scripts[name](spec.query) for name in spec.clients), Update)
            return AggregationResult(total, list(spec.clients), {})

    for name in ("encode_record", "to_array_record", "from_array_record"):
        monkeypatch.delattr(serialization, name)
    model = nn.BatchNorm1d(2)
    federation = replace(
        build_federation(scripts, model), options=ServerOptions(create_executor=InProcessExecutor)
    )
    strategy = Training(federation, TrainConfig(rounds=2))
    assert strategy.run_rounds(copy_weights(model), "")["weight"].tolist() == [2, 2]
    assert strategy.contributors == {"a", "b"} and federation.transport.cost.rounds == 2


def test_subclass_overrides_sampling_local_config_and_server_step():
    class AlternatingTraining(Training):
        def sample_clients(self, server_round):
            return ["a"] if server_round % 2 else ["b"]

        def get_local_config(self, server_round):
            return replace(super().get_local_config(server_round), lr=float(server_round))

        def apply_server_step(self, server_round, mean_weights):
            return {name: self.weights[name] + t for name, t in mean_weights.items()}

    def create_client(scale):
        return lambda query: Update(
            values={"weight": torch.tensor([scale * query.local_config.lr])}
        )

    model = nn.RMSNorm(1)
    federation = build_federation({"a": create_client(10), "b": create_client(100)}, model)
    strategy = AlternatingTraining(federation, TrainConfig(rounds=3))
    trajectory = [w["weight"].item() for w in strategy.iterate_rounds(copy_weights(model))]
    assert trajectory == [11, 211, 241]
