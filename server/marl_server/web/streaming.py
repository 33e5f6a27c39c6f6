"""Streams updates to pages. A slow page skips updates, so that none queue up for it.

A stream is a WebSocket, since a browser keeps only six HTTP connections to a host for all its tabs.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from aiohttp import web

from marl.errors import ArenaError
from marl_server.web.http_server import status_of

Json: TypeAlias = dict[str, Any]
_HEARTBEAT_SECONDS = 1.0
_GREETING_SECONDS, _CLOSE_SECONDS = 30.0, 1.0
_MESSAGE_BYTES = 1 << 13


class Notifier:
    """Wakes the pages that wait for a change."""

    def __init__(self) -> None:
        self._changed, self._is_last = asyncio.Event(), False

    def notify(self, *, last: bool = False) -> None:
        self._is_last |= last
        self._changed.set()
        self._changed = asyncio.Event()

    async def changes(self, at_least_every: float | None = None) -> AsyncIterator[None]:
        """Yields now, and again after each `notify`, up to the last."""
        while True:
            changed, is_last = self._changed, self._is_last
            yield
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), at_least_every)


@dataclass
class Viewer:
    """The page at the other end of a stream."""

    request: web.Request
    """With the page's secret as its Authorization."""
    hidden: bool = False


async def stream(
    request: web.Request, subscribe: Callable[[Viewer], AsyncGenerator[Json, None]]
) -> web.WebSocketResponse:
    """Sends {item} for each item, {} as a heartbeat, and {refusal, status} for an error.

    A browser can neither set a WebSocket's headers nor read its status. So the page's first message
    is its Authorization. Each later one is "hidden" or "shown".
    """
    socket = web.WebSocketResponse(
        timeout=_CLOSE_SECONDS, compress=False, max_msg_size=_MESSAGE_BYTES
    )
    await socket.prepare(request)
    with suppress(ConnectionError, TimeoutError):
        greeting = await socket.receive(_GREETING_SECONDS)
        if greeting.type is web.WSMsgType.TEXT:
            viewer = Viewer(request.clone(headers={"Authorization": greeting.data}))
            listening = asyncio.create_task(_listen(socket, viewer))
            try:
                await _send(socket, subscribe, viewer)
                await socket.close()
            finally:  # The handler is cancelled when the connection closes.
                listening.cancel()
    return socket


async def _send(
    socket: web.WebSocketResponse,
    subscribe: Callable[[Viewer], AsyncGenerator[Json, None]],
    viewer: Viewer,
) -> None:
    try:
        async with aclosing(subscribe(viewer)) as items:
            async for item in items:
                await socket.send_str(json.dumps({"item": item}, allow_nan=False))
    except ArenaError as error:
        await socket.send_json({"refusal": str(error), "status": status_of(error)})


async def _listen(socket: web.WebSocketResponse, viewer: Viewer) -> None:
    with suppress(ConnectionError):
        while True:
            try:
                message = await socket.receive(_HEARTBEAT_SECONDS)
            except TimeoutError:
                await socket.send_json({})
                continue
            # A socket that is closing answers at once, so asking again would hold the event loop.
            if message.type not in (web.WSMsgType.TEXT, web.WSMsgType.BINARY):
                return
            viewer.hidden = message.data == "hidden"
