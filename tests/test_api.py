"""The Python API: `fedunlearn.Run`, with built-in and custom methods."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fedunlearn
from tests import models
from tests.federations import CLIENT_NAMES, make_blobs


@pytest.fixture
def clients():
    return {
        name: (*make_blobs(300, seed), np.arange(300)) for seed, name in enumerate(CLIENT_NAMES)
    }


@pytest.mark.integration
def test_api_gives_the_same_model_as_the_command_line(trained, tmp_path):
    paths = {name: tmp_path / "clients" / f"{name}.npz" for name in CLIENT_NAMES}
    run = fedunlearn.Run({"_target_": "tests.models.build_mlp"}, paths, train={"rounds": 4})
    run.train()
    result = run.forget(
        samples={"east": ["r1"]}, classes=1, method={"name": "reset", "rounds": 2}, accept=True
    )
    trained(
        "forget",
        trained.write_samples("east,r1"),
        "request.classes=[1]",
        "method=reset",
        "method.rounds=2",
        "accept=true",
    )
    assert (run.dir / "model.safetensors").read_bytes() == trained.model
    assert result.table.index.tolist() == ["original", "reset"] and "utility" in set(
        result.checks.name
    )
    assert run.ledger.method.tolist() == ["reset"] and not run.audit().failed


@pytest.mark.integration
def test_api_preserves_caller_objects_and_global_state(clients):
    model = models.build_batch_norm_mlp()
    before = copy.deepcopy(model.state_dict())
    state = torch.get_rng_state().tolist(), torch.get_num_threads(), dict(os.environ)
    run = fedunlearn.Run(model, clients, test=make_blobs(400, 9), train={"rounds": 2})
    run.train(rounds=10)
    with pytest.raises(fedunlearn.Refused) as error_info:
        run.forget(classes=[1], method={"name": "finetune", "rounds": 1})
    assert "fail" in set(error_info.value.result.checks.status) and run.ledger.empty
    assert run.forget(clients="east", classes=[1]).table.retain_test_accuracy["auto"] > 90
    assert (torch.get_rng_state().tolist(), torch.get_num_threads(), dict(os.environ)) == state
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(fedunlearn.InputError, match="model-required"):
        fedunlearn.load_model(run.dir)


@pytest.mark.integration
def test_api_does_not_import_hydra():
    code = "import sys, fedunlearn as f; f.Run().train(rounds=1); assert 'hydra' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reset_reinitializes_adopted_module_except_frozen_layers(clients):
    model = models.build_tied_and_frozen_mlp()
    run = fedunlearn.Run(model, clients, accept=True)  # it is untrained
    run.adopt()
    run.forget(classes=[1], method={"name": "reset", "alpha": 1, "rounds": 0}, accept=True)
    assert torch.equal(run.model[0].weight, model[0].weight)
    assert (run.model[2].weight != model[2].weight).all()


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"train": {"round": 3}}, "'train.rounds'"),
        ({"seed": -1}, "seed"),
        ({"engine": "fast"}, "fast"),
    ],
)
def test_invalid_settings_are_rejected(clients, settings, pattern):
    with pytest.raises(fedunlearn.InputError, match=pattern):
        fedunlearn.Run(models.build_mlp(), clients, **settings)


def run_gradient_ascent(model, batches, lr):
    for x, y in batches:
        gradients = torch.autograd.grad(
            nn.functional.cross_entropy(model(x), y), model.parameters()
        )
        for tensor, gradient in zip(model.parameters(), gradients, strict=True):
            tensor.data += lr * gradient


def unlearn_by_ascent(job, lr=0.5):
    return job.relearn(job.on_holders(run_gradient_ascent, lr=lr), rounds=1)


@pytest.mark.integration
def test_custom_method_is_compared_and_recorded(trained):
    arguments = (
        "request.classes=[1]",
        "method=custom",
        f"method._target_={__name__}.unlearn_by_ascent",
    )
    trained(
        "compare",
        *arguments,
        "methods=[finetune]",
        "+settings.custom.lr=[0,2]",
        "audit.relapse_rounds=0",
    )
    forget_accuracy = {
        name: result["metrics"]["forget_train_accuracy"] for name, result in trained.results.items()
    }
    assert (
        forget_accuracy["custom lr=2"] < 10 < forget_accuracy["custom lr=0"]
        and "finetune" in forget_accuracy
    )
    trained("forget", *arguments, "method.speed=2", expect=2).assert_error(
        "invalid-method-signature"
    )
    fedunlearn.Run(dir=trained.path).forget(classes=[1], method=unlearn_by_ascent, accept=True)
    assert trained.ledger[0]["settings"]["_target_"] == f"{__name__}:unlearn_by_ascent"


@pytest.mark.integration
def test_compare_accepts_several_functions_and_a_built_in_method(clients):
    def finetune(job, rounds=1):
        return job.relearn(job.weights, rounds)

    methods = [unlearn_by_ascent, finetune, lambda job: job.weights, lambda job: job.initial, "pga"]
    run = fedunlearn.Run(models.build_mlp(), clients, train={"rounds": 4})
    result = run.compare(methods, classes=[1], settings={"unlearn_by_ascent": {"lr": [0, 2]}})
    names = [
        "unlearn_by_ascent lr=0",
        "unlearn_by_ascent lr=2",
        "finetune_2",
        "lambda",
        "lambda_2",
        "pga",
    ]
    assert result.table.index.tolist()[1:-2] == names
    accuracy = result.table.retain_test_accuracy
    assert accuracy["lambda"] == accuracy["original"] > accuracy["lambda_2"]
