"""A Ray cluster of two nodes in network namespaces. The remote node cannot read the runs."""

import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest

from fedunlearn.core.process_settings import override_environment
from tests.deployment.network import HUB_ADDRESS, create_star_network, needs_namespaces
from tests.deployment.processes import (
    BIN_DIRECTORY,
    PROJECT_ROOT,
    TIMEOUT_SECONDS,
    find_unused_port,
    start_process,
    wait_for_log_text,
    wait_until,
)
from tests.engines import faulty_model
from tests.federations import Run, write_clients

pytestmark = pytest.mark.integration
CLUSTER_ADDRESS = f"{HUB_ADDRESS}:6379"
SETTINGS = *faulty_model.MODEL_SETTINGS, "train.rounds=2", "privacy.secure=true"
REQUEST = "request.classes=[1]", "method=reset", "accept=true"
# In a separate PID namespace, killing the one process that we started kills the whole node.
PID_NAMESPACE_PREFIX = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
WAIT_FOR_ALL_WORKERS_SCRIPT = f"""
import sys
from fedunlearn.commands.cli.main import main
from fedunlearn.runtime.engines import ray_pool

assert ray_pool.STRAGGLER_TIMEOUT_SECONDS
ray_pool.STRAGGLER_TIMEOUT_SECONDS = {TIMEOUT_SECONDS}  # so that a slow node takes part too
sys.exit(main(sys.argv[1:]))
"""
ALREADY_CONNECTED_SCRIPT = f"""
import sys, ray
from fedunlearn.commands.cli.main import main

ray.init("{CLUSTER_ADDRESS}")
assert main([*sys.argv[1:], "engine.address={HUB_ADDRESS}:1"]) == 2
assert main([*sys.argv[1:], "engine.address=null"]) == 0 and ray.is_initialized()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory, processes = tmp_path_factory.mktemp("cluster"), {}
    (directory / "runs").mkdir()
    # Without this file in HOME, Ray queries cloud metadata addresses.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    with ExitStack() as stack:
        network = stack.enter_context(create_star_network(["remote"]))
        temp_directory = stack.enter_context(TemporaryDirectory(prefix="ray", dir="/tmp"))
        stack.enter_context(override_environment({"RAY_worker_niceness": "0"}))
        ray_start = [BIN_DIRECTORY / "ray", "start", "--block", "--num-cpus=1", "--num-gpus=1"]
        ray_start += ["--object-store-memory=100000000", "--disable-usage-stats"]
        head_command = [*PID_NAMESPACE_PREFIX, *ray_start, "--head", "--port=6379"]
        head_command += [f"--node-ip-address={HUB_ADDRESS}", f"--temp-dir={temp_directory}"]
        head_command += ["--include-dashboard=false"]
        hide_runs = "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', directory / "runs"
        remote_command = [*network.get_command_prefix("remote"), *PID_NAMESPACE_PREFIX, *hide_runs]
        remote_command += [*ray_start, f"--address={CLUSTER_ADDRESS}"]
        remote_command += [f"--node-ip-address={network.addresses['remote']}"]
        remote_environment = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # otherwise `ray start` joins no cluster
            "NODE_ADDRESS": network.addresses["remote"],
            "PYTHONPATH": f"{PROJECT_ROOT}{os.pathsep}{Path(__file__).with_name('fixed_address')}",
        }
        common_environment = {
            "HOME": str(directory),
            "TMPDIR": temp_directory,
            "PYTHONUNBUFFERED": "1",
            faulty_model.DIRECTORY_VARIABLE: str(directory),
        }
        for name, arguments, environment in (
            ("head", head_command, common_environment),
            ("remote", remote_command, common_environment | remote_environment),
        ):
            log_path = directory / f"{name}.log"
            process = start_process(arguments, log_path, NODE_NAME=name, **environment)
            processes[name] = process
            stack.callback(process.wait)
            stack.callback(process.kill)
            wait_for_log_text(process, log_path, "runtime started")
        settings = *write_clients(directory, numbered=True), *SETTINGS
        yield SimpleNamespace(directory=directory, processes=processes, settings=settings)


@pytest.fixture(scope="module")
def expected_models(cluster):
    run = Run(cluster.directory / "inline")
    run("train", "engine=inline", "engine.threads=1", *cluster.settings)
    trained_model = run.model
    run("forget", *REQUEST)
    return SimpleNamespace(trained=trained_model, unlearned=run.model)


@contextmanager
def run_script_on_head(cluster, script, *arguments):
    """Run `script` in a new process, since gRPC's threads stay in their initial namespace."""
    log_path = cluster.directory / "command.log"
    process = start_process([sys.executable, "-c", script, *arguments], log_path)
    try:
        yield process
        assert process.wait(TIMEOUT_SECONDS) == 0, log_path.read_text()
    finally:
        process.kill()


@needs_namespaces
def test_node_failure_loses_no_result(cluster, expected_models):
    """The node dies during a masked sum, which a client may compute only once."""
    run, hang_flag = Run(cluster.directory / "runs" / "run"), cluster.directory / "hang on remote"
    settings = f"dir={run.path}", f"engine.address={CLUSTER_ADDRESS}", *cluster.settings
    hang_flag.touch()
    with run_script_on_head(cluster, WAIT_FOR_ALL_WORKERS_SCRIPT, "train", *settings) as process:
        wait_until(lambda: not hang_flag.exists() or process.poll() is not None)
        cluster.processes["remote"].kill()
    assert run.model == expected_models.trained
    assert not any(record["left_out"] for record in run.manifest["rounds"])
    for name in cluster.processes:
        assert (cluster.directory / f"gpus of {name}").read_text() == "0"
    # This needs the client state that the workers sent back.
    run("forget", "engine=inline", "engine.threads=1", *REQUEST)
    assert run.model == expected_models.unlearned
    assert not run.ledger[0]["details"].get("retrained")


@needs_namespaces
def test_existing_ray_connection_is_reused_and_kept(cluster, expected_models):
    run = Run(cluster.directory / "runs" / "connected")
    settings = *cluster.settings, "engine=ray", "engine.workers=1", "engine.threads=1"
    with run_script_on_head(
        cluster, ALREADY_CONNECTED_SCRIPT, "train", f"dir={run.path}", *settings
    ):
        pass
    assert run.model == expected_models.trained
    assert "ray-address-conflict" in (cluster.directory / "command.log").read_text()


def test_unreachable_or_invalid_address_is_rejected(run, data):
    for address in (f"127.0.0.1:{find_unused_port()}", "ray://head"):
        output = run("train", *data, f"engine.address='{address}'", expect=2).text
        assert "ray start --head" in output
