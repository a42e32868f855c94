"""Methods from outside the package: registration, results, and the operations of a job."""

import copy
import importlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fedunlearn
from fedunlearn import Guarantee, InputError, Method, MethodResult, register_method
from fedunlearn.core.config.method_registry import build_method, get_method_classes
from fedunlearn.core.errors import FedUnlearnError, QueryDeclinedError
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.messages import Update
from fedunlearn.unlearning.checked_result import run_and_check_method
from fedunlearn.unlearning.methods.client_loading import load_method
from fedunlearn.unlearning.methods.custom import Custom
from fedunlearn.unlearning.methods.execution import run_method
from tests.federations import (
    open_unlearning_context,
    run_command,
    select_custom_model,
    write_clients,
)

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def restore_registry():
    method_classes = get_method_classes()
    original_classes = dict(method_classes)
    yield
    method_classes.clear()
    method_classes.update(original_classes)


@pytest.fixture
def scrub_class(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    yield importlib.import_module("iterative_method").Scrub
    del sys.modules["iterative_method"]


@pytest.fixture(scope="module", params=["false", "true"], ids=["plain", "secure"])
def context_and_job(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("registry")
    settings = "train.rounds=2", "train.batch_size=1000", "train.lr=0.5", "train.marks=0"
    overrides = (
        *write_clients(directory),
        *select_custom_model("build_mlp"),
        f"privacy.secure={request.param}",
    )
    with open_unlearning_context(
        directory / "run", *overrides, *settings, "request.clients=[east]"
    ) as opened:
        yield opened


@pytest.fixture
def job(context_and_job):
    return context_and_job[1]


def run_function(job, function):
    return run_method(job, Custom(target=function)).weights


def add_offsets(model, batches, offsets, options):
    for name, parameter in model.named_parameters():
        parameter.data += options["scales"][0] * offsets[name]


def add_noise(model, batches):
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter)


class Shift(Method):
    name: str = "shift"
    size: float = 1.0

    def unlearn(self, job):
        return job.average_updates(job.create_step(self, direction=torch.tensor(-1.0)))

    def handle_step(self, site, query):
        model, direction = (
            site.load(query.weights),
            query.decode_arguments(site.device)["direction"],
        )
        site.compute_loss(model, site.padded_forget())
        values = {name: t + self.size * direction for name, t in model.named_parameters()}
        return Update(values=values, weight=len(site.forget))


register_method(Shift)
del get_method_classes()["shift"]


@pytest.fixture
def shift():
    get_method_classes()["shift"] = Shift
    return build_method({"name": "shift", "size": "0.25"})


def test_registered_class_runs_its_client_handler(job, shift):
    expected = {name: tensor - 0.25 for name, tensor in job.weights.items()}
    torch.testing.assert_close(run_method(job, shift).weights, expected)


def test_node_runs_a_registered_class_only_if_allowed(job, shift):
    query = job.create_step(shift)
    for variant in (query, replace(query, import_path=None)):
        with pytest.raises(QueryDeclinedError, match="function-not-allowed"):
            load_method(ClientPolicy.from_node_config({}), variant)
    assert load_method(ClientPolicy.from_node_config({"allow": query.import_path}), query) == shift


def test_registered_settings_are_validated_on_the_command_line(shift):
    assert "size: 3.0" in run_command("forget", "method=shift", "method.size=3", "--cfg").text
    assert "method.size" in run_command("forget", "method=shift", "method.size=x", expect=2).text
    assert "'size'" in run_command("forget", "method=shift", "method.sise=3", expect=2).text


@pytest.mark.parametrize(
    ("attributes", "message"), [({"name": "auto"}, "belongs to"), ({}, "invalid-method-name")]
)
def test_taken_or_missing_name_is_rejected(attributes, message):
    with pytest.raises(InputError, match=message):
        register_method(type("Other", (Method,), attributes))


@pytest.mark.integration
def test_entry_point_adds_a_method_without_importing_torch(tmp_path):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(
        "[fedunlearn.methods]\nnoop = noop_plugin\n"
    )
    (tmp_path / "noop_plugin.py").write_text(
        "import fedunlearn\n@fedunlearn.register_method\nclass Noop(fedunlearn.Method):\n"
        "    name: str = 'noop'\n    level: int = 7\n"
    )
    script = (
        "from fedunlearn.commands.cli.main import *; main(['run', 'method=noop', '--cfg']);"
        " print(*sys.modules)"
    )
    search_path = os.pathsep.join([str(tmp_path), str(Path(fedunlearn.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": search_path}
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert "level: 7" in output and not {"torch", "flwr"} & set(output.split())


@pytest.mark.parametrize("operation", ["on_holders", "run_on_retained"])
def test_tensors_and_start_weights_reach_the_clients(job, operation):
    options = {"scales": [torch.tensor(2.0)], "alias": job.weights}
    actual = getattr(job, operation)(
        add_offsets, start_weights=job.initial, offsets=job.weights, options=options
    )
    expected = {name: tensor + 2 * job.weights[name] for name, tensor in job.initial.items()}
    torch.testing.assert_close(actual, expected)


def test_invalid_step_arguments_are_rejected(job):
    with pytest.raises(InputError, match="object is neither a JSON value nor a tensor"):
        job.on_holders(add_noise, value=object())
    with pytest.raises(InputError, match=r"start_weights.*0\.weight"):
        job.on_holders(add_noise, start_weights={"0.weight": torch.zeros(1)})


@pytest.mark.parametrize("operation", ["on_holders", "run_on_retained"])
def test_client_below_min_samples_declines_a_step(job, operation):
    privacy = replace(job.federation.query_context.privacy, min_samples=1000)
    strict_job = replace(job, federation=job.federation.with_query_context(privacy=privacy))
    with pytest.raises(FedUnlearnError, match="min_samples=1000"):
        getattr(strict_job, operation)(add_noise)


@pytest.mark.parametrize(
    "call",
    [
        lambda job: job.on_holders(add_noise),
        lambda job: job.run_on_retained(add_noise),
        lambda job: job.relearn(job.weights, 1),
    ],
    ids=["on_holders", "run_on_retained", "relearn"],
)
def test_each_call_has_a_new_seed_and_each_run_the_same_seeds(job, call):
    job, results = replace(job, federation=job.federation.with_train(batch_size=16)), []

    def call_twice(job):
        results.extend([call(job)["0.weight"], call(job)["0.weight"]])
        return job.weights

    run_function(job, call_twice)
    run_function(job, call_twice)
    assert not torch.allclose(results[0], results[1])
    assert torch.equal(torch.stack(results[:2]), torch.stack(results[2:]))


@pytest.mark.parametrize("guarantee", Guarantee)
def test_only_the_guarantee_marks_a_result_as_retrained(job, guarantee):
    details = {"retrained": guarantee is not Guarantee.EXACT, "steps": ["One step."]}
    method = Custom(target=lambda job: MethodResult({}, guarantee=guarantee, details=details))
    expected = {"retrained": True} if guarantee is Guarantee.EXACT else {}
    assert run_and_check_method(job, method).result.details == expected | {"steps": ["One step."]}


# A secure client resamples its retained rows in secret, so no pooled step equals its step.
@pytest.mark.parametrize("context_and_job", ["false"], indirect=True)
def test_iterative_example_matches_pooled_gradient_steps(context_and_job, scrub_class):
    context, job = context_and_job
    model = copy.deepcopy(job.federation.model)
    model.load_state_dict(job.weights)
    rows = {name: data.select_batch(~data.holdout) for name, data in context.data.clients.items()}

    def take_step(client_names, sign, lr, penalty):
        inputs = torch.cat([rows[name].x for name in client_names])
        targets = torch.cat([rows[name].y for name in client_names])
        model.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        for name, tensor in model.named_parameters():
            tensor.data -= lr * (sign * tensor.grad + penalty * (tensor.data - job.weights[name]))

    for _ in range(2):
        take_step(["east"], -1, 0.3, 0.5)
        take_step(["north", "west"], 1, 0.3, 0.5)
    take_step(["north", "west"], 1, 0.1, 0)
    method = scrub_class(iterations=2, lr=0.3, penalty=0.5, relearn_lr=0.1)
    actual = run_method(job, method).weights
    torch.testing.assert_close(actual, dict(model.state_dict()))


@pytest.mark.integration
def test_iterative_example_is_recorded_under_its_name(trained, scrub_class):
    method = "method=scrub", "method.iterations=2"
    trained("forget", "request.clients=[east]", *method, "privacy.secure=true", "accept=true")
    (entry,) = trained.ledger
    assert (entry["method"], entry["details"]) == ("scrub", {"iterations": 2})
