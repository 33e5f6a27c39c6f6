"""Vectorises any env, by stepping instances of it one after another."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from marl import batch, spaces
from marl.batch import Batch
from marl.description import EnvDescription
from marl.envs.adapters import Agent, ApiViolation, EnvAdapter
from marl.envs.masks import mask_method
from marl.errors import ArenaError
from marl.spaces import Space
from marl.system.references import users_traceback
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.columns import Columns, ObservationReader
from marl_server.envs.episode import Episode, Readers, summarise
from marl_server.envs.interface import (
    ENDLESS,
    ENDLESS_STEPS,
    Actions,
    EpisodeSchedule,
    StepResult,
    about_env,
)
from marl_server.envs.isolation import Isolation

_SEEDS_AT_ONCE = 256
_START_SECONDS = 0.5
_HARMLESS = ("last alone",)


class _Instance(NamedTuple):
    adapter: EnvAdapter
    readers: Readers


class SerialCopies:
    """Implements `EnvCopies` with one instance of the env for each copy."""

    def __init__(
        self,
        builder: EnvBuilder,
        env: EnvDescription,
        agents: Sequence[Agent],
        schedule: EpisodeSchedule,
        *,
        grant_info: bool = False,
        grant_state: bool = False,
        voids: bool = False,
        diagnoses: bool = False,
    ) -> None:
        self._builder, self._env, self._voids = builder, env, voids
        self._warnings: dict[str, str] = {}
        self._unreported = () if diagnoses else _HARMLESS
        self._states = None
        if grant_state and env.state_space is not None:
            self._states = ObservationReader(env.state_space, "the state", self._warnings)
        seats = dict(zip(agents, env.seats.values(), strict=True))
        self._columns = {
            agent: Columns(seat, grant_info, self._states, self._warnings)
            for agent, seat in seats.items()
        }
        self._seats = [(a, seat.name, _splitter(seat.action_space)) for a, seat in seats.items()]
        self._due = {
            first % schedule.stride: _seeded_episodes(schedule, first)
            for first in schedule.first.tolist()
        }
        self._instances: dict[int, _Instance] = {}
        self._episodes: dict[int, Episode] = {}
        self._voided: dict[int, str] = {}
        self._isolation = Isolation(
            self._warnings, swaps_generators=not diagnoses, watches=not builder.entry.upstream
        )

    def warn(self, cause: str, text: str) -> None:
        self._warnings.setdefault(cause, text)

    def start(self) -> StepResult:
        # Only a caller that handles voided episodes calls `start` again.
        until = time.monotonic() + (_START_SECONDS if self._voids else math.inf)
        for copy in self._due:
            if copy not in self._episodes:
                self._begin(copy)
                if time.monotonic() > until and copy in self._episodes:
                    return replace(self._result(0, []), more=True)
        return self._result(0, [])

    def step(self, actions: Mapping[str, Actions]) -> StepResult:
        self._isolation.before_tick()
        by_copy: dict[int, dict[Agent, Any]] = defaultdict(dict)
        for agent, name, split in self._seats:
            if name in actions:
                copies, chosen = actions[name]
                for copy, action in zip(copies.tolist(), split(chosen), strict=True):
                    by_copy[copy][agent] = action

        finished = []
        for copy in sorted(by_copy):
            episode = self._episodes[copy]
            try:
                self._step(self._instances[copy].adapter, by_copy[copy], episode)
            except Exception as error:
                self._fail(copy, episode.number, error)
                continue
            if not episode.waiting:
                finished.append(self._episodes.pop(copy))
                self._begin(copy)
        self._isolation.after_tick()
        return self._result(len(by_copy), finished)

    def close(self) -> None:
        """Envs are closed only here, all together: closing one may quit pygame under the rest."""
        instances, self._instances = self._instances, {}
        try:
            with ExitStack() as stack:
                for instance in instances.values():
                    stack.callback(instance.adapter.env.close)
        except Exception as error:
            id, trace = self._builder.entry.id, users_traceback(error)
            raise ArenaError(f"env {id!r} raised while it was closed:\n{trace}") from None

    def _step(self, adapter: EnvAdapter, actions: dict[Agent, Any], episode: Episode) -> None:
        episode.count_step()
        episode.is_cut_off = episode.length == self._env.max_episode_steps
        self._isolation.generators.run(episode.generator_states, adapter.step, actions, episode)
        if episode.is_cut_off:
            adapter.report_waiting(episode)
        if episode.length == ENDLESS_STEPS and episode.waiting and not self._env.has_time_limit:
            episode.on_warning("endless", ENDLESS)

    def _begin(self, copy: int) -> None:
        """Begin the copy's next episode, if it has one."""
        if (due := next(self._due[copy], None)) is None:
            return
        number, seed = due
        try:
            if copy not in self._instances or self._builder.entry.facts.rebuild:
                self._instances[copy] = self._build(copy)
            adapter, readers = self._instances[copy]
            episode = Episode(copy, number, self._columns, readers, self._warnings)
            self._episodes[copy], episode.generator_states = (
                episode,
                self._isolation.generators.seed(seed),
            )
            self._isolation.generators.run(episode.generator_states, adapter.reset, seed, episode)
            if not episode.waiting:
                raise ApiViolation("no agent can act after reset()")
        except Exception as error:
            self._fail(copy, number, error)

    def _build(self, copy: int) -> _Instance:
        adapter, states = self._isolation.admit(copy, self._builder.build()), self._states
        mask_of = mask_method(adapter)
        if mask_of and not any(seat.masked for seat in self._env.seats.values()):
            self.warn(
                "action_masks",
                "its action_masks() is not used: it fails, or does not fit the actions, or the "
                "run was begun without it",
            )
        read_state = (lambda: states.read(adapter.env.state())) if states else None
        return _Instance(adapter, Readers(read_state, mask_of))

    def _result(self, steps: int, finished: Sequence[Episode]) -> StepResult:
        taken = map(Columns.take, self._columns.values())
        rows = {some.seat: some for some in taken if some is not None}
        voided, self._voided = self._voided, {}
        warnings = {
            cause: about_env(self._env.id, text)
            for cause, text in self._warnings.items()
            if cause not in self._unreported
        }
        episodes = summarise(finished) if finished else None
        return StepResult(rows, steps, episodes, voided, warnings=warnings)

    def _fail(self, copy: int, episode: int, error: Exception) -> None:
        if isinstance(error, MemoryError):
            raise error
        what = (
            error
            if isinstance(error, ApiViolation)
            else f"the env raised:\n{users_traceback(error)}"
        )
        reason = f"env {self._builder.entry.id!r}, episode {episode}: {what}"
        if not self._voids:
            raise ArenaError(reason) from error
        self._voided[episode] = reason
        self._episodes.pop(copy, None)
        self._instances.pop(copy, None)  # Its state is unknown, so the next episode gets a new one.


def _seeded_episodes(schedule: EpisodeSchedule, first: int) -> Iterator[tuple[int, int]]:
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
