"""The FedQUIT protocol in `conf/`, and the command that runs it on a GPU."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import gpu
from fedunlearn.numerics.models.architectures import resnet18


def test_norm_groups_replaces_every_batch_norm_layer():
    with torch.device("meta"):
        default, model = (resnet18((3, 8, 8), 3, norm_groups=count) for count in (None, 2))
    expected = {name for name, m in default.named_modules() if isinstance(m, nn.BatchNorm2d)}
    assert len(expected) == 20 and not list(model.buffers())
    assert {model.get_submodule(name).num_groups for name in expected} == {2}


@pytest.mark.parametrize("group_count", [0, 3, "two"])
def test_invalid_norm_groups_is_rejected(group_count):
    with pytest.raises(ValueError, match="norm_groups"):
        resnet18((3, 8, 8), 3, norm_groups=group_count)


def test_gpu_command_exits_before_any_work_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu.run_command_line(["--output", str(tmp_path / "output")])
    assert not list(tmp_path.iterdir())


@pytest.mark.integration
def test_protocol_runs_on_random_images(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype="uint8")
    y = np.arange(24) % 3
    np.savez(tmp_path / "cifar10.npz", x_train=x, y_train=y, x_test=x[:6], y_test=y[:6])
    overrides = ["train.rounds=1", "train.lr=1e-3", "partition.clients=2", "privacy.min_samples=2"]
    overrides += ["methods=[auto]", "audit.relapse_rounds=0", "data.download=false"]
    paths = ["--data", str(tmp_path), "--output", str(tmp_path)]
    options = ["--device", "cpu", "--steps", "protocol", "--seeds", "0"]
    gpu.run_command_line([*paths, *options, "--overrides", *overrides])
    assert "| exact |" in (tmp_path / "protocol.md").read_text().replace("1 exact", "exact")
