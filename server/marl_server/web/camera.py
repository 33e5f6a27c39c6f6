"""Pictures of takes. A worker draws them, since an env's own code never runs in the server."""

import asyncio
import time
from collections.abc import Mapping

from marl_server.envs.copies import Recipe
from marl_server.matches.tap import Take
from marl_server.workers.pool import Pool
from marl_server.workers.worker import Worker


class Camera:
    """It has a worker from its first picture until it is closed."""

    def __init__(self, pool: Pool, factories: Mapping[str, str]) -> None:
        self.pace = 1.0
        """As `Easel.pace`, once there has been a picture."""
        self.seconds = 0.0
        """What the last picture took to draw."""
        self._pool, self._factories = pool, factories
        self._worker: Worker | None = None
        self._take: Take | None = None
        self._steps, self._picture = 0, ""
        self._in_use = asyncio.Lock()

    async def shoot(self, take: Take, steps: int) -> str:
        """The picture after so many steps, as a URL."""
        async with self._in_use:
            try:
                if (take, steps) != (self._take, self._steps):
                    await self._draw(take, steps)
            except BaseException:
                self.close()  # Where its env stands is unknown.
                raise
            return self._picture

    def close(self) -> None:
        if self._worker:
            self._pool.release(self._worker)
        self._worker = self._take = None

    async def _draw(self, take: Take, steps: int) -> None:
        if self._take and self._take.env is not take.env:
            self.close()
        if not self._worker:
            self._worker = await self._pool.acquire()
            self._worker.send("open_easel", Recipe(take.env.id, take.env.kwargs, self._factories))
            self.pace = await self._pool.receive(self._worker)
        began = time.monotonic()
        if take is self._take and steps > self._steps:
            self._worker.send("draw", None, take.steps[self._steps : steps])
        else:
            self._worker.send("draw", take.seed, take.steps[:steps])
        self._picture = await self._pool.receive(self._worker)
        self._take, self._steps, self.seconds = take, steps, time.monotonic() - began
