"""Runners, which step a match's copies: in the server itself, or sharded among workers."""

import asyncio
import math
from collections import ChainMap, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np

from marl import batch
from marl.batch import Array
from marl.description import EnvDescription
from marl.errors import ArenaError
from marl.rows import concatenate, merge, without
from marl.system.processes import cores
from marl_server.envs.interface import (
    Actions,
    CopiesLostError,
    EnvConfig,
    EnvCopies,
    Episodes,
    EpisodeSchedule,
    StepResult,
)
from marl_server.workers.pool import WorkerPool
from marl_server.workers.simulator import RemoteBatchedEnv, Simulator
from marl_server.workers.worker import Worker

_USUAL_WORKERS = 8
_MOST_ROWS = 512
"""Up to this many rows per tick, a step costs little more than a call to a worker."""


class EnvRunner(Protocol):
    """An asynchronous `EnvCopies` that restarts voided copies by itself."""

    parts: Sequence[slice]
    """Ranges of copies. A `step` of one may begin before that of another has returned."""

    async def open(self, config: EnvConfig, schedule: EpisodeSchedule) -> StepResult:
        """Build the copies and begin their first episodes."""

    async def step(self, actions: Mapping[str, Actions]) -> StepResult: ...

    def close(self) -> None: ...


def start_runner(
    pool: WorkerPool, env: EnvDescription, copies: int, workers: int = 0, *, pipeline: bool = False
) -> EnvRunner:
    """With `workers` 0, chooses their number. Each costs a message per tick."""
    if pool.local and not workers and InlineRunner.suits(env, copies):
        return InlineRunner(pool)
    usual = copies // 8192 if env.fast else 1 if env.batched else max(copies // 32, cores() // 2)
    workers = workers or max(1, min(usual, cores(), _USUAL_WORKERS, pool.limits.workers))
    # A fast form's step costs less than a second turn. A remote env may have only one simulator.
    is_halved = pipeline and copies > 1 and not (env.fast or env.max_copies)
    parts = _divided(slice(0, copies), 2 if is_halved else 1)
    return ShardedRunner(pool, list(env.seats), parts, workers)


class Pipeline:
    """Steps each of a runner's parts as soon as it has actions, and returns them in that order."""

    def __init__(self, runner: EnvRunner) -> None:
        self._runner = runner
        self._steps = deque[asyncio.Task[StepResult]]()

    def __len__(self) -> int:
        """The steps that have begun, and have not been returned."""
        return len(self._steps)

    async def step(self, actions: Mapping[str, Actions]) -> StepResult:
        """Begin these actions' steps, and return the result of the oldest step."""
        for part in self._runner.parts:
            if own := _within(actions, part):
                self._steps.append(asyncio.create_task(self._runner.step(own)))
        await asyncio.sleep(0)  # So that they begin now, even if the oldest has ended.
        return await self._steps.popleft()

    async def settle(self) -> None:
        """Wait for the steps that have begun, and drop their results."""
        if self._steps:
            await asyncio.wait(self._steps)
        self.cancel()

    def cancel(self) -> None:
        while self._steps:
            if not (step := self._steps.pop()).cancel():
                step.exception()  # Nobody needs its result, so asyncio is not to log a failure.


class FaultCounter:
    """Tells an env that fails now and then from one that keeps failing.

    It counts voided episodes minus finished ones. The env keeps failing if `limit` faults come
    without that count returning to 0, and it has reached an episode for each copy. Without the
    second condition, long episodes in many copies would fail before one ends.
    """

    def __init__(self, limit: int, copies: int) -> None:
        self._limit, self._copies = limit, copies
        self._excess = self._faults = 0

    def record(self, results: Sequence[StepResult], attempt: int) -> None:
        """Raises once the env keeps failing. `attempt` counts a tick's step and then its resets."""
        reason = None
        for result in results:
            if result.finished:
                self._excess -= len(result.finished.episode)
            if result.voided:
                self._excess += len(result.voided)
                reason = reason or next(iter(result.voided.values()))
        self._faults += reason is not None
        if self._excess <= 0:
            self._excess = self._faults = 0
        outpaced = self._faults >= self._limit and self._excess >= self._copies
        if reason and (outpaced or attempt >= self._limit):
            raise ArenaError(f"the env keeps failing. The last time: {reason}")


class InlineRunner:
    """Steps a small fast env in the server, where that is cheaper than calling a worker.

    Only a fast form may run here. It is our own code, so it neither hangs nor crashes, and a worker
    has already built it from checked arguments.
    """

    parts: Sequence[slice] = (slice(None),)
    _copies: EnvCopies

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    @staticmethod
    def suits(env: EnvDescription, copies: int) -> bool:
        return env.fast and copies * len(env.seats) <= _MOST_ROWS

    async def open(self, config: EnvConfig, schedule: EpisodeSchedule) -> StepResult:
        copies: EnvCopies = await self._pool.call("build_fast", config, schedule)
        self._copies = copies
        return copies.start()

    async def step(self, actions: Mapping[str, Actions]) -> StepResult:
        return self._copies.step(actions)

    def close(self) -> None:
        vars(self).pop("_copies", None)


@dataclass
class _Shard:
    """A range of copies, so that rows join up in order however many shards there are."""

    copies: slice
    part: int
    worker: Worker | None = None


class ShardedRunner:
    """Divides the copies among workers. A lost worker is replaced, and its episodes voided.

    A remote simulator may have nobody to replace it. Its copies then wait, while the others play.
    """

    _config: EnvConfig
    _schedule: EpisodeSchedule
    _current: Array
    """Each copy's episode."""
    _simulated: RemoteBatchedEnv | None = None
    """Its first simulator's env, which any later one's must be like."""

    def __init__(
        self, pool: WorkerPool, seats: Sequence[str], parts: Sequence[slice], workers: int
    ) -> None:
        """Each part has an equal share of the workers, and at least one."""
        self._pool, self._seats, self.parts = pool, seats, parts
        self._shards = [
            _Shard(copies, number)
            for number, part in enumerate(parts)
            for copies in _divided(part, max(1, workers // len(parts)))
        ]
        self._faults = [FaultCounter(pool.limits.faults, part.stop - part.start) for part in parts]
        self._replaces = False  # A worker lost while opening is not replaced.

    async def open(self, config: EnvConfig, schedule: EpisodeSchedule) -> StepResult:
        self._config, self._schedule, self._current = config, schedule, schedule.first.copy()
        for shard in self._shards:  # Which may grow meanwhile.
            await self._fill(shard)
        result = await self._gather(self._shards)
        self._replaces = config.voids
        return result

    async def step(self, actions: Mapping[str, Actions]) -> StepResult:
        called = []
        for shard in self._shards:
            if own := (_within(actions, shard.copies) if len(self._shards) > 1 else actions):
                assert shard.worker
                shard.worker.send("step", own)
                called.append(shard)
        return await self._gather(called)

    def close(self) -> None:
        for shard in self._shards:
            self._release(shard)

    async def _fill(self, shard: _Shard) -> None:
        """Give it a worker. What a simulator has no room for becomes the next shard."""
        start, stop = shard.copies.start, shard.copies.stop
        shard.worker = worker = await self._pool.acquire_for(self._config, stop - start)
        if isinstance(worker, Simulator):
            self._simulated = self._simulated or worker.env
            worker.env.require_like(self._simulated, self._config.id)
            if (middle := start + worker.copies) < stop:
                shard.copies = slice(start, middle)
                rest = _Shard(slice(middle, stop), shard.part)
                self._shards.insert(self._shards.index(shard) + 1, rest)
        first = self._current[shard.copies]
        worker.send("open", self._config, replace(self._schedule, first=first))

    async def _refill(self, parts: set[int]) -> list[_Shard]:
        """Give workers to these parts' shards that have lost theirs. Returns those shards."""
        filled, simulators, id = [], self._pool.simulators, self._config.id
        for shard in self._shards:
            if shard.worker or shard.part not in parts or not len(self._open_episodes(shard)):
                continue
            if id in simulators.remote and not simulators.has_idle(id):
                others = [other for other in self._shards if other.worker]
                if done := [other for other in others if not len(self._open_episodes(other))]:
                    self._release(done[0])
                elif others:
                    continue
            await self._fill(shard)
            filled.append(shard)
        return filled

    def _open_episodes(self, shard: _Shard) -> Array:
        held = self._current[shard.copies]
        return held[held < (self._schedule.episodes or math.inf)]

    async def _gather(self, called: Sequence[_Shard]) -> StepResult:
        results: list[StepResult] = []
        attempts, rounds, parts = 1, 0, {shard.part for shard in called}
        while called:
            results += (latest := [await self._receive(shard) for shard in called])
            self._faults[min(parts)].record(latest, attempts)
            attempts += not any(one.more for one in latest)
            rounds += 1
            pairs = zip(called, latest, strict=True)
            called = []
            for shard, one in pairs:
                if shard.worker and (one.voided or one.more):
                    shard.worker.send("start")
                    called.append(shard)
            called += await self._refill(parts)
        if len(results) == 1:
            return results[0]
        return _joined(results, self._seats, in_order=rounds == 1)

    async def _receive(self, shard: _Shard) -> StepResult:
        assert shard.worker
        try:
            result: StepResult = await self._pool.receive(shard.worker)
        except CopiesLostError as error:
            if not self._replaces:
                raise
            self._release(shard)
            lost = self._open_episodes(shard).tolist()
            result = StepResult({}, voided=dict.fromkeys(lost, str(error)))
        if result.finished:
            self._advance_past(result.finished.episode)
        if result.voided:
            self._advance_past(np.array([*result.voided]))
        return result

    def _advance_past(self, episodes: Array) -> None:
        self._current[episodes % self._schedule.stride] = episodes + self._schedule.stride

    def _release(self, shard: _Shard) -> None:
        if shard.worker:
            self._pool.release(shard.worker)
            shard.worker = None


def _divided(copies: slice, most: int) -> list[slice]:
    """Into ranges that are as equal as can be, and not empty."""
    size = copies.stop - copies.start
    count = min(most, size)
    bounds = (copies.start + size * i // count for i in range(count + 1))
    return [slice(*pair) for pair in pairwise(bounds)]


def _within(actions: Mapping[str, Actions], copies: slice) -> dict[str, Actions]:
    shard = {}
    for seat, (copy, action) in actions.items():
        start, stop = copy.searchsorted((copies.start, copies.stop))
        if start < stop:
            shard[seat] = Actions(copy[start:stop], batch.take(action, slice(start, stop)))
    return shard


def _joined(results: Sequence[StepResult], seats: Sequence[str], *, in_order: bool) -> StepResult:
    voided = {episode: why for result in results for episode, why in result.voided.items()}
    rows = {}
    for seat in seats:
        if parts := [result.rows[seat] for result in results if seat in result.rows]:
            own = concatenate(parts) if in_order else without(merge(parts), [*voided])
            if own:
                rows[seat] = own
    finished = [result.finished for result in results if result.finished]
    steps = sum(result.steps for result in results)
    warnings = dict(ChainMap(*(result.warnings for result in results)))
    episodes = _all_episodes(finished) if finished else None
    return StepResult(rows, steps, episodes, voided, warnings=warnings)


def _all_episodes(parts: Sequence[Episodes]) -> Episodes:
    infos = {
        key: np.concatenate([p.infos.get(key, np.full(len(p.episode), np.nan)) for p in parts])
        for key in dict.fromkeys(key for part in parts for key in part.infos)
    }
    columns = [(p.episode, p.length, p.returns, p.rounding) for p in parts]
    episode, length, returns, rounding = batch.concatenate(columns)
    return Episodes(episode, length, returns, rounding, infos)
