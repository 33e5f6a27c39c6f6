"""What steps one match's copies, and which kind a match gets."""

from collections.abc import Mapping
from typing import Protocol

from marl import children
from marl.description import EnvDescription
from marl_server.envs.copies import Actions, Outcome, Recipe, Schedule
from marl_server.workers.divided import Divided
from marl_server.workers.inline import Inline
from marl_server.workers.pool import Pool

_USUAL_WORKERS = 8


class Crew(Protocol):
    """As `Copies`, but every copy that has episodes left is always in one."""

    async def open(self, recipe: Recipe, schedule: Schedule) -> Outcome:
        """Build the copies and begin their first episodes."""

    async def step(self, actions: Mapping[str, Actions]) -> Outcome: ...

    def close(self) -> None: ...


def hire(pool: Pool, env: EnvDescription, copies: int, workers: int = 0) -> Crew:
    """With `workers` 0, as many as help. Each costs a message per tick."""
    if pool.local and not workers and Inline.suits(env, copies):
        return Inline(pool)
    cores = children.cores()
    usual = copies // 8192 if env.fast else max(copies // 32, cores // 2)
    workers = workers or max(1, min(usual, cores, _USUAL_WORKERS, pool.limits.workers))
    return Divided(pool, list(env.seats), copies, min(workers, copies))
