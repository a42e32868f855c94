"""Requests are processed while a client is temporarily or permanently unavailable."""

import shutil
from contextlib import contextmanager, nullcontext

import pytest
import torch

import fedunlearn
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.data.sources import read_clients
from fedunlearn.runtime.engines.inline import InlineGrid
from tests.commands.helpers import RESET, write_tables
from tests.federations import CLIENT_NAMES, Run, make_blobs, select_custom_model, write_clients
from tests.models import RowTrackingModel


@contextmanager
def disconnect_clients(directory, *names):
    """Move the files of the clients `names` out of the data directory during the block."""
    paths = [path for name in names for path in (directory / "clients").glob(f"{name}.*")]
    for path in paths:
        path.rename(directory / path.name)
    yield
    for path in paths:
        (directory / path.name).rename(path)


@pytest.mark.integration
def test_class_forgotten_without_a_client_stays_excluded_when_it_reconnects(tracked_run, tmp_path):
    run = tracked_run
    with disconnect_clients(tmp_path, "north"):
        assert "could not be asked: north" in run("forget", "request.classes=[2]", *RESET).text
        assert "could not be asked: north" in run("audit", expect=None).text
        assert "unavailable, so they did not train: north" in run("train", "train.rounds=5").text
    (entry,) = run.ledger
    assert entry["absent"] == ["north"] and entry["participants"] == ["east", "west"]
    assert "no check could see whether those have gone" in run.read_receipt(1)
    assert "north  active; absent from request 1" in run("status").text
    RowTrackingModel.trained_on.clear()
    run("train", "train.rounds=6")
    labels = {
        make_blobs(300, 1)[1][int(n) - 2000] for n in RowTrackingModel.trained_on if n // 1000 == 2
    }
    assert labels == {0, 1, 3}
    assert "could not be asked" not in run("audit", expect=None).text


@pytest.mark.integration
def test_class_check_is_inconclusive_if_a_target_client_is_unavailable(trained, tmp_path):
    request = "request.classes=[2]", "method=reset", "method.alpha=0.6", "method.rounds=3"
    all_connected = trained.copy_to(tmp_path / "whole")
    all_connected("forget", *request)
    with disconnect_clients(tmp_path, "north"):
        trained("forget", *request)
        all_connected("audit")
    for checks, status in [
        (all_connected.ledger[0]["checks"], "pass"),
        (trained.ledger[0]["checks"], "inconclusive"),
        (all_connected.results["request 1: class 2"]["checks"], "inconclusive"),
    ]:
        assert [check["status"] for check in checks if check["name"] == "class"] == [status]


@pytest.mark.integration
def test_retraining_excludes_unavailable_clients_until_they_reconnect(trained, data, tmp_path):
    request = "request.clients=[east]", "method=retrain"
    all_connected, reference = trained.copy_to(tmp_path / "whole"), Run(tmp_path / "never")
    all_connected("forget", *request)
    with disconnect_clients(tmp_path, "north"):
        trained("forget", *request)
        with disconnect_clients(tmp_path, "east"):
            reference.train(*data, *select_custom_model("build_mlp"))
    assert trained.model == reference.model and "without any of their rows" in trained.read_receipt(
        1
    )
    trained("forget", *request)
    assert trained.model == all_connected.model
    with disconnect_clients(tmp_path, "east"):
        assert "have left, and could not be asked: east" in trained("audit").text


@pytest.mark.integration
def test_request_below_quorum_changes_nothing(trained, tmp_path):
    before, request = trained.state, ("request.classes=[1]", "method=retrain")
    trained("submit", "request.classes=[2]")
    with disconnect_clients(tmp_path, "north", "east"):
        for arguments in (request, ()):
            trained("forget", *arguments, expect=1).assert_error(
                "below-quorum", "1 of 3", "train.quorum=0.5"
            )
        trained("compare", request[0], expect=1).assert_error("clients-unavailable", "east, north")
        assert "could not be asked: east, north" in trained("audit").text
        assert trained.state == before
        trained("forget", *request, "train.quorum=0.3")


@pytest.mark.integration
def test_samples_of_unavailable_client_stay_pending_until_retraining(tracked_run, tmp_path):
    run = tracked_run
    run("submit", run.write_samples(*(f"north,r{n}" for n in range(9))), "request.ticket=theirs")
    run("submit", "request.classes=[1]", "request.ticket=other")
    with disconnect_clients(tmp_path, "north"):
        assert "north" in run("forget", *RESET).text
        assert [entry["ticket"] for entry in run.ledger] == ["other"]
        run("forget", expect=1).assert_error("target-clients-unavailable", "north")
        run("forget", "method=retrain")
    assert run.ledger[1]["details"]["retrained"] and "recorded as typed" in run.read_receipt(2)
    RowTrackingModel.trained_on.clear()
    run("train", "train.rounds=5")
    assert 2008 < min(n for n in RowTrackingModel.trained_on if n >= 2000) < 2020


@pytest.mark.integration
def test_secure_aggregation_continues_among_available_clients(run, tmp_path):
    run.train(*write_clients(tmp_path, names="abcd", rows=100), "privacy.secure=true")
    with disconnect_clients(tmp_path, "a"):
        run("forget", "request.clients=[b]", *RESET)
    assert run.ledger[0]["disclosure"]["secure"] and "could work out" in run.read_receipt(1)
    with disconnect_clients(tmp_path, "a", "c"):
        result = run("forget", "request.classes=[1]", "train.quorum=0.3", expect=2)
    result.assert_error("consent-required", "of d")


@pytest.mark.integration
def test_table_statistics_keep_unavailable_client_and_drop_forgotten_client(run, tmp_path):
    run.train(*write_tables(tmp_path))
    all_connected = run.copy_to(tmp_path / "whole")
    all_connected("forget", "request.clients=[east]", *RESET)
    with disconnect_clients(tmp_path, "north"):
        run("forget", "request.clients=[east]", *RESET)
    buffers, expected = (
        dict(fedunlearn.load_model(source.path).named_buffers()) for source in (run, all_connected)
    )
    assert (
        torch.equal(buffers["table_codes"], expected["table_codes"])
        and -1 in buffers["table_codes"]
    )
    assert buffers["table_mean"][1] == expected["table_mean"][1] > 400
    run("train", "train.rounds=5")


class GridWithOfflineNode(InlineGrid):
    """A fake SuperLink at which north is registered but offline."""

    registered_keys = CLIENT_NAMES

    def get_online_nodes(self):
        return {name: node for name, node in self.nodes.items() if name != "north"}


@pytest.mark.parametrize("is_deployed", [True, False])
def test_forget_records_node_that_does_not_connect(trained, tmp_path, monkeypatch, is_deployed):
    datasets = read_clients(None, DataConfig(name="files", path=str(tmp_path / "clients")), 0, ())
    monkeypatch.chdir(tmp_path)
    if is_deployed:  # its clients keep their state in the working directory
        shutil.copytree(trained.path / "client-state", tmp_path, dirs_exist_ok=True)
        connected = nullcontext(GridWithOfflineNode(datasets, 60))
        monkeypatch.setattr(
            "fedunlearn.runtime.engines.superlink.open_superlink_grid", lambda *_: connected
        )
        engine = {"name": "superlink", "wait": 0, "deployment": tmp_path / "deployment"}
        run = fedunlearn.Run(dir=trained.path, engine=engine)
    else:
        grid = InlineGrid({name: datasets[name] for name in ("east", "west")}, 60)
        run = fedunlearn.Run(dir=trained.path, grid=grid, nodes=3, engine={"wait": 0})
    run.submit(samples={"west": ["r1"]})
    run.forget(method="retrain")
    assert trained.ledger[0]["absent"] == ["north"]
    assert "could not be asked: north" in repr(run.audit())
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"north.*\[below-quorum\]"):
        run.forget(classes=[1], train={"quorum": 1})
