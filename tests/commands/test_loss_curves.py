"""The holdout loss that clients add to their training replies, and the curves made of it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fedunlearn
from fedunlearn.messages import Evaluate
from fedunlearn.numerics.models.building import build_model
from tests.client import sites
from tests.reporting.charts import parse_chart_texts

TRAIN_QUERY = replace(sites.make_train_query(), with_holdout_loss=True)


def make_noise(seed, row_count=300):
    """Return rows whose labels are independent of their features, so a model can only overfit."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(row_count, 60)).astype("float32")
    return x, generator.integers(2, size=row_count)


def create_run(**settings):
    clients = {name: make_noise(seed) for seed, name in enumerate("abc")}
    model = nn.Sequential(nn.Linear(60, 32), nn.ReLU(), nn.Linear(32, 2))
    return fedunlearn.Run(model, clients, engine="inline", **settings)


def test_holdout_loss_is_weighted_sum_for_received_model(tmp_path):
    dataset = sites.make_one_hot_dataset(100, holdout_count=40)
    site = sites.build_site(dataset, tmp_path, forget_ids=[99, 98])
    update = sites.answer_with_minimum(site, TRAIN_QUERY)
    model = build_model(sites.SPEC)
    model.load_state_dict(sites.WEIGHTS)
    x, y = torch.from_numpy(dataset.x[60:98]), torch.from_numpy(dataset.y[60:98])
    exact_sum = F.cross_entropy(model(x), y, reduction="sum").item()
    assert update.holdout_count == 38
    assert 1e-5 < abs(update.holdout_loss / exact_sum - 1) < 0.05


def test_holdout_loss_needs_minimum_count(tmp_path):
    site = sites.build_site(sites.make_one_hot_dataset(100, holdout_count=9), tmp_path)
    update = sites.answer_with_minimum(site, TRAIN_QUERY)
    assert (update.holdout_loss, update.holdout_count) == (0, 0)


def test_holdout_loss_does_not_restrict_later_scores(tmp_path):
    dataset = sites.make_one_hot_dataset(100, holdout_count=15)
    sites.answer_with_minimum(sites.build_site(dataset, tmp_path), TRAIN_QUERY)
    query = Evaluate(models=[sites.WEIGHTS], recall_tolerances=[0, 0])
    reply = sites.answer_with_minimum(sites.build_site(dataset, tmp_path, [99]), query)
    assert reply.statistics[0].holdout_count == 14


@pytest.mark.parametrize("secure", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_curves_show_overfitting_without_extra_round_trips(secure):
    result = create_run(privacy={"secure": secure}).train(rounds=8, lr=0.3).details.models[0]
    training, holdout = (dict(result.curves[name]) for name in ("loss", "holdout_loss"))
    assert list(training) == list(range(1, 9)) and list(holdout) == list(range(8))
    assert holdout[0] == pytest.approx(np.log(2), abs=0.05)
    assert training[8] < training[1] - 0.1 and holdout[7] > holdout[0] + 0.05
    assert result.cost.round_trips == 8 * (1 + secure)


@pytest.mark.integration
@pytest.mark.charts
def test_exact_request_charts_recovery_and_replaces_stored_losses():
    run = create_run()
    run.train(rounds=9)
    result = run.forget(clients=["a"], method="fast_retrain")
    curves, round_count = result.details.models[-1].curves, result.table.rounds.iloc[-1]
    assert len(curves["loss"]) == len(curves["holdout_loss"]) == round_count
    charts = dict(parse_chart_texts(result.report.read_text()))
    assert {"Training loss", "Holdout loss"} <= charts["Recovery by round: fast_retrain"]
    *stored, last = run.train(rounds=10).details.models[0].curves["holdout_loss"]
    assert stored == curves["holdout_loss"][: len(stored)] and last[0] == 9


@pytest.mark.integration
def test_private_training_has_no_curves():
    run = create_run(privacy={"epsilon": 8, "labels": [0, 1]})
    assert run.train(rounds=2).details.models[0].curves == {}
