"""Restrict the SuperLink to its coordinator, apart from the routes that a SuperNode needs.

Flower serves its Control API, with no authentication, on the port that SuperNodes use. Any user of
the machine could otherwise register keys, and submit code for the clients to run.
"""

import hmac
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOKEN_HEADER = "fedunlearn-coordinator-token"
# Flower authenticates these itself, by the node's key.
FLEET_PATHS = tuple(
    f"/v1/fleet/{route}"
    for route in (
        "activate-node",
        "deactivate-node",
        "send-node-heartbeat",
        "pull-messages",
        "push-messages",
        "get-run",
        "get-fab",
        "push-object",
        "pull-object",
        "confirm-message-received",
    )
)

type AsgiApp = Callable[[MutableMapping[str, Any], Any, Any], Awaitable[None]]


def read_coordinator_token(secret_path: Path) -> str:
    """Derive the token from the executor's secret, which only the deployment's owner can read."""
    return hmac.digest(secret_path.read_bytes(), TOKEN_HEADER.encode(), "sha256").hex()


@dataclass(frozen=True)
class TokenInterceptor:
    """An interceptor for Flower's HTTP clients that adds the coordinator's token."""

    token: str

    def intercept(self, context: Any, call_next: Callable[[Any], Any]) -> Any:
        """Send the request in `context` with the token."""
        context.request.headers[TOKEN_HEADER] = self.token
        return call_next(context)


def require_token(app: AsgiApp, token: str) -> AsgiApp:
    """Wrap `app`, so that a request without `token` gets 403 unless it is for `FLEET_PATHS`."""

    async def handle_request(scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan" and scope["path"] not in FLEET_PATHS:
            actual = dict(scope["headers"]).get(TOKEN_HEADER.encode(), b"")
            if not hmac.compare_digest(actual, token.encode()):
                await send({"type": "http.response.start", "status": 403})
                return await send({"type": "http.response.body"})
        return await app(scope, receive, send)

    return handle_request
