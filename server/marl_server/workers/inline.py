"""Copies that the server steps itself, because calling a worker would cost it more than that.

Only a fast form may run here. It is our own code, so it neither hangs nor crashes, and a worker
has already built it from checked arguments.
"""

from collections.abc import Mapping

from marl.description import EnvDescription
from marl_server.envs.copies import Actions, Copies, Outcome, Recipe, Schedule
from marl_server.workers.pool import Pool

_MOST_ROWS = 512
"""In one tick. Up to here a step takes little longer than a call's messages and wake-ups."""


class Inline:
    """Implements `Crew`."""

    _copies: Copies

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @staticmethod
    def suits(env: EnvDescription, copies: int) -> bool:
        return env.fast and copies * len(env.seats) <= _MOST_ROWS

    async def open(self, recipe: Recipe, schedule: Schedule) -> Outcome:
        copies: Copies = await self._pool.call("build_fast", recipe, schedule)
        self._copies = copies
        return copies.start()

    async def step(self, actions: Mapping[str, Actions]) -> Outcome:
        return self._copies.step(actions)

    def close(self) -> None:
        vars(self).pop("_copies", None)
