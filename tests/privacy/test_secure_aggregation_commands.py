"""Commands under secure aggregation, compared with the same commands in plaintext."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.clientapp import ClientApp

import fedunlearn
from fedunlearn.core.errors import BAD_INPUT
from fedunlearn.core.evaluation_statistics import ClientCheckCounts
from fedunlearn.messages import serialization
from fedunlearn.runtime.engines.inline import InlineGrid
from tests.federations import CLIENT_NAMES, Run, rewrite_npz, select_custom_model, write_clients
from tests.privacy.recording import assert_models_close, assert_replies_masked, record_replies

pytestmark = pytest.mark.integration

SECURE = "privacy.secure=true"


@pytest.fixture
def plaintext_run(tmp_path):
    return Run(tmp_path / "plaintext")


@pytest.fixture(scope="module")
def recorded_trainings(tmp_path_factory):
    """A plaintext run and a secure run, each with the replies of its training."""
    directory, trainings = tmp_path_factory.mktemp("trainings"), []
    overrides = [*write_clients(directory), *select_custom_model("build_mlp"), "train.rounds=10"]
    with pytest.MonkeyPatch.context() as monkeypatch, torch.random.fork_rng():
        monkeypatch.setattr("fedunlearn.reporting.result_files.draw_charts", lambda models: [])
        torch.manual_seed(0)
        for name, privacy_overrides in {"plaintext": [], "secure": [SECURE]}.items():
            run = Run(directory / name)
            with record_replies(monkeypatch) as replies:
                run.train(*overrides, *privacy_overrides)
            trainings.append((run, replies))
    return trainings


@pytest.mark.parametrize("model", ["mlp", "cnn_bn"])
def test_round_matches_plaintext_round(run, plaintext_run, model):
    settings = ("data=digits", f"model={model}", "partition.clients=3", "train.rounds=1")
    run.train(*settings, SECURE)
    plaintext_run.train(*settings)
    assert_models_close(run.model, plaintext_run.model)
    assert run.manifest["cost"]["samples"] == plaintext_run.manifest["cost"]["samples"]
    assert run.manifest["cost"]["bytes"] < 1.5 * plaintext_run.manifest["cost"]["bytes"]
    assert run.manifest["rounds"][0]["loss"] == pytest.approx(
        plaintext_run.manifest["rounds"][0]["loss"]
    )


@pytest.mark.parametrize(
    ("method", "selection"),
    [
        ("auto", "clients=[east]"),
        ("shrink_relearn", "clients=[east]"),
        ("salsa", "classes=[1]"),
        ("fedquit", "clients=[east]"),
    ],
)
def test_request_matches_plaintext_run(
    recorded_trainings, tmp_path, monkeypatch, method, selection
):
    entries, replies = {}, {}
    for template, training_replies in recorded_trainings:
        name = template.path.name
        run = template.copy_to(tmp_path / name)
        with record_replies(monkeypatch) as request_replies:
            run("forget", f"request.{selection}", f"method={method}", "accept=true")
            run("audit", expect=None)
        entries[name], replies[name] = run.ledger[0], training_replies + request_replies
    assert_replies_masked(replies["secure"], replies["plaintext"])
    actual, expected = entries["secure"], entries["plaintext"]
    statuses = [check["status"] for check in actual["checks"]]
    assert statuses == [check["status"] for check in expected["checks"]]
    assert (
        actual["tally_before"]["held_out_by_class"] == expected["tally_before"]["held_out_by_class"]
    )
    assert actual["tally_after"]["right"] == pytest.approx(expected["tally_after"]["right"], abs=2)


def test_receipt_lists_disclosures(copy_trained_run, tmp_path):
    request = ("request.clients=[east]", "method=reset", "accept=true")
    run = copy_trained_run()
    plaintext_run = run.copy_to(tmp_path / "plaintext")
    plaintext_run("forget", *request)
    assert "no secure aggregation" in plaintext_run.read_receipt(1)
    run("forget", *request, SECURE)
    disclosure, receipt = run.ledger[0]["disclosure"], run.read_receipt(1)
    assert disclosure["unmasked"] == {name: ["ClientSummary"] for name in CLIENT_NAMES}
    assert disclosure["one_contributor"]["Curvature"] == ["forget"]
    assert disclosure["one_contributor"]["Pool"] == ["forget_by_class"]
    assert "Train" not in disclosure["one_contributor"]
    assert "<dt>Curvature</dt><dd>forget</dd>" in receipt and "in rounds 1, 2, 3, 4" in receipt


def test_table_statistics_match_plaintext_run(run, plaintext_run, tmp_path, monkeypatch):
    """Each client has different towns, more than the initial lookup table holds."""
    generator, row_count = np.random.default_rng(0), 4500
    table = {
        "client": np.repeat(CLIENT_NAMES, row_count // 3),
        "town": [f"town {index // 15}" for index in range(row_count)],
        "ward": generator.choice(["a", "b", "c"], row_count),
        "large": 1e7 + 100 * generator.normal(size=row_count),
        "tiny": np.where(
            generator.random(row_count) < 0.2, np.nan, 1e-12 * generator.normal(size=row_count)
        ),
        "label": generator.choice(["ill", "well"], row_count),
    }
    pd.DataFrame(table).to_csv(tmp_path / "table.csv", index=False)
    settings = ("data=files", f"data.path={tmp_path / 'table.csv'}", "train.rounds=1")
    settings += ("data.ignore=[]", "data.holdout=0", "+model.hidden=[8]")
    monkeypatch.setattr("fedunlearn.federation.server.table_statistics.MAX_CATEGORY_COUNT", 300)
    with record_replies(monkeypatch) as plaintext_replies:
        plaintext_run.train(*settings)
    with record_replies(monkeypatch) as replies:
        run.train(*settings, SECURE)
    assert_replies_masked(replies, plaintext_replies)
    assert sum(reply.kind == "query.pool" for reply in replies) > 2 * len(CLIENT_NAMES)
    assert run.manifest["model"] == plaintext_run.manifest["model"]
    actual, expected = (
        dict(fedunlearn.load_model(path).named_buffers()) for path in (run.path, plaintext_run.path)
    )
    assert len(actual["table_codes"]) == 303
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


def test_sum_that_overflows_is_repeated_with_wider_range(run, plaintext_run, tmp_path):
    """The variance in front of a BatchNorm grows with the square of the inputs."""
    (tmp_path / "clients").mkdir()
    for seed, name in enumerate(CLIENT_NAMES):
        x = 1e4 * np.random.default_rng(seed).normal(size=(64, 1, 8, 8)).astype("float32")
        np.savez(tmp_path / "clients" / f"{name}.npz", x=x, y=np.arange(64) % 2)
    settings = ("data=files", f"data.path={tmp_path / 'clients'}", "model=cnn_bn", "train.rounds=1")
    run.train(*settings, SECURE)
    plaintext_run.train(*settings)
    actual, expected = (
        fedunlearn.load_model(path).state_dict() for path in (run.path, plaintext_run.path)
    )
    assert actual["1.running_var"].max() > 1e6
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def test_single_remaining_client_requires_consent(run, data):
    run.train(*data, SECURE)
    run("forget", "request.clients=[east]")
    run("forget", "request.classes=[1]")
    state = run.state
    refusal = run("forget", "request.clients=[west]", expect=2)
    refusal.assert_error("consent-required", "privacy.reveal=[alone]")
    assert run.state == state
    run("forget", "request.clients=[west]", "privacy.reveal=[alone]", "accept=true")
    assert "values" in run.ledger[2]["disclosure"]["one_contributor"]["Train"]


@pytest.mark.parametrize(
    ("setting", "disclosure", "method", "reply_type"),
    [
        ("train.snapshot=true", "snapshot", "reset", "Diagonals"),
        ("train.history=2", "history", "pga", "Update"),
    ],
)
def test_unmaskable_replies_require_consent(run, data, setting, disclosure, method, reply_type):
    refusal = run.train(*data, SECURE, setting, expect=2)
    refusal.assert_error("consent-required", f"privacy.reveal=[{disclosure}]")
    assert not run.path.exists()
    run.train(*data, SECURE, setting, f"privacy.reveal=[{disclosure}]")
    masked = [record["masked"] for record in run.manifest["rounds"]]
    assert masked == ([False, True, False, False] if disclosure == "history" else [True] * 4)
    run("forget", "request.clients=[east]", f"method={method}", "accept=true")
    assert any(reply_type in types for types in run.ledger[0]["disclosure"]["unmasked"].values())


def test_worst_client_check_fails_without_naming_client(run, tmp_path):
    """Only north's labels depend on the last feature, whose weights the method sets to zero."""
    data = write_clients(tmp_path, rows=900)

    def use_only_last_feature(arrays):
        y = arrays["y"] % 2
        return arrays | {"y": y, "x": np.outer(8 * y - 4, np.eye(9)[-1]).astype("float32")}

    def zero_last_feature(job):
        name, weight = next(iter(job.parameters.items()))
        return {name: weight * (torch.arange(9) < 8)}

    rewrite_npz(tmp_path / "clients" / "north.npz", use_only_last_feature)
    run.train(*data, SECURE, "train.marks=0")
    result = fedunlearn.Run(dir=run.path).forget(
        samples={"east": ["r1"]}, method=zero_last_feature, accept=True
    )
    check = result.checks.set_index("name").loc["worst_client"]
    assert (check.status, check.value) == ("fail", 1) and "north" not in check.title
    assert ClientCheckCounts(**run.ledger[0]["tally_after"]["own_checks"]).client_count == 3


class ExampleAppGrid(InlineGrid):
    """The example app's nodes, of which the first requires secure aggregation."""

    def __init__(self, app):
        super().__init__(dict.fromkeys("012"), 60)
        self.client_app = app

    def pull_messages(self, message_ids):
        message = self.queue.pop(next(iter(message_ids)))
        node = message.metadata.dst_node_id
        config = {"partition-id": node - 2, "num-partitions": 3, "secure": node == 2}
        return [self.client_app(message, Context(0, node, config, RecordDict(), {}))]


def test_flower_app_trains_and_forgets_with_secure_aggregation(run, monkeypatch):
    monkeypatch.syspath_prepend(
        app_directory := Path(__file__).parents[2] / "examples" / "flower_app"
    )
    namespace = runpy.run_path(str(app_directory / "app" / "client_app.py"))
    assert isinstance(namespace["app"], ClientApp)
    grid, model_class = ExampleAppGrid(namespace["app"]), namespace["task"].Net
    (refusal,) = grid.pull_messages(
        grid.push_messages([serialization.create_message(RecordDict(), 2, "train")])
    )
    assert refusal.error.code == BAD_INPUT and "UnlearningFedAvg" in refusal.error.reason
    strategy = fedunlearn.UnlearningFedAvg(
        model=model_class(), dir=run.path, nodes=3, settings={"privacy": {"secure": True}}
    )
    initial_arrays, rounds = ArrayRecord(model_class().state_dict()), []
    strategy.start(
        grid, initial_arrays, 2, ConfigRecord({"lr": 0.1}), lambda number, _: rounds.append(number)
    )
    assert rounds == [0, 1, 2] and all(record["masked"] for record in run.manifest["rounds"])
    initial = serialization.load((run.path / "initial.safetensors").read_bytes())
    torch.testing.assert_close(initial, serialization.from_array_record(initial_arrays))
    strategy.settings = {}  # one node that requires secure aggregation enables it
    strategy.forget(grid, clients=["1"], accept=True, privacy={"secure": None})
    assert run.ledger[0]["disclosure"]["unmasked"] == {name: ["ClientSummary"] for name in "012"}
