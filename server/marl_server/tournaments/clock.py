"""A contestant's time: to get ready, and for each move."""

import asyncio
from collections.abc import Callable

from marl.v1 import play_pb2 as pb

_STALL_SECONDS = 0.05


class Clock:
    def __init__(
        self, rule: pb.Clock | None, loop: asyncio.AbstractEventLoop, on_late: Callable[[str], None]
    ) -> None:
        """Without a `rule` moves are not timed. `on_late` is told what did not come in time."""
        self._rule, self._loop, self._on_late = rule, loop, on_late
        self._timer: asyncio.TimerHandle | None = None
        self._episode, self._reserve, self._due = -1, 0.0, 0.0

    def time_loading(self, seconds: float) -> None:
        if seconds:
            self._run(seconds, f"not ready in {seconds:g} s")

    def time_move(self, episode: int) -> None:
        if self._rule:
            if episode != self._episode:
                self._episode, self._reserve = episode, self._rule.reserve_seconds
            allowed = self._rule.move_seconds + self._reserve
            self._run(allowed, f"no move in {allowed:.3g} s")

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._reserve = min(self._reserve, max(0.0, self._due - self._loop.time()))

    def _run(self, seconds: float, detail: str) -> None:
        def expire() -> None:
            # If the server itself has stood still, as after Ctrl-Z, an answer may be lying unread.
            if (stalled := self._loop.time() - self._due) > _STALL_SECONDS:
                self._timer = self._loop.call_later(min(stalled, seconds), self._on_late, detail)
            else:
                self._on_late(detail)

        self._due = self._loop.time() + seconds
        self._timer = self._loop.call_later(seconds, expire)
