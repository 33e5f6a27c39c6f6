"""The first copy's actions, kept only while somebody looks, so that it can be drawn elsewhere."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from marl import batch, spaces
from marl.batch import Batch
from marl.description import EnvDescription
from marl_server.envs.copies import Actions, Schedule
from marl_server.matches.ledger import Ledger
from marl_server.matches.recorder import Recorder

_MOST_STEPS = 20_000
_FIRST_ROW = np.array([0])  # An array, so that the row is copied and the rest are freed.


@dataclass(eq=False)
class Take:
    """An episode from its start, as far as it has been played."""

    env: EnvDescription
    episode: int
    seed: int
    steps: list[dict[str, Batch]] = field(default_factory=list)
    """The seats that acted, each with a batch of one action."""


class Tap:
    def __init__(
        self, env: EnvDescription, schedule: Schedule, ledger: Ledger, recorder: Recorder | None
    ) -> None:
        self._env, self._schedule, self._ledger, self._recorder = env, schedule, ledger, recorder
        self._listeners: list[Callable[[], None]] = []
        self._takes: list[Take] = []  # The latest two, since a final row comes a step late.
        self._has_missed = False
        self._spoilt = -1  # The episode whose start was missed.

    @contextmanager
    def held(self, on_step: Callable[[], None] = lambda: None) -> Iterator[None]:
        if self._has_missed:
            self._has_missed = False
            self._catch_up()
        self._listeners.append(on_step)
        try:
            yield
        finally:
            self._listeners.remove(on_step)
            if not self._listeners:
                self._takes, self._has_missed = [], any(take.steps for take in self._takes)

    def note(self, actions: Mapping[str, Actions]) -> None:
        """Call this with the actions of each tick, before the envs step."""
        if not self._listeners:
            self._has_missed = True
            return
        step = {
            seat: batch.take(action, _FIRST_ROW)
            for seat, (copy, action) in actions.items()
            if len(copy) and copy[0] == 0
        }
        if step and (take := self.take(self._current())) and len(take.steps) < _MOST_STEPS:
            take.steps.append(step)
            for listener in self._listeners:
                listener()

    def take(self, episode: int) -> Take | None:
        """None if the episode is not the first copy's, or began before anybody looked."""
        for take in self._takes:
            if take.episode == episode:
                return take
        if episode != self._current() or episode == self._spoilt or not (new := self.start()):
            return None
        self._takes = [*self._takes[-1:], new]
        return new

    def start(self) -> Take | None:
        """Of the open episode, if there is one. It has no steps, and is given none."""
        episode, budget = self._current(), self._schedule.episodes
        if budget and episode >= budget:
            return None
        return Take(self._env, episode, self._schedule.seeds(np.array([episode])).item())

    def latest(self) -> Take | None:
        return self.take(self._current()) or next(reversed(self._takes), None)

    def is_over(self, take: Take) -> bool:
        return take.episode != self._current() or len(take.steps) == _MOST_STEPS

    def _catch_up(self) -> None:
        """Only a match that keeps records knows the steps that nobody saw."""
        if not self._recorder:
            self._spoilt = self._current()
        elif take := self.take(self._current()):
            seats = self._env.seats
            take.steps = [
                {name: spaces.stack(seats[name].action_space, [one]) for name, one in step.items()}
                for step in self._recorder.steps(0)[:_MOST_STEPS]
            ]

    def _current(self) -> int:
        return int(self._ledger.current[0])
