"""Users' models: partly frozen, pruned, weight-normalized, or impossible to train."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fedunlearn
from fedunlearn.numerics.models.batching import BatchTransform, move_model_to_device
from fedunlearn.numerics.models.building import reinitialize_parameters
from fedunlearn.numerics.models.norms import find_frozen_norms
from fedunlearn.numerics.models.weights import (
    copy_model,
    copy_weights,
    get_mutable_buffers,
    get_trainable_parameters,
)
from fedunlearn.numerics.training import local
from tests import models
from tests.federations import CLASS_COUNT, CLIENT_NAMES, FEATURE_COUNT, make_blobs

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:The .grad attribute"
)
CLIENTS = {name: make_blobs(150 + 7 * seed, seed) for seed, name in enumerate(CLIENT_NAMES)}
X, Y = map(torch.from_numpy, make_blobs(400, 9))


def build_backbone_model(affine=True):
    backbone = nn.Sequential(nn.Linear(FEATURE_COUNT, 16), nn.BatchNorm1d(16, affine=affine))
    backbone(torch.randn(50, FEATURE_COUNT))
    head = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, CLASS_COUNT))
    return nn.Sequential(backbone.requires_grad_(False), head)


def assert_same_backbone(first, second):
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("mode", [True, False])
def test_frozen_norms_depend_on_parameters_and_not_on_mode(affine, mode):
    model = copy.deepcopy(build_backbone_model(affine).train(mode))
    assert list(find_frozen_norms(model)) == ["0.1"]
    assert {name.rpartition(".")[0] for name in get_mutable_buffers(model)} == {"1.0"}


@pytest.mark.integration
def test_frozen_backbone_is_unchanged_by_training_and_requests():
    model = build_backbone_model().eval()
    run = fedunlearn.Run(model, CLIENTS)
    run.train(rounds=4)
    assert not torch.equal(run.model[1][0].running_mean, model[1][0].running_mean)
    for request in ({"clients": "east"}, {"classes": 1, "method": "reset"}):
        run.forget(**request, accept=True)
        assert_same_backbone(run.model, model)


@pytest.mark.integration
def test_adopted_backbone_is_unchanged_by_retraining():
    run = fedunlearn.Run(build_backbone_model().eval(), CLIENTS)
    run.train(rounds=4)
    adopted = fedunlearn.Run(run.model, CLIENTS, train={"rounds": 4})
    adopted.adopt()
    adopted.forget(clients="east", method="retrain")
    assert_same_backbone(adopted.model, run.model)


def run_user_training_step(model):
    move_model_to_device(model, X, torch.device("cpu"))
    model.train()(X)


@pytest.mark.parametrize(
    "step",
    [
        run_user_training_step,
        lambda model: fedunlearn.RelearnNet(model, {}).train()(X),
        lambda model: reinitialize_parameters(model, 0),
        lambda model: local.recompute_batch_norm_statistics(
            model, BatchTransform.for_model(model, X), X, torch.arange(100), 20
        ),
    ],
)
def test_each_step_updates_only_unfrozen_norm_statistics(step):
    model = build_backbone_model()
    model[1](torch.randn(5, 16))
    before = copy.deepcopy(model)
    step(model)
    assert_same_backbone(model, before)
    assert not torch.equal(model[1][0].running_mean, before[1][0].running_mean)


def prune_layer(layer):
    return prune.l1_unstructured(layer, "weight", 0.3)


def build_reparametrized_model(reparametrize):
    first = nn.Unflatten(1, (1, 3, 3)), reparametrize(nn.Conv2d(1, 8, 2)), nn.Flatten(), nn.ReLU()
    model = nn.Sequential(
        *first, reparametrize(nn.Linear(32, 32)), nn.ReLU(), nn.Linear(32, CLASS_COUNT)
    )
    model(X)  # leaves non-leaf weight tensors on the layers
    return model


REPARAMETRIZATIONS = [nn.utils.weight_norm, nn.utils.spectral_norm, prune_layer]


@pytest.mark.integration
@pytest.mark.parametrize("reparametrize", REPARAMETRIZATIONS)
def test_reparametrized_model_trains_and_forgets(reparametrize):
    model = build_reparametrized_model(reparametrize)
    fedunlearn.hessian_diagonal(model, [(X[:9], Y[:9])])
    run = fedunlearn.Run(model, CLIENTS, test=(X, Y))
    run.train(rounds=15, lr=0.1)
    salsa_model = fedunlearn.salsa(run.model, X[Y == 0], classes=[0])
    assert (salsa_model.eval()(X).argmax(1) == 0).float().mean() < 0.01
    comparison = run.compare(["reset"], classes=1, audit={"relapse_rounds": 0})
    assert not any(result.error for result in comparison.details.models)
    run.forget(classes=1, method={"name": "reset", "rounds": 5}, accept=True)
    run.forget(classes=2)
    is_correct = run.model(X).argmax(1) == Y
    assert is_correct[Y == 2].float().mean() < 0.05
    assert is_correct[Y % 3 == 0].float().mean() > 0.9
    if reparametrize is prune_layer:
        assert torch.equal(run.model[4].weight_mask, model[4].weight_mask)


@pytest.mark.parametrize("reparametrize", REPARAMETRIZATIONS)
def test_reinitialization_discards_reparametrized_weights(reparametrize):
    first = build_reparametrized_model(reparametrize)
    second = copy_model(first)
    with torch.no_grad():
        for tensor in get_trainable_parameters(second).values():
            tensor.add_(torch.randn_like(tensor))
    second(X)
    for model in (first, second):
        reinitialize_parameters(model, 0)
    torch.testing.assert_close(copy_weights(first), copy_weights(second), rtol=0, atol=0)
    assert 0.01 < first(X).std() < 10


class UntrainableModel(nn.Module):
    def __init__(self, transform_training_output):
        super().__init__()
        self.layers, self.transform_training_output = models.build_mlp(), transform_training_output

    def forward(self, x):
        return self.transform_training_output(self.layers(x)) if self.training else self.layers(x)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: UntrainableModel(lambda z: (z, z)), "returns a tuple.*auxiliary"),
        (lambda: UntrainableModel(lambda z: z[:, None]), r"returns \(2, 1, 4\)"),
        (lambda: UntrainableModel(lambda z: z.sigmoid().mul_(2)), "inplace"),
    ],
)
def test_untrainable_model_is_rejected_before_first_round(build, cause, tmp_path):
    with pytest.raises(fedunlearn.InputError, match=cause):
        fedunlearn.Run(build(), CLIENTS, dir=tmp_path / "run").train(rounds=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.integration
def test_untrainable_model_is_accepted_by_salsa_only():
    run = fedunlearn.Run(UntrainableModel(lambda z: (z, z)), CLIENTS)
    optimizer = torch.optim.Adam(run.supplied.model.eval().parameters(), 0.05)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(run.supplied.model(X), Y).backward()
        optimizer.step()
    run.adopt()
    run.forget(classes=1, method="salsa", accept=True)
    with pytest.raises(fedunlearn.InputError, match="auxiliary"):
        run.forget(classes=2)


@pytest.mark.integration
@pytest.mark.parametrize("initial_weights_source", ["initial", "as built", "not at all"])
def test_externally_changed_frozen_statistics_are_recomputed(initial_weights_source):
    start = build_backbone_model()
    first = fedunlearn.Run(start, CLIENTS)
    first.train(rounds=3)
    trained = first.model.train()
    trained(X + 0.1)
    run = fedunlearn.Run(start if initial_weights_source == "as built" else trained, CLIENTS)
    run.adopt(
        trained.state_dict(), start.state_dict() if initial_weights_source == "initial" else None
    )
    run.forget(clients="east", method="finetune", accept=True)
    retained = torch.cat([torch.from_numpy(CLIENTS[name][0]) for name in CLIENT_NAMES[1:]])
    expected = start[0][0](retained).mean(0)
    torch.testing.assert_close(run.model[0][1].running_mean, expected, atol=0.01, rtol=0)


@pytest.mark.integration
def test_annotations_may_name_type_checking_only_imports():
    class Annotated(nn.Linear):
        def forward(self, x: Rows) -> Logits:  # noqa: F821
            return super().forward(x)

    def keep_weights(job: Job):  # noqa: F821
        return job.weights

    def constant(model: Model, data: Data):  # noqa: F821
        return 7

    run = fedunlearn.Run(Annotated(FEATURE_COUNT, CLASS_COUNT), CLIENTS, train={"rounds": 2})
    audit = {"metrics": [constant], "relapse_rounds": 0}
    assert set(run.compare(["finetune"], clients=["east"], audit=audit).table["constant"]) == {7}
    before = copy_weights(run.model)
    run.forget(clients=["east"], method=keep_weights, accept=True)
    torch.testing.assert_close(copy_weights(run.model), before)
