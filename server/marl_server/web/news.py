"""Telling pages what is new. A slow page misses news, and nothing queues up for it."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, TypeAlias

from aiohttp import web

Json: TypeAlias = dict[str, Any]


class Bell:
    """Rung whenever there is something new to show."""

    def __init__(self) -> None:
        self._rung, self._is_last = asyncio.Event(), False

    def ring(self, *, last: bool = False) -> None:
        self._is_last |= last
        self._rung.set()
        self._rung = asyncio.Event()

    async def rings(self, at_least_every: float | None = None) -> AsyncIterator[None]:
        """Pauses now, and then whenever it has been rung since, up to the last ring."""
        while True:
            rung, is_last = self._rung, self._is_last
            yield
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(rung.wait(), at_least_every)


async def stream(request: web.Request, news: AsyncGenerator[Json, None]) -> web.StreamResponse:
    """Answers with a line of JSON for each item. An error before the first gets its status."""
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with suppress(ConnectionError):
        async with aclosing(news):
            async for item in news:
                await response.prepare(request)
                await response.write(f"{json.dumps(item, allow_nan=False)}\n".encode())
    return response
