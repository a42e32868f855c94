"""Each tracker's real library, offline, with what was logged read back from its files."""

import json
import os
import struct
import sys
from pathlib import Path

import pytest

import fedunlearn
from fedunlearn.core.progress import Progress
from fedunlearn.reporting.tracking.trackers import TensorBoard
from tests.federations import Run, make_blobs, select_custom_model, write_clients

OFFLINE_ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
WITHDRAWING_CLIENT, TOKEN = "st-mary", "hunter2"
ALL_TRACKERS = "track=[tensorboard,mlflow,wandb]"


def isolate_trackers(patch, directory):
    """Isolate the trackers from the configuration of the user who runs the tests."""
    for name in [name for name in os.environ if name.startswith(("WANDB", "MLFLOW", "TENSORB"))]:
        patch.delenv(name)
    wandb_directories = {
        f"WANDB_{kind}_DIR": str(directory / "home") for kind in ("CONFIG", "CACHE", "DATA")
    }
    for name, value in (OFFLINE_ENVIRONMENT | wandb_directories).items():
        patch.setenv(name, value)
    patch.chdir(directory)


@pytest.fixture(autouse=True)
def isolated_trackers(tmp_path, monkeypatch):
    isolate_trackers(monkeypatch, tmp_path)


def read_tensorboard_run(directory, command):
    """Return the settings, each metric's `(step, value)` pairs, and the check statuses."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (path,) = (directory / "tensorboard-logs").glob(f"*-{command}-*")
    events = EventAccumulator(str(path)).Reload()
    tags, texts = events.Tags(), {}
    for tag in tags["tensors"]:
        lines = events.Tensors(tag)[0].tensor_proto.string_val[0].decode().splitlines()
        texts[tag.partition("/")[0]] = dict(line.strip().split(": ", 1) for line in lines)
    metrics = {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags["scalars"]
    }
    return texts["settings"], metrics, texts.get("verdicts")


def read_mlflow_run(directory, command):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{directory / 'mlflow.db'}")
    experiment = client.get_experiment_by_name("fedunlearn").experiment_id
    (run,) = client.search_runs([experiment], f"params.command = '{command}'")
    assert run.info.status == "FINISHED"
    metrics = {
        key: [
            (point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)
        ]
        for key in run.data.metrics
    }
    return run.data.params, metrics, run.data.tags


def iterate_wandb_records(path):
    """Parse a LevelDB log: blocks of 32 KiB, with a 7-byte header before each chunk."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, record = path.read_bytes(), 7, b""
    while offset < len(content):
        if (block_remainder := -offset % 32768) < 7:
            offset += block_remainder
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        record, offset = record + content[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):  # a full record, or the last chunk of one
            yield Record.FromString(record)
            record = b""


def read_wandb_run(directory, command):
    def decode_items(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    for path in (directory / "wandb").glob("offline-run-*/*.wandb"):
        records = list(iterate_wandb_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        if run.job_type == command:
            metrics, statuses = {}, {}
            for row in (decode_items(record.history.item) for record in records):
                for key, value in row.items():
                    if isinstance(value, str):
                        statuses[key] = value
                    else:
                        metrics.setdefault(key, []).append((row.get("round", 0), value))
            return (
                {key: str(value) for key, value in decode_items(run.config.update).items()},
                metrics,
                statuses,
            )
    raise AssertionError(f"no run of {command}")


def unlearn(job, token):
    return job.relearn(job.relearn(job.weights, 2), 1)


def return_three(model, data):
    return 3


@pytest.fixture(scope="module")
def tracked_run(tmp_path_factory):
    """A run, its training losses, its comparison's results, and the trackers' directory."""
    directory, private_directory = (
        tmp_path_factory.mktemp("logs"),
        tmp_path_factory.mktemp("private"),
    )
    run, data = (
        Run(private_directory / "run"),
        write_clients(private_directory, (WITHDRAWING_CLIENT, "north", "west")),
    )
    request = f"request.clients=[{WITHDRAWING_CLIENT}]"
    with pytest.MonkeyPatch.context() as patch:
        isolate_trackers(patch, directory)
        patch.setattr("fedunlearn.reporting.result_files.draw_charts", lambda results: [])
        patch.setattr(sys, "argv", ["fedunlearn", "forget", request])
        patch.setitem(sys.modules, "user_module", sys.modules[__name__])
        run.train(*data, *select_custom_model("build_mlp"), ALL_TRACKERS)
        training_losses = [record["loss"] for record in run.manifest["rounds"]]  # until retraining
        method = "method=custom", "method._target_=user_module.unlearn", f"+method.token={TOKEN}"
        audit = "audit.metrics=[user_module.return_three]", "audit.relapse_rounds=0"
        run("compare", request, *method, *audit, ALL_TRACKERS)
        comparison = run.results
        run("forget", request, "method=retrain", ALL_TRACKERS)
        run("audit", ALL_TRACKERS)
        sys.modules["wandb"].teardown()  # ends its helper process, which completes the files
    return run, training_losses, comparison, directory


@pytest.mark.integration
@pytest.mark.parametrize("read_run", [read_tensorboard_run, read_mlflow_run, read_wandb_run])
def test_curves_settings_and_results_are_logged(tracked_run, read_run):
    run, training_losses, comparison, directory = tracked_run
    settings, metrics, _ = read_run(directory, "train")
    steps, losses = zip(*metrics["loss/training"], strict=True)
    assert steps == (1, 2, 3, 4)
    assert losses == pytest.approx(training_losses)
    assert (settings["train.rounds"], settings["engine.name"]) == ("4", "inline")

    settings, metrics, statuses = read_run(directory, "compare")
    custom_result = comparison["custom"]
    assert settings["train.rounds"] == "4", "the run's value, not the default"
    for key, value in custom_result["metrics"].items():
        assert value is None or metrics[f"custom/{key}"][0][1] == pytest.approx(value)
    assert metrics["custom/return_three"][0][1] == 3 and metrics["custom/cost/rounds"][0][1] == 3
    curve_lengths = [
        len(points) for key, points in metrics.items() if key.startswith("loss/custom/")
    ]
    assert sorted(curve_lengths) == [1, 2]
    for kind in ("checks", "audit"):
        for check in custom_result[kind]:
            assert statuses[f"custom/{kind}/{check['name']}/verdict"] == check["status"]

    _, metrics, statuses = read_run(directory, "forget")
    utility = run.ledger[0]["checks"][0]
    assert metrics["retrain/checks/utility"][0][1] == pytest.approx(utility["value"])
    assert statuses["outcome"] == "done"
    assert read_run(directory, "audit")[2]["request_1/removal"] == "exact"


@pytest.mark.integration
def test_names_paths_and_keys_are_not_logged(tracked_run):
    run, *_, directory = tracked_run
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert {".wandb", ".db"} <= {path.suffix for path in files}
    for secret in (WITHDRAWING_CLIENT, "north", TOKEN, run.manifest["key"], str(run.path.parent)):
        assert not [path for path in files if secret.encode() in path.read_bytes()], secret


@pytest.mark.integration
def test_python_api_logs_live_curve_without_ids(tmp_path):
    class CurveReader(Progress):
        def round_finished(self, number, loss):
            if len(point_counts) < 3:
                point_counts.append(
                    len(read_tensorboard_run(tmp_path, "train")[1].get("loss/training", []))
                )

    point_counts = []
    clients = {name: make_blobs(200, seed) for seed, name in enumerate("abc")}
    run = fedunlearn.Run("mlp", clients, track=["tensorboard"], progress=CurveReader())
    run.train(rounds=3)
    assert point_counts == [0, 1, 2]
    run.forget(samples={"a": [137, 138]}, method="retrain")
    settings = read_tensorboard_run(tmp_path, "forget")[0]
    assert settings["request.names_samples"] == "True" and "137" not in str(settings)


def test_run_name_contains_only_public_swept_values(run, data, tmp_path):
    sweep = "-m", "request.clients=[east],[west]"
    run.train(*data, "train.rounds=1", "track=[tensorboard]", *sweep, "train.lr=0.1,0.2")
    names = sorted(path.name for path in (tmp_path / "tensorboard-logs").iterdir())
    assert [name.partition("-")[0] for name in names] == 2 * ["train.lr_0.1"] + 2 * ["train.lr_0.2"]


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_missing_library_is_reported_before_training(name, run, data, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install 'fedunlearn[{name}]'" in run.train(*data, ALL_TRACKERS, expect=2).text
    assert not run.path.exists() and not Path("tensorboard-logs").exists()


def test_tracker_start_failure_is_reported_before_training(run, data):
    Path("tensorboard-logs").write_text("a file")
    assert "tracker-start-failed" in run.train(*data, "track=[tensorboard]", expect=2).text
    assert not run.path.exists()


def test_tracker_failure_does_not_abort_request(trained, monkeypatch):
    def raise_no_space(*_):
        raise OSError("No space left")

    monkeypatch.setattr(TensorBoard, "add_point", raise_no_space)
    text = trained("forget", "request.clients=[east]", "method=retrain", "track=[tensorboard]").text
    assert text.count("has stopped") == 1 and len(trained.ledger) == 1


@pytest.mark.integration
def test_telemetry_is_off_and_wandb_is_offline_by_default(run, data, monkeypatch):
    """The real `init` is never reached, so a wrong default cannot contact anyone from here."""
    import wandb

    def raise_with_mode(mode, **_):
        telemetry_values = (
            os.environ["WANDB_ERROR_REPORTING"],
            os.environ["MLFLOW_DISABLE_TELEMETRY"],
        )
        raise RuntimeError(" ".join([mode, *telemetry_values]))

    monkeypatch.setattr(wandb, "init", raise_with_mode)
    for name in OFFLINE_ENVIRONMENT:
        monkeypatch.delenv(name)
    assert "offline false true" in run.train(*data, "track=[wandb]", expect=2).text
    monkeypatch.setenv("WANDB_MODE", "online")
    assert "online false true" in run.train(*data, "track=[wandb]", expect=2).text
