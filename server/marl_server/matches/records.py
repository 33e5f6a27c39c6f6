"""Logs of actions, from which an episode can be replayed: for records, and for the live page."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, get_args

import numpy as np

from marl import batch, spaces
from marl.description import Api, EnvDescription
from marl.errors import InputError
from marl_server.envs.interface import Actions, Episodes, EpisodeSchedule
from marl_server.matches.episode_tracker import EpisodeTracker

VERSION = 1
_MOST_STEPS = 20_000
_FIRST = np.array([0])  # An array, so that the row is copied and the rest are freed.


@dataclass(frozen=True)
class Record:
    """One line of `--record`, as `RecordWriter` writes it."""

    env: str
    kwargs: dict[str, Any]
    episode: int
    seed: int
    actions: list[dict[str, Any]]
    returns: dict[str, float]
    api: Api

    @classmethod
    def parse(cls, line: str | bytes, where: str) -> Self:
        try:
            fields = json.loads(line)
            if (found := fields["version"]) != VERSION:
                raise InputError(f"{where} has format {found!r}, and this version reads {VERSION}")
            if fields["api"] not in get_args(Api):
                raise ValueError(f"its api is {fields['api']!r}")
            return cls(
                env=str(fields["env"]),
                kwargs=dict(fields["kwargs"]),
                api=fields["api"],
                episode=int(fields["episode"]),
                seed=int(fields["seed"]),
                actions=list(map(dict, fields["actions"])),
                returns={seat: float(total) for seat, total in dict(fields["returns"]).items()},
            )
        except KeyError as error:
            raise InputError(f"{where} is not a record: it lacks {error}") from None
        except (TypeError, ValueError) as error:
            raise InputError(f"{where} is not a record: {error}") from None


class RecordWriter:
    """Collects every copy's actions, and writes a line of JSON for each finished episode."""

    def __init__(self, env: EnvDescription, schedule: EpisodeSchedule) -> None:
        self._env, self._schedule = env, schedule
        self._steps: list[list[dict[str, Any]]] = [[] for _ in range(schedule.stride)]

    def record(self, actions: Mapping[str, Actions]) -> None:
        """Call this with the actions of each tick."""
        steps: dict[int, dict[str, Any]] = {}
        for name, seat in self._env.seats.items():
            if name in actions:
                values = spaces.unstack(seat.action_space, actions[name].action)
                for copy, value in zip(actions[name].copy.tolist(), values, strict=True):
                    steps.setdefault(copy, {})[name] = value
        for copy, step in steps.items():
            self._steps[copy].append(step)

    def steps(self, copy: int) -> list[dict[str, Any]]:
        """The actions so far in the copy's open episode."""
        return self._steps[copy]

    def forget(self, episodes: Iterable[int]) -> None:
        for episode in episodes:
            self._steps[episode % self._schedule.stride].clear()

    def finish(self, episodes: Episodes) -> list[str]:
        lines = []
        seeds = self._schedule.seeds(episodes.episode)
        for episode, seed, returns in zip(episodes.episode, seeds, episodes.returns, strict=True):
            steps = self._steps[episode % self._schedule.stride]
            record = {
                "version": VERSION,
                "env": self._env.id,
                "kwargs": self._env.kwargs,
                "api": self._env.api,
                "episode": episode,
                "seed": seed,
                "actions": steps,
                "returns": dict(zip(self._env.seats, returns, strict=True)),
            }
            lines.append(json.dumps(record, default=lambda array: array.tolist()))
            steps.clear()
        return lines


@dataclass(eq=False)
class LoggedEpisode:
    """An episode's seed, and its actions so far."""

    env: EnvDescription
    episode: int
    seed: int
    replays: bool = True
    """Whether these give the same episode in one copy of the env."""
    steps: list[dict[str, Any]] = field(default_factory=list)
    """The action of each seat that acted, as in a record."""


class ActionLog:
    """Logs the first copy's actions while a page is watching, so that a worker can render them."""

    def __init__(
        self,
        env: EnvDescription,
        schedule: EpisodeSchedule,
        tracker: EpisodeTracker,
        recorder: RecordWriter | None,
    ) -> None:
        self._env, self._schedule, self._tracker, self._recorder = env, schedule, tracker, recorder
        self._listeners: list[Callable[[], None]] = []
        # The latest two, since a final row comes a step late.
        self._episodes: list[LoggedEpisode] = []
        self._has_missed = False
        self._partial = -1  # The episode whose start was missed.

    @contextmanager
    def watching(self, on_step: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keep logging during the block, and call `on_step` after each logged step."""
        if self._has_missed:
            self._has_missed = False
            self._catch_up()
        self._listeners.append(on_step)
        try:
            yield
        finally:
            self._listeners.remove(on_step)
            if not self._listeners:
                self._episodes, self._has_missed = (
                    [],
                    any(logged.steps for logged in self._episodes),
                )

    def record(self, actions: Mapping[str, Actions]) -> None:
        """Call this with the actions of each tick, before the envs step."""
        if not self._listeners:
            self._has_missed = True
            return
        step = {
            seat: spaces.unstack(self._env.seats[seat].action_space, batch.take(action, _FIRST))[0]
            for seat, (copy, action) in actions.items()
            if len(copy) and copy[0] == 0
        }
        if step and (logged := self.get(self._current())) and len(logged.steps) < _MOST_STEPS:
            logged.steps.append(step)
            for listener in self._listeners:
                listener()

    def get(self, episode: int) -> LoggedEpisode | None:
        """The episode's log. None if it is not the first copy's, or began before logging did."""
        for logged in self._episodes:
            if logged.episode == episode:
                return logged
        if episode != self._current() or episode == self._partial or not (new := self.start()):
            return None
        self._episodes = [*self._episodes[-1:], new]
        return new

    def start(self) -> LoggedEpisode | None:
        """A log of the open episode's start, if there is one. No steps are ever added to it."""
        episode, budget = self._current(), self._schedule.episodes
        if budget and episode >= budget:
            return None
        seed = self._schedule.seeds(np.array([episode])).item()
        replays = not self._env.weak_seeds or self._schedule.stride == 1
        return LoggedEpisode(self._env, episode, seed, replays)

    def latest(self) -> LoggedEpisode | None:
        return self.get(self._current()) or next(reversed(self._episodes), None)

    def is_over(self, logged: LoggedEpisode) -> bool:
        return logged.episode != self._current() or len(logged.steps) == _MOST_STEPS

    def _catch_up(self) -> None:
        """Fill in the steps from before logging began, which only a recorder has."""
        if not self._recorder:
            self._partial = self._current()
        elif logged := self.get(self._current()):
            logged.steps = self._recorder.steps(0)[:_MOST_STEPS]

    def _current(self) -> int:
        return int(self._tracker.current[0])
