"""One match's copies, divided among workers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Protocol

import numpy as np

from marl import batch, children
from marl.description import EnvDescription
from marl.rows import Rows
from marl_server.envs.copies import Actions, Episodes, Outcome, Recipe, Schedule
from marl_server.workers.inline import Inline
from marl_server.workers.local import LocalWorker
from marl_server.workers.pool import Pool

_USUAL_WORKERS = 8


class Crew(Protocol):
    """What steps a match's copies. Its methods are those of `Copies`."""

    async def open(self, recipe: Recipe, schedule: Schedule) -> Outcome:
        """Build the copies and begin their first episodes."""

    async def step(self, actions: Mapping[str, Actions]) -> Outcome: ...

    def close(self) -> None: ...


def hire(pool: Pool, env: EnvDescription, copies: int, workers: int = 0) -> Crew:
    """With `workers` 0, as many as help. Each costs a message per tick."""
    if not workers and Inline.suits(env, copies):
        return Inline(pool)
    cores = children.cores()
    usual = copies // 8192 if env.fast else max(copies // 32, cores // 2)
    workers = workers or max(1, min(usual, cores, _USUAL_WORKERS))
    return Workers(pool, list(env.seats), copies, min(workers, copies))


class Workers:
    """Each worker has a range of copies, so their rows join up in order however many there are."""

    def __init__(self, pool: Pool, seats: Sequence[str], copies: int, workers: int) -> None:
        self._pool, self._seats = pool, seats
        self._ranges = list(pairwise(copies * i // workers for i in range(workers + 1)))
        self._workers: list[LocalWorker] = []

    async def open(self, recipe: Recipe, schedule: Schedule) -> Outcome:
        for start, stop in self._ranges:
            self._workers.append(worker := await self._pool.acquire())
            worker.send("open", recipe, replace(schedule, first=schedule.first[start:stop]))
        return await self._gather(self._workers)

    async def step(self, actions: Mapping[str, Actions]) -> Outcome:
        if len(self._workers) == 1:
            self._workers[0].send("step", actions)
            return await self._gather(self._workers)
        called = []
        for worker, bounds in zip(self._workers, self._ranges, strict=True):
            if share := _within(actions, bounds):
                worker.send("step", share)
                called.append(worker)
        return await self._gather(called)

    def close(self) -> None:
        while self._workers:
            self._pool.release(self._workers.pop())

    async def _gather(self, workers: Sequence[LocalWorker]) -> Outcome:
        outcomes: list[Outcome] = [await worker.receive() for worker in workers]
        if len(outcomes) == 1:
            return outcomes[0]
        rows = {seat: [o.rows[seat] for o in outcomes if seat in o.rows] for seat in self._seats}
        finished = [outcome.finished for outcome in outcomes if outcome.finished]
        return Outcome(
            rows={seat: Rows.concatenate(parts) for seat, parts in rows.items() if parts},
            steps=sum(outcome.steps for outcome in outcomes),
            finished=_concatenate(finished) if finished else None,
        )


def _within(actions: Mapping[str, Actions], bounds: tuple[int, int]) -> dict[str, Actions]:
    share = {}
    for seat, (copy, action) in actions.items():
        start, stop = copy.searchsorted(bounds)
        if start < stop:
            share[seat] = Actions(copy[start:stop], batch.take(action, slice(start, stop)))
    return share


def _concatenate(parts: Sequence[Episodes]) -> Episodes:
    infos = {
        key: np.concatenate([p.infos.get(key, np.full(len(p.episode), np.nan)) for p in parts])
        for key in dict.fromkeys(key for part in parts for key in part.infos)
    }
    episode, length, returns = batch.concatenate([(p.episode, p.length, p.returns) for p in parts])
    return Episodes(episode, length, returns, infos)
