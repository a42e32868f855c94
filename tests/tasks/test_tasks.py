"""Each task from training to the audit, with its metric recomputed from the model."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score, f1_score, root_mean_squared_error
from torch import nn

import fedunlearn
from fedunlearn import InputError, Refused
from tests.federations import Run
from tests.tasks import synthetic
from tests.tasks.synthetic import make_federation

SMALL_MLP = {"name": "mlp", "hidden": [16]}
TRAIN = {"rounds": 8, "batch_size": 16, "optimizer": "adam", "lr": 0.02}
APPROXIMATE = "shrink_relearn"


def compute_outputs(model, x):
    with torch.no_grad():
        return model(torch.as_tensor(x))


def compute_rmse(model, test):
    return root_mean_squared_error(test[1], compute_outputs(model, test[0]))


def compute_f1(model, test):
    return 100 * f1_score(
        test[1], compute_outputs(model, test[0]) > 0, average="samples", zero_division=1
    )


def compute_dice(model, test):
    pairs = zip(test[1], compute_outputs(model, test[0]).argmax(1).numpy(), strict=True)
    options = {"labels": [1, 2], "average": "macro", "zero_division": np.nan}
    return 100 * np.mean([f1_score(a.ravel(), b.ravel(), **options) for a, b in pairs])


def compute_perplexity(model, test):
    rows = [torch.tensor(row["input_ids"]) for row in test]
    logits = torch.cat([compute_outputs(model, row[None]).logits[0, :-1] for row in rows])
    return float(F.cross_entropy(logits, torch.cat([row[1:] for row in rows])).exp())


def compute_mean_loss(model, test):
    errors = synthetic.compute_pinball_loss(
        compute_outputs(model, test[0])[:, 0], torch.tensor(test[1]), 0.7
    )
    return float(errors.mean())


def make_standardized_data(seed):
    x, y = synthetic.make_regression_data(seed)
    return x, y / 5e4 - 6


QUANTILE = {"_target_": synthetic.compute_pinball_loss, "quantile": 0.7}
CASES = {  # task, model, data, metric, and its range for a trained model
    "regression": (
        "regression",
        lambda: SMALL_MLP,
        synthetic.make_regression_data,
        compute_rmse,
        (0, 2e4),
    ),
    "multilabel": (
        "multilabel",
        lambda: SMALL_MLP,
        synthetic.make_multilabel_data,
        compute_f1,
        (85, 100),
    ),
    "segmentation": (
        "segmentation",
        lambda: {"name": "unet", "channels": [8, 8]},
        synthetic.make_segmentation_data,
        compute_dice,
        (85, 100),
    ),
    "language": (
        "language",
        synthetic.make_gpt2,
        synthetic.make_token_items,
        compute_perplexity,
        (1, 2.5),
    ),
    "custom": (QUANTILE, lambda: SMALL_MLP, make_standardized_data, compute_mean_loss, (0, 0.15)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.integration
def test_task_trains_compares_forgets_and_audits_with_its_metric(case, tmp_path):
    task, make_model, make_data, compute_metric, (low, high) = CASES[case]
    metric_name = compute_metric.__name__.removeprefix("compute_").removeprefix("mean_")
    data, key, privacy = make_federation(make_data), f"retain_test_{metric_name}", {"min_scored": 5}
    options = {
        "task": task,
        "train": TRAIN | {"batch_size": 8, "rounds": 12 if case == "segmentation" else 8},
        "data": {"holdout": 0.2},
        "privacy": privacy,
    }
    run = fedunlearn.Run(make_model(), **data, dir=tmp_path, **options)
    trained = run.train().table[key]["original"]
    assert trained == pytest.approx(compute_metric(run.model, data["test"]), rel=1e-3)
    assert low <= trained <= high

    compared = run.compare(["reset"], clients=["a"], audit={"relapse_rounds": 0})
    assert compared.table[key]["original"] == pytest.approx(trained, rel=1e-3)
    assert low <= compared.table[key]["retrained"] <= high
    assert compared.details.score.lower() == metric_name
    assert compared.details.score in compared.report.read_text()

    result = run.forget(clients=["a"], method=APPROXIMATE, accept=True)
    assert not result.details.models[1].details.get("retrained")
    assert result.table[key]["shrink_relearn"] == pytest.approx(
        compute_metric(run.model, data["test"]), rel=1e-3
    )
    assert low <= result.table[key]["shrink_relearn"] <= high
    checks = result.checks.set_index("name")
    assert checks.unit["utility"] == ("points" if high == 100 else "percent")
    assert np.isfinite(checks.value[["utility", "leaver", "marks"]]).all()
    assert "ledger is whole" in run.audit().details.headline

    with pytest.raises(Refused, match="failed its checks"):
        run.forget(clients=["b"], method=lambda job: job.federation.select_parameters(job.initial))


@pytest.mark.parametrize("case", ["regression", "multilabel", "language"])
@pytest.mark.integration
def test_adopt_accepts_trained_weights_and_rejects_wrong_weights(case):
    task, _, make_data, _, _ = CASES[case]
    make_data = make_standardized_data if case == "regression" else make_data
    width = 1 if case == "regression" else 3
    make_model = (
        synthetic.Bigram
        if case == "language"
        else lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, width))
    )
    source_run = fedunlearn.Run(make_model(), **make_federation(make_data), task=task, train=TRAIN)
    source_run.train()
    run = fedunlearn.Run(source_run.model, **make_federation(make_data), task=task, train=TRAIN)
    wrong_weights = source_run.model.state_dict()
    name = "head" if case == "language" else "2"
    wrong_weights[f"{name}.weight"] = -wrong_weights[f"{name}.weight"]
    wrong_weights[f"{name}.bias"] = torch.zeros_like(wrong_weights[f"{name}.bias"])
    with pytest.raises(InputError, match="poor-model-fit"):
        run.adopt(wrong_weights)
    run.adopt()
    assert "Unlearned" in run.forget(clients=["a"], method="retrain").details.headline


@pytest.fixture
def house_table(tmp_path):
    x, price = synthetic.make_regression_data(0, 600)
    table = pd.DataFrame(x).add_prefix("c").assign(price=price, rooms=3 + x[:, 2].round(2))
    table = table.assign(client=np.repeat(synthetic.CLIENT_NAMES, 200))
    table.loc[table.client == "a", "price"] += 1e5
    table.to_csv(tmp_path / "houses.csv", sep=";", decimal=",", index=False)
    settings = "data=files", f"data.path={tmp_path / 'houses.csv'}", "data.label=[price,rooms]"
    return table, [*settings, "task=regression", "+model.hidden=[16]", "train.rounds=10"]


@pytest.mark.parametrize("secure", ["false", "true"])
@pytest.mark.integration
def test_target_scaling_excludes_forgotten_client(house_table, secure, tmp_path):
    (table, settings), run = house_table, Run(tmp_path / "run")
    run.train(*settings, "data.holdout=0", "train.batch_size=16", f"privacy.secure={secure}")
    assert fedunlearn.load_model(run.path).target_mean[0] == pytest.approx(table.price.mean())
    run("forget", "request.clients=[a]", "method=retrain")
    retained, model = table[table.client != "a"], fedunlearn.load_model(run.path)
    targets = retained[["price", "rooms"]]
    np.testing.assert_allclose(model.target_mean, targets.mean(), rtol=1e-5)
    np.testing.assert_allclose(model.target_scale, targets.std(ddof=0), rtol=1e-5)
    errors = fedunlearn.Run(dir=run.path).predict(retained) - targets
    assert (errors.std() < 0.3 * targets.std()).all()
    assert (errors.mean().abs() < 0.1 * targets.std()).all()


@pytest.mark.parametrize("cell", ["NA", "12 kg", "1,200", "(3)"])
def test_non_numeric_target_error_names_its_row(cell):
    table = pd.DataFrame({"x": np.arange(40) % 7, "label": ["−1.5", "2", cell, *["3"] * 37]})
    with pytest.raises(InputError, match="'label' has no plain number in data row 3"):
        fedunlearn.Run(SMALL_MLP, {"a": table}, task="regression").train()


def test_manifest_contains_no_target_value(house_table, tmp_path):
    (table, settings), run = house_table, Run(tmp_path / "run")
    run.train(*settings[:2], "data.label=price", *settings[3:])
    assert run.manifest["model"]["labels"] is None
    assert str(int(table.price[0])) not in (run.path / "run.json").read_text()


def make_imbalanced_data(seed, row_count=600):
    x = synthetic.make_features(seed, row_count)
    return x, (x[:, 0] + np.random.default_rng(seed + 50).normal(size=row_count) > 2.4).astype(int)


def train_on_imbalanced_data(task):
    """Return a run with one logit, its result table, and its predictions for the test data."""
    data = make_federation(make_imbalanced_data)
    run = fedunlearn.Run(nn.Linear(6, 1), **data, task=task)
    table = run.train(rounds=6).table
    return run, table, compute_outputs(run.model, data["test"][0])[:, 0].numpy() > 0


def test_rare_class_recall_is_low_without_class_weights():
    _, y = make_federation(make_imbalanced_data)["test"]
    _, _, predicted = train_on_imbalanced_data({})
    assert predicted[y == 1].mean() < 0.4


@pytest.mark.parametrize("weights", ["balanced", [1, 20], {1: 20}])
def test_class_weights_raise_rare_class_recall_with_one_logit(weights):
    x, y = make_federation(make_imbalanced_data)["test"]
    run, table, predicted = train_on_imbalanced_data({"class_weights": weights})
    assert predicted[y == 1].mean() > 0.65
    expected = 100 * balanced_accuracy_score(y, predicted)
    assert table.retain_test_balanced_accuracy["original"] == pytest.approx(expected)
    np.testing.assert_array_equal(run.predict(x)[1] > 0.5, predicted)


def test_class_weights_are_capped_for_a_single_row():
    x, y = synthetic.make_features(0, 100), (np.arange(100) == 7).astype(int)
    model, options = nn.Linear(6, 1, bias=False), {"rounds": 1, "batch_size": 100, "marks": 0}
    nn.init.zeros_(model.weight)
    run = fedunlearn.Run(
        model, {"a": (x, y)}, task={"class_weights": [1, 1e9]}, data={"holdout": 0}
    )
    run.train(**options)
    step = run.model.weight.detach()[0].numpy()
    weights = np.where(y, 11, -1) @ x  # the row has a tenth of all the weight
    np.testing.assert_allclose(
        step / np.linalg.norm(step), weights / np.linalg.norm(weights), atol=1e-4
    )


def test_label_smoothing_bounds_the_confidence():
    x = synthetic.make_features(0, 200)
    data = {"a": (x + 4 * np.sign(x), (x[:, 0] > 0).astype(int))}
    run = fedunlearn.Run(SMALL_MLP, data, task={"label_smoothing": 0.2}, engine={"threads": 1})
    run.train(rounds=30)
    assert run.predict(data["a"][0]).max(axis=1).mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("logits", [1, 2])
def test_augmentation_transforms_masks_with_images(logits):
    def make_black_and_white_data(seed):
        x, y = synthetic.make_segmentation_data(seed)
        return x, 255 * (y == 1).astype(np.uint8)

    data = make_federation(make_black_and_white_data)
    run = fedunlearn.Run(nn.Conv2d(1, logits, 1), **data, task="segmentation")
    result = run.train(**TRAIN | {"lr": 0.2}, shift=3, flip=True)
    predicted = F.pad(
        compute_outputs(run.model, data["test"][0]), (0, 0, 0, 0, 2 - logits, 0)
    ).argmax(1)
    assert result.table.retain_test_dice["original"] > 95
    assert (predicted.numpy() == (data["test"][1] > 0)).mean() > 0.98


@pytest.mark.integration
def test_language_model_supports_custom_metrics_and_shadow_models():
    def cross_entropy(model, data):
        inputs = data.inputs(data.test)
        assert data.predict(model, data.test).shape[-1] == synthetic.VOCABULARY_SIZE
        return model(**inputs, labels=data.test.truth).loss

    run = fedunlearn.Run(
        synthetic.make_gpt2(),
        **make_federation(synthetic.make_token_items),
        task="language",
        train=TRAIN | {"rounds": 2},
    )
    audit = {"metrics": [cross_entropy], "shadows": 2, "relapse_rounds": 1}
    table = run.compare(["finetune"], clients="a", audit=audit).table
    np.testing.assert_allclose(np.exp(table.cross_entropy), table.retain_test_perplexity, rtol=1e-4)
    assert table.lira_auc.between(0, 1).all()


def test_custom_loss_may_be_an_object_without_import_path():
    run = fedunlearn.Run(
        SMALL_MLP, **make_federation(make_standardized_data), task=nn.HuberLoss(reduction="none")
    )
    assert run.train(**TRAIN).table.retain_test_loss["original"] < 0.05


@pytest.mark.integration
def test_npo_lowers_the_likelihood_of_the_forget_rows():
    data = make_federation(synthetic.make_token_items)
    data["clients"]["a"] = [
        row | {"input_ids": row["input_ids"][::-1]} for row in data["clients"]["a"]
    ]
    run = fedunlearn.Run(
        synthetic.make_gpt2(), **data, task="language", train=TRAIN | {"rounds": 12}
    )
    run.train()
    before = [compute_perplexity(run.model, data["clients"][name]) for name in "ab"]
    run.forget(clients=["a"], method={"name": "npo", "rounds": 1}, accept=True)
    after = [compute_perplexity(run.model, data["clients"][name]) for name in "ab"]
    assert after[0] > 3 * before[0] and after[1] < 1.2 * before[1]


SIGMOID_MODEL = nn.Sequential(nn.Linear(6, 3), nn.Sigmoid())


@pytest.mark.parametrize(
    ("model", "make_data", "task", "message"),
    [
        (SMALL_MLP, synthetic.make_regression_data, "classification", "task=regression"),
        (SMALL_MLP, synthetic.make_multilabel_data, "classification", "multilabel"),
        (
            SMALL_MLP,
            synthetic.make_regression_data,
            "multilabel",
            "task=multilabel.*targets-task-mismatch",
        ),
        (SMALL_MLP, synthetic.make_regression_data, "language", "input_ids"),
        (SMALL_MLP, synthetic.make_token_items, "language", "model-needs-fixed-shape"),
        (SMALL_MLP, synthetic.make_segmentation_data, "segmentation", "model-task-mismatch"),
        (
            SMALL_MLP,
            synthetic.make_regression_data,
            {"name": "regression", "class_weights": [1]},
            "classification-only",
        ),
        (SMALL_MLP, make_imbalanced_data, {"class_weights": [1, 2, 3]}, "needs 2 weights"),
        (SMALL_MLP, make_imbalanced_data, {"class_weights": [1, 0]}, "invalid-class-weights"),
        (SMALL_MLP, synthetic.make_regression_data, {"_target_": F.mse_loss}, "loss-not-per-row"),
        (SMALL_MLP, synthetic.make_regression_data, "custom", "task-target-required"),
        (
            nn.Linear(6, 2),
            synthetic.make_regression_data,
            "regression",
            "needs 1 .*output-shape-mismatch",
        ),
        (nn.Conv2d(1, 2, 1), synthetic.make_segmentation_data, "segmentation", "for 3 classes"),
        (SIGMOID_MODEL, synthetic.make_multilabel_data, "multilabel", "final-sigmoid"),
        (
            SMALL_MLP,
            lambda seed: (synthetic.make_features(seed), np.full(120, np.nan)),
            "regression",
            "non-finite-targets",
        ),
        (
            synthetic.Bigram(),
            lambda _: [{"input_ids": [1, 99]}] * 50,
            "language",
            "token-out-of-range",
        ),
    ],
)
def test_input_that_mismatches_the_task_is_rejected_before_training(
    model, make_data, task, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        fedunlearn.Run(
            model, make_federation(make_data)["clients"], task=task, dir=tmp_path / "run"
        ).train()
    assert not (tmp_path / "run" / "checkpoint.safetensors").exists()


def test_language_method_is_rejected_for_classification():
    with pytest.raises(InputError, match="npo is for task=language"):
        fedunlearn.Run(SMALL_MLP, **make_federation(make_imbalanced_data)).compare(
            ["npo"], clients="a"
        )


def test_class_requests_and_methods_are_rejected_for_regression():
    run = fedunlearn.Run(
        SMALL_MLP, **make_federation(synthetic.make_regression_data), task="regression"
    )
    run.train(rounds=1)
    for request in (
        {"classes": [0]},
        *({"clients": "a", "method": m} for m in ("salsa", "fedquit")),
    ):
        with pytest.raises(InputError, match="is for task=classification"):
            run.forget(**request)
    with pytest.raises(InputError, match="is for task=classification"):
        run.submit(classes=[0])
    with pytest.raises(InputError, match="immutable-setting"):
        run.forget(clients="a", task="multilabel")


@pytest.mark.integration
def test_edited_target_is_detected_and_forgotten_row_stays_excluded(tmp_path):
    data = make_federation(synthetic.make_regression_data)
    options = {"task": "regression", "dir": tmp_path, "data": {"holdout": 0}}
    fedunlearn.Run(SMALL_MLP, **data, **options).train(rounds=2)
    data["clients"]["a"][1][3] += 1
    run = fedunlearn.Run(SMALL_MLP, **data, **options)
    with pytest.raises(InputError, match="deleted or edited"):
        run.forget(samples={"a": [3]}, method="reset")
    run.forget(samples={"a": [3]})
    data["clients"]["a"][1][3] = 1e9
    fedunlearn.Run(SMALL_MLP, **data, **options).train(rounds=3)
    assert run.model.target_mean < 4e5


@pytest.mark.integration
def test_regression_trains_with_differential_privacy():
    options = {
        "task": "regression",
        "privacy": {"epsilon": 50},
        "train": {"optimizer": "adam", "lr": 0.05},
    }
    run = fedunlearn.Run(
        SMALL_MLP, **make_federation(synthetic.make_regression_data, row_count=300), **options
    )
    assert run.train(rounds=5).table.retain_test_rmse["original"] < 4e4
