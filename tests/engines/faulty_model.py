"""A model whose Ray workers hang or start slowly, as the files in a directory specify."""

import os
import time
from pathlib import Path

from tests.deployment.processes import wait_until
from tests.models import RowTrackingModel

DIRECTORY_VARIABLE = "WORKER_FAULT_DIRECTORY"
MODEL_SETTINGS = "model=custom", f"model._target_={__name__}.FaultyModel"
# Unset in the test's process, which imports this module before it sets the variable.
_fault_directory = os.environ.get(DIRECTORY_VARIABLE)


def inject_faults(directory, monkeypatch, *faults):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(directory))
    for fault in faults:
        (directory / fault).touch()


class FakeClock:
    """A clock that advances by `step_seconds` each time that a worker requests it."""

    def __init__(self, directory, step_seconds):
        self.request_path, self.step_seconds = directory / "advance clock", step_seconds
        self.now = 0

    def __call__(self):
        if self.request_path.exists():
            self.now += self.step_seconds
            self.request_path.unlink()
        return self.now


def advance_clock():
    request_path = Path(_fault_directory, "advance clock")
    request_path.touch()
    wait_until(lambda: not request_path.exists())


def consume_fault(fault):
    """Return whether `fault` is set, and unset it."""
    path = Path(_fault_directory, fault)
    is_set = path.exists()
    path.unlink(missing_ok=True)
    return is_set


class FaultyModel(RowTrackingModel):
    def forward(self, x):
        if self.training and _fault_directory:
            node_name = os.environ.get("NODE_NAME", "")
            visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
            Path(_fault_directory, f"gpus of {node_name}").write_text(visible_devices)
            if consume_fault(f"hang on {node_name}"):
                time.sleep(600)
            is_north = 2000 <= x[0, -1] < 3000
            if is_north and consume_fault("hang in north"):
                advance_clock()
                time.sleep(600)
        return super().forward(x)


if _fault_directory and Path(_fault_directory, "slow start").exists():
    advance_clock()
