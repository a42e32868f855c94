"""`deploy prepare`, the startup checks of `serve` and `join`, and `deploy local`."""

import json
import os
import signal
import socket
import stat
from pathlib import Path

import pytest

from fedunlearn.runtime.deployment import bundle, proxy
from fedunlearn.runtime.deployment.local import assign_gpus
from fedunlearn.runtime.deployment.registry import Deployment
from tests.deployment.consortium import needs_nginx, run_local_deployment
from tests.deployment.flower_processes import SUPERNODE_ENVIRONMENT
from tests.deployment.network import record_proxy_requests
from tests.deployment.processes import (
    BIN_DIRECTORY,
    TIMEOUT_SECONDS,
    find_unused_port,
    start_process,
    wait_until,
)
from tests.federations import run_command, write_clients

ADDRESS_OPTION = ("--address", "127.0.0.1:9092")
NODE_TOML_OF_RELEASE_0_3_0 = """\
server = "127.0.0.1:9092"
data = "data.csv"
function = ""
label = "outcome"
id = "patient"
input = ""
categories = ["ward"]
ignore = ["name"]
encoding = "cp1252"
date_format = "%d/%m/%Y"
image_range = []
device = "cpu"
threads = 2
min_samples = 40
min_scored = 12
log_errors = false
allow = ["models.build"]
secure = true
reveal = ["snapshot"]
peers = []
epsilon = 3.0
delta = 1e-05
"""


@pytest.mark.parametrize(
    ("visible_devices", "gpu_count", "expected"),
    [(None, 0, ["", "", ""]), (None, 2, ["0", "1", "0"]), ("5, GPU-ab", 2, ["5", "GPU-ab", "5"])],
)
def test_nodes_are_assigned_to_visible_gpus(visible_devices, gpu_count, expected):
    assert assign_gpus(3, visible_devices, gpu_count) == expected


def test_prepare_writes_private_secrets_and_keeps_existing_keys(tmp_path):
    run_command("deploy", "prepare", "a", "St. Mary's $HOME", "--dir", tmp_path, *ADDRESS_OPTION)
    initial_keys = Deployment(tmp_path).read_registry().clients
    run_command("deploy", "prepare", "c", "--dir", tmp_path)
    assert Deployment(tmp_path).read_registry().clients.items() > initial_keys.items()
    secret_paths = [*tmp_path.rglob("*.key"), *tmp_path.rglob("*.secret")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in secret_paths] == [0o600] * 5


def test_files_are_compatible_with_release_0_3_0(tmp_path):
    """Other tests start what `prepare` writes, so its file names and keys must not change."""
    run_command("deploy", "prepare", "a", "--dir", tmp_path, *ADDRESS_OPTION)
    coordinator_directory, bundle_directory = tmp_path / "coordinator", tmp_path / "bundles" / "a"
    assert {path.name for path in coordinator_directory.glob("[!.]*")} == {
        "ca.crt",
        "deployment.json",
        "executor.secret",
        "server.key",
        "server.pem",
    }
    bundle_files = {path.name for path in bundle_directory.iterdir()}
    assert bundle_files == {"ca.crt", "node.key", "node.toml", "start.sh"}
    registry = json.loads((coordinator_directory / "deployment.json").read_text())
    assert registry.keys() == {"address", "link_port", "clients"}
    assert (bundle_directory / "start.sh").read_text() == (
        '#!/bin/sh\nexec fedunlearn deploy join "$(dirname "$0")" "$@"\n'
    )

    (bundle_directory / "node.toml").write_text(NODE_TOML_OF_RELEASE_0_3_0)
    (bundle_directory / "data.csv").touch()
    expected = bundle.read_settings_file(bundle_directory)
    expected["data"] = str(bundle_directory / "data.csv")
    settings = bundle.read_settings(bundle_directory, {})
    assert {key: getattr(settings, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "error_code"),
    [
        (("prepare", "../a", *ADDRESS_OPTION), "invalid-client-name"),
        (("prepare", "a", "A", *ADDRESS_OPTION), "duplicate-client-name"),
        (("prepare", "a"), "address-required"),
        (("prepare", "a", "--address", "host;x:1"), "invalid-address"),
        (("prepare", "a", *ADDRESS_OPTION, "--link-port", "9092"), "port-conflict"),
        (("serve",), "deployment-not-found"),
    ],
)
def test_invalid_input_creates_no_directory(tmp_path, arguments, error_code):
    directory = tmp_path / "deployment"
    assert error_code in run_command("deploy", *arguments, "--dir", directory, expect=2).text
    assert not directory.exists()


@pytest.mark.integration
def test_join_reports_invalid_data_and_credentials_at_startup(tmp_path):
    run_command("deploy", "prepare", "a", "--dir", tmp_path, *ADDRESS_OPTION)
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    join = "deploy", "join", tmp_path / "bundles" / "a"
    assert "data-source-required" in run_command(*join, expect=2).text
    assert "label" in run_command(*join, "--data", tmp_path / "a.csv", expect=2).text
    (tmp_path / "bundles" / "a" / "node.key").write_text("truncated")
    assert "damaged-credentials" in run_command(*join, "--data", tmp_path / "a.csv", expect=2).text


@needs_nginx
def test_serve_rejects_host_name_that_resolves_to_loopback(tmp_path, monkeypatch):
    run_command("deploy", "prepare", "a", "--dir", tmp_path, "--address", "hub.example:9092")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(2, 1, 6, "", ("127.0.1.1", 9092))])
    assert (
        "--listen 0.0.0.0:9092" in run_command("deploy", "serve", "--dir", tmp_path, expect=2).text
    )


@needs_nginx
def test_nginx_options_exist_in_release_1_18(tmp_path):
    run_command("deploy", "prepare", "a", "--dir", tmp_path, *ADDRESS_OPTION)
    arguments = proxy.configure_nginx(Deployment(tmp_path), None)
    assert {word for word in arguments if word.startswith("-")} <= {"-c", "-g", "-p", "-q"}


def list_descendant_pids(pid):
    paths = Path(f"/proc/{pid}/task").glob("*/children")
    child_pids = [int(child) for path in paths for child in path.read_text().split()]
    return child_pids + [pid for child in child_pids for pid in list_descendant_pids(child)]


def start_flower_supernode(deployment, name, data_path, directory):
    bundle_directory = deployment.bundles_directory / name
    arguments = [BIN_DIRECTORY / "flower-supernode", "--port", find_unused_port()]
    arguments += ["--superlink", deployment.read_registry().address]
    arguments += ["--root-certificates", bundle_directory / "ca.crt"]
    arguments += ["--auth-supernode-private-key", bundle_directory / "node.key"]
    arguments += ["--node-config", f"data='{data_path}'"]
    return start_process(
        arguments,
        directory / "supernode.log",
        FLWR_HOME=str(directory),
        FLWR_SUPEREXEC_TASK_POLL_INTERVAL="0.1",
        no_proxy="*",  # Flower's SuperNode would use the proxy
        **SUPERNODE_ENVIRONMENT,
    )


@pytest.mark.integration
def test_local_deployment_bypasses_proxy_accepts_flower_supernode_and_stops(
    run, tmp_path, monkeypatch
):
    data_settings = write_clients(tmp_path, names=["local"])
    deployment = Deployment(tmp_path / "deployment")
    with (
        record_proxy_requests(monkeypatch) as proxy_requests,
        run_local_deployment(tmp_path, *data_settings) as (process, engine_settings),
    ):
        run_command("deploy", "prepare", "stock", "--dir", deployment.path)
        data_path = tmp_path / "clients" / "local.npz"
        supernode = start_flower_supernode(deployment, "stock", data_path, tmp_path)
        try:
            run("train", *engine_settings, *data_settings, "train.rounds=1")
            descendant_pids = list_descendant_pids(process.pid)
        finally:
            supernode.send_signal(signal.SIGINT)
            supernode.wait(TIMEOUT_SECONDS)
    assert run.manifest["contributors"] == ["local", "stock"]
    assert not proxy_requests and os.environ["NO_PROXY"] == "intranet"
    assert len(descendant_pids) >= 4
    wait_until(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in descendant_pids))
