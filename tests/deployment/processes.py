"""Start subprocesses for tests, and wait for them."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PROJECT_ROOT, BIN_DIRECTORY = Path(__file__).parents[2], Path(sys.executable).parent
TIMEOUT_SECONDS = 300  # reached only by a failing test, even on a loaded machine

_candidate_ports = iter(random.SystemRandom().sample(range(20_000, 30_000), 1000))


def wait_until(condition):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} s."
        time.sleep(0.1)
    return result


def wait_for_log_text(process, log_path, text):
    """Wait until `text` is in the log, and assert that `process` is still running."""
    wait_until(lambda: text in log_path.read_text() or process.poll() is not None)
    assert process.poll() is None, log_path.read_text()


def find_unused_port():
    """Return a port below the ephemeral range, so that it stays free while its server is down."""
    for port in _candidate_ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("No port is free.")


def start_process(arguments, log_path, **environment):
    """Start a process that imports this checkout, with its output in `log_path`."""
    defaults = {
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(PROJECT_ROOT),
        "OMP_NUM_THREADS": "1",
    }
    with log_path.open("w") as output:
        return subprocess.Popen(
            list(map(str, arguments)),
            stdout=output,
            stderr=output,
            # A shell's background job ignores SIGINT, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            env=os.environ | defaults | environment,
        )
