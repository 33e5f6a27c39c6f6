"""`marl check ENV`: random episodes, stepped as a match steps them, in two workers."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from marl import batch, spaces
from marl.batch import Batch
from marl.description import EnvDescription
from marl.envs.families import family_of
from marl.errors import ArenaError, NotFoundError
from marl.rows import Rows
from marl.spaces import Space
from marl_arena.checks.findings import Finding, skipped
from marl_arena.console import listed
from marl_arena.launch.server import ServerOptions, connect
from marl_server.envs.columns import blank
from marl_server.envs.interface import (
    Actions,
    EnvConfig,
    EpisodeSchedule,
    StepResult,
    merged_actions,
    random_actions,
)
from marl_server.workers.pool import WorkerPool
from marl_server.workers.simulator import Simulator
from marl_server.workers.worker import Worker

_EPISODES, _ENOUGH_STEPS = 10, 2_000
_BUILD_SECONDS = 120.0
_LATER_RULES = ("steps", "observations", "endings", "seeds", "copies", "rewards")
_PAIR_TICKS, _STALL_TRIES = 100, 4
_FAR_FROM_UNIT = 1_000
_SURE_CAUSES = ("statistics", "twin generators")
_LIKELY_CAUSES = ("likely statistics", "same instance", "shared state")


@dataclass
class _EpisodeLog:
    """What some episodes showed."""

    traces: dict[int, list[tuple[str, bytes]]] = field(default_factory=lambda: defaultdict(list))
    """For each episode, a (label, hash) pair for each part of each row."""
    lengths: list[int] = field(default_factory=list)
    """Of the episodes that ended."""
    endless: int | None = None
    out_of_space: str | None = None
    """The first observation that was outside its space."""
    warnings: dict[str, str] = field(default_factory=dict)
    acted: set[str] = field(default_factory=set)
    is_rewarded: bool = False
    largest: float = 0.0
    """The size of the largest number that was observed, outside images."""


class _EnvTester:
    """Runs the env in a worker, so that a hang or a crash can be reported."""

    def __init__(self, pool: WorkerPool, config: EnvConfig, max_steps: int, timeout: float) -> None:
        self._pool, self._config = pool, config
        self._max_steps, self._timeout = max_steps, timeout
        self._worker: Worker | None = None
        self._may_compile = False

    @property
    def holds_a_pair(self) -> bool:
        return not isinstance(self._worker, Simulator) or self._worker.copies > 1

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    async def describe(self) -> EnvDescription:
        self._pool.require_modest(self._config)
        if self._pool.simulators.serves(self._config.id):
            self._worker = await self._pool.acquire_for(self._config, copies=2)
            return await self._pool.describe(self._config)
        env: EnvDescription = await self._call(_BUILD_SECONDS, "describe", self._config)
        return env

    async def play(self, env: EnvDescription, episodes: range, log: _EpisodeLog) -> None:
        """Play in one new env. An episode's actions depend only on its number and masks."""
        config = replace(self._config, grant_state=env.state_space is not None)
        schedule = EpisodeSchedule(0, 1, np.array([episodes.start]), episodes.stop)
        result: StepResult = await self._call(_BUILD_SECONDS, "open", config, schedule)
        for episode in episodes:
            rng = np.random.default_rng(episode)
            _record(log, env, result, episode)
            for _ in range(self._max_steps):
                result = await self._step(random_actions(env, result, rng))
                _record(log, env, result, episode)
                if result.finished:
                    log.lengths.append(int(result.finished.length[0]))
                    break
            else:
                log.endless = episode
                break
            if episode and sum(log.lengths) >= _ENOUGH_STEPS:
                break
        await self._call(self._timeout, "close")

    async def play_pair(self, env: EnvDescription, log: _EpisodeLog) -> None:
        """Play in two copies, with the actions of `play`. Episodes 0 and 1 are logged."""
        schedule = EpisodeSchedule(0, 2, np.arange(2))
        env = replace(env, state_space=None)  # It is not granted here.
        result = await self._call(_BUILD_SECONDS, "open", self._config, schedule)
        rng_of = cache(np.random.default_rng)
        for _ in range(_PAIR_TICKS):
            chosen = defaultdict(list)
            for episode in {k for rows in result.rows.values() for k in rows.episode.tolist()}:
                if episode < 2:
                    _record(log, env, result, episode)
                own = {seat: rows[rows.episode == episode] for seat, rows in result.rows.items()}
                for seat, actions in random_actions(env, StepResult(own), rng_of(episode)).items():
                    chosen[seat].append(actions)
            result = await self._step({seat: merged_actions(chosen[seat]) for seat in chosen})
        await self._call(self._timeout, "close")

    async def can_stall(self, env: EnvDescription) -> bool:
        """Whether an episode goes on and on if the same random choice is made in every step."""
        schedule = EpisodeSchedule(0, 1, np.zeros(1, np.int64), 1)
        with suppress(ArenaError):  # Faults are for the other rules.
            for choice in range(0 if env.has_time_limit else _STALL_TRIES):
                result = await self._call(_BUILD_SECONDS, "open", self._config, schedule)
                for _ in range(self._max_steps):
                    if not (chosen := random_actions(env, result, np.random.default_rng(choice))):
                        break
                    result = await self._step(chosen)
                await self._call(self._timeout, "close")
                if not result.finished:
                    return True
        return False

    async def _step(self, actions: Mapping[str, Actions]) -> StepResult:
        """A library may compile its step when it is first called."""
        seconds = max(self._timeout, _BUILD_SECONDS) if self._may_compile else self._timeout
        self._may_compile = False
        result: StepResult = await self._call(seconds, "step", actions)
        return result

    async def _call(self, seconds: float, method: str, *arguments: object) -> Any:
        self._worker = self._worker or await self._pool.acquire_for(self._config, copies=2)
        self._may_compile |= method == "open" and family_of(self._config.id) is not None
        self._worker.send(method, *arguments)
        try:
            return await self._worker.receive(seconds)
        except TimeoutError as where:
            hangs = f"the env hangs: its {method} took over {seconds:g} s"
            raise ArenaError(f"{hangs}\n{where}".rstrip()) from None
        except MemoryError:
            beyond = self._pool.limits.beyond("worker_bytes")
            raise ArenaError(f"the env needs memory {beyond}") from None


def check_env(
    config: EnvConfig, max_steps: int, timeout: float
) -> tuple[EnvDescription | None, list[Finding]]:
    async def in_workers(pool: WorkerPool) -> tuple[EnvDescription | None, list[Finding]]:
        first, second = (_EnvTester(pool, config, max_steps, timeout) for _ in range(2))
        with closing(first), closing(second):
            return await _check(first, second)

    sources = {id: str(source) for id, source in config.factories.items()}
    with connect(ServerOptions(), sources) as connection:  # For a simulator to connect to.
        assert connection.private
        return connection.private._with_pool(in_workers)


async def _check(
    first: _EnvTester, second: _EnvTester
) -> tuple[EnvDescription | None, list[Finding]]:
    try:
        env = await first.describe()
    except NotFoundError:
        raise
    except ArenaError as error:
        return None, [Finding("builds", "fail", str(error)), *_skip(_LATER_RULES, "builds")]
    findings = [Finding("builds", "pass", f"{env.api}, with the seats {', '.join(env.seats)}")]
    log, again = _EpisodeLog(), _EpisodeLog()
    try:
        await first.play(env, range(_EPISODES), log)
        played = range(len(log.lengths))
        for some in [played] if env.weak_seeds and played else [played[k : k + 1] for k in played]:
            await second.play(env, some, again)
    except ArenaError as error:
        findings += [Finding("steps", "fail", str(error)), *_skip(_LATER_RULES[1:], "steps")]
    else:
        findings += [
            Finding("steps", "pass", "random legal actions raise nothing, and break no rule"),
            _observations(log),
            _endings(log, can_stall=log.endless is None and await first.can_stall(env)),
            seeds := _seeds(log, again, weak=env.weak_seeds),
            await _copies(second, env, log, repeats=seeds.status == "pass"),
            _rewards(log),
            *_notes(env, log),
        ]
    return env, [*findings, _sides(env)]


def _skip(rules: tuple[str, ...], needed: str) -> list[Finding]:
    return [skipped(rule, needed) for rule in rules]


def _record(log: _EpisodeLog, env: EnvDescription, result: StepResult, episode: int) -> None:
    log.warnings |= result.warnings
    for name, both in result.rows.items():  # A step that ends an episode also begins the next.
        if not (rows := both[both.episode == episode]):
            continue
        log.acted.update([name] * bool(rows.acts[0]))
        log.is_rewarded |= bool(rows.reward[0])
        for array in batch.arrays(rows.observation):
            if array.dtype.kind in "fi":
                log.largest = max(log.largest, np.abs(array[np.isfinite(array)]).max(initial=0))
        where = f"episode {episode}, move {rows.move[0]}"
        shown = {
            "observation": rows.observation,
            "mask": rows.mask,
            "reward": rows.reward,
            "ending": (rows.terminated, rows.truncated),
        }
        for what, values in shown.items():
            data = b"".join(array.tobytes() for array in batch.arrays(values))
            log.traces[episode].append((f"{where}: {name}'s {what}", hashlib.sha1(data).digest()))
        space = env.seats[name].observation_space
        problems = (
            []
            if _is_blank(rows, space)
            else [*_outside(f"{name}'s observation", space, rows.observation)]
        )
        if env.state_space is not None:
            problems += _outside("the state", env.state_space, rows.state)
        if problems and not log.out_of_space:
            log.out_of_space = f"{where}: {problems[0]}"


def _is_blank(rows: Rows, space: Space) -> bool:
    """The server gives a blank to an agent that was removed with no last observation."""
    pairs = zip(
        spaces.flatten(space, rows.observation), spaces.flatten(space, blank(space)), strict=True
    )
    return rows.terminated[0] and all(np.array_equal(given[0], none) for given, none in pairs)


def _outside(what: str, space: Space, values: Batch) -> Iterator[str]:
    for leaf, column in zip(spaces.leaves(space), spaces.flatten(space, values), strict=True):
        value, where = column[0, ...], f"{what}{leaf.path}"
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            yield f"{where} holds {'a NaN' if np.isnan(value).any() else 'an infinity'}"
        elif isinstance(leaf.space, Box):
            low, high = leaf.space.low, leaf.space.high
            for index in map(tuple, np.argwhere((value < low) | (value > high))[:1].tolist()):
                bounds = f"{low[index]!s} to {high[index]!s}"
                yield f"{where}{list(index) or ''} is {value[index]!s}, outside {bounds}"
        elif spaces.unstack(leaf.space, column)[0] not in leaf.space:
            yield f"{where} is {value.tolist()!r}, outside {spaces.brief(leaf.space)}"


def _observations(log: _EpisodeLog) -> Finding:
    if fault := log.warnings.get("cast") or log.out_of_space:
        return Finding("observations", "fail", fault)
    return Finding("observations", "pass", "all are finite, and within their spaces")


def _endings(log: _EpisodeLog, *, can_stall: bool) -> Finding:
    if log.endless is not None:
        detail = (
            f"episode {log.endless} had not ended after --max-steps. Truncate long episodes, or "
            "give --max-episode-steps: an evaluation or a tournament waits for every one."
        )
        return Finding("endings", "fail", detail)
    if can_stall:
        detail = (
            "random episodes end, but one that repeats an action had not after --max-steps. A "
            "trained policy may do that, so truncate long episodes, or give --max-episode-steps."
        )
        return Finding("endings", "note", detail)
    count, least, most = len(log.lengths), min(log.lengths), max(log.lengths)
    steps = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    return Finding("endings", "pass", f"{count} episodes ended, after {steps} steps")


def _seeds(log: _EpisodeLog, again: _EpisodeLog, *, weak: bool) -> Finding:
    if not again.traces:
        return skipped("seeds", "endings")
    if what := _first_difference(log, again):
        detail = (
            f"{what} differs when the seed and actions are given again to a new env. "
            "Draw only from the seed of reset(), and keep nothing from earlier episodes."
        )
        return Finding("seeds", "fail", detail)
    if weak:
        detail = "it cannot seed one episode, but the same seeds and actions give the same match"
        return Finding("seeds", "note", detail)
    return Finding("seeds", "pass", "a seed and actions give the same episode in another process")


def _first_difference(log: _EpisodeLog, again: _EpisodeLog) -> str | None:
    for episode, trace in again.traces.items():
        for (what, digest), repeat in zip(log.traces[episode], trace, strict=False):
            if (what, digest) != repeat:
                return what
    return None


async def _copies(
    tester: _EnvTester, env: EnvDescription, alone: _EpisodeLog, *, repeats: bool
) -> Finding:
    if not tester.holds_a_pair:
        return Finding("copies", "pass", "a simulator holds one copy")
    pair = _EpisodeLog()
    try:
        await tester.play_pair(env, pair)
    except ArenaError as error:
        return Finding("copies", "fail", f"with two copies in one process: {error}")
    warnings = alone.warnings | pair.warnings
    if faults := [text for cause, text in warnings.items() if cause.startswith(_SURE_CAUSES)]:
        return Finding("copies", "fail", "\n".join(faults))
    if text := warnings.get("global generator"):
        return Finding("copies", "note", f"{text} A match gives each episode its own state of it.")
    suspects = [text for cause, text in warnings.items() if cause.startswith(_LIKELY_CAUSES)]
    if repeats and (what := _first_difference(alone, pair)):
        detail = f"{what} differs while another copy is in play. Keep an episode's state on self."
        return Finding("copies", "fail", "\n".join([detail, *suspects]))
    if suspects:
        return Finding("copies", "note", "\n".join(suspects))
    if env.weak_seeds:
        return Finding("copies", "pass", "two copies can be stepped together")
    if not repeats:
        return skipped("copies", "seeds")
    return Finding("copies", "pass", "two copies in one process do not disturb each other")


def _rewards(log: _EpisodeLog) -> Finding:
    if text := log.warnings.get("rewards"):
        return Finding("rewards", "fail", text)
    if text := log.warnings.get("last alone"):
        return Finding("rewards", "note", f"{text}. A match counts last(), as PettingZoo does.")
    if not log.is_rewarded:
        detail = "every reward was 0 in random play, so a learner may have nothing to learn from"
        return Finding("rewards", "note", detail)
    return Finding("rewards", "pass", "returns add up as in upstream's own loop")


def _notes(env: EnvDescription, log: _EpisodeLog) -> Iterator[Finding]:
    """What breaks no rule, and may yet surprise."""
    if idle := [seat for seat in env.seats if seat not in log.acted]:
        yield Finding("seats", "note", f"{listed(idle)} never acted in random play")
    if text := log.warnings.get("action_masks"):
        yield Finding("masks", "note", text)
    elif any(seat.advisory_mask for seat in env.seats.values()):
        yield Finding("masks", "note", "its mask is only advice: an action outside it is legal")
    if log.largest > _FAR_FROM_UNIT:
        detail = (
            f"observations reach a size of {log.largest:.3g}. The built-in learners normalise "
            "them, and a learner of your own should."
        )
        yield Finding("scale", "note", detail)
    if huge := [seat for seat in env.seats.values() if _has_huge_bounds(seat.action_space)]:
        space = spaces.brief(huge[0].action_space)
        detail = f"{huge[0].name}'s actions, {space}, have huge bounds, and count as unbounded"
        yield Finding("bounds", "note", detail)


def _has_huge_bounds(space: Space) -> bool:
    boxes = [leaf.space for leaf in spaces.leaves(space) if leaf.dtype.kind == "f"]
    return any(
        (box.bounded_below & box.bounded_above & ~spaces.bounded(box)).any()
        for box in boxes
        if isinstance(box, Box)
    )


def _sides(env: EnvDescription) -> Finding:
    if env.sides_known:
        return Finding("sides", "pass", " | ".join(map(" ".join, env.sides)))
    detail = (
        "nothing says which seats win together, so no seats share a table and a tournament needs "
        "--format. List the sides in metadata['sides']."
    )
    return Finding("sides", "note", detail)
