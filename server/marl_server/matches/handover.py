"""When a match takes snapshots, and how they reach the operator."""

import asyncio
from collections.abc import Sequence

from marl_server.matches.snapshot import Snapshot


class Handover:
    """A periodic snapshot is held until it is collected, so that none is missed."""

    def __init__(self, periods: Sequence[int], steps: int) -> None:
        self._periods = [period for period in periods if period]
        self._due = self._next_after(steps)
        self._requests: list[asyncio.Future[Snapshot | None]] = []
        self._collected = asyncio.Event()
        self.held: Snapshot | None = None

    def wanted(self, steps: int) -> bool:
        return steps >= self._due or bool(self._requests)

    async def room(self) -> None:
        """Wait until no snapshot is held: each is as large as the match's tables."""
        while self.held:
            self._collected.clear()
            await self._collected.wait()

    def give(self, snapshot: Snapshot) -> None:
        if not self.answer(snapshot) and snapshot.steps >= self._due:
            self.held = snapshot
        self._due = self._next_after(snapshot.steps)

    def release(self, steps: int) -> None:
        if self.held and self.held.steps == steps:
            self.held = None
            self._collected.set()

    def request(self) -> asyncio.Future[Snapshot | None]:
        """The next snapshot, or None if the match ends first."""
        self._requests.append(asyncio.Future())
        return self._requests[-1]

    def answer(self, snapshot: Snapshot | None) -> bool:
        """Whether anyone was still waiting."""
        waiting = [request for request in self._requests if not request.done()]
        self._requests.clear()
        for request in waiting:
            request.set_result(snapshot)
        return bool(waiting)

    def _next_after(self, steps: int) -> float:
        multiples = ((steps // period + 1) * period for period in self._periods)
        return min(multiples, default=float("inf"))
