"""Each baseline against its formula, with one target client and batches that hold all its rows."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.core.requests import Request
from fedunlearn.numerics.models.weights import copy_weights, load_weights
from fedunlearn.unlearning.checked_result import run_and_check_method
from tests.federations import open_unlearning_context, select_custom_model, write_clients


@pytest.fixture(scope="module")
def context_and_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baselines")
    settings = "train.rounds=3", "train.history=1", "train.batch_size=1000", "train.lr=0.5"
    data = *write_clients(directory), "train.marks=0"
    with open_unlearning_context(
        directory / "run",
        *data,
        *select_custom_model("build_mlp"),
        *settings,
        "request.clients=[east]",
    ) as opened:
        yield opened


class Case:
    def __init__(self, context, job):
        self.job = job
        self.rows = {
            name: rows.select_batch(~rows.holdout) for name, rows in context.data.clients.items()
        }

    def run_method(self, name, **settings):
        return run_and_check_method(
            self.job, get_method_classes()[name](**settings)
        ).method_result.weights

    def load_model(self, weights):
        model = copy.deepcopy(self.job.federation.model)
        load_weights(model, weights)
        return model

    def compute_gradient(self, weights, *clients):
        model, rows = self.load_model(weights), [self.rows[name] for name in clients]
        x, y = torch.cat([part.x for part in rows]), torch.cat([part.y for part in rows])
        F.cross_entropy(model(x), y).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    def take_gradient_step(self, weights, lr, *clients):
        return {k: weights[k] - lr * g for k, g in self.compute_gradient(weights, *clients).items()}


@pytest.fixture
def case(context_and_job):
    return Case(*context_and_job)


def test_finetune_matches_its_formula(case):
    expected = case.take_gradient_step(case.job.weights, 0.5, "north", "west")
    torch.testing.assert_close(case.run_method("finetune", rounds=1), expected)


def test_not_matches_its_formula(case):
    weights = case.job.weights
    torch.testing.assert_close(
        case.run_method("not", rounds=0), weights | {"0.weight": -weights["0.weight"]}
    )


def test_random_matches_its_formula(case):
    actual = case.run_method("random", alpha=0.25, rounds=0)["0.weight"]
    changed = actual != case.job.weights["0.weight"]
    assert 0.2 < changed.double().mean() <= 0.25
    assert torch.equal(actual[changed], case.job.initial["0.weight"][changed])


def test_puf_matches_its_formula(case):
    torch.testing.assert_close(
        case.run_method("puf", rounds=0), case.take_gradient_step(case.job.weights, -1, "east")
    )


def test_ssd_matches_its_formula(case):
    weights, actual = case.job.weights, case.run_method("ssd", threshold=1.5, batch_size=1000)
    gradients = {name: case.compute_gradient(weights, name) for name in case.rows}
    for key, value in weights.items():
        forget_importance = gradients["east"][key] ** 2
        overall = sum(len(case.rows[n]) * gradients[n][key] ** 2 for n in case.rows)
        overall /= sum(map(len, case.rows.values()))
        torch.testing.assert_close(
            actual[key],
            value * torch.where(forget_importance > 1.5 * overall, overall / forget_importance, 1),
            atol=1e-4,
            rtol=1e-3,
        )
    assert not torch.equal(actual["0.weight"], weights["0.weight"])


def test_fedquit_matches_its_formula(case):
    model, rows = case.load_model(case.job.weights), case.rows["east"]
    teacher = model(rows.x).detach()
    teacher = torch.where(F.one_hot(rows.y).bool(), teacher.amin(1, keepdim=True), teacher)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        F.kl_div(model(rows.x).log_softmax(1), teacher.softmax(1), reduction="batchmean").backward()
        optimizer.step()
    actual = case.run_method("fedquit", lr=0.01, batch_size=1000, epochs=2, rounds=0)
    torch.testing.assert_close(actual, copy_weights(model), atol=1e-4, rtol=0)


def test_pga_starts_from_the_retained_mean_and_stays_in_its_ball(case):
    center = case.take_gradient_step(case.job.history.read_start_weights(3), 0.5, "north", "west")
    actual = case.run_method("pga", epochs=1, rounds=0)
    torch.testing.assert_close(actual, case.take_gradient_step(center, -0.01, "east"))

    def compute_distance(weights):
        return float(parameters_to_vector(weights[key] - center[key] for key in center).norm())

    far, farther = (case.run_method("pga", lr=lr, distance=99, rounds=0) for lr in (50, 500))
    assert compute_distance(far) == pytest.approx(compute_distance(farther), rel=1e-3)


def test_federaser_matches_its_formula(case):
    weights = case.job.initial
    for number in (1, 2, 3):
        stored = case.compute_gradient(case.job.history.read_start_weights(number), "north", "west")
        new = case.compute_gradient(weights, "north", "west")
        weights = {
            k: w - 0.5 * stored[k].norm() * new[k] / new[k].norm() for k, w in weights.items()
        }
    torch.testing.assert_close(case.run_method("federaser"), weights)


def test_pga_stops_when_the_squared_distance_exceeds_the_threshold(case):
    last_start = case.job.history.read_start_weights(3)
    model = case.load_model(case.take_gradient_step(last_start, 0.5, "north", "west"))
    client_model = case.load_model(case.take_gradient_step(last_start, 0.5, "east"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    trajectory, squared_distances = [], []
    for _ in range(5):
        optimizer.zero_grad()
        (-F.cross_entropy(model(case.rows["east"].x), case.rows["east"].y)).backward()
        optimizer.step()
        vectors = [parameters_to_vector(m.parameters()).detach() for m in (model, client_model)]
        squared_distances.append(float(torch.dist(*vectors)) ** 2)
        trajectory.append(copy.deepcopy(model.state_dict()))
    threshold = (squared_distances[1] + squared_distances[2]) / 2
    # The plain distance would pass this threshold at step 1 already.
    assert squared_distances == sorted(squared_distances)
    assert squared_distances[0] ** 0.5 > threshold
    actual = case.run_method("pga", lr=0.1, distance=threshold, rounds=0)
    torch.testing.assert_close(actual, dict(trajectory[2]))


@pytest.mark.parametrize(
    ("forget_request", "stored_clients"),
    [
        (Request(clients=["east"]), ["north", "west"]),
        (Request(samples={"north": [f"r{index}" for index in range(40)]}), ["east", "west"]),
    ],
)
def test_federaser_takes_round_one_from_unaffected_stored_models(
    case, forget_request, stored_clients
):
    history = replace(case.job.history, config=replace(case.job.history.config, rounds=1))
    federation = case.job.federation.collect_metadata(forget_request)
    job = replace(case.job, federation=federation, history=history)
    completed = run_and_check_method(job, get_method_classes()["federaser"]())
    expected = case.take_gradient_step(job.initial, 0.5, *stored_clients)
    torch.testing.assert_close(completed.method_result.weights, expected)
    assert completed.result.cost.rounds == 0


def test_federaser_calibrates_round_one_if_every_client_has_forget_rows(case):
    job = replace(case.job, federation=case.job.federation.collect_metadata(Request(classes=[0])))
    assert run_and_check_method(job, get_method_classes()["federaser"]()).result.cost.rounds == 3
