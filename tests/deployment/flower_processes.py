"""Environment variables that shorten the startup of Flower's own processes.

Flower's SuperNode starts `flwr-clientapp` for each message, and its imports take 5 s. With
`SUPERNODE_ENVIRONMENT`, a fork server imports `PRELOADED_MODULES` once. Each message still gets
a new process, which imports fedunlearn and the app itself.
"""

import gc
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.deployment.processes import BIN_DIRECTORY, PROJECT_ROOT

HOST_DIRECTORY = Path(__file__).with_name("flower_host")
FLOWER_ENVIRONMENT = {
    "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": f"{PROJECT_ROOT}{os.pathsep}{HOST_DIRECTORY}",
}
SUPERNODE_ENVIRONMENT = FLOWER_ENVIRONMENT | {
    "PATH": f"{HOST_DIRECTORY}{os.pathsep}{FLOWER_ENVIRONMENT['PATH']}"
}
PRELOADED_MODULES = ["flwr.supernode.cli", "pandas", "sklearn.datasets", "torch._dynamo"]


def run_superexec():
    """Run `flower-superexec`, with its executor's `Popen` replaced by the fork server."""
    from flwr.supercore.cli import flower_superexec
    from flwr.supercore.superexec.executor import subprocess_executor

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)

    def fork_client_app(arguments):
        assert arguments[0] == "flwr-clientapp"
        context.Process(target=run_client_app, args=(arguments,)).start()

    subprocess_executor.subprocess = SimpleNamespace(Popen=fork_client_app)
    flower_superexec()


def run_client_app(arguments):
    """Run the entry point of `flwr-clientapp` with the command line `arguments`."""
    gc.freeze()  # a collection would copy the pages that are shared with the fork server
    from flwr.supernode.cli import flwr_clientapp

    sys.argv = arguments
    flwr_clientapp()
