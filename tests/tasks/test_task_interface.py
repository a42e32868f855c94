"""A task is one subclass of Task and one entry in the registry."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_poisson_deviance
from torch import nn

import fedunlearn
from fedunlearn.core.config.task_settings import TASK_DEFINITIONS, TASKS
from fedunlearn.core.metrics import LOSS
from fedunlearn.numerics.tasks import regression
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.registry import get_task_class
from tests.tasks import synthetic


class Poisson(Task):
    """Counts, with the log of their rate as the output. The loss is the Poisson deviance."""

    metric = LOSS
    target_description = "a count for each row"
    has_logits = False

    @classmethod
    def describe_targets(cls, values, shape, is_sequence):
        return super().describe_targets(values, shape, is_sequence) if values.min() >= 0 else None

    @classmethod
    def compute_predictions(cls, outputs):
        return outputs.exp()

    def compute_losses(self, outputs, targets):
        log_rates, counts = outputs.flatten(), targets.flatten().to(outputs)
        return 2 * (torch.xlogy(counts, counts) - counts * log_rates - counts + log_rates.exp())

    def build_hessian_root(self, outputs, targets):
        return lambda vector: (2 * outputs.exp()).sqrt() * vector


@pytest.fixture
def task_name(monkeypatch):
    """Register Poisson under an existing name, since the valid names are fixed at import."""
    monkeypatch.setattr(regression, "Poisson", Poisson, raising=False)
    definition = replace(TASK_DEFINITIONS["multilabel"], class_path="regression:Poisson")
    monkeypatch.setitem(TASK_DEFINITIONS, "multilabel", definition)
    return "multilabel"


def make_counts(seed):
    x = synthetic.make_features(seed)
    return x, np.random.default_rng(seed).poisson(np.exp(1 + 0.5 * x[:, 0])).astype("float32")


def test_new_task_trains_forgets_and_predicts(task_name):
    data = synthetic.make_federation(make_counts)
    train = {"rounds": 10, "lr": 0.02, "batch_size": 16}
    run = fedunlearn.Run(nn.Linear(6, 1), **data, task=task_name, train=train, engine="inline")
    run.train()
    result = run.forget(clients=["a"], method="shrink_relearn", accept=True)
    x, counts = data["test"]
    deviance = mean_poisson_deviance(counts, run.predict(x)[0])
    assert result.table.retain_test_loss.iloc[-1] == pytest.approx(deviance, rel=1e-4)
    assert deviance < 0.7 * mean_poisson_deviance(counts, np.full_like(counts, counts.mean()))


@pytest.mark.parametrize(
    ("output_count", "sign", "message"),
    [(1, -1, "a count for each row.*targets-task-mismatch"), (2, 1, "output-shape-mismatch")],
)
def test_new_task_validates_targets_and_outputs(task_name, output_count, sign, message):
    x, counts = make_counts(0)
    run = fedunlearn.Run(nn.Linear(6, output_count), {"a": (x, sign * counts)}, task=task_name)
    with pytest.raises(fedunlearn.InputError, match=message):
        run.train()


@pytest.mark.parametrize("name", TASKS)
def test_registry_entry_agrees_with_task_class(name):
    task, definition = get_task_class(name), TASK_DEFINITIONS[name]
    assert definition.allows_class_settings == task.is_classifier
    assert definition.allows_built_in_data == task.uses_class_labels(has_numeric_targets=False)
    assert definition.model is None or task.supports_model(definition.model)
