"""The `Rules` of a fast form, which are functions of a state, and the `BatchedEnv` that holds one.

Arrays here have the copies on their last axis, so that NumPy's inner loops run over many copies and
not over two coordinates. A `state` is a C-contiguous [features, copies].
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from marl import batch
from marl.batch import Array, Batch
from marl.description import EnvDescription
from marl.envs.batched import BatchedEnv, TimeStep
from marl_server.envs.batched import BatchedCopies
from marl_server.envs.interface import EnvConfig, EpisodeSchedule


class Rules(Protocol):
    truncates_when_terminal: bool
    """Whether an episode that terminates on its last allowed step is also marked truncated."""
    time_limit: int | None
    """The steps after which an episode is truncated."""

    def begin(self, seeds: Array) -> Array:
        """The first state of an episode for each seed."""

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        """Take a step in place, and return reward [seats, copies] and terminated [copies]."""

    def observe(self, state: Array, seats: Sequence[str]) -> TimeStep:
        """The seats' observations, and any masks and turns, as new arrays."""


class FastEnv(BatchedEnv):
    has_time_limit = True

    def __init__(self, rules: Rules, env: EnvDescription, num_envs: int) -> None:
        self._rules, self.num_envs, self.possible_agents = rules, num_envs, list(env.seats)
        self.observation_spaces = {name: seat.observation_space for name, seat in env.seats.items()}
        self.action_spaces = {name: seat.action_space for name, seat in env.seats.items()}
        self.state_space, self.turn_based = env.state_space, env.api == "aec"
        self._state = rules.begin(np.zeros(1, np.int64)).repeat(num_envs, axis=1)
        self._length = np.zeros(num_envs, np.int32)
        # Each copy's next first state, and the seed that it is from.
        self._drawn, self._drawn_from = self._state.copy(), np.zeros(num_envs, np.int64)
        self._first: Batch = None
        """What a board shows at first, whatever the seed."""
        if self.turn_based:
            empty = rules.observe(self._drawn, self.possible_agents)
            self._first = empty.observations, empty.masks, empty.acting

    def draw(self, copies: Array, seeds: Array) -> None:
        """Prepare for these resets. Many first states cost little more than one."""
        if not self._first:
            self._drawn[:, copies], self._drawn_from[copies] = self._rules.begin(seeds), seeds

    def reset(self, copies: Array, seeds: Array) -> TimeStep:
        if first := self._first:
            self._state[:, copies], some = self._drawn[:, :1], slice(len(copies))
            observations, masks, acting = (batch.take(each, some) for each in first)
            return TimeStep(observations, masks=masks, acting=acting)
        if np.count_nonzero(self._drawn_from[copies] != seeds):
            self.draw(copies, seeds)
        self._state[:, copies] = state = self._drawn.take(copies, 1)
        self._length[copies] = 0
        return self._observe(state)

    def step_copies(self, copies: Array, actions: Mapping[str, Batch]) -> TimeStep:
        rules, is_all = self._rules, len(copies) == self.num_envs
        state = self._state if is_all else self._state.take(copies, 1)
        rewards, terminated = rules.advance(state, [*actions.values()])
        if not is_all:
            self._state[:, copies] = state
        step = self._observe(state)
        step.rewards = {seat: rewards[index] for index, seat in enumerate(self.possible_agents)}
        step.terminated = terminated
        if rules.time_limit:
            where = slice(None) if is_all else copies  # A slice is much quicker.
            self._length[where] = length = self._length[where] + 1
            timed_out = length >= rules.time_limit
            step.truncated = timed_out if rules.truncates_when_terminal else timed_out & ~terminated
        return step

    def _observe(self, state: Array) -> TimeStep:
        step = self._rules.observe(state, self.possible_agents)
        if self.with_state:  # Only the particle envs have one: all observations side by side.
            step.state = np.concatenate([*step.observations.values()], axis=1)
        return step


def fast_copies(
    rules: Rules, env: EnvDescription, config: EnvConfig, schedule: EpisodeSchedule
) -> BatchedCopies:
    form = FastEnv(rules, env, len(schedule.first))
    return BatchedCopies(form, config, schedule, trusted=True, on_seeds=form.draw)
