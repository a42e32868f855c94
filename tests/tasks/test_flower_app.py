"""An existing Flower app with a Hugging Face model, a custom AdamW step, and a server optimizer."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.task_identity import TaskIdentity
from torch.utils.data import DataLoader

import fedunlearn
from fedunlearn.numerics.models.weights import copy_model
from fedunlearn.runtime.engines.inline import InlineGrid
from tests.tasks import synthetic

pytestmark = pytest.mark.integration


def collate_rows(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(tokens, True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def make_loaders(context):
    rows = synthetic.make_token_items(context.node_id, 80)
    return DataLoader(rows[:64], 16, collate_fn=collate_rows), rows[64:]


def train_epoch(model, loader, lr):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr)
    for batch in loader:
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
    return loss.item()


@pytest.fixture
def start_strategy(monkeypatch, tmp_path):
    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)
    model, grid, app, client_calls = (
        synthetic.make_gpt2(),
        InlineGrid(dict.fromkeys("abc"), 60),
        ClientApp(),
        [],
    )

    @app.train()
    def handle_train(message, context):
        local_model, config = copy_model(model), message.content["config"]
        local_model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        train_epoch(local_model, make_loaders(context)[0], config["lr"])
        client_calls.append((dict(config), local_model.transformer.ln_f.bias.detach()))
        content = {
            "arrays": ArrayRecord(local_model.state_dict()),
            "metrics": MetricRecord({"num-examples": 64}),
        }
        return Message(RecordDict(content), reply_to=message)

    def call_named_app(message, context):
        context.node_config["name"] = str(context.node_id)
        return app(message, context)

    def start(rounds, **train):
        settings = {"task": "language", "train": train}
        options = {"dir": tmp_path, "nodes": 3, "fraction_evaluate": 0, "settings": settings}
        strategy = fedunlearn.UnlearningFedAvg(model=model, **options)
        strategy.start(grid, ArrayRecord(model.state_dict()), rounds, ConfigRecord({"lr": 0.02}))
        return strategy.run(grid), client_calls

    fedunlearn.add_unlearning(app, model=model, data=make_loaders, train=train_epoch)
    grid.app = call_named_app
    return start


def test_first_start_applies_server_optimizer_and_stores_its_moments(start_strategy, tmp_path):
    run, client_calls = start_strategy(1, strategy="fedadam")
    update = torch.stack([bias for _, bias in client_calls]).mean(0)
    expected = 0.01 * 0.1 * update / ((0.99e-6 + 0.01 * update**2).sqrt() + 1e-3)
    torch.testing.assert_close(run.model.transformer.ln_f.bias, expected)
    assert len(list(tmp_path.rglob("server-state*"))) == 1


def test_shrink_relearn_relearns_with_the_apps_train_step(start_strategy):
    run, client_calls = start_strategy(12, strategy="fedprox")
    assert client_calls[0][0]["proximal-mu"] == 0.01
    result = run.forget(clients=["2"], method="shrink_relearn", accept=True)
    before, after = result.table.held_out_perplexity
    assert not result.details.models[1].details.get("retrained") and after < 1.2 * before < 3
    run.forget(samples={"3": ["r1"]}, method="reset", accept=True)
    assert run.ledger.method.tolist() == ["shrink_relearn", "reset"]
