"""The allocation of a machine's or a cluster's CPUs and GPUs to a simulation's workers."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from joblib import cpu_count

from fedunlearn.core.config.command_settings import EngineConfig
from fedunlearn.core.errors import InputError
from fedunlearn.numerics.models.batching import count_gpus

WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Resources:
    """The number of workers, and what each may use."""

    workers: int
    threads: int  # per worker
    gpus: int  # in total
    cpus_per_worker: int = 1  # that Ray reserves

    @property
    def gpus_per_worker(self) -> float:
        """The GPU fraction that packs all workers onto whole GPUs, as Ray requires."""
        return math.floor(1e4 / math.ceil(self.workers / self.gpus)) / 1e4 if self.gpus else 0.0


def get_local_resources(config: EngineConfig, client_count: int) -> Resources:
    """Return the allocation on this machine. For a cluster, only its thread count is used."""
    if config.address and config.name != "inline":
        # The thread count affects the results, so it must not depend on this machine's size.
        minimal_config = replace(config, workers=1, threads=1)
        resources = allocate_resources(minimal_config, client_count, cpu_count(), count_gpus())
        return replace(resources, threads=config.threads or 1)
    resources = allocate_resources(config, client_count, cpu_count(), count_gpus())
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if config.threads is None and thread_limit.isdecimal() and int(thread_limit):
        return replace(resources, threads=min(resources.threads, int(thread_limit)))
    return resources


def get_cluster_resources(
    config: EngineConfig, client_count: int, threads: int, nodes: Sequence[tuple[int, int]]
) -> Resources:
    """Return the allocation on `nodes` of (CPUs, GPUs). With any GPU, every worker uses one."""
    total_gpus = 0 if config.device == "cpu" else sum(gpus for _, gpus in nodes)
    usable_nodes = [(cpus, gpus) for cpus, gpus in nodes if cpus and (gpus or not total_gpus)]
    if not (usable_nodes or config.workers):
        raise InputError(
            "No node of the Ray cluster has a CPU. If the cluster autoscales, set engine.workers.",
            code="no-cluster-cpus",
        )
    cpus_per_worker = min(threads, max((cpus for cpus, _ in usable_nodes), default=threads))
    max_workers = sum(
        min(cpus // cpus_per_worker, WORKERS_PER_GPU * gpus if total_gpus else cpus)
        for cpus, gpus in usable_nodes
    )
    workers = config.workers or min(max_workers, client_count)
    return Resources(workers, threads, total_gpus, cpus_per_worker)


def allocate_resources(config: EngineConfig, client_count: int, cpus: int, gpus: int) -> Resources:
    """Choose the worker and thread counts, equally for all engines: results depend on threads."""
    if config.device == "cuda" and not gpus:
        raise InputError("engine.device=cuda, but PyTorch finds no GPU.", code="no-gpu")
    gpus = 0 if config.device == "cpu" else gpus
    max_workers = max(1, cpus // (config.threads or 1))
    workers = config.workers or min(max_workers, client_count, WORKERS_PER_GPU * gpus or cpus)
    threads = config.threads or max(1, cpus // workers)
    if workers * threads > cpus:
        raise InputError(
            f"engine.workers={workers} with engine.threads={threads} needs {workers * threads}"
            f" CPUs, and this machine has {cpus}.",
            code="too-few-cpus",
        )
    return Resources(workers, threads, gpus)
