"""A model that crashes or blocks on one client, as the files in `FAULT_DIRECTORY` specify."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from tests.federations import CLASS_COUNT, FEATURE_COUNT


class FaultyModel(nn.Sequential):
    def forward(self, x):
        if (fault_directory := os.environ.get("FAULT_DIRECTORY")) and torch.is_grad_enabled():
            stage = "relearning" if self.training else "curvature"
            if Path(fault_directory, f"crash in {stage}").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            block_flag = Path(fault_directory, f"block in {stage}")
            if block_flag.exists():
                Path(fault_directory, "blocked").touch()
            while block_flag.exists():
                time.sleep(0.05)
        return super().forward(x)


def build_model():
    return FaultyModel(nn.Linear(FEATURE_COUNT, 32), nn.ReLU(), nn.Linear(32, CLASS_COUNT))
