"""Child processes that end with the command which started them."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fedunlearn.core.process_settings import get_no_proxy_environment

STOP_TIMEOUT_SECONDS = 15


def find_free_port() -> int:
    """Return a loopback port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]


def get_child_command(*arguments: object) -> list[str]:
    """Return the command for a program of `launcher.py`, which exits when this process does."""
    module = "fedunlearn.runtime.deployment.launcher"
    return [sys.executable, "-P", "-m", module, str(os.getpid()), *map(str, arguments)]


@contextmanager
def run_process(
    command: Sequence[str], log_path: Path, environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` during the block, and then terminate it and its descendants.

    It has its own session, so that Ctrl-C reaches only this process, which stops children in order.
    """
    with log_path.open("ab") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **get_no_proxy_environment(), **(environment or {})},
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):  # the process group may be empty
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def exit_with_parent(parent_pid: int) -> None:
    """Send SIGTERM to this process when its parent exits, even if the parent gets SIGKILL."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch_parent, daemon=True).start()


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Exit the block without an error on SIGINT, SIGTERM or SIGHUP."""
    signal_numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

    def raise_interrupt(*_: object) -> None:
        for signal_number in signal_numbers:  # a second signal would interrupt the cleanup
            signal.signal(signal_number, signal.SIG_IGN)
        raise KeyboardInterrupt

    with ExitStack() as handlers, suppress(KeyboardInterrupt):
        for signal_number in signal_numbers:
            handlers.callback(
                signal.signal, signal_number, signal.signal(signal_number, raise_interrupt)
            )
        yield


def read_last_line(log_path: Path) -> str:
    """Return the last non-empty line of a log file, or an empty string."""
    return log_path.read_text(errors="replace").strip().rpartition("\n")[2]
