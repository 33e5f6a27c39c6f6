"""Streams rendered frames of a match's first copy to the live page.

Most matches play far faster than people can follow. So one episode is shown to its end, and then
the latest. A worker renders, since an env's own code never runs in the server.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from marl.errors import ArenaError, InputError, UnsupportedError
from marl_server.envs.interface import EnvConfig
from marl_server.matches.records import ActionLog, LoggedEpisode
from marl_server.web.streaming import Json, Notifier
from marl_server.workers.pool import WorkerPool
from marl_server.workers.worker import Worker

_FRAME_SECONDS = 1 / 5
_LEAST_FPS = 2.0
_PAUSE_SECONDS, _RETRY_SECONDS = 1.0, 3.0
_SHARE_OF_CORE = 0.05


class WorkerRenderer:
    """Renders logged episodes in a worker, which it holds from the first frame until `close`."""

    def __init__(self, pool: WorkerPool, factories: Mapping[str, str]) -> None:
        self.fps = 1.0
        """The env's `render_fps`, once a frame has been rendered."""
        self.seconds = 0.0
        """How long the last frame took to render."""
        self._pool, self._factories = pool, factories
        self._worker: Worker | None = None
        self._logged: LoggedEpisode | None = None
        self._steps, self._picture = 0, ""
        self._in_use = asyncio.Lock()

    async def render(self, logged: LoggedEpisode, steps: int) -> str:
        """The frame after so many steps, as a data URL."""
        async with self._in_use:
            try:
                if (logged, steps) != (self._logged, self._steps):
                    await self._draw(logged, steps)
            except BaseException:
                self.close()  # The state of its env is unknown.
                raise
            return self._picture

    def close(self) -> None:
        if self._worker:
            self._pool.release(self._worker)
        self._worker = self._logged = None

    async def _draw(self, logged: LoggedEpisode, steps: int) -> None:
        if self._logged and self._logged.env is not logged.env:
            self.close()
        if not self._worker:
            config = EnvConfig(logged.env.id, logged.env.kwargs, self._factories)
            self._worker = await self._acquire(config, logged)
            self._worker.send("open_renderer", logged.env, config)
            self.fps = await self._pool.receive(self._worker)
        began = time.monotonic()
        if logged is self._logged and steps > self._steps:
            self._worker.send("render", None, logged.steps[self._steps : steps])
        else:
            self._worker.send("render", logged.seed, logged.steps[:steps])
        self._picture = await self._pool.receive(self._worker)
        self._logged, self._steps, self.seconds = logged, steps, time.monotonic() - began

    async def _acquire(self, config: EnvConfig, logged: LoggedEpisode) -> Worker:
        if not logged.replays:
            raise UnsupportedError(
                f"env {config.id!r} cannot seed one episode, so only a match of one copy is drawn"
            )
        if config.id in self._pool.simulators.remote:
            raise UnsupportedError(f"env {config.id!r} is not drawn: its simulators are for play")
        with suppress(InputError):  # A simulator is given its arguments when it is started.
            drawing = replace(config, kwargs={**config.kwargs, "render_mode": "rgb_array"})
            return await self._pool.acquire_for(drawing)
        return await self._pool.acquire_for(config)


class Playing(NamedTuple):
    """The match that a stream is showing."""

    action_log: ActionLog
    entrants: dict[str, str]
    """By seat, in a tournament."""


class FrameStream:
    """One match's or tournament's frames, shared by all the pages that watch it."""

    def __init__(self, source: Callable[[], Playing | None], renderer: WorkerRenderer) -> None:
        """`source` gives what is playing now, if anything is."""
        self._source, self._renderer = source, renderer
        self._notifier, self._viewers = Notifier(), 0
        self._frame: Json = {}
        self._failures = 0  # In a row. Each may cost a new worker, so they come ever more seldom.

    async def frames(self) -> AsyncGenerator[Json, None]:
        self._viewers += 1
        if self._viewers == 1:
            self._frame, self._task = {}, asyncio.create_task(self._run())
        try:
            async for _ in self._notifier.changes():
                yield self._frame
        finally:
            self._viewers -= 1
            if not self._viewers:
                self._task.cancel()

    def end(self) -> None:
        self._notifier.notify(last=True)

    async def _run(self) -> None:
        try:
            while True:
                if playing := self._source():
                    await self._follow(playing)
                else:
                    await asyncio.sleep(_PAUSE_SECONDS)
                    if not self._source():  # Gone, and not just between a tournament's matches.
                        self._renderer.close()
        except UnsupportedError as error:
            self._show({"problem": str(error)})
        finally:
            self._renderer.close()

    async def _follow(self, playing: Playing) -> None:
        shown = None
        with playing.action_log.watching():
            while True:
                logged, goes_on = playing.action_log.latest(), self._source() == playing
                if not (logged or shown):  # The next episode may be long in coming.
                    logged = playing.action_log.start()
                if logged and logged is not shown and (logged.steps or goes_on):
                    await self._play(playing, shown := logged)
                elif goes_on:
                    await asyncio.sleep(_FRAME_SECONDS)
                else:
                    return

    async def _play(self, playing: Playing, logged: LoggedEpisode) -> None:
        step, renderer = 0, self._renderer
        about: Json = {"episode": logged.episode, "entrants": playing.entrants}
        about["still"] = playing.action_log.get(logged.episode) is not logged
        while True:
            try:
                self._show({"picture": await renderer.render(logged, step), "step": step, **about})
            except UnsupportedError:
                raise
            except ArenaError as error:  # What voids an episode fails in its replay too.
                self._show({"problem": f"episode {logged.episode} cannot be drawn: {error}"})
                self._failures += 1
                await asyncio.sleep(_RETRY_SECONDS * self._failures)
                return
            fps = max(renderer.fps, _LEAST_FPS)
            await asyncio.sleep(max(_FRAME_SECONDS, 1 / fps, renderer.seconds / _SHARE_OF_CORE))
            while step == len(logged.steps):
                if playing.action_log.is_over(logged) or self._source() != playing:
                    self._failures = 0
                    await asyncio.sleep(_PAUSE_SECONDS)
                    return
                await asyncio.sleep(_FRAME_SECONDS)
            step = min(step + math.ceil(fps * _FRAME_SECONDS), len(logged.steps))

    def _show(self, frame: Json) -> None:
        self._frame = frame
        self._notifier.notify()
