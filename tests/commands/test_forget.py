"""`forget` removes the requested data, and commits only a result that passes its checks."""

import math
from hashlib import sha256

import numpy as np
import pytest
import torch
from safetensors.torch import load

from fedunlearn import load_model
from tests.commands.helpers import RESET, select_rows
from tests.federations import Run, make_blobs, rewrite_npz, select_custom_model, write_clients
from tests.models import RowTrackingModel
from tests.numerics import zoo


def test_reset_forgets_a_class_and_keeps_the_others(trained):
    before = trained.model
    trained("forget", "request.classes=[2]", "method=reset", "method.alpha=0.6", "method.rounds=3")
    x, y = map(torch.from_numpy, make_blobs(400, 5))
    is_correct = load_model(trained.path)(x).argmax(1) == y
    assert is_correct[y == 2].sum() <= 1 and is_correct[y != 2].double().mean() > 0.9
    (entry,) = trained.ledger
    assert entry["request"]["classes"] == [2] and entry["settings"]["alpha"] == 0.6
    assert entry["participants"] == ["east", "north", "west"]
    assert entry["model_before"] == sha256(before).hexdigest()
    assert entry["model_after"] == sha256(trained.model).hexdigest()
    assert entry["cost"]["rounds"] == 3 and entry["cost"]["round_trips"] == 5


@pytest.mark.parametrize("reset_to", ["initial", "zero"])
def test_reset_changes_only_the_top_alpha_entries(trained, reset_to):
    before, initial = load(trained.model), load((trained.path / "initial.safetensors").read_bytes())
    trained(
        "forget", "request.clients=[east]", *RESET, "method.rounds=0", f"method.reset_to={reset_to}"
    )
    for name, value in load(trained.model).items():
        changed = value != before[name]
        assert 0 < changed.sum() <= math.ceil(0.3 * value.numel())
        assert torch.equal(value[changed], initial[name][changed] * (reset_to == "initial"))


def test_relearning_updates_only_masked_entries(run, data):
    run.train(*data, *select_custom_model("build_batch_norm_mlp"), "train.weight_decay=0.01")
    before = load(run.model)
    run("forget", "request.clients=[east]", *RESET, "method.rounds=2")
    after = load(run.model)
    for name in ("0.weight", "1.weight", "4.weight"):
        assert (after[name] != before[name]).sum() == math.ceil(0.3 * before[name].numel())
    assert after["1.num_batches_tracked"] == 5  # recomputed in one pass


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.integration
def test_forgotten_rows_are_never_trained_on_again(run, tmp_path, ids):
    no_resampling = "privacy.min_samples=1"  # so that one round uses every retained row
    run.train(
        *write_clients(tmp_path, ids=ids, numbered=True),
        *select_custom_model("RowTrackingModel"),
        no_resampling,
    )
    RowTrackingModel.trained_on.clear()
    run("train", "train.rounds=5")
    trained_rows, labels = set(RowTrackingModel.trained_on), {}
    for index in range(3):
        labels |= dict(enumerate(make_blobs(300, index)[1].tolist(), 1000 * (index + 1)))
    samples = run.write_samples(*(f"west,{'r' * ids}{n}" for n in range(10, 60)))
    remaining = {n for n in trained_rows if n >= 2000 and labels[n] != 3 and not 3010 <= n < 3060}

    RowTrackingModel.trained_on.clear()
    run("forget", "request.clients=[east]", "request.classes=[3]", samples, *RESET)
    assert RowTrackingModel.trained_on == remaining

    # West deletes some rows and reverses the rest. East's file is not even opened.
    rewrite_npz(tmp_path / "clients/west.npz", lambda arrays: select_rows(arrays, np.s_[:19:-1]))
    (tmp_path / "clients/east.npz").write_text("gone")
    remaining -= set(range(3000, 3020))
    RowTrackingModel.trained_on.clear()
    run("train", "train.rounds=6")
    assert RowTrackingModel.trained_on == remaining
    RowTrackingModel.trained_on.clear()
    run("forget", "request.classes=[0]", "method=retrain")
    assert RowTrackingModel.trained_on == {n for n in remaining if labels[n] != 0}
    assert [entry["number"] for entry in run.ledger] == [1, 2]


def test_retraining_equals_training_without_the_client(trained, data, tmp_path):
    (tmp_path / "clients/north.npz").unlink()
    full_quorum_request = "request.classes=[1]", "train.quorum=1"
    trained("forget", *full_quorum_request, expect=1).assert_error("below-quorum", "north")
    result = trained("forget", "request.clients=[north]", *RESET, expect=2)
    result.assert_error("forget-data-unavailable", "north", "method=retrain")
    trained("forget", "request.clients=[north]", "method=retrain")
    reference = Run(tmp_path / "never")
    reference.train(*data, *select_custom_model("build_mlp"))
    assert trained.model == reference.model


@pytest.mark.integration
def test_failed_check_blocks_commit_unless_accepted(trained):
    before, weak_request = (
        trained.state,
        ("request.classes=[1]", "method=finetune", "method.rounds=1"),
    )
    assert "method=auto" in trained("forget", *weak_request, expect=3).text
    candidate = (trained.path / "candidate.safetensors").read_bytes()
    assert trained.state == before
    trained("forget", *weak_request, "accept=true")
    assert trained.model == candidate and trained.ledger[0]["accepted"]
    trained("audit", expect=3)
    assert "fail" in {check["status"] for check in trained.results["request 1: class 1"]["checks"]}


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.integration
def test_commit_deletes_previous_weights_unless_keep_is_set(run, data, keep):
    run.train(*data, *select_custom_model("build_mlp"), "train.history=1")
    run("compare", "request.classes=[1]", "methods=[finetune]", "audit.relapse_rounds=0")
    run("forget", "request.classes=[1]", "method=finetune", "method.rounds=1", expect=3)
    before = run.model
    run("forget", "request.classes=[1]", *RESET, f"keep={keep}")
    remaining = {path.name: path.read_bytes() for path in run.path.rglob("*.safetensors")}
    assert (before in remaining.values()) == keep == run.ledger[0]["kept"]
    assert keep or remaining.keys() == {"initial.safetensors", "model.safetensors"}


@pytest.mark.parametrize("fault", ["raise", "nan"])
@pytest.mark.parametrize("method", ["reset", "finetune", "retrain"])
def test_client_failure_aborts_the_request(run, tmp_path, method, fault):
    data, fault_file = write_clients(tmp_path, numbered=True), tmp_path / "fault"
    run.train(*data, *select_custom_model("RowTrackingModel"), f"+model.fault_file={fault_file}")
    before, request = run.state, ("request.clients=[east]", f"method={method}", "accept=true")
    fault_file.write_text(f"{fault} 3000 3999")
    nan_code = "non-finite-logits" if method == "reset" else "non-finite-loss"
    error_code = nan_code if fault == "nan" else "client-failed"
    run("forget", *request, expect=1).assert_error(error_code, "west")
    assert run.state == before
    fault_file.unlink()
    run("forget", *request)
    assert len(run.ledger) == 1


def test_repeated_request_changes_nothing(trained):
    request = ("request.clients=[east]", "request.classes=[1]", trained.write_samples("west,r5"))
    trained("forget", *request, *RESET)
    before = trained.state
    assert "repeat it with method=fast_retrain" in trained("forget", *request, *RESET).text
    assert "not exact" in trained("forget", *request).text
    assert trained.state == before


def test_invalid_requests_are_rejected(trained):
    before = trained.state
    for request, *expected_error in [
        ((), "empty-request"),
        (("request.clients=[nort]",), "unknown-name", "'nort'", "'north'"),
        (("request.classes=[4]",), "unknown-class", "4", "nearest is 3"),
        (("request.clients=[east,north,west]",), "request-matches-everything"),
        (("request.classes=[0,1,2,3]",), "request-matches-everything"),
        (("request.samples=nowhere.csv",), "unreadable-file", "nowhere.csv"),
        (("request.classes=[1]", "train.lr=1"), "immutable-setting", "train.lr"),
        (("request.classes=[1]", "method=federaser"), "history-unavailable", "train.history=2"),
    ]:
        trained("forget", *request, expect=2).assert_error(*expected_error)
    result = trained("forget", trained.write_samples("east,r1", "east,r0299"), expect=2)
    result.assert_error("unknown-ids", "'r0299'", "'r299'")
    trained("forget", trained.write_samples("wset,r1"), expect=2).assert_error(
        "unknown-name", "'west'"
    )
    assert trained.state == before


def test_request_for_class_without_rows_is_rejected(run, data, tmp_path):
    for path in (tmp_path / "clients").iterdir():
        rewrite_npz(path, lambda arrays: select_rows(arrays, arrays["y"] != 1))
    run.train(*data)
    run("forget", "request.classes=[1]", expect=2).assert_error("request-matches-nothing")


def test_file_that_lost_its_ids_is_rejected(trained, tmp_path):
    rewrite_npz(tmp_path / "clients/west.npz", lambda arrays: {key: arrays[key] for key in "xy"})
    trained("forget", "request.classes=[1]", expect=2).assert_error("id-presence-changed", "west")


@pytest.mark.parametrize("kind", zoo.VISION)
@pytest.mark.integration
def test_reset_supports_torchvision_models(run, tmp_path, kind):
    generator = np.random.default_rng(0)
    for name in "ab":
        images = generator.integers(256, size=(48, 32, 32, 3), dtype="uint8")
        np.savez(tmp_path / f"{name}.npz", x=images, y=np.arange(48) % 4)
    data = "data=files", f"data.path={tmp_path}", "train.rounds=2", "train.lr=0.01"
    run.train(*data, *select_custom_model("build_vision_model"), f"+model.kind={kind}")
    before = dict(load_model(run.path).named_parameters())
    run("forget", "request.clients=[a]", *RESET)
    changed = [(t != before[name]).sum() for name, t in load_model(run.path).named_parameters()]
    assert 0.03 < sum(changed) / sum(tensor.numel() for tensor in before.values()) < 0.31
