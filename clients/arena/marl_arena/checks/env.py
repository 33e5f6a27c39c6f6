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
from marl_server.envs.copies import Actions, Outcome, Recipe, Schedule
from marl_server.limits import Limits
from marl_server.workers.local import LocalWorker

_EPISODES, _ENOUGH_STEPS = 10, 2_000
_BUILD_SECONDS = 120.0
_LATER_RULES = ("steps", "observations", "endings", "seeds")


@dataclass
class _Trial:
    """What came of some episodes."""

    traces: dict[int, list[tuple[str, bytes]]] = field(default_factory=lambda: defaultdict(list))
    """By episode: what each row showed, by name, and its digest."""
    lengths: list[int] = field(default_factory=list)
    """Of the episodes that ended."""
    endless: int | None = None
    stray: str | None = None
    """The first observation that was outside its space."""


class _Bench:
    """A worker, so that an env which hangs or crashes is reported like any other."""

    def __init__(self, recipe: Recipe, max_steps: int, timeout: float) -> None:
        self._recipe, self._max_steps, self._timeout = recipe, max_steps, timeout
        self._limits = Limits.of({})
        self._worker: LocalWorker | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    async def describe(self) -> EnvDescription:
        env: EnvDescription = await self._call(_BUILD_SECONDS, "describe", self._recipe)
        return env

    async def play(self, env: EnvDescription, episodes: range, trial: _Trial) -> None:
        """In one new instance. An episode's actions depend only on its number and its masks."""
        recipe = replace(self._recipe, grant_state=env.state_space is not None)
        schedule = Schedule(0, 1, np.array([episodes.start]), episodes.stop)
        outcome: Outcome = await self._call(_BUILD_SECONDS, "open", recipe, schedule)
        for episode in episodes:
            rng = np.random.default_rng(episode)
            _record(trial, env, outcome, episode)
            for _ in range(self._max_steps):
                outcome = await self._call(self._timeout, "step", _draw(env, outcome, rng))
                _record(trial, env, outcome, episode)
                if outcome.finished:
                    trial.lengths.append(int(outcome.finished.length[0]))
                    break
            else:
                trial.endless = episode
                break
            if episode and sum(trial.lengths) >= _ENOUGH_STEPS:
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
    recipe: Recipe, max_steps: int, timeout: float
) -> tuple[EnvDescription | None, list[Finding]]:
    async def in_workers() -> tuple[EnvDescription | None, list[Finding]]:
        first, second = (_Bench(recipe, max_steps, timeout) for _ in range(2))
        with closing(first), closing(second):
            return await _check(first, second)

    return asyncio.run(in_workers())


async def _check(first: _Bench, second: _Bench) -> tuple[EnvDescription | None, list[Finding]]:
    try:
        env = await first.describe()
    except NotFoundError:
        raise
    except ArenaError as error:
        return None, [Finding("builds", "fail", str(error)), *_skip(_LATER_RULES, "builds")]
    findings = [Finding("builds", "pass", f"{env.api}, with the seats {', '.join(env.seats)}")]
    trial, again = _Trial(), _Trial()
    try:
        await first.play(env, range(_EPISODES), trial)
        for episode in range(len(trial.lengths)):
            await second.play(env, range(episode, episode + 1), again)
    except ArenaError as error:
        findings += [Finding("steps", "fail", str(error)), *_skip(_LATER_RULES[1:], "steps")]
    else:
        findings += [
            Finding("steps", "pass", "random legal actions raise nothing, and break no rule"),
            _observations(trial),
            _endings(trial),
            _seeds(trial, again),
        ]
    return env, [*findings, _sides(env)]


def _skip(rules: tuple[str, ...], needed: str) -> list[Finding]:
    return [skipped(rule, needed) for rule in rules]


def _draw(env: EnvDescription, outcome: Outcome, rng: np.random.Generator) -> dict[str, Actions]:
    return {
        rows.seat: Actions(
            rows.copy, actions.sample(env.seats[rows.seat].action_space, len(rows), rows.mask, rng)
        )
        for rows in filter(None, map(Rows.acting, outcome.rows.values()))
    }


def _record(trial: _Trial, env: EnvDescription, outcome: Outcome, episode: int) -> None:
    for name, both in outcome.rows.items():  # A step that ends an episode also begins the next.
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
            trial.traces[episode].append((f"{where}: {name}'s {what}", hashlib.sha1(data).digest()))
        space = env.seats[name].observation_space
        strays = (
            [] if _is_blank(rows) else [*_outside(f"{name}'s observation", space, rows.observation)]
        )
        if env.state_space is not None:
            strays += _outside("the state", env.state_space, rows.state)
        if strays and not trial.stray:
            trial.stray = f"{where}: {strays[0]}"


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


def _observations(trial: _Trial) -> Finding:
    if trial.stray:
        return Finding("observations", "fail", trial.stray)
    return Finding("observations", "pass", "all are finite, and within their spaces")


def _endings(trial: _Trial) -> Finding:
    if trial.endless is not None:
        detail = (
            f"episode {trial.endless} had not ended after --max-steps. Truncate long episodes: "
            "an evaluation or a tournament waits for every one."
        )
        return Finding("endings", "fail", detail)
    count, least, most = len(trial.lengths), min(trial.lengths), max(trial.lengths)
    steps = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    return Finding("endings", "pass", f"{count} episodes ended, after {steps} steps")


def _seeds(trial: _Trial, again: _Trial) -> Finding:
    if not again.traces:
        return skipped("seeds", "endings")
    for episode, trace in again.traces.items():
        for (what, digest), repeat in zip(trial.traces[episode], trace, strict=False):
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
