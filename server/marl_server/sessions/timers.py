"""Timers that leave out the time in which the server was not listening.

An event loop can stall, and a process can be stopped. Either shows as a long gap between two
readings of a clock that is read often.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

LONG_STALL_SECONDS = 10.0
"""A client may hang up on a server that is silent for so long, and in the end give it up."""
RECOVERY_SECONDS = 5.0
"""After a long stall, the time in which a lost client is put down to it."""
FINEST_SECONDS = 0.005
_READINGS = 200
_CATCH_UP_SECONDS = 0.05
"""For the loop to read what arrived while it stalled."""


class Stopwatch:
    """Counts seconds while it is read at least every `interval`. Longer gaps count as two."""

    def __init__(
        self, interval: float, stall: float = 0.0, now: Callable[[], float] = time.monotonic
    ) -> None:
        """`since_stall` ignores the gaps that are shorter than `stall`."""
        self._longest, self._stall, self._now = 2 * interval, max(stall, 2 * interval), now
        self._read_at, self._seconds, self._stalled_at = now(), 0.0, -math.inf

    def time(self) -> float:
        before, self._read_at = self._read_at, self._now()
        self._seconds += min(gap := self._read_at - before, self._longest)
        if gap > self._stall:
            self._stalled_at = self._seconds
        return self._seconds

    def since_stall(self) -> float:
        """The seconds counted since the latest stall; infinite if there has been none."""
        return self.time() - self._stalled_at


class Timer:
    """Calls back once the event loop has been listening for so many seconds."""

    def __init__(
        self,
        seconds: float,
        callback: Callable[[], object],
        *,
        interval: float | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """A stall counts as two of `interval` at most: by default, a hundredth of `seconds`."""
        self._seconds, self._callback = seconds, callback
        self._interval = interval or max(seconds / _READINGS, FINEST_SECONDS)
        self._loop = loop or asyncio.get_running_loop()
        self._stopwatch = Stopwatch(self._interval, now=self._loop.time)
        self._handle = self._loop.call_later(min(seconds, self._interval), self._check)

    def left(self) -> float:
        return max(0.0, self._seconds - self._stopwatch.time())

    def cancel(self) -> None:
        self._handle.cancel()

    def _check(self) -> None:
        if (left := self.left()) > 1e-6:
            self._handle = self._loop.call_later(min(left, self._interval), self._check)
        elif self._stopwatch.since_stall() < _CATCH_UP_SECONDS:
            self._handle = self._loop.call_later(_CATCH_UP_SECONDS, self._callback)
        else:
            self._callback()


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, in the seconds of a `Timer`."""
    async with asyncio.timeout(None) as scope:
        timer = Timer(seconds, lambda: scope.reschedule(0))
        try:
            yield
        finally:
            timer.cancel()
