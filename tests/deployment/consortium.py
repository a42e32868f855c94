"""Real deployments, started with the commands that operators use."""

import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from flwr.proto.message_pb2 import PullObjectRequest

from fedunlearn.runtime.deployment.coordinator import create_control_client
from fedunlearn.runtime.deployment.registry import Deployment
from tests.deployment.example_method import CLIENT_FUNCTION, EXAMPLES_DIRECTORY
from tests.deployment.network import HUB_ADDRESS
from tests.deployment.processes import (
    BIN_DIRECTORY,
    PROJECT_ROOT,
    TIMEOUT_SECONDS,
    find_unused_port,
    start_process,
    wait_for_log_text,
    wait_until,
)
from tests.federations import CLIENT_NAMES, run_command, write_clients

MODEL_FUNCTION = "tests.deployment.faulty_model.build_model"
needs_nginx = pytest.mark.skipif(
    not (shutil.which("nginx") or Path("/usr/sbin/nginx").exists()), reason="needs nginx"
)


def get_engine_settings(deployment_path):
    """Return the settings that run a command on a deployment."""
    timeouts = f"engine.timeout={TIMEOUT_SECONDS}", f"engine.wait={TIMEOUT_SECONDS}"
    return ["engine=superlink", f"engine.deployment={deployment_path}", *timeouts]


def is_object_stored(grid, object_id):
    """Return whether the SuperLink still stores a message or another object."""
    request = PullObjectRequest(node=grid.node, run_id=grid.run.run_id, object_id=object_id)
    return grid._client.PullObject(request).object_found


@contextmanager
def run_local_deployment(directory, *settings):
    """Yield the process of `deploy local` and its engine settings. SIGINT must end it cleanly."""
    log_path, deployment_path = directory / "local.log", directory / "deployment"
    arguments = [BIN_DIRECTORY / "fedunlearn", "deploy", "local", "--dir", deployment_path]
    process = start_process([*arguments, *settings], log_path)
    try:
        wait_for_log_text(process, log_path, "Ready")
        yield process, get_engine_settings(deployment_path)
    finally:
        process.send_signal(signal.SIGINT)
        exit_code = process.wait(TIMEOUT_SECONDS)
    assert exit_code == 0, log_path.read_text()


class Consortium:
    """A coordinator and three clients: on separate hosts of `network`, or else on loopback.

    Faults are injected into the client `north`, and the clock of `west` is two hours ahead.
    """

    def __init__(self, directory, network=None):
        self.directory, self.network, self.processes = directory, network, {}
        self.deployment = Deployment(directory / "deployment")
        self.data_settings = write_clients(directory)
        self.engine_settings = get_engine_settings(self.deployment.path)
        self.address = f"{HUB_ADDRESS if network else '127.0.0.1'}:{find_unused_port()}"
        self.fault_directory = directory / "faults"
        self.fault_directory.mkdir()
        options = ["--address", self.address, "--link-port", find_unused_port()]
        options += ["--allow", MODEL_FUNCTION, "--allow", CLIENT_FUNCTION]
        self.run_deploy("prepare", *CLIENT_NAMES, *options)
        for name in CLIENT_NAMES:  # the operators permit train.snapshot
            path = self.deployment.bundles_directory / name / "node.toml"
            path.write_text(path.read_text().replace("reveal = []", 'reveal = ["snapshot"]'))

    def run_deploy(self, action, *arguments):
        return run_command("deploy", action, "--dir", self.deployment.path, *arguments)

    def start_coordinator(self):
        log_path = self.directory / "coordinator.log"
        arguments = [BIN_DIRECTORY / "fedunlearn", "deploy", "serve", "--dir", self.deployment.path]
        self.processes["coordinator"] = process = start_process(arguments, log_path)
        wait_for_log_text(process, log_path, "Ready")

    def start_client(self, name):
        script = self.deployment.bundles_directory / name / "start.sh"
        prefix = self.network.get_command_prefix(name) if self.network else []
        faults = {
            "north": {"FAULT_DIRECTORY": str(self.fault_directory)},
            "west": {"CLOCK_OFFSET_SECONDS": "7200"},
        }
        import_paths = PROJECT_ROOT, EXAMPLES_DIRECTORY, Path(__file__).with_name("faulty_host")
        self.processes[name] = start_process(
            [*prefix, script, "--data", self.get_data_path(name)],
            self.directory / f"{name}.log",
            TMPDIR=str(self.directory),
            PYTHONPATH=os.pathsep.join(map(str, import_paths)),
            **faults.get(name, {}),
        )

    def get_data_path(self, name):
        return self.directory / "clients" / f"{name}.npz"

    def get_online_names(self):
        online_keys = create_control_client(self.deployment).get_online_keys()
        clients = self.deployment.read_registry().clients
        return {name for name, key in clients.items() if key in online_keys}

    def wait_until_online(self, names=CLIENT_NAMES):
        """Wait until exactly these clients are online."""
        wait_until(lambda: self.get_online_names() == set(names))

    def count_received_messages(self, name):
        log_path = self.deployment.bundles_directory / name / "node.log"
        return log_path.read_text().count("Receiving:")

    @contextmanager
    def inject_faults(self, *faults):
        """Make `north` show these faults during the block, such as `block in relearning`."""
        (self.fault_directory / "blocked").unlink(missing_ok=True)
        for fault in faults:
            (self.fault_directory / fault).touch()
        try:
            yield
        finally:
            for fault in faults:
                (self.fault_directory / fault).unlink(missing_ok=True)

    def is_blocked(self):
        """Return whether `north` has reached a `block in ...` fault."""
        return (self.fault_directory / "blocked").exists()

    def kill_process(self, name):
        self.processes[name].kill()
        self.processes.pop(name).wait()

    def format_logs(self):
        """Return the tail of each log, and each process's exit code."""
        paths = [*self.directory.glob("*.log"), *self.deployment.path.rglob("*.log")]
        tails = [f"--- {path}\n{path.read_text(errors='replace')[-1500:]}" for path in paths]
        exit_codes = {name: process.poll() for name, process in self.processes.items()}
        return "\n".join([*tails, f"Exit codes: {exit_codes}"])

    def stop_processes(self):
        for process in self.processes.values():
            process.terminate()
        exit_codes = {process.wait(TIMEOUT_SECONDS) for process in self.processes.values()}
        assert exit_codes <= {0}, self.format_logs()
