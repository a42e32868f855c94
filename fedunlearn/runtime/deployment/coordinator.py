"""The coordinator's service: the SuperLink on loopback, and nginx as its proxy for clients."""

import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.runtime.deployment import proxy
from fedunlearn.runtime.deployment.bundle import CA_CERTIFICATE_FILE
from fedunlearn.runtime.deployment.flower_internals import SUPERLINK_ERRORS, ControlClient
from fedunlearn.runtime.deployment.processes import get_child_command, read_last_line, run_process
from fedunlearn.runtime.deployment.registry import (
    EXECUTOR_SECRET_FILE,
    SERVER_CERTIFICATE_FILE,
    SERVER_KEY_FILE,
    Deployment,
)

START_TIMEOUT_SECONDS = 120
ProcessesByLogPath = Mapping[Path, subprocess.Popen[bytes]]


def create_control_client(deployment: Deployment) -> ControlClient:
    """Create a client for the Control API of the deployment's SuperLink."""
    address = deployment.read_registry().superlink_address
    secret_path = deployment.coordinator_directory / EXECUTOR_SECRET_FILE
    return ControlClient(address, secret_path, deployment.read_ca_certificate())


@contextmanager
def run_coordinator(
    deployment: Deployment, listen_address: str | None = None
) -> Iterator[ProcessesByLogPath]:
    """Run the SuperLink during the block, behind nginx unless the deployment is local.

    The SuperLink has no database, because messages contain weights that must not reach the disk.
    The clients' keys are therefore registered again at each start.
    """
    registry, directory = deployment.read_registry(), deployment.coordinator_directory
    nginx_command = None if registry.is_local else proxy.configure_nginx(deployment, listen_address)
    superlink_command = get_child_command(
        "superlink",
        directory / EXECUTOR_SECRET_FILE,
        *("--host", "127.0.0.1", "--port", registry.link_port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", directory / CA_CERTIFICATE_FILE),
        *("--ssl-certfile", directory / SERVER_CERTIFICATE_FILE),
        *("--ssl-keyfile", directory / SERVER_KEY_FILE),
        *("--isolation", "process", "--disable-runtime-dependency-installation"),
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(deployment.lock_path, blocking=False))
        except Timeout:
            raise FedUnlearnError(
                f"The deployment in {deployment.path} is already running.", code="already-running"
            ) from None
        log_path = directory / "superlink.log"
        superlink = run_process(
            superlink_command, log_path, {"FLWR_HOME": str(directory / "flower")}
        )
        processes = {log_path: stack.enter_context(superlink)}
        _register_keys_when_ready(deployment, processes)
        if nginx_command is not None:
            log_path, pid_path = directory / "nginx.log", directory / "nginx.pid"
            pid_path.unlink(missing_ok=True)
            processes[log_path] = stack.enter_context(
                run_process(get_child_command("exec", *nginx_command), log_path)
            )
            while not pid_path.exists():
                require_alive(processes)
                time.sleep(0.05)
        yield processes


def require_alive(processes: ProcessesByLogPath) -> None:
    """Raise `FedUnlearnError` if any of `processes` has exited."""
    for log_path, process in processes.items():
        if process.poll() is not None:
            raise FedUnlearnError(
                f"{log_path.stem} exited with code {process.returncode}. The last line of"
                f" {log_path} is: {read_last_line(log_path)}",
                code="process-exited",
            )


def watch_processes(processes: ProcessesByLogPath) -> None:
    """Block until one of `processes` exits, and then raise `FedUnlearnError`."""
    while True:
        require_alive(processes)
        time.sleep(0.5)


def _register_keys_when_ready(deployment: Deployment, processes: ProcessesByLogPath) -> None:
    control_client = create_control_client(deployment)
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        require_alive(processes)
        try:
            return control_client.set_registered_keys(deployment.read_registry().clients)
        except SUPERLINK_ERRORS:
            time.sleep(0.1)
    raise FedUnlearnError(
        f"The SuperLink did not start within {START_TIMEOUT_SECONDS} s."
        f" See {next(iter(processes))}.",
        code="superlink-start-failed",
    )
