"""A replay buffer that many clients use at once, and that never holds up the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from marl.batch import Array
from marl.replay.buffer import ReplayBuffer, ReplaySample
from marl.replay.pools import PoolLayout
from marl.replay.sequences import Window
from marl.replay.storage import BufferSnapshot

T = TypeVar("T")

_QUICK_BYTES = 4 << 20  # They are copied in a millisecond or two.
# What finding a row costs, as the bytes that could be copied in that time.
_UNIFORM_ROW_BYTES, _PRIORITISED_ROW_BYTES = 128, 1024
_STEP_ROWS = 64  # What each step along sequences costs, as the rows that could be found.
_SWEPT_ENTRY_BYTES = 8
_PACKED_FRAME_BYTES = 1024  # Finding which of the frames in whole rows are equal.


class Table:
    """One call at a time has the buffer, so rows are never torn. Long calls run in a thread.

    NumPy lets go of the GIL while it copies, so the loop goes on meanwhile.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        """Its counts and sizes may be read at any time. All else goes through `use`."""
        self._lock, self._saving = asyncio.Lock(), asyncio.Lock()

    async def use(self, call: Callable[[], T], rows: int, size: int = 0) -> T:
        """Run a call that handles so many rows and bytes. Once it has begun it always finishes."""
        await self._lock.acquire()
        each = _PRIORITISED_ROW_BYTES if self.buffer.priority_exponent else _UNIFORM_ROW_BYTES
        # During a save, even a small change may have to wait for the disk.
        if size + rows * each <= _QUICK_BYTES and not self._saving.locked():
            try:
                return call()
            finally:
                self._lock.release()
        running = asyncio.get_running_loop().run_in_executor(None, call)
        running.add_done_callback(lambda _: self._lock.release())
        return await asyncio.shield(running)

    async def add(self, call: Callable[[], T], rows: int, size: int) -> T:
        """`use`, for a call that adds rows. Now and then it must first free observations."""
        return await self.use(
            call, rows, size + _SWEPT_ENTRY_BYTES * self.buffer.swept_entries(rows)
        )

    def cost_of_whole(self, rows: int) -> int:
        """The `size` of a call that adds so many whole rows."""
        frames = sum(2 * pool.layout.frames for pool in self.buffer.pools.values())
        return rows * (self.buffer.row_bytes + frames * _PACKED_FRAME_BYTES)

    async def pool(self, layouts: tuple[PoolLayout, ...]) -> None:
        """`ReplayBuffer.pool`, in a thread."""
        await self.use(lambda: self.buffer.pool(layouts), 0, _QUICK_BYTES + 1)

    async def sample(
        self, count: int, rng: np.random.Generator, window: Window | None = None
    ) -> ReplaySample:
        size = self.buffer.drawn_bytes(count, window)
        rows = (count + _STEP_ROWS) * window.steps if window else count
        return await self.use(lambda: self.buffer.sample(count, rng, window), rows, size)

    async def update_priorities(self, ids: Array, values: Array) -> None:
        await self.use(lambda: self.buffer.update_priorities(ids, values), ids.size)

    async def save(
        self, write: Callable[[BufferSnapshot], T], notes: Callable[[], Mapping[str, Any]] = dict
    ) -> T:
        """Write a snapshot in a thread, while others go on using the table."""
        async with self._saving:
            with ExitStack() as stack:
                async with self._lock:
                    snapshot = stack.enter_context(self.buffer.snapshot(notes()))
                return await asyncio.to_thread(write, snapshot)
