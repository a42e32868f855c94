"""The GPU path, on an emulated device."""

import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.core.config.command_settings import EngineConfig
from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.numerics.attacks.malicious_inputs import push_across_boundary
from fedunlearn.numerics.models import batching
from fedunlearn.runtime.engines import resources
from fedunlearn.unlearning.methods.reset_settings import ESTIMATORS
from tests.emulated_gpu import GPU, emulate_gpu
from tests.numerics import zoo


@pytest.fixture
def gpu(monkeypatch):
    with emulate_gpu(monkeypatch):
        yield


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x))[0][:, -1])


def build_text_case():
    x = torch.randint(9, (120, 3))
    return TextClassifier(), x, x[:, -1] % 3


def build_image_case():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers), torch.randn(120, 1, 4, 4), torch.arange(120) % 3


def test_emulation_rejects_what_cuda_rejects(gpu):
    model, x, _ = build_text_case()
    model, gpu_inputs = model.cuda(), x.cuda()
    assert model(gpu_inputs).device == gpu_inputs[torch.tensor([0])].device == GPU
    for invalid_call in (
        lambda: model(x),
        lambda: gpu_inputs.index_select(0, torch.tensor([0])),
        lambda: x[gpu_inputs[0]],
        lambda: gpu_inputs.numpy(),
        lambda: model.eval()(gpu_inputs).sum().backward(),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"cuda:0|cudnn"):
            invalid_call()
    model.train()(gpu_inputs).sum().backward()


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("build", [build_text_case, build_image_case])
@pytest.mark.parametrize("inputs", ["cpu", "cuda"])
def test_curvature_matches_cpu(gpu, build, estimator, inputs):
    model, x, y = build()
    expected = fedunlearn.hessian_diagonal(model, [(x[:9], y[:9])], estimator)
    batches = [(x[:9].to(inputs), y[:9].to(inputs))]
    actual = fedunlearn.hessian_diagonal(model.cuda(), batches, estimator)
    assert all(values.is_cuda for values in actual.values())
    torch.testing.assert_close({name: values.cpu() for name, values in actual.items()}, expected)


@pytest.mark.parametrize("build", zoo.EDGE_CASES)
def test_curvature_of_edge_case_models_matches_cpu(gpu, build):
    model, x = build()
    x = x.float() if x.is_floating_point() else x
    y = torch.zeros(len(x)).long()
    expected = fedunlearn.hessian_diagonal(model, [(x, y)])
    actual = fedunlearn.hessian_diagonal(model.cuda(), [(x.cuda(), y.cuda())])
    assert all(values.is_cuda for values in actual.values())
    torch.testing.assert_close({name: values.cpu() for name, values in actual.items()}, expected)


@pytest.mark.parametrize("build", [build_text_case, build_image_case])
@pytest.mark.parametrize("preset", ["class", "samples"])
def test_salsa_keeps_model_on_gpu(gpu, build, preset):
    model, x, y = (part.cuda() for part in build())
    test = x[y == 0], model.eval()(x[y == 0]).argmin(1)  # already 0% accuracy
    unlearned_model = fedunlearn.salsa(
        model, x, classes=[2] * (preset == "class"), preset=preset, test=test
    )
    assert all(tensor.is_cuda for tensor in unlearned_model.parameters())


def test_push_across_boundary_of_recurrent_model_matches_cpu(gpu):
    model, x = zoo.build_recurrent_case()
    x = x.float()
    with torch.no_grad():
        # Center the logits, so that the decision boundaries pass between the inputs.
        model.head.bias -= model(x).mean(0)
    assert (model(x).argmax(1) != 1).any()
    expected = push_across_boundary(model, batching.BatchTransform.plain(model), x, 1)
    assert (model(expected).argmax(1) == 1).all()
    actual = push_across_boundary(model.cuda(), batching.BatchTransform(GPU, torch.float32), x, 1)
    assert not actual.is_cuda
    torch.testing.assert_close(actual, expected)


def accumulate_gradients(model, batches):
    for x, y in batches:
        nn.functional.cross_entropy(model(x), y).backward()


def run_custom_method(job):
    return job.on_holders(accumulate_gradients)


@pytest.mark.integration
@pytest.mark.parametrize("build", [build_text_case, build_image_case])
def test_training_and_every_method_run_on_gpu(gpu, build):
    model, x, y = build()
    clients = {"a": (x[:60], y[:60]), "b": (x[60:], y[60:])}
    settings = {"engine": {"device": "cuda"}, "train": {"rounds": 4, "history": 2}}
    run = fedunlearn.Run(model, clients, test=(x, y), **settings)
    request = {"classes": [2], "samples": {"a": range(20)}}
    result = run.compare(
        [*sorted(get_method_classes().keys() - {"npo", "newton", "custom"}), run_custom_method],
        **request,
        audit={"relapse_rounds": 0},
    )
    assert {model.name: model.error for model in result.details.models if model.error} == {}


@pytest.mark.integration
def test_convex_model_is_solved_on_gpu(gpu):
    x = torch.randn(120, 3)
    y = x.argmax(1)
    clients = {"a": (x[:60], y[:60]), "b": (x[60:], y[60:])}
    run = fedunlearn.Run(
        {"name": "random_features", "features": 4}, clients, engine={"device": "cuda"}
    )
    run.train()
    run.forget(clients=["a"])
    assert run.ledger.details[0]["gradient_norm"] < 1e-6


def test_bfloat16_is_not_used_where_it_is_emulated(gpu, monkeypatch):
    assert not batching.has_native_bfloat16(GPU)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert batching.has_native_bfloat16(GPU)


def test_counted_but_unusable_gpu_is_ignored(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resources.get_local_resources(EngineConfig(), 4).gpus == 0
    with pytest.raises(fedunlearn.InputError, match="no GPU"):
        resources.get_local_resources(EngineConfig(device="cuda"), 4)


@pytest.mark.parametrize(
    ("shape", "width", "expected"),
    [
        ((3, 32, 32), 1, 1024),
        ((3, 224, 224), 1, 111),
        ((1, 300, 300, 300), 1, 1),
        ((512,), 768, 42),
    ],
)
def test_inference_batch_size_shrinks_for_large_samples(shape, width, expected):
    x = torch.empty(2000, *shape, device="meta")
    assert batching.get_inference_batch_size(nn.Embedding(2, width), GPU, x) == expected
