"""The project's Flower apps under `flwr run`, on SuperLinks on loopback."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import torch

from fedunlearn.core.config.schema import DataConfig, PartitionConfig
from fedunlearn.data.simulated import load_built_in
from fedunlearn.numerics.models.architectures import mlp
from tests.deployment.flower_processes import FLOWER_ENVIRONMENT, SUPERNODE_ENVIRONMENT
from tests.deployment.processes import (
    BIN_DIRECTORY,
    PROJECT_ROOT,
    TIMEOUT_SECONDS,
    find_unused_port,
    wait_until,
)
from tests.federations import Run

pytestmark = pytest.mark.integration


def is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_superlink(home, *options, node_count=0):
    """Start Flower's own SuperLink and SuperNodes, and yield a function that calls `flwr run`."""
    port = find_unused_port()
    # Without this file in HOME, Ray queries cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "config.toml").write_text(
        f'[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    environment = os.environ | {
        "HOME": str(home),
        "FLWR_HOME": str(home),
        "OMP_NUM_THREADS": "1",
        "RAY_worker_niceness": "0",  # otherwise other processes starve the actor
        **FLOWER_ENVIRONMENT,
    }

    def start_server(program, server_port, *arguments, **variables):
        command = [BIN_DIRECTORY / program, "--insecure", *arguments]
        command += ["--host", "127.0.0.1", "--port", str(server_port)]
        process = subprocess.Popen(
            command, env=environment | variables, cwd=home, start_new_session=True
        )
        cleanup.callback(process.wait, TIMEOUT_SECONDS)
        cleanup.callback(os.killpg, process.pid, signal.SIGTERM)
        wait_until(lambda: is_listening(server_port))

    def run_app(app_directory, run_config, *arguments):
        command = [BIN_DIRECTORY / "flwr", "run", app_directory, "test", "--stream", *arguments]
        command += ["--run-config", run_config]
        subprocess.run(command, env=environment, timeout=2 * TIMEOUT_SECONDS, check=True)

    with ExitStack() as cleanup:
        start_server("flower-superlink", port, *options)
        for index in range(node_count):
            node_config = f"partition-id={index} num-partitions={node_count}"
            arguments = "--superlink", f"127.0.0.1:{port}", "--node-config", node_config
            start_server(
                "flower-supernode", find_unused_port(), *arguments, **SUPERNODE_ENVIRONMENT
            )
        yield run_app


@pytest.fixture(scope="module")
def run_flower_app(tmp_path_factory):
    """A function that calls `flwr run`. Its simulation has one Ray actor, which starts faster."""

    def run_simulation(app_directory, node_count, run_config):
        cpus = "client-resources-num-cpus=1 init-args-num-cpus=1"
        federation_config = f"num-supernodes={node_count} {cpus}"
        run_app(app_directory, run_config, "--federation-config", federation_config)

    with start_superlink(tmp_path_factory.mktemp("home"), "--simulation") as run_app:
        yield run_simulation


def test_flwr_run_and_inline_give_identical_weights(run_flower_app, tmp_path):
    flower_run, inline_run = Run(tmp_path / "flower"), Run(tmp_path / "inline")
    settings = "partition.clients=3 train.rounds=3 method=reset accept=true audit.relapse_rounds=0"
    inline_run("run", "engine=inline", "engine.threads=1", *settings.split())
    run_flower_app(PROJECT_ROOT, 3, f"command='run dir={flower_run.path} {settings}'")
    assert flower_run.model == inline_run.model
    assert flower_run.ledger[0]["checks"] == inline_run.ledger[0]["checks"]


def test_example_app_forgets_client_on_stock_supernodes(run, tmp_path_factory):
    """Each message starts a new client process, so this has the fewest nodes and rounds."""
    settings = f"run-dir='{run.path}' nodes=2 num-server-rounds=1 local-epochs=4 forget='1'"
    with start_superlink(tmp_path_factory.mktemp("home"), node_count=2) as run_app:
        run_app(PROJECT_ROOT / "examples/flower_app", settings)
    (entry,) = run.ledger
    assert (entry["request"]["clients"], entry["removal"]) == (["1"], "exact")
    assert entry["tally_after"]["right"] > 0.8 * entry["tally_after"]["held_out"] > 0
    assert entry["cost"]["samples"] >= 4 * 719 and run.manifest["cost"]["samples"] == 4 * 1437


def test_paper_strategies_forget_a_class(run_flower_app, tmp_path):
    output_path = tmp_path / "unlearned.pt"
    run_flower_app(PROJECT_ROOT, 2, f"command='paper' clients=2 rounds=5 output='{output_path}'")
    test_set, model = load_built_in(DataConfig(), PartitionConfig(), 0).test, mlp([64], 10)
    model.load_state_dict(torch.load(output_path))
    is_correct = model(torch.from_numpy(test_set.x)).argmax(1).numpy() == test_set.y
    assert is_correct[test_set.y == 7].mean() < 0.1 and is_correct[test_set.y != 7].mean() > 0.85
