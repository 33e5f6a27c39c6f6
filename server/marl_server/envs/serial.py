"""Vectorises any env, by stepping instances of it one after another."""

import math
import reprlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.description import EnvDescription
from marl.errors import ArenaError
from marl.spaces import Space
from marl.system.references import users_traceback
from marl_server.envs.adapters import Agent, ApiViolation, EnvAdapter, Info
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.columns import Columns, ObservationReader
from marl_server.envs.interface import Actions, Episodes, EpisodeSchedule, StepResult

_SEEDS_AT_ONCE = 256
_START_SECONDS = 0.5


@dataclass(slots=True)
class _SeatProgress:
    """One seat's rewards and moves in an episode."""

    columns: Columns
    moves: int = 0
    pending_reward: float = 0.0
    """The reward since its previous row."""
    total: float = 0.0
    ended: bool = False
    last_numbers: dict[str, float] = field(default_factory=dict)


class _ProgressByAgent(dict[Agent, _SeatProgress]):
    def __missing__(self, agent: Agent) -> _SeatProgress:
        raise ApiViolation(f"its agent {agent!r} is not among its possible_agents")


class Episode:
    """A `StepListener` that tracks each seat's accumulated reward, and writes its rows."""

    def __init__(
        self,
        copy: int,
        number: int,
        columns: Mapping[Agent, Columns],
        read_state: Callable[[], Any] | None,
    ) -> None:
        self.number = number
        self.length = 0
        self.waiting = False
        """Whether some seat has been asked to act since the last step."""
        self.seats = _ProgressByAgent(
            {agent: _SeatProgress(seat) for agent, seat in columns.items()}
        )
        self._copy = copy
        self._read_state = read_state
        self._state: Any = None

    def count_step(self) -> None:
        """Call before each step."""
        self.length += 1
        self.waiting = False
        self._state = None

    def on_reward(self, agent: Agent, reward: Any) -> None:
        progress = self.seats[agent]
        if type(reward) is not float:
            reward = _as_float(agent, reward)
        if not math.isfinite(reward):
            raise ApiViolation(f"{agent}'s reward is {'NaN' if math.isnan(reward) else reward}")
        if progress.ended and reward:
            raise ApiViolation(
                f"{agent} got the reward {reward} after it was terminated or truncated. "
                "Keep an agent in play for as long as it can earn."
            )
        progress.pending_reward += reward
        progress.total += reward

    def on_observation(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        progress = self.seats[agent]
        if terminated or truncated:
            if progress.ended:
                return
            progress.ended = True
            progress.last_numbers = _numbers(info)
        elif progress.ended:
            raise ApiViolation(f"{agent} came back after it was terminated or truncated")
        else:
            self.waiting = True
        if self._read_state and self._state is None:
            self._state = self._read_state()
        place = self._copy, self.number, progress.moves
        progress.columns.add(
            place,
            observation,
            progress.pending_reward,
            bool(terminated),
            bool(truncated),
            info,
            self._state,
        )
        progress.moves += 1
        progress.pending_reward = 0.0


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
    ) -> None:
        self._builder, self._voids = builder, voids
        self._states = None
        if grant_state and env.state_space is not None:
            self._states = ObservationReader(env.state_space, "the state")
        seats = dict(zip(agents, env.seats.values(), strict=True))
        self._columns = {a: Columns(seat, grant_info, self._states) for a, seat in seats.items()}
        self._seats = [(a, seat.name, _splitter(seat.action_space)) for a, seat in seats.items()]
        self._due = {
            first % schedule.stride: _seeded_episodes(schedule, first)
            for first in schedule.first.tolist()
        }
        self._adapters: dict[int, EnvAdapter] = {}
        self._episodes: dict[int, Episode] = {}
        self._voided: dict[int, str] = {}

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
                self._adapters[copy].step(by_copy[copy], episode)
            except Exception as error:
                self._fail(copy, episode.number, error)
                continue
            if not episode.waiting:
                finished.append(self._episodes.pop(copy))
                self._begin(copy)
        return self._result(len(by_copy), finished)

    def close(self) -> None:
        """Envs are closed only here, all together: closing one may quit pygame under the rest."""
        adapters, self._adapters = self._adapters, {}
        try:
            with ExitStack() as stack:
                for adapter in adapters.values():
                    stack.callback(adapter.env.close)
        except Exception as error:
            id, trace = self._builder.entry.id, users_traceback(error)
            raise ArenaError(f"env {id!r} raised while it was closed:\n{trace}") from None

    def _begin(self, copy: int) -> None:
        """Begin the copy's next episode, if it has one."""
        if (due := next(self._due[copy], None)) is None:
            return
        number, seed = due
        try:
            if copy not in self._adapters or self._builder.entry.facts.rebuild:
                self._adapters[copy] = self._builder.build()
            adapter, states = self._adapters[copy], self._states
            read_state = (lambda: states.read(adapter.env.state())) if states else None
            self._episodes[copy] = episode = Episode(copy, number, self._columns, read_state)
            adapter.reset(seed, episode)
            if not episode.waiting:
                raise ApiViolation("no agent can act after reset()")
        except Exception as error:
            self._fail(copy, number, error)

    def _result(self, steps: int, finished: Sequence[Episode]) -> StepResult:
        taken = map(Columns.take, self._columns.values())
        rows = {some.seat: some for some in taken if some is not None}
        voided, self._voided = self._voided, {}
        return StepResult(rows, steps, summarise(finished) if finished else None, voided)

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
        self._adapters.pop(copy, None)  # Its state is unknown, so the next episode gets a new one.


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


def summarise(episodes: Sequence[Episode]) -> Episodes:
    infos: dict[tuple[str, str], Array] = {}
    for row, episode in enumerate(episodes):
        for progress in episode.seats.values():
            for name, value in progress.last_numbers.items():
                key = progress.columns.seat.name, name
                if key not in infos:
                    infos[key] = np.full(len(episodes), np.nan)
                infos[key][row] = value
    return Episodes(
        np.array([episode.number for episode in episodes], np.int64),
        np.array([episode.length for episode in episodes], np.int64),
        np.array([[a.total for a in episode.seats.values()] for episode in episodes]),
        np.zeros(len(episodes)),
        infos,
    )


def _as_float(agent: Agent, reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise ApiViolation(f"{agent}'s reward is {reprlib.repr(reward)}, not a number") from None


def _numbers(info: Info) -> dict[str, float]:
    return {
        str(name): float(value)
        for name, value in (info or {}).items()
        if isinstance(value, int | float | np.integer | np.floating | np.bool_)
    }
