"""A worker in an actor on a Ray cluster."""

import asyncio
import pickle
import resource
import time
import traceback
from pathlib import Path
from typing import Any, Self

from marl import heap
from marl.errors import ArenaError, NotFoundError
from marl_server.envs.copies import Recipe
from marl_server.workers import cluster
from marl_server.workers.cluster import Actor, ActorLostError, Resident
from marl_server.workers.frames import HEADER, frame
from marl_server.workers.worker import WorkerLostError

_OPENINGS = ("open", "open_private", "open_easel")
"""The calls that leave an env in the actor, until "close"."""


class ActorWorker:
    """Implements `Worker`."""

    _call: bytes
    _answer: asyncio.Future[bytes]

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._actor = Actor(_ResidentHost, memory)
        self._greeting: asyncio.Future[str] | None = None
        self._busy = self._dead = self._holds = self._replaceable = False
        self._called_at = 0.0

    @classmethod
    async def start(cls, memory: int) -> Self:
        """`memory` is the most bytes that it may take."""
        return cls(int(memory))

    @property
    def idle(self) -> bool:
        return not (self._busy or self._dead)

    def send(self, method: str, *arguments: object) -> None:
        self._busy, self._call = True, _packed((method, arguments))
        # Nothing tells us when an idle actor is lost, so new work begins by asking if it is there.
        self._replaceable = not self._holds
        self._holds = method in _OPENINGS or (self._holds and method != "close")
        self._submit(greet=self._replaceable)

    async def receive(self, seconds: float) -> Any:
        if self._dead:
            raise WorkerLostError("the env's worker was ended")
        try:
            await self._await_greeting()
            if not await _is_done(self._answer, self._called_at + seconds - time.monotonic()):
                raise TimeoutError
            if isinstance(result := pickle.loads(self._answer.result()), MemoryError):
                raise result
        except ActorLostError as error:
            self.kill()
            raise WorkerLostError(f"the env's worker is gone: {error}") from None
        except Exception:
            self.kill()
            raise
        self._busy = False
        if isinstance(result, ArenaError):
            raise result
        return result

    def kill(self) -> None:
        if not self._dead:
            self._dead, self._replaceable = True, False
            self._actor.kill()

    def _submit(self, *, greet: bool) -> None:
        self._greeting = _awaitable(self._actor.greet()) if greet else None
        self._answer = _awaitable(self._actor.call("answer", self._call))
        self._called_at = time.monotonic()

    async def _await_greeting(self) -> None:
        while self._greeting:
            if not await _is_done(self._greeting, cluster.START_SECONDS):
                raise WorkerLostError(
                    f"the Ray cluster found no room for a worker in {cluster.START_SECONDS:.0f} s. "
                    "`ray status` shows what holds its CPUs."
                )
            if self._replaceable and isinstance(self._greeting.exception(), ActorLostError):
                self._actor.kill()
                self._actor, self._replaceable = Actor(_ResidentHost, self._memory), False
                self._submit(greet=True)
            else:
                self._greeting.result()
                self._greeting, self._called_at = None, time.monotonic()


class _ResidentHost(Resident):
    """Runs the server's calls on one `Host`."""

    def __init__(self, memory: int) -> None:
        heap.keep_freed_memory()
        taken_by_ray = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        self._uncapped = heap.cap(taken_by_ray + memory)
        from marl_server.workers.host import Host  # It imports envs, which the server must not.

        self._host = Host()

    def answer(self, call: bytes) -> bytes:
        method, arguments = pickle.loads(call)
        try:
            return _packed(getattr(self._host, method)(*arguments))
        except MemoryError:
            resource.setrlimit(resource.RLIMIT_DATA, self._uncapped)  # Ray needs some to answer.
            return _packed(MemoryError())
        except ArenaError as error:
            own = any(isinstance(a, Recipe) and a.id in a.factories for a in arguments)
            if own and isinstance(error, NotFoundError):
                error = NotFoundError(f"on {self.node}: {error}\n{cluster.FILES_STAY}")
            return _packed(error)
        except Exception:
            return _packed(ArenaError(f"an env worker failed:\n{traceback.format_exc()}"))


def _packed(value: object) -> bytes:
    """Ray's own way is slower for many small arrays, and would deliver them read-only."""
    return bytes(frame(value)[HEADER.size :])


def _awaitable(answer: Any) -> asyncio.Future[Any]:
    future = asyncio.wrap_future(answer)
    future.add_done_callback(asyncio.Future.exception)  # Or asyncio logs one that nobody awaits.
    return future


async def _is_done(future: asyncio.Future[Any], within: float) -> bool:
    """Giving up this wait leaves the future as it is."""
    if not future.done():
        await asyncio.wait([future], timeout=within)
    return future.done()
