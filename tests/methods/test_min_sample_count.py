"""With any settings, a client's update depends on at least `privacy.min_samples` rows."""

import pytest
from torch import nn

import fedunlearn
from fedunlearn.core.config.schema import PrivacyConfig
from tests import models
from tests.federations import make_blobs


@pytest.mark.parametrize(
    "method",
    [
        {"name": "fedquit", "batch_size": 1, "epochs": 1e-9, "rounds": 0},
        {"name": "pga", "distance": 1e-9, "rounds": 0},
        {"name": "puf", "rounds": 0},
        {"name": "salsa", "batch_size": 1, "epochs": 1e-9},
        {"name": "salsa", "batch_size": 1, "most_drift": 1e-9},
    ],
)
def test_gradient_covers_min_samples_rows(method):
    used_rows = set()

    def record_used_rows(_: nn.Module, inputs, logits):
        if logits.requires_grad and inputs[0][0, -1] >= 1:  # not the server's synthetic rows
            logits.register_hook(lambda _: used_rows.update(inputs[0][:, -1].tolist()))

    model = models.RowTrackingModel()
    model.register_forward_hook(record_used_rows)
    clients = {"a": make_blobs(60, 0, 1000), "b": make_blobs(60, 1, 2000)}
    run = fedunlearn.Run(model, clients, test=make_blobs(100, 2))
    run.train(rounds=1, batch_size=1, history=1, lr=0.01)
    used_rows.clear()
    run.forget(clients="a", method=method, accept=True)
    assert len(used_rows) >= PrivacyConfig().min_samples
