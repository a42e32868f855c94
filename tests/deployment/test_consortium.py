"""A SuperLink behind nginx and three SuperNodes, with TLS and keys, shared by all tests.

Each of the four has a separate network namespace if the system permits it.
"""

import errno
import os
import shutil
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import httpx
import pytest
from safetensors.torch import load

from fedunlearn.federation.server.exchange import exchange_messages
from fedunlearn.federation.server.transport import Transport
from fedunlearn.messages import NameQuery, NameReply, QueryContext, serialization
from fedunlearn.runtime.deployment import credentials
from fedunlearn.runtime.engines.superlink import open_superlink_grid
from tests.deployment.consortium import MODEL_FUNCTION, Consortium, is_object_stored, needs_nginx
from tests.deployment.example_method import register_scrub
from tests.deployment.network import create_star_network, has_namespaces, needs_namespaces
from tests.deployment.processes import (
    BIN_DIRECTORY,
    TIMEOUT_SECONDS,
    find_unused_port,
    start_process,
    wait_until,
)
from tests.federations import CLIENT_NAMES, Run, record_crash_snapshots, rewrite_npz
from tests.privacy.recording import assert_models_close, assert_replies_masked, record_replies

pytestmark = [needs_nginx, pytest.mark.integration]
TRAINING = ("train.rounds=2", "model=custom", f"model._target_={MODEL_FUNCTION}")
REQUEST = ("request.clients=[east]", "method=reset", "accept=true")
INLINE = ("engine=inline", "engine.threads=1")


@pytest.fixture(scope="module")
def network():
    with create_star_network(CLIENT_NAMES) if has_namespaces() else nullcontext() as network:
        yield network


@pytest.fixture(scope="module")
def consortium(tmp_path_factory, network):
    consortium = Consortium(tmp_path_factory.mktemp("consortium"), network)
    try:
        consortium.start_coordinator()
        for name in CLIENT_NAMES:
            consortium.start_client(name)
        consortium.wait_until_online()
        yield consortium
    except BaseException:
        print(consortium.format_logs())
        raise
    finally:
        consortium.stop_processes()


@pytest.fixture(autouse=True)
def assert_processes_alive(consortium):
    """Require each test to restart what it has killed. pytest shows the logs on failure."""
    yield
    print(consortium.format_logs())
    assert all(process.poll() is None for process in consortium.processes.values())


@pytest.fixture(scope="module")
def shared_run(consortium, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("shared") / "run")
    run("train", *consortium.engine_settings, *TRAINING, "train.snapshot=true")
    return run


@pytest.fixture
def deployed_run(shared_run, tmp_path):
    return Run(shutil.copytree(shared_run.path, tmp_path / "run"))


@pytest.fixture(scope="module")
def assert_request_succeeds(shared_run, tmp_path_factory):
    """A function that asserts that a run is unchanged, and that `REQUEST` then succeeds on it.

    The reference is the same request on the same deployment, without faults. A simulation gives
    other weights, because real clients weight their rows by a secret.
    """
    reference = Run(shutil.copytree(shared_run.path, tmp_path_factory.mktemp("reference") / "run"))
    reference("forget", *REQUEST, "train.snapshot=false")
    assert reference.model != shared_run.model

    def assert_request_succeeds(run):
        assert run.state == (shared_run.model, [])
        run("forget", *REQUEST, "train.snapshot=false")
        assert run.model == reference.model and len(run.ledger) == 1

    return assert_request_succeeds


@contextmanager
def start_blocked_request(consortium, run):
    """Yield a `forget` subprocess, while `north` is blocked in relearning."""
    log_path = run.path.parent / "forget.log"
    arguments = [BIN_DIRECTORY / "fedunlearn", "forget", f"dir={run.path}", *REQUEST]
    with consortium.inject_faults("block in relearning"):
        process = start_process(arguments, log_path)
        try:
            wait_until(lambda: consortium.is_blocked() or process.poll() is not None)
            assert process.poll() is None, log_path.read_text()
            yield process
        finally:
            process.kill()
            process.wait()


def kill_during_relearning(consortium, run, process_name):
    """Kill a process of the consortium during a request, and return the request's output."""
    finished = threading.Event()

    def kill_when_blocked():
        wait_until(lambda: consortium.is_blocked() or finished.is_set())
        consortium.kill_process(process_name)

    with consortium.inject_faults("block in relearning"), ThreadPoolExecutor(1) as executor:
        future = executor.submit(kill_when_blocked)
        try:
            output = run("forget", *REQUEST, expect=1).text
        finally:
            finished.set()
        future.result()
    return output


def open_grid(consortium):
    return open_superlink_grid(consortium.deployment.path, TIMEOUT_SECONDS)


def create_name_queries(grid, query_contexts):
    return Transport(grid, grid.get_online_nodes(), 0).build_messages(NameQuery(), query_contexts)


def create_name_query(grid, **fields):
    """Return a message to `north` that needs no computation."""
    return create_name_queries(grid, {"north": QueryContext(seed=0, **fields)})[0]


def send_message(grid, message):
    (reply,) = exchange_messages(grid, [message], TIMEOUT_SECONDS, 1)
    return reply


def decode_name(reply):
    return serialization.decode_record(reply.content, "reply", NameReply).name


def test_training_matches_simulation(consortium, shared_run, run):
    run("train", *INLINE, "privacy.secure=true", *consortium.data_settings, *TRAINING)
    assert shared_run.model == run.model


def test_withdrawal_is_reproducible_and_leaves_no_copy(
    consortium, deployed_run, assert_request_succeeds
):
    snapshot_files = [path.read_bytes() for path in deployed_run.path.glob("derived/curvature-*/*")]
    assert snapshot_files
    fingerprints = [
        load(content)["0.weight"].numpy().tobytes()[:256]
        for content in (deployed_run.model, *snapshot_files)
    ]
    initial_count = consortium.count_received_messages("north")
    assert_request_succeeds(deployed_run)
    # The metadata query, then a query and an unmasking for: counts, curvature, a round, the checks.
    assert consortium.count_received_messages("north") - initial_count == 1 + 2 * 4
    deployed_run("audit")
    for path in [*deployed_run.path.rglob("*"), *consortium.directory.rglob("*")]:
        if path.is_file():
            assert not any(fingerprint in path.read_bytes() for fingerprint in fingerprints), path


def test_coordinator_receives_no_plaintext_reply(consortium, run, monkeypatch):
    """A plaintext simulation with the same seed gives the values that the clients must hide."""
    simulated_run = Run(run.path.with_name("simulated"))
    with record_replies(monkeypatch) as plaintext_replies:
        simulated_run("train", *INLINE, *consortium.data_settings, *TRAINING)
        plaintext_model = simulated_run.model
        simulated_run("forget", *REQUEST)
    with record_replies(monkeypatch) as received_replies:
        run("train", *consortium.engine_settings, *TRAINING)
        assert_models_close(run.model, plaintext_model)
        run("forget", *REQUEST)
        run("audit")
    assert_replies_masked(received_replies, plaintext_replies)
    assert run.ledger[0]["disclosure"]["unmasked"] == {
        name: ["ClientSummary"] for name in CLIENT_NAMES
    }
    output = run("forget", "request.classes=[1]", "privacy.secure=false", expect=2).text
    assert "secure aggregation" in output and "north, west" in output


def test_differentially_private_training(consortium, run):
    run("train", *consortium.engine_settings, *TRAINING, "privacy.epsilon=3")
    assert run.manifest["epsilon"].keys() == set(CLIENT_NAMES)
    assert all(1 < spent_epsilon < 3 for spent_epsilon in run.manifest["epsilon"].values())
    assert all(record["masked"] for record in run.manifest["rounds"])


def test_withdrawn_client_gets_no_message_after_external_method(
    consortium, deployed_run, monkeypatch
):
    """The method sends tensors. Later, another client reorders its file and deletes rows."""
    trained_model = deployed_run.model
    with register_scrub(monkeypatch):
        deployed_run("forget", "request.clients=[east]", "method=scrub", "accept=true")
    assert deployed_run.ledger[0]["details"]["iterations"] == 3
    assert deployed_run.model != trained_model
    initial_count = consortium.count_received_messages("east")
    data_path = consortium.get_data_path("west")
    original_data = data_path.read_bytes()
    try:
        rewrite_npz(data_path, lambda arrays: {key: arrays[key][::-1][50:] for key in arrays})
        deployed_run("train", "train.rounds=3")
        assert (
            "r300" in deployed_run("forget", deployed_run.write_samples("west,r300"), expect=2).text
        )
        deployed_run(
            "forget", deployed_run.write_samples("west,r299")
        )  # deleted, but in the record
        assert deployed_run.ledger[-1]["details"]["retrained"]
    finally:
        data_path.write_bytes(original_data)
    final_state = deployed_run.state
    deployed_run("forget", *REQUEST)
    assert deployed_run.state == final_state
    assert "east" in consortium.get_online_names()
    assert consortium.count_received_messages("east") == initial_count


def test_worker_crash_during_curvature(consortium, deployed_run, assert_request_succeeds):
    with consortium.inject_faults("crash in curvature"):
        assert "north crashed" in deployed_run("forget", *REQUEST, expect=1).text
    assert_request_succeeds(deployed_run)


def test_client_killed_during_relearning(consortium, deployed_run, assert_request_succeeds):
    assert "north went offline" in kill_during_relearning(consortium, deployed_run, "north")
    output = deployed_run("forget", *REQUEST, "engine.wait=0", "train.quorum=1", expect=1).text
    assert "north" in output and "train.quorum" in output
    consortium.start_client("north")
    assert_request_succeeds(deployed_run)


@needs_namespaces
def test_client_killed_during_upload_and_withdrawn_client_reconnects(consortium, deployed_run):
    """The two cases share a test, because detecting an offline client takes 20 s."""
    initial_count = consortium.count_received_messages("east")
    with consortium.network.disconnect_host("east"):
        with consortium.inject_faults("block in push-object"), open_grid(consortium) as grid:
            message = create_name_query(grid)
            grid.push_messages([message])
            wait_until(consortium.is_blocked)
            consortium.kill_process("north")
            reply = send_message(grid, message)
            assert not is_object_stored(grid, message.metadata.message_id)
        consortium.start_client("north")
        assert reply.error.reason == serialization.OFFLINE_REASON
        consortium.wait_until_online(["north", "west"])
        deployed_run("forget", *REQUEST, "engine.wait=0", "train.snapshot=false")
    consortium.wait_until_online()
    deployed_run("train", "train.rounds=3", "train.snapshot=false")
    assert deployed_run.ledger[0]["absent"] == ["east"]
    assert consortium.count_received_messages("east") == initial_count


def test_reply_larger_than_nginx_body_limit(consortium):
    """A `NameReply` echoes the client's name, as a metadata reply echoes a request's ids."""
    name = "north" * 14_000_000
    with open_grid(consortium) as grid:
        reply = send_message(grid, create_name_query(grid, client=name))
    assert len(decode_name(reply)) == len(name)


def test_coordinator_killed_and_restarted(consortium, deployed_run, assert_request_succeeds):
    output = kill_during_relearning(consortium, deployed_run, "coordinator")
    assert "superlink-connection-lost" in output and "Traceback" not in output
    wait_until(lambda: not (consortium.deployment.coordinator_directory / "nginx.pid").exists())
    assert "superlink-unreachable" in deployed_run("forget", *REQUEST, expect=1).text
    consortium.start_coordinator()
    consortium.wait_until_online()
    assert_request_succeeds(deployed_run)


def test_killed_nginx_leaves_no_worker_on_its_port(consortium):
    pid_path = consortium.deployment.coordinator_directory / "nginx.pid"
    os.kill(int(pid_path.read_text()), signal.SIGKILL)
    assert consortium.processes.pop("coordinator").wait(TIMEOUT_SECONDS) == 1
    consortium.start_coordinator()
    consortium.wait_until_online()


def test_run_is_locked_until_command_is_killed(consortium, deployed_run, assert_request_succeeds):
    with start_blocked_request(consortium, deployed_run):
        assert "run-locked" in deployed_run("forget", *REQUEST, expect=1).text
    assert_request_succeeds(deployed_run)


def test_commit_is_atomic_at_each_write(
    deployed_run, assert_request_succeeds, tmp_path, monkeypatch
):
    initial_state = deployed_run.state
    with record_crash_snapshots(deployed_run, tmp_path, monkeypatch) as interrupted_runs:
        deployed_run("forget", *REQUEST)
    runs_by_ledger_length = {}
    for run in interrupted_runs:
        assert run.recovered_state in (initial_state, deployed_run.state)
        runs_by_ledger_length[len(run.ledger)] = run
    assert_request_succeeds(runs_by_ledger_length[0])
    runs_by_ledger_length[1]("forget", *REQUEST)
    assert runs_by_ledger_length[1].state == deployed_run.state


@pytest.mark.parametrize("route", ["pull-object", "push-messages", "push-object"])
def test_client_survives_command_that_ends_during_call(consortium, route):
    with consortium.inject_faults(f"block in {route}"), open_grid(consortium) as grid:
        (abandoned_id,) = grid.push_messages([create_name_query(grid)])
        wait_until(consortium.is_blocked)
    with open_grid(consortium) as grid:
        wait_until(lambda: not is_object_stored(grid, abandoned_id))
        assert send_message(grid, create_name_query(grid)).has_content()


def test_replies_are_fetched_one_at_a_time_and_in_order(consortium):
    with open_grid(consortium) as grid:
        query_contexts = {name: QueryContext(seed=0, client=name) for name in CLIENT_NAMES}
        message_ids = grid.push_messages(create_name_queries(grid, query_contexts))
        for index, name in enumerate(CLIENT_NAMES):
            (reply,) = wait_until(partial(grid.pull_messages, message_ids[index:]))
            assert decode_name(reply) == name
            assert not is_object_stored(grid, message_ids[index])
            assert not is_object_stored(grid, reply.metadata.message_id)


def test_unknown_message_type_gets_error_reply(consortium):
    with open_grid(consortium) as grid:
        message = create_name_query(grid)
        message.metadata.message_type = "query.of_a_later_release"
        assert "another release" in send_message(grid, message).error.reason
        assert send_message(grid, create_name_query(grid)).has_content()


def test_client_aborts_work_of_interrupted_command(consortium, deployed_run):
    with start_blocked_request(consortium, deployed_run) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 130
        with open_grid(consortium) as grid:
            assert send_message(grid, create_name_query(grid)).has_content()


def test_lost_responses_are_retried_without_recomputing(
    consortium, deployed_run, assert_request_succeeds
):
    """Under secure aggregation, a client would refuse to compute a sum twice."""
    routes = "pull-messages", "pull-object", "push-messages", "push-object"
    with consortium.inject_faults(*(f"drop {route}" for route in routes)):
        assert_request_succeeds(deployed_run)
        assert not list(consortium.fault_directory.glob("drop *"))


def test_clock_offset_is_reported_and_tolerated(consortium, shared_run):
    assert "west" in shared_run.manifest["contributors"]
    assert "clock is ahead" in (consortium.directory / "west.log").read_text()
    assert "clock is" not in (consortium.directory / "east.log").read_text()


def test_full_disk_leaves_run_unchanged(deployed_run, assert_request_succeeds, monkeypatch):
    def raise_no_space(file_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_no_space)
        assert "No space left" in deployed_run("forget", *REQUEST, expect=1).text
    assert_request_succeeds(deployed_run)


def test_nginx_blocks_control_and_runtime_apis(consortium):
    ca_path = consortium.deployment.bundles_directory / "east" / "ca.crt"
    tls_context = ssl.create_default_context(cafile=ca_path)
    routes = ["control/start-run", "control/register-node", "runtime/acquire-task"]
    routes += ["fleet/register-node", "fleet/..%2fcontrol/start-run"]
    with httpx.Client(
        base_url=f"https://{consortium.address}/v1/",
        verify=tls_context,
        timeout=TIMEOUT_SECONDS,
        trust_env=False,
    ) as client:
        assert {client.post(route).status_code for route in routes} == {403}
        assert client.post("fleet/pull-messages").headers["content-type"] == "application/json"


def test_unregistered_key_is_rejected(consortium, tmp_path):
    (tmp_path / "key").write_bytes(credentials.generate_node_key()[0])
    ca_path = consortium.deployment.bundles_directory / "east" / "ca.crt"
    arguments = [BIN_DIRECTORY / "flower-supernode", "--superlink", consortium.address]
    arguments += ["--port", find_unused_port(), "--isolation", "process"]
    arguments += ["--root-certificates", ca_path, "--auth-supernode-private-key", tmp_path / "key"]
    process = start_process(arguments, tmp_path / "log", FLWR_HOME=str(tmp_path))
    try:
        assert process.wait(TIMEOUT_SECONDS) != 0
    finally:
        process.kill()
    assert "Failed to initialize the connection" in (tmp_path / "log").read_text()


def test_client_rejects_function_that_is_not_allowed(consortium, run):
    settings = "model=custom", "model._target_=tests.models.build_mlp", "train.quorum=1"
    output = run("train", *consortium.engine_settings, *settings, expect=2).text
    assert "function-not-allowed" in output


def test_revoked_client_is_forgotten_from_its_snapshot(consortium, deployed_run):
    """This test is last, because the key stays revoked."""
    consortium.run_deploy("revoke", "east")
    consortium.wait_until_online(["north", "west"])
    deployed_run("forget", *REQUEST)
    assert deployed_run.ledger[0]["absent"] == ["east"]
