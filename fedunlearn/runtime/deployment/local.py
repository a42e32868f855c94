"""A complete deployment on this machine: real processes, TLS and keys, all on loopback."""

import os
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import InputError
from fedunlearn.data.client_paths import find_client_paths
from fedunlearn.data.simulated import load_built_in
from fedunlearn.numerics.models.batching import count_gpus
from fedunlearn.runtime.deployment import bundle
from fedunlearn.runtime.deployment.coordinator import (
    create_control_client,
    require_alive,
    run_coordinator,
    watch_processes,
)
from fedunlearn.runtime.deployment.processes import find_free_port, get_child_command, run_process
from fedunlearn.runtime.deployment.registry import Deployment, validate_client_names

MAX_NODE_COUNT = 64  # each node takes two processes and about 0.6 GB


def assign_gpus(node_count: int, visible_devices: str | None, gpu_count: int) -> list[str]:
    """Return each node's `CUDA_VISIBLE_DEVICES`, round-robin over this process's GPUs."""
    if not gpu_count:
        return [""] * node_count
    gpus = visible_devices.split(",") if visible_devices else list(map(str, range(gpu_count)))
    return [gpus[index % gpu_count].strip() for index in range(node_count)]


def run_local_deployment(
    deployment: Deployment,
    config: Config,
    allowed_functions: Sequence[str],
    notify: Callable[[str], None],
) -> None:
    """Run a SuperLink and one node per client until interrupted. Existing keys are reused."""
    if deployment.exists and not deployment.read_registry().is_local:
        raise InputError(
            f"{deployment.path} is not a local deployment. Use another --dir.",
            code="not-a-local-deployment",
        )
    if config.engine.device == "cuda" and not count_gpus():
        raise InputError("engine.device=cuda, but PyTorch finds no GPU.", code="no-gpu")
    data_paths, arrays = _locate_client_data(deployment, config, notify)
    node_count = len(data_paths)
    if node_count > MAX_NODE_COUNT:
        raise InputError(
            f"The data has {node_count} clients, and a local deployment takes at most"
            f" {MAX_NODE_COUNT}. Use engine=ray.",
            code="too-many-clients",
        )
    validate_client_names(list(data_paths))
    if not deployment.exists:
        port = find_free_port()
        deployment.create_coordinator(f"127.0.0.1:{port}", port)
    gpu_count = 0 if config.engine.device == "cpu" else count_gpus()
    gpus = assign_gpus(node_count, os.environ.get("CUDA_VISIBLE_DEVICES"), gpu_count)
    with ExitStack() as stack:
        coordinator_processes = stack.enter_context(run_coordinator(deployment))
        _add_missing_clients(deployment, list(data_paths))
        registry, control_client = deployment.read_registry(), create_control_client(deployment)
        control_client.set_registered_keys(registry.clients)
        node_processes = {}
        for (name, data_path), gpu in zip(data_paths.items(), gpus, strict=True):
            directory = deployment.bundles_directory / name
            if name in arrays:
                np.savez(data_path, **arrays.pop(name))
            settings = _get_node_settings(directory, config, node_count) | {
                "server": registry.address,
                "data": str(data_path),
                "allow": list(allowed_functions),
            }
            bundle.write_settings(directory, build_record(bundle.NodeSettings, settings))
            command, log_path = get_child_command("join", directory), directory / "join.log"
            node_processes[log_path] = stack.enter_context(
                run_process(command, log_path, {"CUDA_VISIBLE_DEVICES": gpu})
            )
            notify(f"Client {name}: {f'GPU {gpu}' if gpu else 'CPU'}")
        for process in node_processes.values():  # signal all nodes before waiting for any
            stack.callback(process.terminate)
        while not control_client.get_online_keys() >= set(registry.clients.values()):
            require_alive({**coordinator_processes, **node_processes})
            time.sleep(0.2)
        notify(
            f"Ready. In another terminal, add this to train: engine=superlink"
            f" engine.deployment={shlex.quote(str(deployment.path))}\nCtrl-C stops the deployment."
        )
        watch_processes(coordinator_processes)  # the exit of a node is not an error


def _locate_client_data(
    deployment: Deployment, config: Config, notify: Callable[[str], None]
) -> tuple[dict[str, Path], dict[str, Any]]:
    """Return each client's data path and, for a built-in data set, the arrays to write there."""
    data = config.data
    if data.name != "files":
        clients = load_built_in(data, config.partition, config.seed).clients
        arrays = {
            name: {"x": dataset.x, "y": dataset.y, "id": dataset.ids}
            for name, dataset in clients.items()
        }
        return {name: deployment.bundles_directory / name / "data.npz" for name in clients}, arrays
    if not (data.path and Path(data.path).is_dir()):
        raise InputError(
            f"data.path={data.path} must be a directory with one file or directory per client.",
            code="data-source-required",
        )
    return find_client_paths(Path(data.path), data.test, notify, data), {}


def _add_missing_clients(deployment: Deployment, names: Sequence[str]) -> None:
    registered_names = deployment.read_registry().clients.keys()
    if names_without_data := registered_names - set(names):
        raise InputError(
            f"{deployment.path} has a client '{min(names_without_data)}' that is not in the data.",
            code="client-data-missing",
        )
    deployment.add_clients({name: {} for name in names if name not in registered_names})


def _get_node_settings(bundle_directory: Path, config: Config, node_count: int) -> dict[str, Any]:
    """Return the `node.toml` values for `config`. An unset `secure` keeps the bundle's value."""
    data, privacy = config.data, config.privacy
    secure = privacy.secure
    if secure is None:
        secure = bundle.read_settings_file(bundle_directory).get("secure", False)
    return {
        "label": data.label,
        "id": data.id or "",
        "categories": data.categories,
        "ignore": data.ignore,
        "encoding": data.encoding,
        "date_format": data.date_format or "",
        "image_range": data.image_range or [],
        "threads": config.engine.threads or max(1, cpu_count() // node_count),
        "min_samples": privacy.min_samples,
        "min_scored": privacy.min_scored,
        "log_errors": privacy.log_errors,
        "secure": secure,
        "reveal": privacy.reveal,
    }
