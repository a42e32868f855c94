"""Start Ray on this machine or connect to a cluster, and start a pool of workers on it."""

import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from torch import nn

from fedunlearn.core.config.command_settings import EngineConfig
from fedunlearn.core.errors import InputError
from fedunlearn.core.process_settings import (
    get_no_proxy_environment,
    override_environment,
    redirect_logs,
)
from fedunlearn.core.progress import log
from fedunlearn.runtime.deployment.registry import split_address
from fedunlearn.runtime.engines.inline import InlineGrid
from fedunlearn.runtime.engines.ray_pool import RayPool
from fedunlearn.runtime.engines.ray_worker import WorkerConfig
from fedunlearn.runtime.engines.resources import Resources, get_cluster_resources

CONNECT_TIMEOUT_SECONDS = 10
# A small model is faster to send inline with the call than through the object store.
SYSTEM_CONFIG = {"max_direct_call_object_size": 4 * 2**20, "task_events_report_interval_ms": 0}
LOGGING_OPTIONS: dict[str, Any] = {"configure_logging": False, "log_to_driver": False}


@contextmanager
def start_ray_pool(
    grid: InlineGrid,
    config: EngineConfig,
    resources: Resources,
    warm_up: Callable[[nn.Module | None], None],
    log_file: Path,
) -> Iterator[RayPool]:
    """Yield a started pool for the clients and queue of `grid`. `resources` are this machine's."""
    uses_cluster = bool(config.address) or ray.is_initialized()
    if config.name == "auto" and not (config.address or resources.gpus):
        config = replace(config, device="cpu")  # the same device as inline, for identical results
    with ExitStack() as stack:
        stack.enter_context(redirect_logs(log_file, ("ray",)))
        if uses_cluster:
            stack.enter_context(connect_to_cluster(config.address))
            nodes = _list_cluster_nodes()
            resources = get_cluster_resources(config, len(grid.clients), resources.threads, nodes)
        else:
            stack.enter_context(start_local_ray(resources))
        # Again, because Ray's initialization removes the log handler.
        stack.enter_context(redirect_logs(log_file, ("ray",)))
        try:
            shared_data_ref = ray.put((grid.clients, grid.model))
        except Exception as error:  # pickling runs user code and evaluates annotations
            raise InputError(
                f"The data or the model cannot be sent to Ray: {error}. Use engine=inline.",
                code="ray-serialization-failed",
            ) from error
        worker_config = WorkerConfig(
            shared_data_ref=shared_data_ref,
            warm_up=warm_up,
            threads=resources.threads,
            timeout=config.timeout,
            import_paths=_get_import_paths(),
            release=version("fedunlearn"),
            home=None if uses_cluster else Path.home(),
            log_file=None if uses_cluster else log_file,
        )
        pool = RayPool(grid.queue, resources, worker_config, log_file)
        stack.callback(pool.close)
        pool.start()
        yield pool


@contextmanager
def start_local_ray(resources: Resources) -> Iterator[None]:
    """Run a private Ray instance on this machine during the block."""
    with ExitStack() as stack:
        # The path must be short, because it contains Unix sockets.
        temp_directory = stack.enter_context(
            TemporaryDirectory(prefix="fu", dir=_get_short_temp_root())
        )
        stack.enter_context(override_environment(get_no_proxy_environment()))
        stack.enter_context(_require_ray_token())
        stack.callback(ray.shutdown)
        # Without this file in HOME, Ray queries cloud metadata addresses.
        Path(temp_directory, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {"HOME": temp_directory, "PYTHONPATH": os.pathsep.join(_get_import_paths())}
        environment["OMP_NUM_THREADS"] = str(resources.threads)
        environment["RAY_worker_niceness"] = "0"  # otherwise any busy process starves the workers
        with override_environment(environment):
            ray.init(
                address="local",
                num_cpus=resources.workers,
                num_gpus=resources.gpus,
                include_dashboard=False,
                _temp_dir=temp_directory,
                _system_config=dict(SYSTEM_CONFIG),  # Ray mutates it
                **LOGGING_OPTIONS,
            )
        stack.callback(_copy_error_logs, Path(temp_directory, "session_latest", "logs"))
        yield


@contextmanager
def _require_ray_token() -> Iterator[None]:
    """Make Ray reject calls without a new token. Any local user could otherwise submit code."""

    def reload_settings() -> None:  # Ray caches both variables for the life of this process
        raylet: Any = ray._raylet
        raylet.AuthenticationTokenLoader.instance().reset_cache()
        raylet.Config.initialize("")

    with ExitStack() as stack:
        stack.callback(reload_settings)
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        stack.enter_context(override_environment(variables))
        reload_settings()
        yield


@contextmanager
def connect_to_cluster(address: str | None) -> Iterator[None]:
    """Connect to a cluster during the block. An existing connection is reused and left open."""
    if ray.is_initialized():
        current_address = ray.get_runtime_context().gcs_address
        if address not in (None, "auto") and _resolve_address(address) != _resolve_address(
            current_address
        ):
            raise InputError(
                f"This process is connected to Ray at {current_address}, but"
                f" engine.address={address}. Call ray.shutdown() first, or unset engine.address.",
                code="ray-address-conflict",
            )
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(override_environment(get_no_proxy_environment()))
        stack.callback(ray.shutdown)
        try:
            if address != "auto":  # Ray would retry for many minutes
                socket.create_connection(_resolve_address(address), CONNECT_TIMEOUT_SECONDS).close()
            ray.init(address=address, **LOGGING_OPTIONS)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot join a Ray cluster at engine.address={address}. Run the command on one of"
                f" its nodes, with the address that 'ray start --head' printed. Cause: {error}",
                code="ray-cluster-unreachable",
            ) from error
        yield


def _list_cluster_nodes() -> list[tuple[int, int]]:
    """Return the CPU and GPU counts of each live node."""
    node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in node_resources]


def _get_import_paths() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


def _resolve_address(address: str | None) -> tuple[str, int]:
    host, port = split_address(str(address))
    return str(socket.getaddrinfo(host.strip("[]"), port)[-1][4][0]), port


def _copy_error_logs(directory: Path) -> None:
    for path in directory.glob("*.err"):
        # Worker output is excluded, because user code may print samples.
        if not path.name.startswith("worker") and (text := path.read_text(errors="replace")):
            log.info("%s:\n%s", path.name, text)


def _get_short_temp_root() -> str | None:
    return "/tmp" if os.name == "posix" and len(os.environ.get("TMPDIR", "")) > 20 else None
