"""The allocation of workers, threads and GPUs."""

import pytest

from fedunlearn.core.config.command_settings import EngineConfig
from fedunlearn.core.errors import InputError
from fedunlearn.runtime.engines.resources import (
    allocate_resources,
    get_cluster_resources,
    get_local_resources,
)


@pytest.mark.parametrize(
    ("settings", "client_count", "cpu_count", "gpu_count", "expected"),
    [
        ({}, 10, 2, 0, (2, 1, 0)),
        ({}, 3, 16, 0, (3, 5, 0)),
        ({}, 100, 16, 1, (4, 4, 0.25)),
        ({}, 5, 16, 2, (5, 3, 0.3333)),
        ({"threads": 4}, 10, 16, 0, (4, 4, 0)),
        ({"device": "cpu"}, 10, 4, 2, (4, 1, 0)),
    ],
)
def test_local_allocation(settings, client_count, cpu_count, gpu_count, expected):
    resources = allocate_resources(EngineConfig(**settings), client_count, cpu_count, gpu_count)
    assert (resources.workers, resources.threads, resources.gpus_per_worker) == expected


@pytest.mark.parametrize(
    ("settings", "thread_count", "nodes", "expected"),
    [
        ({}, 1, [(0, 0), (8, 0), (4, 0)], (12, 1, 0)),
        ({}, 3, [(8, 0), (4, 0)], (3, 3, 0)),
        ({}, 8, [(2, 0)], (1, 2, 0)),
        ({}, 1, [(64, 0), (16, 2)], (8, 1, 0.25)),
        ({"device": "cpu"}, 1, [(64, 0), (16, 2)], (50, 1, 0)),
        ({"workers": 5}, 1, [(0, 0)], (5, 1, 0)),
    ],
)
def test_cluster_allocation(settings, thread_count, nodes, expected):
    resources = get_cluster_resources(EngineConfig(**settings), 50, thread_count, nodes)
    assert (resources.workers, resources.cpus_per_worker, resources.gpus_per_worker) == expected
    assert resources.threads == thread_count


def test_cuda_without_gpu_is_rejected():
    with pytest.raises(InputError, match="no-gpu"):
        allocate_resources(EngineConfig(device="cuda"), 2, 2, 0)


@pytest.mark.parametrize(
    ("thread_limit", "threads", "expected_threads"), [("2", None, 2), ("", None, 8), ("2", 4, 4)]
)
def test_omp_num_threads_limits_the_default(thread_limit, threads, expected_threads, monkeypatch):
    monkeypatch.setattr("fedunlearn.runtime.engines.resources.cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", thread_limit)
    resources = get_local_resources(EngineConfig(threads=threads), client_count=1)
    assert resources.threads == expected_threads
