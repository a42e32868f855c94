import pytest
import torch

from fedunlearn import hessian_diagonal, salsa
from tests.deployment.consortium import run_local_deployment
from tests.federations import Run, make_blobs
from tests.numerics import zoo
from tests.numerics.references import assert_weights_close, compute_reference_ggn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("build", zoo.EDGE_CASES)
def test_curvature_matches_the_cpu(build):
    model, x = build()
    model, x = model.double(), x.double() if x.is_floating_point() else x
    expected = compute_reference_ggn(model, x)
    batches = [(x, torch.zeros(len(x)).long())]
    sampled = hessian_diagonal(model, batches)
    for estimator, on_cpu in (("exact", expected), ("importance", sampled)):
        actual = hessian_diagonal(model.cuda(), batches, estimator)
        assert all(values.is_cuda for values in actual.values())
        assert_weights_close({name: values.cpu() for name, values in actual.items()}, on_cpu)


def test_both_engines_unlearn_to_the_same_weights(tmp_path):
    runs = [Run(tmp_path / engine) for engine in ("ray", "inline")]
    for run in runs:
        settings = "model=cnn_bn", "train.rounds=20", "engine.device=cuda", "partition.clients=4"
        run("run", f"engine={run.path.name}", *settings, "request.clients=[0]", "accept=true")
        assert run.results["auto"]["metrics"]["retain_test_accuracy"] > 90
    assert runs[0].model == runs[1].model


def test_every_method_runs(run):
    run("compare", "engine=inline", "model=cnn", "train.rounds=10", "request.classes=[7]")
    assert not any(result["error"] for result in run.results.values())


def test_salsa_leaves_a_hosted_model_on_its_gpu():
    x, _ = map(torch.from_numpy, make_blobs(400, 0))
    model = torch.nn.Linear(x.shape[1], 4, bias=False)
    torch.nn.init.eye_(model.weight)
    inputs = x[model(x).argmax(1) == 2]
    unlearned_model = salsa(model.cuda(), inputs, classes=[2])
    assert (unlearned_model(inputs.cuda()).argmax(1) == 2).float().mean() <= 0.01


def test_client_processes_that_share_a_gpu_match_the_simulation(tmp_path, data):
    deployed, simulated = Run(tmp_path / "deployed"), Run(tmp_path / "simulated")
    trained_models = []
    with run_local_deployment(tmp_path, *data, "engine.device=cuda", "engine.threads=1") as (
        _,
        engine_settings,
    ):
        for run, engine in (
            (deployed, engine_settings),
            (simulated, ["engine=inline", "engine.threads=1"]),
        ):
            run("train", *engine, *data, "train.rounds=10")
            trained_models.append(run.model)
            run("forget", "request.clients=[east]")
    assert (tmp_path / "local.log").read_text().count(": GPU ") == 3
    assert trained_models[0] == trained_models[1]
