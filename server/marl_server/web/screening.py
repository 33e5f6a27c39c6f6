"""One copy's episodes at a pace that people can follow, for all the pages that look at it.

Most matches play far faster than that. So one episode is shown to its end, and then the latest.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from marl.errors import ArenaError, UnsupportedError
from marl_server.matches.tap import Take, Tap
from marl_server.web.camera import Camera
from marl_server.web.news import Bell, Json

_FRAME_SECONDS = 1 / 5
_SLOWEST_PACE = 2.0
_PAUSE_SECONDS, _RETRY_SECONDS = 1.0, 3.0
_SHARE_OF_CORE = 0.05


class Playing(NamedTuple):
    tap: Tap
    entrants: dict[str, str]
    """By seat, in a tournament."""


class Screening:
    def __init__(self, source: Callable[[], Playing | None], camera: Camera) -> None:
        """`source` gives what is playing now, if anything is."""
        self._source, self._camera = source, camera
        self._bell, self._viewers = Bell(), 0
        self._frame: Json = {}
        self._failures = 0  # In a row. Each may cost a new worker, so they come ever more seldom.

    async def frames(self) -> AsyncGenerator[Json, None]:
        self._viewers += 1
        if self._viewers == 1:
            self._frame, self._task = {}, asyncio.create_task(self._run())
        try:
            async for _ in self._bell.rings():
                yield self._frame
        finally:
            self._viewers -= 1
            if not self._viewers:
                self._task.cancel()

    def end(self) -> None:
        self._bell.ring(last=True)

    async def _run(self) -> None:
        try:
            while True:
                if playing := self._source():
                    await self._follow(playing)
                else:
                    await asyncio.sleep(_PAUSE_SECONDS)
                    if not self._source():  # It is not just between a tournament's matches.
                        self._camera.close()
        except UnsupportedError as error:
            self._show({"problem": str(error)})
        finally:
            self._camera.close()

    async def _follow(self, playing: Playing) -> None:
        shown = None
        with playing.tap.held():
            while True:
                take, goes_on = playing.tap.latest(), self._source() == playing
                if not (take or shown):  # The next episode may be long in coming.
                    take = playing.tap.start()
                if take and take is not shown and (take.steps or goes_on):
                    await self._play(playing, shown := take)
                elif goes_on:
                    await asyncio.sleep(_FRAME_SECONDS)
                else:
                    return

    async def _play(self, playing: Playing, take: Take) -> None:
        step, camera = 0, self._camera
        about: Json = {"episode": take.episode, "entrants": playing.entrants}
        about["still"] = playing.tap.take(take.episode) is not take
        while True:
            try:
                self._show({"picture": await camera.shoot(take, step), "step": step, **about})
            except UnsupportedError:
                raise
            except ArenaError as error:  # What voids an episode fails in its replay too.
                self._show({"problem": f"episode {take.episode} cannot be drawn: {error}"})
                self._failures += 1
                await asyncio.sleep(_RETRY_SECONDS * self._failures)
                return
            pace = max(camera.pace, _SLOWEST_PACE)
            await asyncio.sleep(max(_FRAME_SECONDS, 1 / pace, camera.seconds / _SHARE_OF_CORE))
            while step == len(take.steps):
                if playing.tap.is_over(take) or self._source() != playing:
                    self._failures = 0
                    await asyncio.sleep(_PAUSE_SECONDS)
                    return
                await asyncio.sleep(_FRAME_SECONDS)
            step = min(step + math.ceil(pace * _FRAME_SECONDS), len(take.steps))

    def _show(self, frame: Json) -> None:
        self._frame = frame
        self._bell.ring()
