"""The choice between Ray and inline clients. No test here starts Ray."""

import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from fedunlearn.core.config.schema import EngineConfig, TrainConfig
from fedunlearn.runtime.engines import ray_runtime, resources, selection, simulation
from tests.federations import Run, write_clients


class EngineSelected(Exception):
    """Aborts a command as soon as it has selected an engine."""


@pytest.mark.parametrize(
    ("settings", "expected_engine"),
    [
        ((), "inline"),
        (("model=cnn",), "inline"),
        (("train.rounds=5000",), "ray"),
        (("model=mlp", "+model.hidden=[2000,2000]"), "ray"),
        (("train.rounds=5000", "partition.clients=1"), "inline"),
        (("train.rounds=5000", "engine=inline"), "inline"),
        (("engine.timeout=60",), "ray"),
        (("engine.workers=2",), "ray"),
    ],
)
def test_auto_selects_ray_only_if_faster_or_required(run, settings, expected_engine, monkeypatch):
    def create_stub(engine):
        def raise_selected(*_):
            raise EngineSelected(engine)

        return raise_selected

    monkeypatch.setattr(resources, "cpu_count", lambda: 2)
    monkeypatch.setattr(resources, "count_gpus", lambda: 0)
    monkeypatch.setattr(ray_runtime, "start_ray_pool", create_stub("ray"))
    monkeypatch.setattr(simulation, "warm_up_process", create_stub("inline"))
    with pytest.raises(EngineSelected, match=expected_engine):
        run("train", *settings)


@pytest.mark.parametrize(("start_seconds", "is_ray_expected"), [(3.0, True), (5.0, False)])
def test_newton_rounds_do_not_depend_on_train_rounds(start_seconds, is_ray_expected, monkeypatch):
    monkeypatch.setattr(selection, "RAY_START_SECONDS", start_seconds)
    workload = Mock(estimate_task_seconds=lambda thread_count: [0.5, 0.5])
    workload.federation.train = TrainConfig(optimizer="newton", rounds=50)
    two_workers = resources.Resources(workers=2, threads=1, gpus=0)
    assert selection.is_ray_faster(EngineConfig(), 50, workload, two_workers) == is_ray_expected


def test_auto_runs_inline_if_ray_is_not_installed(run, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(selection, "RAY_START_SECONDS", -1)
    assert "missing-dependency" in run("train", *data, "engine=ray", expect=2).text
    run("train", *data, "train.rounds=1")
    assert "Clients run inline" in (run.path / "run.log").read_text()


@pytest.mark.parametrize("error", [TypeError("cannot pickle"), NameError("in an annotation")])
def test_auto_runs_inline_if_data_cannot_be_serialized(run, data, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(selection, "RAY_START_SECONDS", -1)
    monkeypatch.setattr(ray_runtime, "start_local_ray", nullcontext)
    monkeypatch.setattr("ray.put", raise_error)
    settings = *data, "train.rounds=1"
    assert "ray-serialization-failed" in run("train", *settings, "engine=ray", expect=2).text
    run("train", *settings, "engine=auto")
    assert "Ray is not used" in (run.path / "run.log").read_text()


@pytest.mark.integration
def test_warm_up_leaves_no_import_to_timed_queries(tmp_path):
    """Without Adam, neither the warm-up nor a query imports the compiler or SymPy."""
    script = """
import sys
from fedunlearn.commands.cli.main import main
from fedunlearn.messages import MetadataQuery
from fedunlearn.runtime.engines import inline

checked_types = []

def deliver_and_check(app, message, deliver=inline.deliver_message):
    initial_modules = set(sys.modules)
    reply = deliver(app, message)
    if message.metadata.message_type != MetadataQuery.kind:  # it precedes the warm-up
        checked_types.append(message.metadata.message_type)
        assert set(sys.modules) <= initial_modules, sorted(set(sys.modules) - initial_modules)
    return reply

inline.deliver_message = deliver_and_check
assert main(sys.argv[1:]) == 0 and checked_types
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
"""
    run = Run(tmp_path / "run")
    run.train(*write_clients(tmp_path), "train.rounds=1")
    request = "request.clients=[east]", "method=reset", "accept=true"
    subprocess.run(
        [sys.executable, "-c", script, "forget", f"dir={run.path}", *request], check=True
    )
