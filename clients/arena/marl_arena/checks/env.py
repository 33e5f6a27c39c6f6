"""`marl check ENV`: random episodes, stepped as a match steps them, in two workers."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from marl import actions, batch, spaces
from marl.batch import Batch
from marl.description import EnvDescription
from marl.errors import ArenaError, NotFoundError
from marl.rows import Rows
from marl.spaces import Space
from marl_arena.checks.findings import Finding, skipped
from marl_server.envs.interface import Actions, EnvConfig, EpisodeSchedule, StepResult
from marl_server.limits import Limits
from marl_server.workers.local import LocalWorker

_EPISODES, _ENOUGH_STEPS = 10, 2_000
_BUILD_SECONDS = 120.0
_LATER_RULES = ("steps", "observations", "endings", "seeds")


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


class _EnvTester:
    """Runs the env in a worker, so that a hang or a crash can be reported."""

    def __init__(self, config: EnvConfig, max_steps: int, timeout: float) -> None:
        self._config, self._max_steps, self._timeout = config, max_steps, timeout
        self._limits = Limits.of({})
        self._worker: LocalWorker | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    async def describe(self) -> EnvDescription:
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
                result = await self._call(self._timeout, "step", _random_actions(env, result, rng))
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

    async def _call(self, seconds: float, method: str, *arguments: object) -> Any:
        self._worker = self._worker or await LocalWorker.start(self._limits.worker_bytes)
        self._worker.send(method, *arguments)
        try:
            return await self._worker.receive(seconds)
        except TimeoutError as where:
            hangs = f"the env hangs: its {method} took over {seconds:g} s"
            raise ArenaError(f"{hangs}\n{where}".rstrip()) from None
        except MemoryError:
            beyond = self._limits.beyond("worker_bytes")
            raise ArenaError(f"the env needs memory {beyond}") from None


def check_env(
    config: EnvConfig, max_steps: int, timeout: float
) -> tuple[EnvDescription | None, list[Finding]]:
    async def in_workers() -> tuple[EnvDescription | None, list[Finding]]:
        first, second = (_EnvTester(config, max_steps, timeout) for _ in range(2))
        with closing(first), closing(second):
            return await _check(first, second)

    return asyncio.run(in_workers())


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
        for episode in range(len(log.lengths)):
            await second.play(env, range(episode, episode + 1), again)
    except ArenaError as error:
        findings += [Finding("steps", "fail", str(error)), *_skip(_LATER_RULES[1:], "steps")]
    else:
        findings += [
            Finding("steps", "pass", "random legal actions raise nothing, and break no rule"),
            _observations(log),
            _endings(log),
            _seeds(log, again),
        ]
    return env, [*findings, _sides(env)]


def _skip(rules: tuple[str, ...], needed: str) -> list[Finding]:
    return [skipped(rule, needed) for rule in rules]


def _random_actions(
    env: EnvDescription, result: StepResult, rng: np.random.Generator
) -> dict[str, Actions]:
    return {
        rows.seat: Actions(
            rows.copy, actions.sample(env.seats[rows.seat].action_space, len(rows), rows.mask, rng)
        )
        for rows in filter(None, map(Rows.acting, result.rows.values()))
    }


def _record(log: _EpisodeLog, env: EnvDescription, result: StepResult, episode: int) -> None:
    for name, both in result.rows.items():  # A step that ends an episode also begins the next.
        if not (rows := both[both.episode == episode]):
            continue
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
            [] if _is_blank(rows) else [*_outside(f"{name}'s observation", space, rows.observation)]
        )
        if env.state_space is not None:
            problems += _outside("the state", env.state_space, rows.state)
        if problems and not log.out_of_space:
            log.out_of_space = f"{where}: {problems[0]}"


def _is_blank(rows: Rows) -> bool:
    """The server gives zeros to an agent that was removed with no last observation."""
    return rows.terminated[0] and not any(map(np.count_nonzero, batch.arrays(rows.observation)))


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
    if log.out_of_space:
        return Finding("observations", "fail", log.out_of_space)
    return Finding("observations", "pass", "all are finite, and within their spaces")


def _endings(log: _EpisodeLog) -> Finding:
    if log.endless is not None:
        detail = (
            f"episode {log.endless} had not ended after --max-steps. Truncate long episodes: "
            "an evaluation or a tournament waits for every one."
        )
        return Finding("endings", "fail", detail)
    count, least, most = len(log.lengths), min(log.lengths), max(log.lengths)
    steps = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    return Finding("endings", "pass", f"{count} episodes ended, after {steps} steps")


def _seeds(log: _EpisodeLog, again: _EpisodeLog) -> Finding:
    if not again.traces:
        return skipped("seeds", "endings")
    for episode, trace in again.traces.items():
        for (what, digest), repeat in zip(log.traces[episode], trace, strict=False):
            if (what, digest) != repeat:
                detail = (
                    f"{what} differs when the seed and actions are given again to a new env. "
                    "Draw only from the seed of reset(), and keep nothing from earlier episodes."
                )
                return Finding("seeds", "fail", detail)
    return Finding("seeds", "pass", "a seed and actions give the same episode in another process")


def _sides(env: EnvDescription) -> Finding:
    if env.sides_known:
        return Finding("sides", "pass", " | ".join(map(" ".join, env.sides)))
    detail = (
        "nothing says which seats win together, so no seats share a table and a tournament needs "
        "--format. List the sides in metadata['sides']."
    )
    return Finding("sides", "note", detail)
