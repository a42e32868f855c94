"""Simulations on a local Ray instance. Each test starts one, so each covers several properties."""

import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import fedunlearn
from fedunlearn.federation.server import exchange
from fedunlearn.runtime.engines import ray_pool
from tests import models
from tests.deployment.example_method import register_scrub
from tests.deployment.network import record_proxy_requests
from tests.deployment.processes import TIMEOUT_SECONDS, start_process, wait_until
from tests.engines import faulty_model
from tests.federations import Run, make_blobs, select_custom_model, write_clients

pytestmark = pytest.mark.integration


def test_ray_and_inline_give_identical_weights(tmp_path):
    settings = ["model=cnn_bn", "train.rounds=2", "train.shift=1", "partition=dirichlet"]
    settings += ["request.clients=[1]", "request.classes=[3]", "request.fraction=0.1"]
    settings += ["accept=true", "audit.relapse_rounds=0", "engine.threads=1"]
    ray_run, inline_run = Run(tmp_path / "ray"), Run(tmp_path / "inline")
    ray_run("run", "engine=ray", *settings)
    inline_run("run", "engine=inline", *settings)
    assert ray_run.model == inline_run.model
    assert ray_run.ledger[0]["model_before"] == inline_run.ledger[0]["model_before"]


def test_ray_bypasses_http_proxy_and_runs_external_method(tmp_path, monkeypatch):
    """The model and the data are Python objects, and the method sends tensors to the clients."""
    model, clients = models.build_mlp(), {"a": make_blobs(200, 0), "b": make_blobs(200, 1)}

    def open_run(engine_name, **engine_settings):
        engine = {"name": engine_name, "threads": 1, **engine_settings}
        return fedunlearn.Run(model, clients, dir=tmp_path / engine_name, engine=engine)

    open_run("inline").train(rounds=2)
    shutil.copytree(tmp_path / "inline", tmp_path / "ray")
    trained_model = Run(tmp_path / "ray").model
    with register_scrub(monkeypatch), record_proxy_requests(monkeypatch) as proxy_requests:
        for run in (open_run("inline"), open_run("ray", workers=1)):
            run.forget(classes=[1], method="scrub", accept=True)
    assert "1 Ray workers" in (tmp_path / "ray" / "run.log").read_text()
    assert Run(tmp_path / "ray").model == Run(tmp_path / "inline").model != trained_model
    assert not proxy_requests and os.environ["NO_PROXY"] == "intranet"


def test_hung_worker_is_replaced(run, tmp_path, monkeypatch):
    """The fake clock passes the timeout when north hangs, and whenever a worker starts."""
    fake_time = SimpleNamespace(monotonic=faulty_model.FakeClock(tmp_path, 200), sleep=time.sleep)
    for module in (ray_pool, exchange):
        monkeypatch.setattr(module, "time", fake_time)
    faulty_model.inject_faults(tmp_path, monkeypatch, "hang in north", "slow start")
    settings = *write_clients(tmp_path, numbered=True), *faulty_model.MODEL_SETTINGS
    run("train", *settings, "train.rounds=2", "engine.timeout=100", "engine.workers=1")
    assert [record["left_out"] for record in run.manifest["rounds"]] == [{"north": "timed out"}, {}]
    assert fake_time.monotonic() == 200 * (1 + 2)


def test_crash_in_batch_excludes_only_the_crashing_client(run, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_pool, "TARGET_BATCH_SECONDS", 1e6)
    names = [f"c{index:02}" for index in range(12)]
    data_settings = write_clients(tmp_path, names=names, rows=60, numbered=True)
    (tmp_path / "fault").write_text("crash 4000 4999")
    settings = (
        *data_settings,
        *select_custom_model("RowTrackingModel"),
        f"+model.fault_file={tmp_path / 'fault'}",
    )
    run("train", *settings, "data.holdout=0", "train.rounds=1", "engine.workers=1")
    assert run.manifest["rounds"][0]["left_out"] == {"c03": "crashed"}
    # Once in the batch, and once when its message is retried alone.
    assert (run.path / "run.log").read_text().count("A worker was lost") == 2


def is_process_alive(pid):
    state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True).stdout
    return state.strip() not in (b"", b"Z")


def test_sigint_terminates_workers(run, tmp_path):
    log_path, worker_pid_path = tmp_path / "train.log", tmp_path / "fault.hanging"
    (tmp_path / "fault").write_text("hang 2000 2999")
    arguments = [sys.executable, "-m", "fedunlearn", "train", f"dir={run.path}"]
    arguments += ["engine=ray", "engine.workers=1", *write_clients(tmp_path, numbered=True)]
    arguments += [
        *select_custom_model("RowTrackingModel"),
        f"+model.fault_file={tmp_path / 'fault'}",
    ]
    process = start_process(arguments, log_path)
    try:
        wait_until(lambda: worker_pid_path.exists() or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 130, log_path.read_text()
    finally:
        process.kill()
    assert "Traceback" not in log_path.read_text()
    wait_until(lambda: not is_process_alive(int(worker_pid_path.read_text())))
