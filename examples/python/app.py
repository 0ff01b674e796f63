"""An app behind the middleware: python3 app.py [PORT [RATEGATE_HOST:PORT]]."""

import asyncio
import sys
from collections.abc import AsyncIterator

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from middleware import Call, Message, RateLimit


def describe(scope: Message) -> Call | None:
    key = dict(scope["headers"]).get(b"x-api-key", b"").decode(errors="replace")
    if scope["path"] == "/chat":
        return {"route": "chat", "key": key, "costs": {"tokens": 1000}}
    return {"route": "orders", "key": key}


async def orders(request: Request) -> Response:
    return PlainTextResponse("ordered\n")


async def chat(request: Request) -> Response:
    async def words() -> AsyncIterator[str]:
        for count, word in enumerate(["one", "two", "three"], 1):
            await asyncio.sleep(0.1)
            request.scope["rategate.costs"]["tokens"] = count
            yield f"{word}\n"

    return StreamingResponse(words(), media_type="text/plain")


def main(port: str = "3000", rategate: str = "127.0.0.1:8080") -> None:
    app = Starlette(routes=[Route("/orders", orders), Route("/chat", chat)])
    app.add_middleware(RateLimit, describe=describe, address=rategate)
    uvicorn.run(app, port=int(port), access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
