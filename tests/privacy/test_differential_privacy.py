"""DP-SGD against Opacus, and the privacy budget across training and requests."""

import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Context, RecordDict
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from scipy.stats import kstest
from torch import nn

import fedunlearn
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import ClientMetadata, Evaluate, EvaluationReply, Train, Update
from fedunlearn.numerics.models.architectures import cnn
from fedunlearn.numerics.models.batching import BatchTransform
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.numerics.training import dp_sgd
from fedunlearn.runtime.engines import inline
from tests.federations import CLIENT_NAMES, make_blobs, rewrite_npz
from tests.privacy.recording import flatten_weights, record_replies

PRIVATE_OVERRIDES = ("privacy.epsilon=4", "+model.hidden=[]")


def compute_opacus_epsilon(journal_path):
    """Return Opacus's ε for the steps that a client's journal records."""
    with closing(sqlite3.connect(journal_path)) as journal:
        accountant = RDPAccountant()
        query = "SELECT noise, rate, SUM(steps) FROM spent GROUP BY noise, rate"
        accountant.history = journal.execute(query).fetchall()
    return accountant.get_epsilon(1e-5)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_clipped_sum_matches_opacus():
    model, x, y = cnn([1, 8, 8], 3), 3 * torch.randn(12, 1, 8, 8), torch.arange(12) % 3
    actual = dp_sgd.sum_clipped_gradients(model, x, y, 7.0)
    sgd = torch.optim.SGD(model.parameters())
    optimizer = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=7.0, expected_batch_size=1)
    nn.functional.cross_entropy(GradSampleModule(model)(x), y).backward()
    optimizer.pre_step()
    expected = {name: tensor.grad for name, tensor in model.named_parameters()}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("outlier_scale", [1e3, 1e30, float("nan")])
def test_one_row_changes_clipped_sum_by_at_most_max_grad_norm(outlier_scale):
    class BatchMixingLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x + x.mean(0))

    model, x, y = BatchMixingLinear(5, 2), torch.randn(20, 5), torch.arange(20) % 2
    x[0] *= outlier_scale
    with_row = flatten_weights(dp_sgd.sum_clipped_gradients(model, x, y, 0.5))
    without_row = flatten_weights(dp_sgd.sum_clipped_gradients(model, x[1:], y[1:], 0.5))
    assert np.linalg.norm(with_row - without_row) <= 0.5 + 1e-5


def compute_private_step(x, sample_indices, noise_multiplier):
    """Return a linear model's weights after one DP-SGD step from zero, under a fixed seed."""
    torch.manual_seed(0)
    model = nn.Linear(x.shape[1], 2, bias=False)
    nn.init.zeros_(model.weight)
    dp_sgd.train_privately(
        model,
        BatchTransform.for_model(model, x),
        x,
        torch.zeros(len(x)).long(),
        sample_indices,
        build_local_config(TrainConfig(lr=1, momentum=0)),
        steps=1,
        sample_rate=0.1,
        noise_multiplier=noise_multiplier,
        max_grad_norm=0.5,
        batch_size=4,
    )
    return flatten_weights(copy_weights(model))


def test_noise_has_accounted_distribution_and_ignores_seed():
    x, no_indices = torch.zeros(1, 20_000), torch.arange(0)
    first, second = (compute_private_step(x, no_indices, noise_multiplier=3) for _ in range(2))
    assert kstest(first / (3 * 0.5 / 4), "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_batches_have_accounted_sample_rate_and_ignore_seed():
    x, indices = torch.ones(20_000, 1), torch.arange(20_000)
    steps = [compute_private_step(x, indices, noise_multiplier=0) for _ in range(8)]
    batch_sizes = np.linalg.norm(steps, axis=1) * 4 / 0.5
    assert np.abs(batch_sizes - 2000).max() < 270 and np.ptp(batch_sizes) > 2


@pytest.mark.integration
def test_training_and_requests_stay_within_budget(run, data, tmp_path, monkeypatch):
    rewrite_npz(tmp_path / "clients/west.npz", lambda arrays: arrays | {"id": np.arange(300) // 3})
    with record_replies(monkeypatch) as replies:
        run.train(*data, *PRIVATE_OVERRIDES, "train.lr=0.2")
        training_epsilon = run.manifest["epsilon"]
        assert run.results["original"]["metrics"]["retain_test_accuracy"] > 70
        refusal = run.train("train.rounds=5", expect=2)
        refusal.assert_error("training-exceeds-budget", "privacy.reserve=0.6")
        run("forget", run.write_samples("west,100"), expect=2).assert_error(
            "unknown-ids", "west", "'100'"
        )
        run("forget", "request.clients=[east]")
        state = run.state
        refusal = run("forget", run.write_samples("west,7"), expect=2)
        refusal.assert_error("request-exceeds-budget", "needs 3 rounds", "2 are left")
        assert run.state == state
        run("forget", run.write_samples("west,7"), "accept=true")
        run("audit")
        assert "no scores" in (run.path / "report.html").read_text()
    assert {reply.kind for reply in replies} == {"query.survey", "query.spending", Train.kind}
    for reply in replies:
        if reply.kind == "query.survey":
            metadata = reply.decode(ClientMetadata)
            assert not (metadata.retained_by_class or metadata.held_out)
            assert not any(metadata.unknown_id_hints.values())
        elif reply.kind == Train.kind:
            assert not reply.decode(Update).loss

    first_entry, last_entry = run.ledger
    spent_epsilon = last_entry["epsilon"]
    assert first_entry["details"]["retrained"]
    assert spent_epsilon["east"] == training_epsilon["east"] < 3
    assert 3.98 < spent_epsilon["north"] <= 4 and 3.98 < spent_epsilon["west"] <= 4
    expected = sorted(map(compute_opacus_epsilon, (run.path / "client-state").glob("*.journal")))
    assert sorted(spent_epsilon.values()) == pytest.approx(expected, rel=1e-9)
    receipt = run.read_receipt(2)
    assert f"has up to 3 rows, which gives ε={3 * spent_epsilon['west']:.2f}" in receipt
    for page in (receipt, (run.path / "report.html").read_text()):
        for name, epsilon in spent_epsilon.items():
            assert f"<dt>{name}</dt><dd>{epsilon:.3f}" in page

    refusal = run("forget", "request.classes=[1]", expect=2)
    refusal.assert_error("request-exceeds-budget", "0 are left", "untrained model")
    suggested_override = re.search(r"privacy\.epsilon=[\d.]+", refusal.text)[0]
    run("forget", "request.classes=[1]", suggested_override)
    privacy_budget = run.manifest["config"]["privacy"]["epsilon"]
    assert 4 < max(run.ledger[2]["epsilon"].values()) <= privacy_budget
    run("audit", "privacy.epsilon=null", expect=2).assert_error("dp-setting-changed")


@pytest.fixture
def create_capped_run(tmp_path, data, monkeypatch):
    """A function that creates a run on nodes that require secure aggregation and cap ε at 5."""
    app = fedunlearn.client_app(fedunlearn.node_rows)

    def deliver_message(_, message):
        name = CLIENT_NAMES[(node := message.metadata.dst_node_id) - inline.FIRST_NODE]
        config = {"data": str(tmp_path / f"clients/{name}.npz"), "state": str(tmp_path / name)}
        config |= {"secure": True, "epsilon": 5}
        return app(message, Context(0, node, config, RecordDict(), {}))

    monkeypatch.setattr(inline, "deliver_message", deliver_message)
    return lambda name, **privacy: fedunlearn.Run(
        {"name": "mlp", "hidden": []},
        dir=tmp_path / name,
        data="files",
        grid=inline.InlineGrid(dict.fromkeys(CLIENT_NAMES), 60),
        nodes=3,
        privacy={"labels": [0, 1, 2, 3], **privacy},
        train={"rounds": 2},
    )


@pytest.mark.integration
def test_client_enforces_its_budget_and_cap(create_capped_run, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="dp-required"):
        create_capped_run("plain").train()
    with pytest.raises(InputError, match=r" 5\b.*\[epsilon-above-cap\]"):
        create_capped_run("above-cap", epsilon=6).train()
    run = create_capped_run("run", epsilon=4)
    run.train()
    shutil.copytree(run.dir, tmp_path / "backup")

    def raise_memory_error(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(FedUnlearnError, match="MemoryError"):
        patch.setattr(dp_sgd, "train_privately", raise_memory_error)
        run.forget(classes=[1])
    run.forget(classes=[1])
    assert 3.98 < max(run.ledger.epsilon[0].values()) <= 4  # the crash cost one client a round
    shutil.rmtree(run.dir)
    shutil.copytree(tmp_path / "backup", run.dir)
    with pytest.raises(InputError, match=r"(?s)2 rounds.* 0 .*\[request-exceeds-budget\]"):
        run.forget(classes=[1])

    with run.federation() as federation:  # a server that does not query the budget first
        weights, names = copy_weights(federation.model), federation.clients.all_clients
        query = Train(weights=weights, local_config=build_local_config(TrainConfig()), seed=0)
        with pytest.raises(InputError, match=r"privacy\.epsilon=4.*\[budget-exhausted\]"):
            federation.aggregate_replies(query, names, ReplySpec(Update))
        with pytest.raises(InputError, match="dp-query-unsupported"):
            federation.aggregate_replies(
                Evaluate(models=[weights], recall_tolerances=[0] * 4),
                names,
                ReplySpec(EvaluationReply),
            )
        new_budget = replace(federation.query_context.budget, run_key="0" * 32, epsilon=5, rounds=1)
        federation = federation.with_query_context(budget=new_budget)
        with pytest.raises(InputError, match="epsilon-cap-reached"):
            federation.aggregate_replies(query, names, ReplySpec(Update))
    assert all(
        compute_opacus_epsilon(next((tmp_path / name).glob("*.journal"))) <= 5
        for name in CLIENT_NAMES
    )

    shutil.rmtree(tmp_path / "north")
    with pytest.raises(FedUnlearnError, match=r": north\b.*\[budget-record-lost\]"):
        run.forget(classes=[1])


def make_table(row_count, seed):
    """Return a table in which the first `40 * seed` rows have the ward "secret"."""
    x, y = make_blobs(row_count, seed)
    wards = np.where(np.arange(row_count) < 40 * seed, "secret", "open")
    labels = np.array(list("wxyz"))[y]
    return pd.DataFrame({"a": 100 + x[:, 0], "b": x[:, 1], "ward": wards, "label": labels})


@pytest.mark.integration
def test_table_encoding_uses_only_public_rows(run):
    clients, test = {"east": make_table(300, 1), "west": make_table(300, 2)}, make_table(100, 0)
    clients["west"].loc[0, "label"] = "unique label"
    settings = {"privacy": {"epsilon": 8}, "train": {"rounds": 1}, "dir": run.path}
    with pytest.raises(InputError, match="dp-test-table-required"):
        fedunlearn.Run("mlp", clients, **settings).train()
    api_run = fedunlearn.Run("mlp", clients, test=test, **settings)
    api_run.train()
    model = api_run.model
    assert run.manifest["model"]["labels"] == list("wxyz") and len(model.table_codes) == 1
    assert model.table_mean.tolist() == pytest.approx([test.a.mean(), test.b.mean()])


@pytest.mark.parametrize(
    ("override", "code", "values"),
    [
        ("model=cnn_bn", "dp-batch-norm", ["1 (BatchNorm2d), 5 (BatchNorm2d)"]),
        ("method=reset", "dp-method-unsupported", ["method=reset"]),
        ("train.snapshot=true", "dp-snapshot-unsupported", ["train.snapshot"]),
        ("privacy.epsilon=0.01", "epsilon-unreachable", []),
    ],
)
@pytest.mark.integration
def test_unsupported_setting_is_rejected_before_training(run, override, code, values):
    overrides = "data=digits", "partition.clients=2", "privacy.epsilon=3", override
    run.train(*overrides, expect=2).assert_error(code, *values)
    assert not run.path.exists()


def test_run_without_epsilon_cannot_become_private(trained):
    trained("audit", "privacy.epsilon=3", expect=2).assert_error("dp-setting-changed")


def test_private_training_requires_public_labels(run, data):
    run.train(*data[:2], *PRIVATE_OVERRIDES, expect=2).assert_error(
        "dp-labels-required", "privacy.labels"
    )


@pytest.mark.integration
def test_reference_models_of_experiment_do_not_spend_budget(run, data):
    overrides = ["engine=inline", "train.rounds=2", "request.clients=[east]"]
    result = run("run", *data, *PRIVATE_OVERRIDES, *overrides, "audit.relapse_rounds=1")
    assert "not this experiment's others" in result.text
    assert 3 < run.ledger[0]["epsilon"]["north"] < 3.9
