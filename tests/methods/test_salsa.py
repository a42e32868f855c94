"""SALSA in a federation and on a hosted model, and the experiments of its paper."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedunlearn
from fedunlearn.core.config.schema import DataConfig, PartitionConfig
from fedunlearn.data.simulated import load_built_in
from fedunlearn.numerics.attacks.malicious_inputs import push_across_boundary
from fedunlearn.numerics.models.batching import BatchTransform
from tests.federations import (
    Run,
    make_blobs,
    rewrite_npz,
    run_command,
    select_custom_model,
    write_clients,
)

CONF = ("--config-dir", Path(__file__).parents[2] / "conf", "engine=inline")
NO_EXTRA_AUDITS = ("audit.relapse_rounds=0", "audit.traces=false")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("digits") / "run")
    run.train("train.rounds=30", "partition.clients=3")
    data = load_built_in(DataConfig(), PartitionConfig(clients=1), 0)
    train, test = (
        rows.select_batch(np.arange(len(rows))) for rows in (data.clients["0"], data.test)
    )
    return run, fedunlearn.load_model(run.path), train, test


def compute_accuracy(model, rows):
    return 100 * float((model(rows.x).argmax(1) == rows.y).double().mean())


@pytest.mark.integration
def test_class_request_needs_no_round_and_resists_malicious_inputs(digits):
    run = digits[0]
    run(
        "compare",
        "request.classes=[7]",
        "methods=[salsa]",
        "audit.studies=[malicious]",
        *NO_EXTRA_AUDITS,
    )
    honest, malicious, retrained = (
        run.results[n] for n in ("salsa", "salsa, malicious", "retrained")
    )
    assert honest["metrics"]["forget_train_accuracy"] <= 1 and honest["cost"]["rounds"] == 0
    test = [result["metrics"]["retain_test_accuracy"] for result in (honest, malicious, retrained)]
    assert test[0] >= test[2] - 3 and test[1] >= test[0] - 1


@pytest.mark.integration
def test_scrambled_labels_give_identical_weights(tmp_path):
    data, models = write_clients(tmp_path), []
    first, second = Run(tmp_path / "first"), Run(tmp_path / "second")
    for run in (first, second):
        # At a minimum of 1, no secret row weights apply. An edit of the labels would change them.
        run.train(*data, *select_custom_model("build_batch_norm_mlp"), "privacy.min_samples=1")
    before = first.model
    for run in (first, second):
        request = run.write_samples(*(f"east,r{n}" for n in range(20)), "west,r3")
        run("forget", request, "method=salsa", "method.preset=subclass", "accept=true")
        models.append(run.model)
        for name in ("east", "west"):
            rewrite_npz(tmp_path / f"clients/{name}.npz", lambda a: a | {"y": np.roll(a["y"], 1)})
    assert before != models[0] == models[1]


@pytest.mark.integration
def test_client_request_never_commits_collapsed_model(run, data, tmp_path):
    run.train(*data, *select_custom_model("build_mlp"))
    strong = "request.clients=[east]", "method=salsa", "method.preset=class", "method.lr=0.01"
    before = run.state
    run("forget", *strong, expect=3)
    assert run.state == before
    assert "does not remove the memory" in run("forget", *strong[:2]).text
    metrics = [
        run.results[name]["metrics"]["retain_test_accuracy"] for name in ("original", "salsa")
    ]
    assert metrics[1] > metrics[0] - 1
    for name, settings, code in (("test data only", data, 3), ("nothing to measure", data[:2], 2)):
        run_without_holdout = Run(tmp_path / name)
        run_without_holdout.train(*settings, *select_custom_model("build_mlp"), "data.holdout=0")
        run_without_holdout("forget", *strong, expect=code)


@pytest.mark.integration
def test_hosted_model_forgets_class_and_keeps_accuracy(digits):
    _, model, train, test = digits
    before, sevens = copy.deepcopy(model.state_dict()), train.x[train.y == 7]
    result, others = fedunlearn.salsa(model, sevens.numpy()), test.take(test.y != 7)
    assert compute_accuracy(result, test.take(test.y == 7)) <= 4
    assert compute_accuracy(result, others) >= compute_accuracy(model, others) - 1.5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (
        compute_accuracy(fedunlearn.salsa(model, train.x[:100]), test)
        >= compute_accuracy(model, test) - 0.5
    )
    with pytest.raises(fedunlearn.Refused, match="on the test data"):
        fedunlearn.salsa(model, train.x, preset="subclass", test=(test.x, test.y))
    with pytest.raises(fedunlearn.InputError, match="alpha"):
        fedunlearn.salsa(model, sevens, alpha=2)


@pytest.mark.integration
def test_linear_model_gets_higher_rate_and_remaining_class_is_refused(run, data):
    run.train(*data, "+model.hidden=[]", "train.rounds=10")
    model, (x, y) = fedunlearn.load_model(run.path), map(torch.from_numpy, make_blobs(400, 5))
    run("forget", "request.classes=[2]", "method=salsa")
    assert "times the rate" in run.ledger[0]["details"]["steps"][1]
    for result in (fedunlearn.load_model(run.path), fedunlearn.salsa(model, x[y == 2])):
        is_correct = (result(x).argmax(1) == y).double()
        assert is_correct[y == 2].mean() <= 0.02 and is_correct[y != 2].mean() > 0.9
    with pytest.raises(fedunlearn.Refused, match="100% of the inputs keep"):
        fedunlearn.salsa(model, x[model(x).softmax(1)[:, 2] > 0.9], most_drift=1e-6, lr=1e-7)


@pytest.mark.parametrize("malicious_fraction", [0.5, 1])
@pytest.mark.integration
def test_hosted_model_resists_malicious_request(digits, malicious_fraction):
    _, model, train, test = digits
    x, others = train.x[train.y == 7], test.take(test.y != 7)
    honest, count = (
        compute_accuracy(fedunlearn.salsa(model, x), others),
        round(malicious_fraction * len(x)),
    )
    x = torch.cat(
        [push_across_boundary(model, BatchTransform.for_model(model, x), x[:count], 1), x[count:]]
    )
    assert compute_accuracy(fedunlearn.salsa(model, x, classes=[7]), others) >= honest - 1
    with pytest.raises(fedunlearn.Refused, match="boundary"):
        fedunlearn.salsa(model, x, **{"preset": "class"} if malicious_fraction < 1 else {})


@pytest.mark.integration
def test_every_experiment_composes():
    for path in (CONF[1] / "experiment").glob("*.yaml"):
        assert "train:" in run_command("compare", *CONF, f"experiment={path.stem}", "--cfg").text


@pytest.mark.charts
@pytest.mark.parametrize(
    ("experiment", "settings", "titles"),
    [
        ("blobs_subclass", ["data.limit=600", "train.rounds=2"], ["Decision boundaries"]),
        (
            "sweeps",
            [
                "data=digits",
                "model=cnn",
                "train.rounds=3",
                "method.epochs=1",
                "audit.studies=[gradcam,inversion]",
                "settings.salsa=[{slope:[0,1]}]",
            ],
            ["Grad-CAM", "Model inversion", "salsa: the effect of slope"],
        ),
    ],
)
@pytest.mark.integration
def test_report_has_the_figures_of_the_paper(run, experiment, settings, titles):
    run("compare", *CONF, f"experiment=salsa_{experiment}", *settings, *NO_EXTRA_AUDITS)
    page = (run.path / "report.html").read_text()
    assert all(f'<img alt="{title}"' in page for title in titles)


def write_tiny_imagenet(root, random):
    """Write a few random images in the layout of Tiny ImageNet."""
    directory, classes = root / "tiny-imagenet-200", ["n01", "n02", "n03"]
    (directory / "val" / "images").mkdir(parents=True)
    (directory / "wnids.txt").write_text("\n".join(classes))
    annotations = [f"{name}.JPEG\t{name}\t0\t0\t9\t9\n" for name in classes]
    (directory / "val" / "val_annotations.txt").write_text("".join(annotations))
    for name in classes:
        (images := directory / "train" / name / "images").mkdir(parents=True)
        for path in (images / "a.JPEG", images / "b.JPEG", directory / f"val/images/{name}.JPEG"):
            Image.fromarray(random.integers(256, size=(64, 64), dtype="uint8")).save(path, "JPEG")


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        ("gradcam", ["++model.pretrained=false", "request.classes=[1]"]),
        ("svhn_samples", ["request.among=[1,2]", "+model.small_stem=false"]),
    ],
)
@pytest.mark.integration
def test_large_experiments_run_on_synthetic_images(run, tmp_path, experiment, settings):
    random = np.random.default_rng(0)
    write_tiny_imagenet(tmp_path, random)
    x, y = random.integers(256, size=(9, 32, 32, 3), dtype="uint8"), np.arange(9) % 3
    np.savez(tmp_path / "svhn.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    small = [f"data.root={tmp_path}", "train.rounds=1", "train.lr=1e-4", "privacy.min_samples=2"]
    small += ["data.holdout=0", "settings.salsa.preset=samples", *NO_EXTRA_AUDITS]
    run("compare", *CONF, f"experiment=salsa_{experiment}", *small, *settings)
    assert run.results["salsa preset=samples"]["cost"]["samples"] > 0
