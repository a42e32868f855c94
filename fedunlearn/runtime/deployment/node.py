"""A client's service: a SuperNode that survives every failure on the coordinator's side.

Flower's SuperNode exits when the SuperLink restarts, drops a message at the first lost call, and
keeps several copies of each. This one starts each retry by polling for the unanswered message.
"""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import httpx
from filelock import FileLock, Timeout
from flwr.app import Message

from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.process_settings import redirect_logs, release_memory
from fedunlearn.runtime.deployment import bundle
from fedunlearn.runtime.deployment.fleet import FleetClient, PendingMessage
from fedunlearn.runtime.deployment.flower_internals import Backoff
from fedunlearn.runtime.deployment.worker import Worker

MAX_IDLE_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 3.0, 10.0
RELEASE_MEMORY_AFTER_SECONDS = 5.0
MIN_REPORTED_CLOCK_OFFSET_SECONDS = 30.0
HTTP_STATUS_MESSAGES = {
    401: "The SuperLink has restarted, or this key was revoked.",
    403: "The coordinator's command has ended.",
    412: "The SuperLink rejects this key: it is revoked, or was in use in the last 20 s.",
}

log = logging.getLogger("fedunlearn")


def join_deployment(
    bundle_directory: Path, overrides: Mapping[str, str], notify: Callable[[str], None]
) -> None:
    """Run the client of `bundle_directory` until interrupted, with `overrides` for `node.toml`."""
    settings = bundle.read_settings(bundle_directory, overrides)
    fleet_client = FleetClient(settings.server, *bundle.read_credentials(bundle_directory))
    try:
        lock = FileLock(bundle_directory / ".lock", blocking=False).acquire()
    except Timeout:
        raise FedUnlearnError(
            f"The client in {bundle_directory} is already running.", code="already-running"
        ) from None
    log_path = bundle_directory / "node.log"
    with lock, redirect_logs(log_path), Worker(settings, log_path) as worker:
        notify(f"Connecting to {settings.server}. The log is {log_path}.")
        with fleet_client.send_heartbeats():
            NodeService(fleet_client, worker, notify).serve_forever()


class NodeService:
    """The loop that polls for a message, passes it to the worker, and uploads the reply."""

    def __init__(
        self, fleet_client: FleetClient, worker: Worker, notify: Callable[[str], None]
    ) -> None:
        self.fleet_client, self.worker, self.notify = fleet_client, worker, notify
        self.current_message: PendingMessage | None = None
        # Cached for retries, because a client may compute a masked or noised reply only once.
        self.current_reply: Message | None = None
        self.backoff, self.status, self.is_memory_released = Backoff(), "", True

    def serve_forever(self) -> None:
        """Process messages, and retry with backoff after any error."""
        while True:
            try:
                self._process_next_message()
            except Exception as error:
                self._report_status(f"{_describe_error(error)} Retrying.")
                self.backoff.sleep(MAX_RETRY_DELAY_SECONDS)

    def _process_next_message(self) -> None:
        pending = self.fleet_client.poll_message()
        self._report_status(_describe_connection(self.fleet_client.signer.clock_offset_seconds))
        if pending is None:
            self.current_message = self.current_reply = None
            self._sleep_while_idle()
            return
        if self.current_message is None or self.current_message.id != pending.id:
            self.current_message, self.current_reply = pending, None
            self.is_memory_released = False
            self.backoff.reset()
        else:
            self.backoff.sleep(MAX_RETRY_DELAY_SECONDS)
        if self.current_reply is None:
            if (message := self.fleet_client.download_message(self.current_message)) is None:
                return
            self.current_reply = self._compute_reply(message)
        self.fleet_client.upload_reply(self.current_reply)
        self.fleet_client.acknowledge_message(self.current_message)

    def _compute_reply(self, message: Message) -> Message:
        metadata = message.metadata
        log.info("Receiving: %s message", metadata.message_type)
        reply = self.worker.handle_message(message, lambda: self._is_pending(metadata.message_id))
        # With this machine's clock, the reply might already have expired.
        reply.metadata.created_at = metadata.created_at
        reply.metadata.ttl += metadata.ttl  # the server may fetch earlier replies first
        return reply

    def _is_pending(self, message_id: str) -> bool:
        try:
            pending = self.fleet_client.poll_message()
        except httpx.HTTPError:
            return True
        return pending is not None and pending.id == message_id

    def _sleep_while_idle(self) -> None:
        is_long_idle = self.backoff.elapsed_seconds > RELEASE_MEMORY_AFTER_SECONDS
        if is_long_idle and not self.is_memory_released:
            self.is_memory_released = True
            self.worker.release_memory()
            release_memory()
        self.backoff.sleep(MAX_IDLE_DELAY_SECONDS)

    def _report_status(self, status: str) -> None:
        if status != self.status:
            self.status = status
            log.info("%s", status)
            self.notify(status)


def _describe_connection(clock_offset_seconds: float) -> str:
    if abs(clock_offset_seconds) < MIN_REPORTED_CLOCK_OFFSET_SECONDS:
        return "Connected."
    direction = "ahead of" if clock_offset_seconds > 0 else "behind"
    return (
        f"Connected. This machine's clock is {direction} the coordinator's, which is used instead."
    )


def _describe_error(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        return HTTP_STATUS_MESSAGES.get(status, f"The coordinator returned HTTP status {status}.")
    if isinstance(error, httpx.HTTPError):
        return f"The coordinator is unreachable: {error}."
    return f"A message was dropped ({type(error).__name__}); its command may have ended."
