"""Copies that are instances of the upstream env, stepped one after another."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from marl import batch, spaces
from marl.batch import Batch
from marl.description import EnvDescription
from marl.errors import ArenaError
from marl.references import users_traceback
from marl.spaces import Space
from marl_server.envs.building import Builder
from marl_server.envs.columns import Columns, Reader
from marl_server.envs.copies import Actions, Outcome, Schedule
from marl_server.envs.episode import Episode, summarise
from marl_server.envs.games import Agent, BrokenRule, Game

_SEEDS_AT_ONCE = 256
_START_SECONDS = 0.5


class Instances:
    """Implements `Copies` for any env."""

    def __init__(
        self,
        builder: Builder,
        env: EnvDescription,
        agents: Sequence[Agent],
        schedule: Schedule,
        *,
        grant_info: bool = False,
        grant_state: bool = False,
        voids: bool = False,
    ) -> None:
        self._builder, self._voids = builder, voids
        self._states = None
        if grant_state and env.state_space is not None:
            self._states = Reader(env.state_space, "the state")
        seats = dict(zip(agents, env.seats.values(), strict=True))
        self._columns = {a: Columns(seat, grant_info, self._states) for a, seat in seats.items()}
        self._seats = [(a, seat.name, _splitter(seat.action_space)) for a, seat in seats.items()]
        self._due = {
            first % schedule.stride: _seeded_episodes(schedule, first)
            for first in schedule.first.tolist()
        }
        self._games: dict[int, Game] = {}
        self._episodes: dict[int, Episode] = {}
        self._voided: dict[int, str] = {}

    def start(self) -> Outcome:
        # Only a caller that can mend void episodes knows to call again.
        until = time.monotonic() + (_START_SECONDS if self._voids else math.inf)
        for copy in self._due:
            if copy not in self._episodes:
                self._begin(copy)
                if time.monotonic() > until and copy in self._episodes:
                    return replace(self._outcome(0, []), more=True)
        return self._outcome(0, [])

    def step(self, actions: Mapping[str, Actions]) -> Outcome:
        by_copy: dict[int, dict[Agent, Any]] = defaultdict(dict)
        for agent, name, split in self._seats:
            if name in actions:
                copies, chosen = actions[name]
                for copy, action in zip(copies.tolist(), split(chosen), strict=True):
                    by_copy[copy][agent] = action

        finished = []
        for copy in sorted(by_copy):
            episode = self._episodes[copy]
            episode.count_step()
            try:
                self._games[copy].step(by_copy[copy], episode)
            except Exception as error:
                self._fail(copy, episode.number, error)
                continue
            if not episode.waiting:
                finished.append(self._episodes.pop(copy))
                self._begin(copy)
        return self._outcome(len(by_copy), finished)

    def close(self) -> None:
        """Envs are closed only here, all together: closing one may quit pygame under the rest."""
        games, self._games = self._games, {}
        try:
            with ExitStack() as stack:
                for game in games.values():
                    stack.callback(game.env.close)
        except Exception as error:
            id, trace = self._builder.entry.id, users_traceback(error)
            raise ArenaError(f"env {id!r} raised while it was closed:\n{trace}") from None

    def _begin(self, copy: int) -> None:
        """Begin the copy's next episode, if it has one."""
        if (due := next(self._due[copy], None)) is None:
            return
        number, seed = due
        try:
            if copy not in self._games or self._builder.entry.facts.rebuild:
                self._games[copy] = self._builder.build()
            game, states = self._games[copy], self._states
            read_state = (lambda: states.read(game.env.state())) if states else None
            self._episodes[copy] = episode = Episode(copy, number, self._columns, read_state)
            game.reset(seed, episode)
            if not episode.waiting:
                raise BrokenRule("no agent can act after reset()")
        except Exception as error:
            self._fail(copy, number, error)

    def _outcome(self, steps: int, finished: Sequence[Episode]) -> Outcome:
        taken = map(Columns.take, self._columns.values())
        rows = {some.seat: some for some in taken if some is not None}
        voided, self._voided = self._voided, {}
        return Outcome(rows, steps, summarise(finished) if finished else None, voided)

    def _fail(self, copy: int, episode: int, error: Exception) -> None:
        if isinstance(error, MemoryError):
            raise error
        what = (
            error if isinstance(error, BrokenRule) else f"the env raised:\n{users_traceback(error)}"
        )
        reason = f"env {self._builder.entry.id!r}, episode {episode}: {what}"
        if not self._voids:
            raise ArenaError(reason) from error
        self._voided[episode] = reason
        self._episodes.pop(copy, None)
        self._games.pop(copy, None)  # Its state is unknown, so the next episode gets a new one.


def _seeded_episodes(schedule: Schedule, first: int) -> Iterator[tuple[int, int]]:
    """One copy's episodes and their seeds, as Python ints: some envs accept no other."""
    span = schedule.stride * _SEEDS_AT_ONCE
    for start in count(first, span):
        episodes = np.arange(start, start + span, schedule.stride)
        for episode, seed in zip(episodes.tolist(), schedule.seeds(episodes).tolist(), strict=True):
            if schedule.episodes is not None and episode >= schedule.episodes:
                return
            yield episode, seed


def _splitter(space: Space) -> Callable[[Batch], list[Any]]:
    """A quick `spaces.unstack` for this space. Its arrays are copies, which an env may write to."""
    if isinstance(space, Discrete):
        return np.ndarray.tolist
    if space.shape:
        return lambda actions: list(actions.copy())
    return lambda actions: spaces.unstack(space, batch.apply(np.copy, actions))
