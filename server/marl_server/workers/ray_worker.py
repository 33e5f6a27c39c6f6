"""A worker in an actor on a Ray cluster."""

import asyncio
import pickle
import time
import traceback
from contextlib import suppress
from typing import Any, Self

from marl.errors import ArenaError, NotFoundError
from marl.system.memory import cap, keep_freed_memory, taken
from marl_server.envs.interface import EnvConfig
from marl_server.sessions.timers import timeout
from marl_server.workers.ray_cluster import (
    FILES_STAY,
    START_SECONDS,
    ActorBody,
    ActorLostError,
    RayActor,
)
from marl_server.workers.worker import HEADER, WorkerLostError, frame

_OPENINGS = ("open", "open_private", "open_renderer")
"""The calls that leave an env in the actor, until "close"."""


class RayWorker:
    """Implements `Worker`."""

    _call: bytes
    _answer: asyncio.Future[bytes]

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._actor = RayActor(_ActorHost, memory)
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
            if not await _is_done(self._greeting, START_SECONDS):
                raise WorkerLostError(
                    f"the Ray cluster found no room for a worker in {START_SECONDS:.0f} s. "
                    "`ray status` shows what holds its CPUs."
                )
            if self._replaceable and isinstance(self._greeting.exception(), ActorLostError):
                self._actor.kill()
                self._actor, self._replaceable = RayActor(_ActorHost, self._memory), False
                self._submit(greet=True)
            else:
                self._greeting.result()
                self._greeting, self._called_at = None, time.monotonic()


class _ActorHost(ActorBody):
    """Runs the server's calls on one `EnvHost`."""

    def __init__(self, memory: int) -> None:
        keep_freed_memory()
        self._uncap = cap(taken() + memory)  # What Ray has taken is not the env's.
        from marl_server.workers.host import EnvHost  # It imports envs, which the server must not.

        self._host = EnvHost()

    def answer(self, call: bytes) -> bytes:
        method, arguments = pickle.loads(call)
        try:
            return _packed(getattr(self._host, method)(*arguments))
        except MemoryError:
            self._uncap()  # Ray needs some to answer.
            return _packed(MemoryError())
        except ArenaError as error:
            own = any(isinstance(a, EnvConfig) and a.id in a.factories for a in arguments)
            if own and isinstance(error, NotFoundError):
                error = NotFoundError(f"on {self.node}: {error}\n{FILES_STAY}")
            return _packed(error)
        except Exception:
            return _packed(ArenaError(f"an env worker failed:\n{traceback.format_exc()}"))


def _packed(value: object) -> bytes:
    """Our own pickle: Ray's is slower for many small arrays, and delivers them read-only."""
    return bytes(frame(value)[HEADER.size :])


def _awaitable(answer: Any) -> asyncio.Future[Any]:
    future = asyncio.wrap_future(answer)
    future.add_done_callback(asyncio.Future.exception)  # Or asyncio logs one that nobody awaits.
    return future


async def _is_done(future: asyncio.Future[Any], within: float) -> bool:
    """Wait up to `within` seconds, without cancelling the future."""
    if not future.done():
        with suppress(TimeoutError):
            async with timeout(within):
                await asyncio.wait([future])
    return future.done()
