import numpy as np
import pandas as pd
import pytest

import fedunlearn
from fedunlearn.core.errors import InputError, find_nearest_name


def make_table(labels):
    return pd.DataFrame({"v": np.linspace(0, 1, 120), "label": np.resize(labels, 120)})


def train_and_list_classes(*labels, **data):
    run = fedunlearn.Run("mlp", dict(zip("abc", map(make_table, labels), strict=False)), data=data)
    run.train(rounds=1)
    return list(run.predict(make_table(0)))


@pytest.mark.integration
def test_final_period_does_not_create_a_class():
    clients = {"a": make_table(["<=50K", ">50K"]), "b": make_table(["<=50K.", ">50K."])}
    run = fedunlearn.Run("mlp", clients, test=clients["b"])
    run.train(rounds=1)
    run.forget(clients=["a"], method="retrain", accept=True)
    assert list(run.predict(make_table(0))) == ["<=50K", ">50K"]
    run.forget(classes=[">50K."], method="retrain", accept=True)
    assert run.ledger.request[1]["classes"] == [1]
    assert train_and_list_classes(["0", "1"], ["0.", "1."]) == [0, 1]


@pytest.mark.parametrize(
    ("first", "second", "expected_error"),
    [
        (["ill", "well"], ["ill", "NA"], "Client b .*missing-labels"),
        (["ill", "well"], ["ill", "-"], "missing-labels"),
        (["0", "1"], ["0", "None"], "missing-labels"),
        (["very ill", "well"], ["very_ill"], "one class or two"),
        (["01", "02"], ["1", "2"], "one class or two"),
        (np.arange(30) / 7, [0.5], "measurements"),
        (np.arange(120) * 37, [0], "measurements"),
    ],
)
def test_missing_ambiguous_or_continuous_labels_are_rejected(first, second, expected_error):
    with pytest.raises(InputError, match=expected_error):
        train_and_list_classes(first, second)


@pytest.mark.parametrize("labels", [["+", "-"], ["mild", "none"], ["A+", "A-"], ["0.5", "1.5"]])
def test_unusual_labels_are_accepted_as_classes(labels):
    assert train_and_list_classes(labels) == labels


def test_data_categories_forces_labels_to_be_classes():
    assert train_and_list_classes(["EU", "NA"], categories=["label"]) == ["EU", "NA"]


def test_outlier_class_number_is_rejected():
    x, y = np.zeros((100, 2)), np.arange(100) % 2
    with pytest.raises(InputError, match=r"Client b .*outlier-label"):
        fedunlearn.Run("mlp", {"a": (x, y), "b": (x, np.append(y[1:], 99_999))}).train()


@pytest.mark.parametrize("names", [("north", "North"), ("1", "1.0"), ("St Mary", "st_mary")])
@pytest.mark.parametrize("form", ["column", "files", "dict"])
def test_two_spellings_of_a_client_are_rejected(tmp_path, names, form):
    clients, path = {name: make_table([0, 1]) for name in names}, tmp_path
    if form == "column":
        combined = pd.concat(table.assign(client=name) for name, table in clients.items())
        combined.to_csv(path := tmp_path / "all.csv")
    if form == "files":
        clients[names[0]].to_csv(path / f"{names[0]}.csv")
        clients[names[1]].to_parquet(path / f"{names[1]}.parquet")
    arguments = (
        {"clients": clients} if form == "dict" else {"data": {"name": "files", "path": path}}
    )
    with pytest.raises(InputError, match="ambiguous-client-names"):
        fedunlearn.Run("mlp", **arguments).train()


def test_forgotten_client_cannot_return_in_another_spelling():
    run = fedunlearn.Run("mlp", {"east": make_table([0, 1]), "west": make_table([0, 1])})
    run.train(rounds=1)
    run.forget(clients=["east"], method="retrain", accept=True)
    renamed = {"East": make_table([0, 1]), "west": make_table([0, 1])}
    with pytest.raises(InputError, match=r"East.*east|east.*East"):
        fedunlearn.Run(clients=renamed, dir=run.dir).train(rounds=2)


def test_nearest_name_ignores_case():
    assert find_nearest_name("NORTH", ["north", "south"]) == "north"
    assert find_nearest_name("nort", ["SOUTH", "NORTH"]) == "NORTH"
