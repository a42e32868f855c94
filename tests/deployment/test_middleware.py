"""Buffered middleware must give the responses of Starlette's own. No socket is opened."""

import asyncio

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response
from starlette.routing import Route

from fedunlearn.runtime.deployment.middleware import buffer_unary_calls


async def translate_errors(request, call_next):
    try:
        response = await call_next(request)
    except PermissionError:
        return Response("denied", 401)
    response.headers["checked"] = "yes"
    return response


async def authenticate_request(request, call_next):
    if not (await request.body()).startswith(b"key"):
        raise PermissionError
    return await call_next(request)


async def echo_body(request):
    return Response(await request.body(), 201, {"source": "handler"})


async def post_chunks(is_buffered, path, chunks):
    layers = translate_errors, authenticate_request
    app = Starlette(
        routes=[Route("/v1/{api}/echo", echo_body, methods=["POST"])],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=layer) for layer in layers],
    )
    if is_buffered:
        buffer_unary_calls(app)

    async def iterate_chunks():
        for chunk in chunks:
            yield chunk

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        response = await client.post(f"http://localhost{path}", content=iterate_chunks())
    return response.status_code, response.content, dict(response.headers)


@pytest.mark.parametrize(
    ("path", "chunks", "expected_status"),
    [
        ("/v1/fleet/echo", [b"ke", b"y and body"], 201),
        ("/v1/control/echo", [b"key"], 201),
        ("/v1/runtime/echo", [b"other"], 401),
        ("/v1/fleet/echo", [], 401),
        ("/v1/fleet/unknown", [b"key"], 404),
    ],
)
def test_buffered_middleware_gives_the_same_response(path, chunks, expected_status):
    actual, expected = (asyncio.run(post_chunks(flag, path, chunks)) for flag in (True, False))
    assert actual == expected and actual[0] == expected_status
