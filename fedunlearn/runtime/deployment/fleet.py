"""A SuperNode's client for Flower's Fleet API. Every call may fail, and is safe to retry."""

import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, cast

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, TIMESTAMP_HEADER
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as protobuf_calls
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectUnavailableError,
    inflate_object_from_contents,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedunlearn.core.process_settings import get_no_proxy_environment, override_environment

# A node counts as offline after two intervals without a heartbeat.
HEARTBEAT_INTERVAL, HEARTBEAT_PERIOD_SECONDS = HEARTBEAT_MIN_INTERVAL, 3.0
CALL_TIMEOUT_SECONDS = 10.0


class RequestSigner:
    """Signs each call with the coordinator's time. The SuperLink rejects a clock 5 s ahead."""

    def __init__(self, key: bytes) -> None:
        self.key = cast(EllipticCurvePrivateKey, load_ssh_private_key(key, None))
        self.public_key = public_key_to_bytes(self.key.public_key())
        self.clock_offset_seconds = 0.0  # this machine's clock minus the coordinator's

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        """Send the signed request. After a 401, retry once with the updated clock offset."""
        response = self._send_signed(context, call_next)
        is_unauthorized = response.status_code == httpx.codes.UNAUTHORIZED
        return self._send_signed(context, call_next) if is_unauthorized else response

    def _send_signed(
        self, context: ProtobufRequestContext, call_next: ProtobufCall
    ) -> httpx.Response:
        now = datetime.fromtimestamp(time.time() - self.clock_offset_seconds, UTC).isoformat()
        signature = sign_message(self.key, now.encode())
        context.request.headers.update(
            {
                FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(self.public_key).decode(),
                FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
                TIMESTAMP_HEADER: now,
            }
        )
        response = call_next(context)
        if date := response.headers.get("date"):
            self.clock_offset_seconds = time.time() - parsedate_to_datetime(date).timestamp()
        return response


@dataclass
class PendingMessage:
    """A message that this node has not acknowledged, and its objects downloaded so far."""

    run_id: int
    tree: ObjectTree
    contents: dict[str, bytes] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """The message id."""
        return self.tree.object_id


class FleetClient:
    """One node's connection to the SuperLink."""

    def __init__(self, address: str, ca_certificate: bytes, key: bytes) -> None:
        self.signer, self.node = RequestSigner(key), Node()
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls_context.load_verify_locations(cadata=ca_certificate.decode("ascii"))
        with override_environment(get_no_proxy_environment()):
            self.client = FleetHttpClient(
                f"https://{address}",
                interceptors=[self.signer],
                verify=tls_context,
                timeout=CALL_TIMEOUT_SECONDS,
            )

    @contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Keep the node online during the block, and deactivate it at the end."""
        stop_event = threading.Event()

        def send_until_stopped() -> None:
            while not stop_event.wait(HEARTBEAT_PERIOD_SECONDS):
                with suppress(Exception):  # `poll_message` reports errors
                    if self.node.node_id:
                        self.client.SendNodeHeartbeat(
                            SendNodeHeartbeatRequest(
                                node=self.node, heartbeat_interval=HEARTBEAT_INTERVAL
                            )
                        )

        thread = threading.Thread(target=send_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            with suppress(httpx.HTTPError):
                if self.node.node_id:
                    request = fleet.DeactivateNodeRequest(node_id=self.node.node_id)
                    self.client.DeactivateNode(request)

    def poll_message(self) -> PendingMessage | None:
        """Return the oldest unacknowledged message, if any. Activate the node if needed."""
        if not self.node.node_id:
            request = fleet.ActivateNodeRequest(
                public_key=self.signer.public_key, heartbeat_interval=HEARTBEAT_INTERVAL
            )
            self.node = Node(node_id=self.client.ActivateNode(request).node_id)
        try:
            response = self.client.PullMessages(fleet.PullMessagesRequest(node=self.node))
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                self.node = Node()  # a SuperLink that has restarted assigns new node ids
            raise
        if not response.messages_list:
            return None
        return PendingMessage(
            response.messages_list[0].metadata.run_id, response.message_object_trees[0]
        )

    def download_message(self, pending: PendingMessage) -> Message | None:
        """Fetch the message, or return None while the coordinator is still uploading it."""
        pull_object = protobuf_calls.make_pull_object_fn_protobuf(
            self.client.PullObject, self.node, pending.run_id
        )
        for subtree in objects.iterate_object_tree(pending.tree):
            if subtree.object_id not in pending.contents:
                try:
                    pending.contents[subtree.object_id] = pull_object(subtree.object_id)
                except ObjectUnavailableError:
                    return None
        message: Any = inflate_object_from_contents(pending.id, pending.contents)
        message.metadata.__dict__["_message_id"] = pending.id
        return message

    def upload_reply(self, reply: Message) -> None:
        """Upload the objects that the SuperLink lacks, with the root of the object tree last."""
        with objects.no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            request = fleet.PushMessagesRequest(
                node=self.node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            nested_objects = objects.get_all_nested_objects(reply)
            session = self.client.PushMessages(request)
            push_object = protobuf_calls.make_push_object_fn_protobuf(
                self.client.PushObject, self.node, reply.metadata.run_id, session.session_id
            )
            for object_id in dict.fromkeys(session.objects_to_push):
                push_object(object_id, nested_objects[object_id].deflate())

    def acknowledge_message(self, pending: PendingMessage) -> None:
        """Acknowledge a message whose reply is uploaded, so that it is not delivered again."""
        confirm_received = protobuf_calls.make_confirm_message_received_fn_protobuf(
            self.client.ConfirmMessageReceived, self.node, pending.run_id
        )
        confirm_received(pending.id)
