"""Flower's SuperLink, with a message store that isolates clients and does not leak memory."""

import sys
import threading
import time
from pathlib import Path
from typing import Any, override

import uvicorn
from flwr.app import Message, Metadata
from flwr.common.constant import SUPERLINK_NODE_ID, Status
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import InMemoryLinkState, linkstate_factory

from fedunlearn.core.process_settings import release_memory
from fedunlearn.runtime.deployment.access_control import read_coordinator_token, require_token
from fedunlearn.runtime.deployment.middleware import buffer_unary_calls

CLEANUP_INTERVAL_SECONDS = 1.0


class LinkState(InMemoryLinkState):
    """Lets a node send only replies to its own messages, and frees finished runs at once."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        threading.Thread(target=self._clean_up_finished_runs, daemon=True).start()

    @override
    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        """Store a permitted message. Flower would also deliver one client's query to another."""
        if not self._is_permitted(message.metadata):
            return False, []
        return super().store_message_and_object_tree(message, object_tree, session_id)

    @override
    def cleanup_run(self, run_id: int) -> None:
        """Delete the run's messages, including the metadata that Flower keeps indefinitely."""
        super().cleanup_run(run_id)
        with self.lock_message_store:
            for message_id, record in list(self.message_store.items()):
                if record.metadata.run_id == run_id and record.message is None:
                    del self.message_store[message_id]

    def _is_permitted(self, metadata: Metadata) -> bool:
        if metadata.src_node_id == SUPERLINK_NODE_ID:
            return True
        request = self.message_store.get(metadata.reply_to_message_id)
        return (
            request is not None
            and request.metadata.dst_node_id == metadata.src_node_id
            and metadata.dst_node_id == SUPERLINK_NODE_ID
        )

    def _clean_up_finished_runs(self) -> None:
        """Poll for runs that have ended, since a killed command cannot delete its messages."""
        object_store: Any = self.object_store
        while True:
            time.sleep(CLEANUP_INTERVAL_SECONDS)
            for run_id, state in self.get_run_status(set(object_store.run_objects_mapping)).items():
                if state.status == Status.FINISHED:
                    self.cleanup_run(run_id)
                    release_memory()


def run_superlink(secret_path: Path) -> None:
    """Run `flower-superlink` in this process, with `LinkState` and the coordinator's token."""
    from flwr.superlink.cli.flower_superlink import flower_superlink

    vars(linkstate_factory)["InMemoryLinkState"] = LinkState
    run_server, token = uvicorn.run, read_coordinator_token(secret_path)

    def run_restricted_server(app: Any, **options: Any) -> None:
        buffer_unary_calls(app)
        # It has no state to save, and would wait 30 s for idle connections to close.
        run_server(require_token(app, token), **options, timeout_graceful_shutdown=1, ws="none")

    uvicorn.run = run_restricted_server  # type: ignore[assignment]
    sys.argv += ["--superexec-auth-secret-file", str(secret_path)]
    flower_superlink()
