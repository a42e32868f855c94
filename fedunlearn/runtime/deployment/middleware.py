"""Run the SuperLink's HTTP middleware without a task and a stream for each layer.

Flower has eight layers of Starlette's `BaseHTTPMiddleware`, whose support for streamed responses
takes most of the time of a small call. The Fleet and Runtime APIs stream nothing.
"""

from collections import deque
from typing import Any

from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UNARY_PATH_PREFIXES = ("/v1/fleet/", "/v1/runtime/")


def buffer_unary_calls(app: Any) -> None:
    """Wrap each `BaseHTTPMiddleware` of the Starlette `app`, which must not have started."""
    app.user_middleware = [
        Middleware(BufferedMiddleware, layer) if _is_http_middleware(layer.cls) else layer
        for layer in app.user_middleware
    ]


def _is_http_middleware(factory: object) -> bool:
    return isinstance(factory, type) and issubclass(factory, BaseHTTPMiddleware)


class BufferedMiddleware:
    """Calls the `dispatch` of `layer` for every request, and buffers a unary call's response."""

    def __init__(self, app: ASGIApp, layer: Middleware) -> None:
        self.app = app
        self.middleware: Any = layer.cls(app, *layer.args, **layer.kwargs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI connection."""
        if scope["type"] != "http" or not scope["path"].startswith(UNARY_PATH_PREFIXES):
            await self.middleware(scope, receive, send)
            return
        consumed: deque[Message] = deque()  # by `dispatch`; the inner app needs the body too

        async def receive_and_record() -> Message:
            consumed.append(await receive())
            return consumed[-1]

        async def replay_or_receive() -> Message:
            return consumed.popleft() if consumed else await receive()

        async def call_next(request: Request) -> Response:
            messages: list[Message] = []

            async def collect_message(message: Message) -> None:
                messages.append(message)

            await self.app(scope, replay_or_receive, collect_message)
            start, *parts = messages
            response = Response(b"".join(part.get("body", b"") for part in parts), start["status"])
            response.raw_headers = list(start.get("headers", ()))
            return response

        response = await self.middleware.dispatch_func(
            Request(scope, receive_and_record), call_next
        )
        await response(scope, receive, send)
