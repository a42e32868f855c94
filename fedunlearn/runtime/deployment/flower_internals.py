"""What the coordinator's commands need of Flower beyond its public API.

The SuperLink runs with `--isolation process`. In that mode it starts no app, and leaves it to an
executor to fetch tasks. The command itself is that executor.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from flwr.app import Error, Message
from flwr.app.message import make_message
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto, message_from_proto, run_from_proto
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.recorddict_pb2 import StringList
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.error import FlowerError
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_protobuf_utils as protobuf_calls
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectUnavailableError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from fedunlearn.core.errors import FAILED
from fedunlearn.core.process_settings import get_no_proxy_environment, override_environment
from fedunlearn.runtime.deployment.access_control import TokenInterceptor, read_coordinator_token

SUPERLINK_ERRORS = (httpx.HTTPError, FlowerError)  # raised by the Control and Runtime clients
# The run's Flower app bundle. Only SuperNodes that `deploy` did not start execute it.
APP_BUNDLE_FILES: dict[str, Any] = {
    "pyproject.toml": b"""[project]
name = "fedunlearn-node"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedunlearn"
[tool.flwr.app.components]
serverapp = "fedunlearn_node:app"
clientapp = "fedunlearn_node:app"
""",
    "fedunlearn_node.py": b"import fedunlearn\napp = fedunlearn.client_app(fedunlearn.node_rows)\n",
}


class Backoff:
    """A polling delay that grows with time: low latency when busy, and low load when idle."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Restart from the minimum delay."""
        self.started_at = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """The time since the last reset."""
        return time.monotonic() - self.started_at

    def sleep(self, max_seconds: float) -> None:
        """Sleep for 40 ms plus a tenth of the elapsed time, but at most `max_seconds`."""
        time.sleep(min(max_seconds, 0.04 + self.elapsed_seconds / 10))


class ControlClient:
    """A client for the SuperLink's Control API."""

    def __init__(self, address: str, secret_path: Path, ca_certificate: bytes) -> None:
        interceptor = TokenInterceptor(read_coordinator_token(secret_path))
        with override_environment(get_no_proxy_environment()):
            self.client = ControlHttpClient.from_server_address(
                address, False, ca_certificate, [interceptor]
            )

    def set_registered_keys(self, keys: Mapping[str, str]) -> None:
        """Register these public keys, and unregister all others."""
        nodes = self.client.ListNodes(control.ListNodesRequest()).nodes_info
        node_ids = {
            node.public_key: node.node_id
            for node in nodes
            if node.status != NodeStatus.UNREGISTERED
        }
        expected_keys = {key.encode() for key in keys.values()}
        for key in node_ids.keys() - expected_keys:
            self.client.UnregisterNode(control.UnregisterNodeRequest(node_id=node_ids[key]))
        for key in expected_keys - node_ids.keys():
            self.client.RegisterNode(control.RegisterNodeRequest(public_key=key))

    def get_online_keys(self) -> set[str]:
        """Return the public keys of the nodes that are online."""
        nodes = self.client.ListNodes(control.ListNodesRequest()).nodes_info
        return {node.public_key.decode() for node in nodes if node.status == NodeStatus.ONLINE}

    def start_run(self) -> None:
        """Start a Flower run, which creates a pending ServerApp task."""
        from flwr.cli.build import build_fab_from_files

        fab = Fab(content=build_fab_from_files(dict(APP_BUNDLE_FILES))[0])
        self.client.StartRun(control.StartRunRequest(fab=fab))


class TaskExecutor:
    """Claims tasks from a SuperLink."""

    def __init__(self, address: str, secret_path: Path, ca_certificate: bytes) -> None:
        self.address, self.ca_certificate = address, ca_certificate
        self.token_interceptor = TokenInterceptor(read_coordinator_token(secret_path))
        interceptor = SuperExecAuthHttpInterceptor(
            master_secret=secret_path.read_bytes(),
            protected_methods={"/flwr.proto.Runtime/AcquireTask"},
        )
        self.client = self._create_client(interceptor)

    def claim_task(self) -> str:
        """Claim the oldest pending ServerApp task, and return its token."""
        request = runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        return self.client.AcquireTask(request).token

    @contextmanager
    def run_task(self, token: str) -> Iterator[RuntimeHttpClient]:
        """Send the task's heartbeats during the block, and then report its result.

        Yields a client for the Runtime API, which does not retry a failed call.
        """
        client, sub_status = (
            self._create_client(RuntimeTokenHttpInterceptor(token)),
            SubStatus.FAILED,
        )

        def send_heartbeat() -> bool:
            with suppress(*SUPERLINK_ERRORS):
                client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
            return True

        heartbeat_sender = HeartbeatSender(send_heartbeat)
        heartbeat_sender.start()
        try:
            yield client
            sub_status = SubStatus.COMPLETED
        finally:
            heartbeat_sender.stop()
            with suppress(*SUPERLINK_ERRORS):
                client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=sub_status))
            client.close()

    def _create_client(self, interceptor: Any) -> RuntimeHttpClient:
        with override_environment(get_no_proxy_environment()):
            return RuntimeHttpClient.from_server_address(
                self.address, False, self.ca_certificate, [self.token_interceptor, interceptor]
            )


def attach_grid(grid: Any, client: RuntimeHttpClient) -> None:
    """Attach Flower's `HttpGrid` to the task that `client` is authenticated for."""
    task_input = client.PullTaskInput(runtime.PullTaskInputRequest())
    TaskIdentity.task_id, TaskIdentity.run_id = task_input.task_id, task_input.run.run_id
    TaskIdentity.node_id = context_from_proto(task_input.context).node_id
    grid._client = client
    grid.set_run(run_from_proto(task_input.run))


def pull_reply(grid: Any, message_id: str) -> Message | None:
    """Fetch the reply to `message_id`, or return None if no reply is fully uploaded.

    `HttpGrid.pull_messages` would block on a partial upload, and raise on a malformed reply.
    """
    client = grid._client
    pull_object = protobuf_calls.make_pull_object_fn_protobuf(
        client.PullObject, grid.node, grid.run.run_id
    )
    for header, tree in _list_replies(client, [message_id]):
        try:
            pull_object(tree.object_id)  # a node uploads the root of the tree last
            reply = pull_and_inflate_object_from_tree(
                tree, pull_object, lambda _: None, return_type=Message
            )
            return header if header.has_error() else make_message(header.metadata, reply.content)
        except ObjectUnavailableError:
            continue  # if the node has restarted, a complete reply may follow
        except ObjectPullError, LookupError, TypeError, ValueError:
            return make_message(header.metadata, error=Error(FAILED, "sent a malformed reply"))
    return None


def delete_messages(grid: Any, message_ids: list[str]) -> None:
    """Delete these messages and their replies from the SuperLink, by acknowledging them."""
    client = grid._client
    acknowledge = protobuf_calls.make_confirm_message_received_fn_protobuf(
        client.ConfirmMessageReceived, grid.node, grid.run.run_id
    )
    reply_ids = [tree.object_id for _, tree in _list_replies(client, message_ids)]
    for message_id in (*message_ids, *reply_ids):
        acknowledge(message_id)


def _list_replies(
    client: RuntimeHttpClient, message_ids: list[str]
) -> list[tuple[Message, ObjectTree]]:
    request = runtime.PullAppMessagesRequest(reply_to_message_ids=StringList(vals=message_ids))
    response = client.PullMessages(request)
    headers = map(message_from_proto, response.messages_list)
    return list(zip(headers, response.message_object_trees, strict=True))
