"""A constant predictor is refused in every task, even with rare positives. Retraining is not."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import fedunlearn

pytestmark = pytest.mark.integration

CLIENT_NAMES = ("a", "b", "c")
TRAIN_SETTINGS = {"rounds": 4, "lr": 0.05, "batch_size": 64, "marks": 0}


def make_rare_outcome(seed, row_count=600, intercept=-3.0, slope=1.0):
    """Return four features, and an outcome that by default about 7% of the rows have."""
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(row_count, 4)).astype("float32")
    log_odds = intercept + slope * features[:, 0]
    return features, (generator.logistic(size=row_count) < log_odds).astype(int)


def make_rare_labels(seed):
    features, outcome = make_rare_outcome(seed)
    return features, np.column_stack([outcome, outcome]).astype("float32")


def make_rare_spikes(seed):
    features, outcome = make_rare_outcome(seed)
    return features, outcome.astype("float32")


def make_rare_lesions(seed):
    generator, masks = np.random.default_rng(seed), np.zeros((600, 4, 4), np.uint8)
    masks[::40, :2] = 1
    return (8 * masks + generator.normal(0, 0.1, masks.shape))[:, None].astype("float32"), masks


def compute_cross_entropy(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets.long(), reduction="none")


CUSTOM_TASK = {"name": "custom", "_target_": f"{__name__}.compute_cross_entropy"}
# The task, its data, its model, and the constant output that best fits the data.
CASES = {
    "classification": ("classification", make_rare_outcome, lambda: nn.Linear(4, 2), [2.6, 0.0]),
    "multilabel": ("multilabel", make_rare_labels, lambda: nn.Linear(4, 2), [-2.6, -2.6]),
    "regression": ("regression", make_rare_spikes, lambda: nn.Linear(4, 1), [0.07]),
    "custom": (CUSTOM_TASK, make_rare_outcome, lambda: nn.Linear(4, 2), [2.6, 0.0]),
    "segmentation": ("segmentation", make_rare_lesions, lambda: nn.Conv2d(1, 2, 1), [4.0, 0.0]),
}


def train_run(model, clients, **options):
    run = fedunlearn.Run(model, clients, train=TRAIN_SETTINGS, engine="inline", **options)
    run.train()
    return run


def make_constant_method(bias):
    def predict_constant(job):
        return {
            name: torch.tensor(bias) if name.endswith("bias") else torch.zeros_like(values)
            for name, values in job.parameters.items()
        }

    return predict_constant


@pytest.mark.parametrize("case", CASES)
def test_constant_predictor_is_refused_and_retraining_is_accepted(case):
    task, make_data, build_model, bias = CASES[case]
    torch.manual_seed(0)
    clients = {name: make_data(seed) for seed, name in enumerate(CLIENT_NAMES)}
    run = train_run(build_model(), clients, task=task)
    with pytest.raises(fedunlearn.Refused) as error_info:
        run.forget(clients=["a"], method=make_constant_method(bias))
    assert error_info.value.result.checks.set_index("name").status["discrimination"] == "fail"
    assert "fail" not in set(run.forget(clients=["a"], method="retrain").checks.status)


def test_constant_predictor_is_refused_on_test_data_if_no_client_has_enough_positives():
    torch.manual_seed(0)
    clients = {f"c{seed}": make_rare_outcome(seed, 100, -6, 3) for seed in range(5)}
    run = fedunlearn.Run(
        nn.Linear(4, 2), clients, test=make_rare_outcome(9, 2000, -6, 3), engine="inline"
    )
    run.train(rounds=10, lr=0.1)
    with pytest.raises(fedunlearn.Refused) as error_info:
        run.forget(clients=["c0"], method=make_constant_method([3.0, 0.0]))
    codes = error_info.value.result.checks.set_index("name").code
    assert codes["discrimination"] == "discrimination.test_collapse"


def compute_reference_metrics(model, features, labels):
    with torch.no_grad():
        probabilities = model(torch.as_tensor(features)).double().softmax(1)[:, 1]
    return roc_auc_score(labels, probabilities), log_loss(labels, probabilities)


@pytest.mark.parametrize("secure", [False, True])
def test_auroc_and_log_loss_are_reported_for_held_out_and_test_data(secure):
    def make_dataset(seed, row_count):
        return TensorDataset(*map(torch.from_numpy, make_rare_outcome(seed, row_count, -0.5)))

    held_out = {name: make_dataset(10 + seed, 80 + 40 * seed) for seed, name in enumerate("abcd")}
    clients = {name: (make_dataset(seed, 200), held_out[name]) for seed, name in enumerate("abcd")}
    test_data = make_rare_outcome(9)
    run = train_run(nn.Linear(4, 2), clients, test=test_data, privacy={"secure": secure})
    result = run.forget(clients=["a"], method="finetune", accept=True)
    row, receipt = result.table.loc["finetune"], (run.dir / "receipt-1.html").read_text()
    by_client = [compute_reference_metrics(run.model, *held_out[name].tensors) for name in "bcd"]
    expected = {
        ("retain_test", "Test"): compute_reference_metrics(run.model, *test_data),
        ("held_out", "Holdout"): np.average(by_client, axis=0, weights=[120, 160, 200]),
    }
    for (prefix, label), values in expected.items():
        assert [row[f"{prefix}_auroc"], row[f"{prefix}_log_loss"]] == pytest.approx(
            values, rel=1e-4
        )
        for page in (receipt, result.report.read_text()):
            assert f"{label} AUROC" in page and f"{label} log loss" in page
            assert all(f">{value:.3f}<" in page for value in values)


def test_rows_that_repeat_under_one_id_do_not_narrow_the_intervals():
    def measure_interval_widths(repeat_count):
        clients = {}
        for seed, name in enumerate(CLIENT_NAMES):
            features, labels = make_rare_outcome(seed, 200, 0.0)
            table = pd.DataFrame(features).add_prefix("x").assign(label=labels)
            table = table.assign(id=[f"{name}{i}" for i in table.index], holdout=table.index < 100)
            clients[name] = table.loc[table.index.repeat(np.where(table.holdout, repeat_count, 1))]
        run = train_run("mlp", clients)
        checks = run.forget(clients=["a"], method="finetune", accept=True).checks.set_index("name")
        return (checks.high - checks.low).drop(["worst_client"])

    single, repeated = measure_interval_widths(1), measure_interval_widths(10)
    assert (repeated / single).between(0.85, 1.15).all()


def test_compare_and_shrink_relearn_accept_the_loss_of_a_class_that_leaves_with_its_client():
    generator, clients = np.random.default_rng(0), {}
    for name, class_counts in {
        "a": [20, 20, 900],
        "b": [300, 300, 25],
        "c": [300, 300, 25],
    }.items():
        labels = np.repeat([0, 1, 2], class_counts)
        features = 1.5 * np.eye(4)[labels] + generator.normal(size=(len(labels), 4))
        clients[name] = features.astype("float32"), labels
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    run = train_run(model, clients, data={"holdout": 0.4})
    table = run.compare(["finetune"], clients=["a"], audit={"relapse_rounds": 0}).table
    assert "fail" not in set(table.checks[["retrained", "retrained, other seed"]])
    assert table.retain_test_auroc.between(0.6, 1).all()
    result = run.forget(clients=["a"], method="shrink_relearn")
    statuses = result.checks.set_index("name").status
    assert not result.details.models[1].details.get("retrained")
    assert "fail" not in {statuses["discrimination"], statuses["log_loss"]}
