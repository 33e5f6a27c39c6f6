"""Streams updates to pages. A slow page skips updates, so that none queue up for it."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, TypeAlias

from aiohttp import web

Json: TypeAlias = dict[str, Any]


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


async def stream(request: web.Request, items: AsyncGenerator[Json, None]) -> web.StreamResponse:
    """Answers with a line of JSON for each item. An error before the first gets its status."""
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with suppress(ConnectionError):
        async with aclosing(items):
            async for item in items:
                await response.prepare(request)
                await response.write(f"{json.dumps(item, allow_nan=False)}\n".encode())
    return response
