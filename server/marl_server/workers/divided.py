"""One match's copies, divided among workers. A worker that is lost is replaced."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from marl import batch
from marl.batch import Array
from marl.rows import concatenate, merge, without
from marl_server.envs.copies import Actions, Episodes, Outcome, Recipe, Schedule
from marl_server.workers.faults import Faults
from marl_server.workers.pool import Pool
from marl_server.workers.worker import Worker, WorkerLostError


@dataclass
class _Share:
    """A range of copies, so that rows join up in order however many shares there are."""

    copies: slice
    worker: Worker | None = None


class Divided:
    """Implements `Crew`."""

    _recipe: Recipe
    _schedule: Schedule
    _current: Array
    """Each copy's episode."""

    def __init__(self, pool: Pool, seats: Sequence[str], copies: int, workers: int) -> None:
        self._pool, self._seats = pool, seats
        bounds = pairwise(copies * i // workers for i in range(workers + 1))
        self._shares = [_Share(slice(*pair)) for pair in bounds]
        self._faults = Faults(pool.limits.faults, copies)
        self._replaces = False  # Not while it opens: what is lost then asks too much.

    async def open(self, recipe: Recipe, schedule: Schedule) -> Outcome:
        self._recipe, self._schedule, self._current = recipe, schedule, schedule.first.copy()
        for share in self._shares:
            await self._begin(share)
        outcome = await self._gather(self._shares)
        self._replaces = recipe.voids
        return outcome

    async def step(self, actions: Mapping[str, Actions]) -> Outcome:
        called = []
        for share in self._shares:
            if own := (_within(actions, share.copies) if len(self._shares) > 1 else actions):
                assert share.worker
                share.worker.send("step", own)
                called.append(share)
        return await self._gather(called)

    def close(self) -> None:
        for share in self._shares:
            self._release(share)

    async def _begin(self, share: _Share) -> None:
        """Have each of its copies that is in no episode begin its next."""
        if share.worker:
            share.worker.send("start")
        else:
            share.worker = await self._pool.acquire()
            first = self._current[share.copies]
            share.worker.send("open", self._recipe, replace(self._schedule, first=first))

    async def _gather(self, called: Sequence[_Share]) -> Outcome:
        outcomes: list[Outcome] = []
        attempts, rounds = 1, 0
        while called:
            outcomes += (latest := [await self._receive(share) for share in called])
            self._faults.note(latest, attempts)
            attempts += not any(one.more for one in latest)
            rounds += 1
            pairs = zip(called, latest, strict=True)
            called = [share for share, one in pairs if one.voided or one.more]
            for share in called:
                await self._begin(share)
        if len(outcomes) == 1:
            return outcomes[0]
        return _joined(outcomes, self._seats, in_order=rounds == 1)

    async def _receive(self, share: _Share) -> Outcome:
        assert share.worker
        try:
            outcome: Outcome = await self._pool.receive(share.worker)
        except WorkerLostError as error:
            if not self._replaces:
                raise
            self._release(share)
            held = self._current[share.copies]
            lost = held[held < (self._schedule.episodes or math.inf)]
            outcome = Outcome({}, voided=dict.fromkeys(lost.tolist(), str(error)))
        if outcome.finished:
            self._pass(outcome.finished.episode)
        if outcome.voided:
            self._pass(np.array([*outcome.voided]))
        return outcome

    def _pass(self, episodes: Array) -> None:
        self._current[episodes % self._schedule.stride] = episodes + self._schedule.stride

    def _release(self, share: _Share) -> None:
        if share.worker:
            self._pool.release(share.worker)
            share.worker = None


def _within(actions: Mapping[str, Actions], copies: slice) -> dict[str, Actions]:
    share = {}
    for seat, (copy, action) in actions.items():
        start, stop = copy.searchsorted((copies.start, copies.stop))
        if start < stop:
            share[seat] = Actions(copy[start:stop], batch.take(action, slice(start, stop)))
    return share


def _joined(outcomes: Sequence[Outcome], seats: Sequence[str], *, in_order: bool) -> Outcome:
    voided = {episode: why for outcome in outcomes for episode, why in outcome.voided.items()}
    rows = {}
    for seat in seats:
        if parts := [outcome.rows[seat] for outcome in outcomes if seat in outcome.rows]:
            own = concatenate(parts) if in_order else without(merge(parts), [*voided])
            if own:
                rows[seat] = own
    finished = [outcome.finished for outcome in outcomes if outcome.finished]
    steps = sum(outcome.steps for outcome in outcomes)
    return Outcome(rows, steps, _all_episodes(finished) if finished else None, voided)


def _all_episodes(parts: Sequence[Episodes]) -> Episodes:
    infos = {
        key: np.concatenate([p.infos.get(key, np.full(len(p.episode), np.nan)) for p in parts])
        for key in dict.fromkeys(key for part in parts for key in part.infos)
    }
    episode, length, returns = batch.concatenate([(p.episode, p.length, p.returns) for p in parts])
    return Episodes(episode, length, returns, infos)
