"""The pool of workers, and their limits. Each serves one match at a time, and is then reused."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from marl import spaces
from marl.description import EnvDescription
from marl.envs.families import family_of
from marl.errors import ArenaError, LimitError
from marl.system.processes import cores
from marl_server.envs.interface import EnvConfig
from marl_server.limits import Limits
from marl_server.workers.local import LocalWorker
from marl_server.workers.simulator import Simulator
from marl_server.workers.simulator_pool import SimulatorPool
from marl_server.workers.worker import NoWorkerError, Worker, WorkerLostError

_MOMENT_SECONDS, _CLOSE_SECONDS = 1.0, 10.0


class OverLimitError(WorkerLostError, LimitError):
    """The worker was ended, because its env took too long or too much memory."""


def startup_limit(config: EnvConfig) -> str:
    """The limit on building an env. A library's may first have to be imported and compiled."""
    return "step_seconds" if family_of(config.id) else "startup_seconds"


class WorkerPool:
    def __init__(
        self,
        limits: Limits,
        start: Callable[[int], Awaitable[Worker]] = LocalWorker.start,
        factories: Mapping[str, str] | None = None,
    ) -> None:
        """`start` gives a worker that may take so many bytes. `factories` may name simulators."""
        self.limits, self._start = limits, start
        self.simulators = SimulatorPool(limits, factories or {})
        self.local = start == LocalWorker.start
        self._all: set[Worker] = set()
        self._idle: list[Worker] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._starting = 0

    def __len__(self) -> int:
        return len(self._all) + self._starting

    async def acquire_for(self, config: EnvConfig, copies: int = 1) -> Worker:
        """A worker that can host the env. If that is a `Simulator`, it may have fewer copies."""
        if self.simulators.serves(config.id):
            if self._closing:
                await asyncio.wait(self._closing, timeout=0.2)
            return await self.simulators.acquire(config, copies)
        return await self.acquire()

    async def acquire(self) -> Worker:
        if self._closing and not self._idle:  # Closing copies is far quicker than a new process.
            await asyncio.wait(self._closing, timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
        while self._closing and not self._idle and len(self) >= self.limits.workers:
            await asyncio.wait(self._closing, return_when=asyncio.FIRST_COMPLETED)
        while self._idle:
            if (worker := self._idle.pop()).idle:
                return worker
            self._discard(worker)
        if len(self) >= self.limits.workers:
            beyond = self.limits.beyond("workers")
            raise NoWorkerError(f"all workers are in use, and one more is {beyond}")
        self._starting += 1
        try:
            self._all.add(worker := await self._start(self.limits.worker_bytes))
        finally:
            self._starting -= 1
        return worker

    def release(self, worker: Worker) -> None:
        """Take back a worker that holds copies. If it is still busy, it gets a moment to finish."""
        task = asyncio.create_task(self._close_copies(worker))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def receive(self, worker: Worker, limit: str = "step_seconds") -> Any:
        """The result of the worker's call, which may take as long as that limit says."""
        try:
            return await worker.receive(getattr(self.limits, limit))
        except TimeoutError as where:
            what = f"the env hangs, or is slow: it is {self.limits.beyond(limit)}"
            raise OverLimitError(f"{what}\n{where}".rstrip()) from None
        except MemoryError:
            what = f"the env needs memory {self.limits.beyond('worker_bytes')}"
            raise OverLimitError(what) from None

    async def call(self, method: str, *arguments: object, limit: str = "step_seconds") -> Any:
        """Make one call on any worker."""
        worker = await self.acquire()
        try:
            worker.send(method, *arguments)
            return await self.receive(worker, limit)
        finally:
            self._keep(worker)

    def require_modest(self, config: EnvConfig) -> None:
        """Refuse arguments that are over a limit. Those of the operator's env may mean anything."""
        self.limits.require_shallow(config.kwargs)
        if config.id not in config.factories:
            self.limits.require_few(config.kwargs)

    async def describe(self, config: EnvConfig, copies: int = 1) -> EnvDescription:
        """A simulator that has to be started is asked for `copies`, so that it can then play."""
        self.require_modest(config)
        if self.simulators.serves(config.id):
            env = await self.simulators.describe(config, copies)
        else:
            env = await self.call("describe", config, limit=startup_limit(config))
        for seat in env.seats.values():
            leaves = spaces.leaves(seat.observation_space) + spaces.leaves(seat.action_space)
            depth = max((leaf.path.count("/") for leaf in leaves), default=0)
            self.limits.require("nesting", depth, f"{seat.name}'s spaces nest {depth} deep,")
        return env

    async def settle(self) -> None:
        """Wait until the workers that were released have closed their envs."""
        if self._closing:
            await asyncio.wait(self._closing)

    async def close(self) -> None:
        await self.simulators.close()
        await self.settle()
        for worker in list(self._all):
            self._discard(worker)

    async def _close_copies(self, worker: Worker) -> None:
        # Another simulator may be slow to start, or not to be had at all.
        seconds = self.limits.step_seconds if isinstance(worker, Simulator) else _MOMENT_SECONDS
        try:
            if not worker.idle:
                await asyncio.wait_for(worker.receive(seconds), 2 * seconds)
            worker.send("close")
            await worker.receive(_CLOSE_SECONDS)
        except (ArenaError, MemoryError, TimeoutError):
            self._discard(worker)
        else:
            self._keep(worker)

    def _keep(self, worker: Worker) -> None:
        if isinstance(worker, Simulator):
            self.simulators.release(worker)
        elif worker.idle and len(self._idle) < cores():
            self._idle.append(worker)
        else:
            self._discard(worker)

    def _discard(self, worker: Worker) -> None:
        self._all.discard(worker)
        worker.kill()
