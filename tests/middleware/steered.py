"""The app that tests/service/middleware.rs steers, as its opening describes."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from middleware import Call, Message, RateLimit

port, address, timeout_ms, when_away = sys.argv[1:]


def describe(scope: Message) -> Call:
    headers = {name.decode(): value for name, value in scope["headers"]}
    call: Call = json.loads(headers["call"])
    call["key"] = headers["x-api-key"].decode(errors="surrogateescape")
    call["attributes"] = {"copies": call["key"] * int(headers.get("copies", 1))}
    if "stall" in headers:
        asyncio.get_running_loop().call_soon(time.sleep, int(headers["stall"]) / 1000)
    return call


async def handle(request: Request) -> Response:
    action = request.path_params["action"]
    if action != "silent":
        request.scope["rategate.costs"]["tokens"] = 7
    if action == "throw":
        raise RuntimeError("thrown")
    if action == "hang":
        await asyncio.Event().wait()

    async def stream() -> AsyncIterator[str]:
        yield "first"
        await asyncio.Event().wait()

    return StreamingResponse(stream()) if action == "stream" else Response(await request.body())


async def talk(socket: WebSocket) -> None:
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    print("the app starts", flush=True)
    yield
    print("the app stops", flush=True)


routes = [Route("/{action}", handle, methods=["POST"]), WebSocketRoute("/socket", talk)]
app = RateLimit(
    Starlette(routes=routes, lifespan=lifespan),
    describe=describe,
    address=address,
    timeout=int(timeout_ms) / 1000,
    fail_open=when_away == "allow",
)
uvicorn.run(app, port=int(port), access_log=False)
