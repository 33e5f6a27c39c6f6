"""The server's workers. Each serves one match at a time, and is then reused."""

import asyncio
from typing import Any

from marl import children
from marl.errors import ArenaError
from marl_server.limits import Limits
from marl_server.workers.local import LocalWorker

_CLOSE_SECONDS = 10.0


class Pool:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._all: set[LocalWorker] = set()
        self._idle: list[LocalWorker] = []
        self._closing: set[asyncio.Task[None]] = set()

    async def acquire(self) -> LocalWorker:
        if self._closing and not self._idle:  # Closing copies is far quicker than a new process.
            await asyncio.wait(self._closing, timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
        while self._idle:
            if (worker := self._idle.pop()).idle:
                return worker
            self._discard(worker)
        worker = await LocalWorker.start()
        self._all.add(worker)
        return worker

    def release(self, worker: LocalWorker) -> None:
        """Take back a worker that holds copies. One that is still busy may hang, so it goes."""
        if not worker.idle:
            self._discard(worker)
            return
        task = asyncio.create_task(self._close_copies(worker))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def call(self, method: str, *arguments: object) -> Any:
        """Make one call on any worker."""
        worker = await self.acquire()
        try:
            worker.send(method, *arguments)
            return await worker.receive()
        finally:
            self._keep(worker)

    async def settle(self) -> None:
        """Wait until the workers that were released have closed their copies."""
        if self._closing:
            await asyncio.wait(self._closing)

    async def close(self) -> None:
        await self.settle()
        for worker in list(self._all):
            self._discard(worker)

    async def _close_copies(self, worker: LocalWorker) -> None:
        try:
            worker.send("close")
            await asyncio.wait_for(worker.receive(), _CLOSE_SECONDS)
        except (ArenaError, TimeoutError):
            self._discard(worker)
        else:
            self._keep(worker)

    def _keep(self, worker: LocalWorker) -> None:
        if worker.idle and len(self._idle) < children.cores():
            self._idle.append(worker)
        else:
            self._discard(worker)

    def _discard(self, worker: LocalWorker) -> None:
        self._all.discard(worker)
        worker.kill()
