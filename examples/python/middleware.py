"""ASGI middleware that asks rategate about each request. It needs Python 3.15 and aiohttp."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NotRequired, TypedDict

import aiohttp

type Message = MutableMapping[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]
type App = Callable[[Message, Receive, Send], Awaitable[None]]

# A client must not be able to make a call so large that it times out, and so is allowed.
MAX_CALL_BYTES = 64 * 1024
SETTLE_TIMEOUT = 5.0


class Call(TypedDict):
    route: str
    key: str
    domain: NotRequired[str]
    attributes: NotRequired[dict[str, str]]
    cost: NotRequired[int]
    # Estimates by unit. The handler puts the true costs in `scope["rategate.costs"]`.
    costs: NotRequired[dict[str, int]]


@dataclass(eq=False)
class RateLimit:
    app: App
    _: KW_ONLY
    describe: Callable[[Message], Call | None]  # Takes the scope. None exempts the request.
    address: str = "127.0.0.1:8080"  # rategate's --http-addr.
    timeout: float = 0.1
    fail_open: bool = True  # While rategate is away: allow, or else answer 503.
    _session: aiohttp.ClientSession | None = field(default=None, init=False)
    _loop: asyncio.AbstractEventLoop | None = field(default=None, init=False)
    _settling: set[asyncio.Task[Any]] = field(default_factory=set, init=False)
    _quiet_until: float = field(default=0, init=False)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, self._closing(send))
        costs = scope.setdefault("rategate.costs", {})
        if (described := self.describe(scope)) is None:
            return await self.app(scope, receive, send)

        call: dict[str, Any] = dict(described)
        if call.get("costs"):
            call["hold"] = str(uuid.uuid4())
        status, answer = await self._post("check", call, self.timeout)
        send = with_headers(send, answer.get("headers", {}))
        hold = answer.get("hold") or call.get("hold")

        # No response waits for this, not even the 500 that follows an exception.
        def settle(costs: dict[str, int]) -> None:
            settlement = call | {"hold": hold, "costs": costs}
            task = asyncio.create_task(self._post("settle", settlement, SETTLE_TIMEOUT))
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)

        if status != 200 and not (status == 503 and self.fail_open):
            await refuse(scope, send, status, answer.get("error", "rate limited"))
            if hold and status == 503:  # A call that timed out may still have been charged.
                settle(dict.fromkeys(call["costs"], 0))
        elif hold:
            await run_held(self.app, scope, receive, send, lambda: settle(costs))
        else:
            await self.app(scope, receive, send)

    async def _post(self, path: str, call: Message, timeout: float) -> tuple[int, Message]:
        """Gives the status for our own client: 200, 429, 403, 400, or 503 if rategate is away."""
        body = json.dumps(call, ensure_ascii=False).encode(errors="replace")
        if path == "check" and len(body) > MAX_CALL_BYTES:
            return 400, {"error": "too large to check against the rate limit"}
        loop = asyncio.get_running_loop()
        if self._session is None or self._loop is not loop:
            # With no limit on connections, a burst does not spend its deadline in a queue.
            connector = aiohttp.TCPConnector(limit=0, ttl_dns_cache=1)
            self._session, self._loop = aiohttp.ClientSession(connector=connector), loop

        # The deadline passes in steps, so that a busy event loop is not taken for an outage.
        timer = loop.call_later(timeout / 20, lambda: step(19))

        def step(left: int) -> None:
            nonlocal timer
            if left:
                timer = loop.call_later(timeout / 20, step, left - 1)
            else:
                deadline.reschedule(0)

        url = f"http://{self.address}/v1/{path}"
        try:
            async with asyncio.timeout(None) as deadline, self._session.post(url, data=body) as got:
                if got.status == 200 or (path == "check" and got.status in (429, 403, 400, 413)):
                    return 400 if got.status == 413 else got.status, await got.json()
                self._warn(path, f"status {got.status}")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            self._warn(path, str(error) or type(error).__name__)
        finally:
            timer.cancel()
        return 503, {"error": "the rate limiter is away"}

    def _warn(self, path: str, cause: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + 1
            logging.getLogger("rategate").warning("rategate: /v1/%s failed: %s", path, cause)

    def _closing(self, send: Send) -> Send:
        async def close_and_send(message: Message) -> None:
            if self._session and message["type"].startswith("lifespan.shutdown"):
                await asyncio.gather(*self._settling)
                await self._session.close()
            await send(message)

        return close_and_send


async def run_held(
    app: App, scope: Message, receive: Receive, send: Send, settle: Callable[[], None]
) -> None:
    """Runs the app, and settles once it ends, its response does, or its client goes away."""
    inbox = asyncio.Queue[Message](1)

    # Only `receive` tells of the last two, and the app may never call it. So read one ahead.
    async def read_ahead() -> Message:
        while not (message := await receive())["type"].endswith(".disconnect"):
            await inbox.put(message)
        return message

    async def read() -> Message:
        try:
            return await inbox.get()
        except asyncio.QueueShutDown:
            return await reader

    reader = asyncio.create_task(read_ahead())
    reader.add_done_callback(lambda _: inbox.shutdown())
    reader.add_done_callback(lambda _: settle())
    try:
        await app(scope, read, send)
    finally:
        reader.cancel()


def with_headers(send: Send, headers: dict[str, str]) -> Send:
    async def add_and_send(message: Message) -> None:
        if message["type"].endswith((".response.start", ".accept")):
            added = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            message = {**message, "headers": [*message.get("headers", ()), *added]}
        await send(message)

    return add_and_send


async def refuse(scope: Message, send: Send, status: int, text: str) -> None:
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    if scope["type"] == "websocket" and kind not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})
    headers = [(b"content-type", b"text/plain; charset=utf-8")]
    await send({"type": f"{kind}.start", "status": status, "headers": headers})
    await send({"type": f"{kind}.body", "body": f"{text}\n".encode()})
