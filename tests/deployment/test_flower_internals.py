"""Each use of Flower's internals takes effect, on a real SuperLink with nodes in this process."""

import signal
import socket
import ssl
import time

import httpx
import pytest
from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager

from fedunlearn.federation.server.exchange import exchange_messages
from fedunlearn.messages import serialization
from fedunlearn.runtime.deployment import bundle, fleet
from fedunlearn.runtime.deployment.access_control import (
    FLEET_PATHS,
    TOKEN_HEADER,
    read_coordinator_token,
)
from fedunlearn.runtime.deployment.coordinator import run_coordinator
from fedunlearn.runtime.deployment.flower_internals import ControlClient
from fedunlearn.runtime.deployment.link_state import LinkState
from fedunlearn.runtime.deployment.registry import EXECUTOR_SECRET_FILE, Deployment
from fedunlearn.runtime.engines.superlink import open_superlink_grid
from tests.deployment.consortium import is_object_stored
from tests.deployment.processes import TIMEOUT_SECONDS, find_unused_port, wait_until

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A running SuperLink. It must stop promptly at the end, despite an idle connection."""
    deployment, port = Deployment(tmp_path_factory.mktemp("link")), find_unused_port()
    deployment.create_coordinator(f"127.0.0.1:{port}", port)
    deployment.add_clients({"east": {}, "west": {}})
    tls_context = ssl.create_default_context(
        cafile=deployment.coordinator_directory / bundle.CA_CERTIFICATE_FILE
    )
    with httpx.Client(verify=tls_context, timeout=TIMEOUT_SECONDS, trust_env=False) as idle_client:
        with run_coordinator(deployment) as processes:
            yield deployment
            idle_client.get(f"https://127.0.0.1:{port}/")
        assert all(process.returncode != -signal.SIGKILL for process in processes.values())


@pytest.fixture
def nodes(deployment):
    address = deployment.read_registry().address
    east, west = (
        fleet.FleetClient(address, *bundle.read_credentials(deployment.bundles_directory / name))
        for name in ("east", "west")
    )
    with east.send_heartbeats(), west.send_heartbeats():
        assert east.poll_message() is None and west.poll_message() is None
        yield east, west


@pytest.fixture
def grid(deployment, nodes):
    with open_superlink_grid(deployment.path, TIMEOUT_SECONDS) as grid:
        yield grid


def build_content(text):
    return RecordDict({"record": ConfigRecord({"text": text})})


def send_query(grid, node):
    """Send a query to `node`, and return it as the node downloads it."""
    grid.push_messages(
        [serialization.create_message(build_content("query"), node.node.node_id, "query")]
    )
    return node.download_message(node.poll_message())


def test_message_is_offered_until_answered_and_then_deleted(grid, nodes):
    query = send_query(grid, nodes[0])
    query_id, reply = query.metadata.message_id, Message(build_content("reply"), reply_to=query)
    assert nodes[0].poll_message().id == query_id and is_object_stored(grid, query_id)
    nodes[0].upload_reply(reply)
    assert grid.pull_messages([query_id])[0].content["record"]["text"] == "reply"
    nodes[0].upload_reply(reply)  # as after a lost response
    assert nodes[0].poll_message() is None and not grid.pull_messages([query_id])
    assert not is_object_stored(grid, query_id) and not is_object_stored(
        grid, reply.metadata.message_id
    )


def upload_partially(node, reply, monkeypatch):
    def fail_to_push(request):
        raise httpx.ReadTimeout("timed out")

    with monkeypatch.context() as patch, pytest.raises(httpx.ReadTimeout):
        patch.setattr(node.client, "PushObject", fail_to_push)
        node.upload_reply(reply)


def test_partial_upload_blocks_neither_the_grid_nor_a_later_reply(grid, nodes, monkeypatch):
    query = send_query(grid, nodes[0])
    upload_partially(nodes[0], Message(build_content("first"), reply_to=query), monkeypatch)
    assert not grid.pull_messages([query.metadata.message_id])
    nodes[0].upload_reply(Message(build_content("second"), reply_to=query))
    (reply,) = grid.pull_messages([query.metadata.message_id])
    assert reply.content["record"]["text"] == "second"


def test_offline_node_is_reported_and_its_message_deleted(deployment, nodes, grid):
    node_id = nodes[0].node.node_id
    nodes[0].client.DeactivateNode(fleet.fleet.DeactivateNodeRequest(node_id=node_id))
    query = serialization.create_message(build_content("query"), node_id, "query")
    (reply,) = exchange_messages(grid, [query], TIMEOUT_SECONDS, 1)
    assert reply.error.reason == "went offline" and not is_object_stored(
        grid, query.metadata.message_id
    )


def test_node_can_only_reply_to_its_own_messages(grid, nodes):
    east, west = nodes
    query_to_east = send_query(grid, east)
    misplaced_reply = Message(build_content("reply"), reply_to=query_to_east)
    misplaced_reply.metadata.__dict__["_src_node_id"] = west.node.node_id
    west.upload_reply(misplaced_reply)
    assert not grid.pull_messages([query_to_east.metadata.message_id])
    message_to_west = Message(build_content("query"), reply_to=query_to_east)
    message_to_west.metadata.dst_node_id = west.node.node_id
    east.upload_reply(message_to_west)
    assert west.poll_message() is None


def test_messages_of_a_finished_run_are_deleted(deployment, nodes):
    with open_superlink_grid(deployment.path, TIMEOUT_SECONDS) as grid:
        query = send_query(grid, nodes[0])
    with open_superlink_grid(deployment.path, TIMEOUT_SECONDS) as grid:
        wait_until(lambda: not is_object_stored(grid, query.metadata.message_id))


def test_cleanup_deletes_message_metadata(monkeypatch):
    state = LinkState(NoOpFederationManager(), InMemoryObjectStore())
    monkeypatch.setattr(state, "_check_message_policy", lambda messages: [True] * len(messages))
    metadata = Metadata(7, "", serialization.SERVER_NODE, 2, "", "", time.time(), 60, "query")
    message = Message(content=build_content("query"), metadata=metadata)
    message.metadata.__dict__["_message_id"] = message.object_id
    state.store_message_and_object_tree(message, get_object_tree(message), state.start_session(7))
    assert state.message_store
    state.cleanup_run(7)
    assert not state.message_store and not len(state.object_store)


def test_fleet_call_times_out(deployment, monkeypatch):
    monkeypatch.setattr(fleet, "CALL_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        address = f"127.0.0.1:{silent_server.getsockname()[1]}"
        node = fleet.FleetClient(
            address, *bundle.read_credentials(deployment.bundles_directory / "east")
        )
        started_at = time.monotonic()
        with pytest.raises(httpx.TimeoutException):
            node.poll_message()
    assert time.monotonic() - started_at < 25  # Flower's default is 30 s


def test_control_and_runtime_apis_need_the_coordinator_token(deployment, tmp_path):
    """A local user knows the port and the CA certificate, but cannot read the secret."""
    address, ca_certificate = deployment.read_registry().address, deployment.read_ca_certificate()
    (tmp_path / "secret").write_text("another secret")
    other_client = ControlClient(address, tmp_path / "secret", ca_certificate)
    for call in (other_client.start_run, lambda: other_client.set_registered_keys({})):
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            call()
    token = read_coordinator_token(deployment.coordinator_directory / EXECUTOR_SECRET_FILE)
    tls_context = ssl.create_default_context(cadata=ca_certificate.decode())
    with httpx.Client(base_url=f"https://{address}", verify=tls_context, trust_env=False) as client:
        paths = client.get("/openapi.json", headers={TOKEN_HEADER: token}).json()["paths"].keys()
        assert {"/v1/control/start-run", "/v1/runtime/pull-messages", *FLEET_PATHS} <= paths
        assert {client.post(path).status_code for path in paths - {*FLEET_PATHS}} == {403}
        headers = {"content-type": "application/protobuf"}  # but no signature of a node
        assert {client.post(path, headers=headers).status_code for path in FLEET_PATHS} == {401}
