"""Steps all copies of a fast env at once, and does the bookkeeping that its `Rules` leave out.

Arrays here have the copies on their last axis, so that NumPy's inner loops run over many copies and
not over two coordinates. A `state` is a C-contiguous [features, copies].
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from marl.batch import Array, Batch
from marl.description import EnvDescription
from marl.rows import Rows
from marl_server.envs.interface import (
    Actions,
    Episodes,
    EpisodeSchedule,
    StepResult,
    merged_actions,
)


class Rules(Protocol):
    """The dynamics of a fast env, as functions of a state array."""

    takes_turns: bool
    """Whether the seats move one by one, in order, and earn only when the episode ends."""
    truncates_when_terminal: bool
    """Whether an episode that terminates on its last allowed step is also marked truncated."""
    time_limit: int | None
    """The steps after which an episode is truncated."""

    def begin(self, seeds: Array) -> Array:
        """The first state of an episode for each seed."""

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        """Take a step in place, and return reward [seats, copies] and terminated [copies].

        `actions` has a batch for each seat or, if they take turns, just one for whoever is to move.
        """

    def observe(self, state: Array, seat: int) -> tuple[Batch, Array | None]:
        """The seat's observations and masks, as new arrays with a row per copy."""


class _TimeSteps(NamedTuple):
    """A batch of time steps, each just after a step or a reset. Fields have it as last axis."""

    copy: Array
    episode: Array
    length: Array
    state: Array
    reward: Array
    terminated: Array
    truncated: Array

    def take(self, positions: Array) -> "_TimeSteps":
        return _TimeSteps(*(field.take(positions, -1) for field in self))

    def followed_by(self, later: "_TimeSteps") -> "_TimeSteps":
        """Both, in order of copy and then of time."""
        both = _TimeSteps(*(np.concatenate(pair, -1) for pair in zip(self, later, strict=True)))
        return both.take(both.copy.argsort(kind="stable"))


class VectorisedCopies:
    """Implements `EnvCopies` for an env that has `Rules`. A slot is a copy's index here."""

    def __init__(
        self,
        rules: Rules,
        env: EnvDescription,
        schedule: EpisodeSchedule,
        *,
        grant_info: bool = False,
        grant_state: bool = False,
    ) -> None:
        self._rules = rules
        self._seats, self._cut_off = list(env.seats), env.max_episode_steps
        self._schedule = schedule
        self._grant_info = grant_info
        self._grant_state = grant_state and env.state_space is not None
        self._episode = schedule.first.astype(np.int64)
        self._copy = (self._episode % schedule.stride).astype(np.int32)
        self._length = np.zeros_like(self._copy)
        self._returns = np.zeros((len(self._seats), len(self._copy)))
        # Each slot's next first state, and the episode that it is for.
        self._drawn, self._drawn_for = (
            rules.begin(schedule.seeds(self._episode)),
            self._episode.copy(),
        )
        self._state = np.zeros_like(self._drawn)

    def start(self) -> StepResult:
        return StepResult(self._rows(self._begin(np.arange(len(self._copy)))))

    def step(self, actions: Mapping[str, Actions]) -> StepResult:
        given = [actions[seat] for seat in self._seats if seat in actions]
        if not any(len(copies) for copies, _ in given):
            return StepResult({})
        if self._rules.takes_turns:
            given = [merged_actions(given)]
        slots = np.subtract(given[0].copy, self._copy[0], dtype=np.intp)
        moments = self._advance(slots, [action for _, action in given])

        finished = None
        if len(ended := slots[moments.terminated | moments.truncated]):
            length = self._length[ended].astype(np.int64)
            returns, rounding = self._returns.T[ended], np.zeros(len(ended))
            finished = Episodes(self._episode[ended], length, returns, rounding)
            self._episode[ended] += self._schedule.stride
            moments = moments.followed_by(self._begin(ended))
        return StepResult(self._rows(moments), len(slots), finished)

    def close(self) -> None:
        """There is only memory to release."""

    def _begin(self, slots: Array) -> _TimeSteps:
        """Begin the episodes that are due in these slots, as far as the budget goes."""
        if self._schedule.episodes is not None:
            slots = slots[self._episode[slots] < self._schedule.episodes]
        episode = self._episode[slots]
        if np.count_nonzero(self._drawn_for[slots] != episode):
            self._draw_ahead(slots)
        self._state[:, slots] = state = self._drawn.take(slots, 1)
        self._length[slots] = length = np.zeros(len(slots), np.int32)
        self._returns[:, slots] = reward = np.zeros((len(self._seats), len(slots)))
        terminated, truncated = np.zeros((2, len(slots)), np.bool_)
        return _TimeSteps(self._copy[slots], episode, length, state, reward, terminated, truncated)

    def _draw_ahead(self, beginning: Array) -> None:
        """Draw next initial states for all slots that lack one: many cost little more than one."""
        due = self._episode + self._schedule.stride
        due[beginning] = self._episode[beginning]
        used = np.flatnonzero(self._drawn_for != due)
        self._drawn[:, used] = self._rules.begin(self._schedule.seeds(due[used]))
        self._drawn_for = due

    def _advance(self, slots: Array, actions: Sequence[Array]) -> _TimeSteps:
        where = slice(None) if len(slots) == len(self._copy) else slots  # A slice is much quicker.
        state = self._state.take(slots, 1)
        reward, terminated = self._rules.advance(state, actions)
        self._state[:, where] = state
        self._returns[:, where] += reward
        self._length[where] = length = self._length[where] + 1
        truncated = length >= (self._rules.time_limit or np.inf)
        if not self._rules.truncates_when_terminal:
            truncated &= ~terminated
        if self._cut_off:
            truncated |= (length >= self._cut_off) & ~terminated
        copy, episode = self._copy[slots], self._episode[slots]
        return _TimeSteps(copy, episode, length, state, reward, terminated, truncated)

    def _rows(self, moments: _TimeSteps) -> dict[str, Rows]:
        seats = len(self._seats)
        if self._rules.takes_turns:
            mover = moments.length % seats
            final = moments.terminated | moments.truncated
            rows = []
            for seat in range(seats):
                own = moments.take((final | (mover == seat)).nonzero()[0])
                rows.append(self._show(own, seat, move=(own.length + (seats - 1 - seat)) // seats))
        else:
            rows = [self._show(moments, seat, move=moments.length) for seat in range(seats)]
        if self._grant_state:  # Only the particle envs have one: all observations side by side.
            state = np.concatenate([part.observation for part in rows], axis=1)
            for part in rows:
                part.state = state
        return {part.seat: part for part in rows if len(part)}

    def _show(self, moments: _TimeSteps, seat: int, move: Array) -> Rows:
        observation, mask = self._rules.observe(moments.state, seat)
        return Rows(
            self._seats[seat],
            moments.copy,
            moments.episode,
            move,
            observation,
            mask,
            moments.reward[seat],
            moments.terminated,
            moments.truncated,
            void=np.zeros(len(move), np.bool_),
            acts=~(moments.terminated | moments.truncated),
            info=np.full(len(move), {}) if self._grant_info else None,
        )
