"""Seeded PyTorch random generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedunlearn.core.seeds import derive_seed


def create_generator(seed: int, *labels: object) -> torch.Generator:
    """Return a CPU generator whose seed is derived from `seed` and `labels`."""
    return torch.Generator().manual_seed(derive_seed(seed, *labels))


@contextmanager
def use_global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generator, which dropout and initializers use, and restore it on exit."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
