"""Turns a `BatchedEnv` into rows, with all the bookkeeping: episodes, moves, rewards and endings.

A slot is a copy's index in the env. Arrays here have the slots on their last axis.
"""

from collections.abc import Callable, Mapping
from typing import NoReturn, TypeAlias

import numpy as np

from marl import batch
from marl.actions import sample
from marl.batch import Array, Batch, Index
from marl.envs.adapters import ApiViolation
from marl.envs.batched import BatchedEnv
from marl.errors import ArenaError, UnsupportedError
from marl.system.references import users_traceback
from marl_server.envs.batched_rows import ALL, Bookkeeping, SeatTracker, assemble_rows
from marl_server.envs.episode import rounding_errors
from marl_server.envs.interface import (
    ENDLESS,
    ENDLESS_STEPS,
    Actions,
    CopiesLostError,
    EnvConfig,
    Episodes,
    EpisodeSchedule,
    StepResult,
    about_env,
)
from marl_server.envs.time_steps import CheckingReader, Step, TimeStepReader

_Part: TypeAlias = tuple[Bookkeeping, Step]
"""What a step or a reset adds to the rows."""


class BatchedCopies:
    """Implements `EnvCopies`. Any fault of the env's loses all its copies.

    A slot that has no episode to play is idle. If the env steps all its slots together, idle ones
    play at random, and nobody is shown their rows.
    """

    def __init__(
        self,
        env: BatchedEnv,
        config: EnvConfig,
        schedule: EpisodeSchedule,
        *,
        trusted: bool = False,
        on_seeds: Callable[[Array, Array], None] | None = None,
    ) -> None:
        """A `trusted` env is not checked. `on_seeds` is told of slots' next seeds ahead of time."""
        self._env, self._config, self._schedule = env, config, schedule
        self._trusted, self._on_seeds = trusted, on_seeds
        self._seats, self._can_wait = list(env.possible_agents), env.partial_steps
        self._warnings: dict[str, str] = {}
        env.with_state = with_state = config.grant_state and env.state_space is not None
        self._reader = (
            TimeStepReader(env, with_state=with_state)
            if trusted
            else CheckingReader(env, self._warnings, with_state=with_state)
        )
        self._slots = slots = np.arange(env.num_envs)
        self._first_copy = int(schedule.first[0] % schedule.stride)
        self._copy = (self._first_copy + slots).astype(np.int32)
        self._episode = np.resize(schedule.first.astype(np.int64), len(slots))
        self._seed, self._seed_for = np.zeros_like(self._episode), np.full(len(slots), -1)
        self._is_live = (slots < len(schedule.first)) & (
            self._episode < (schedule.episodes or np.inf)
        )
        self._length = np.zeros(len(slots), np.int32)
        """-1 while a slot's first observation is still to come."""
        self._returns = np.zeros((len(self._seats), len(slots)))
        self._rounding = np.zeros(len(slots))
        self._last_numbers: dict[tuple[str, str], Array] = {}
        self._tracker: SeatTracker | None = None
        self._rng = np.random.default_rng(0)
        self._unread = {
            s: sample(env.action_spaces[s], len(slots), None, self._rng) for s in self._seats
        }
        """Actions for the seats that need none."""
        self._masks: Mapping[str, Array] = {}
        """The latest, if idle slots may need them."""

    def start(self) -> StepResult:
        try:
            return self._result(self._begin(self._slots), 0, None)
        except Exception as error:
            self._fail(error)

    def step(self, actions: Mapping[str, Actions]) -> StepResult:
        given = {
            seat: (self._slots_of(copy), action)
            for seat, (copy, action) in actions.items()
            if len(copy)
        }
        if not given:
            return StepResult({})
        moving = self._moving([slots for slots, _ in given.values()])
        if not self._can_wait:
            self._leave_out_all_but(moving)
        try:
            return self._step(moving if self._can_wait else self._slots, given, len(moving))
        except Exception as error:
            self._fail(error)

    def close(self) -> None:
        self._env.close()

    def _slots_of(self, copies: Array) -> Array:
        if len(copies) == len(self._slots):
            return self._slots
        slots: Array = np.subtract(copies, self._first_copy, dtype=np.intp)
        return slots

    def _moving(self, by_seat: list[Array]) -> Array:
        if self._tracker is None or len(by_seat) == 1:
            return by_seat[0]
        is_moving = np.zeros(len(self._slots), bool)
        for slots in by_seat:
            is_moving[slots] = True
        return is_moving.nonzero()[0]

    def _leave_out_all_but(self, moving: Array) -> None:
        """A slot that is given no action moves on all the same, and so is lost to its episode."""
        if not self._is_live[moving].all():
            raise UnsupportedError(
                f"env {self._config.id!r} steps all its copies together, so one cannot wait for "
                "the others, as a seat's vector env makes it in turns and resets. Use one copy."
            )
        if len(moving) < len(self._slots):
            self._is_live &= self._length < 0
            self._is_live[moving] = True

    def _step(
        self, slots: Array, given: Mapping[str, tuple[Array, Batch]], steps: int
    ) -> StepResult:
        where: Index = ALL if len(slots) == len(self._slots) else slots  # A slice is much quicker.
        actions = {seat: self._padded(seat, slots, given.get(seat)) for seat in self._seats}
        env, episodes, length = self._env, self._episode[slots], self._length[where] + 1
        shown = env.step_copies(slots, actions) if self._can_wait else env.step(actions)
        step = self._reader.read(shown, episodes, is_first=False)
        if cut_off := self._config.max_episode_steps:
            step = step._replace(truncated=step.truncated | (length >= cut_off) & ~step.terminated)
        elif not env.has_time_limit and (endless := length == ENDLESS_STEPS).any():
            for episode in episodes[endless & self._is_live[where]]:
                self._warnings.setdefault("endless", f"episode {episode}: {ENDLESS}")
        if self._tracker is None and len(step.terminated) + len(step.truncated) > 2:
            self._tracker = SeatTracker(env, self._length + 1, checks=not self._trusted)
        if not self._can_wait:
            step.rewards[:, length == 0] = 0  # This step has only reset them.
            self._masks = {seat: mask.copy() for seat, mask in step.masks.items()}
        self._length[where] = length
        self._returns[:, where] += step.rewards
        if not self._trusted:
            self._rounding[where] += rounding_errors(step.rewards).sum(axis=0)

        terminated, truncated, is_live = step.terminated, step.truncated, self._is_live[slots][None]
        if self._tracker:
            move, reward, due, ends, over = self._tracker.advance(slots, where, step)
            terminated, truncated, due = terminated & ends, truncated & ends, due & is_live
        else:
            move, reward, due, ends = length[None], step.rewards, is_live, terminated | truncated
            over = ends[0]
        if step.infos and np.count_nonzero(ends):
            self._keep_last_numbers(slots, step, ends)
        books = Bookkeeping(self._copy[where], episodes, move, reward, terminated, truncated, due)
        if not len(ended := slots[over]):
            return self._result([(books, step)], steps, None)
        finished = self._finished(ended)
        self._episode[ended] += self._schedule.stride
        return self._result([(books, step), *self._begin_next(ended)], steps, finished)

    def _padded(self, seat: str, slots: Array, given: tuple[Array, Batch] | None) -> Batch:
        """The seat's actions, with a row for each of the slots."""
        if given and len(given[0]) == len(slots):
            return given[1]
        if self._can_wait or self._is_live.all():
            padded = batch.take(self._unread[seat], slots)
        else:
            space = self._env.action_spaces[seat]
            padded = sample(space, len(slots), self._masks.get(seat), self._rng)
        if given:
            rows = given[0] if len(slots) == len(self._slots) else slots.searchsorted(given[0])
            batch.put(padded, rows, given[1])
        return padded

    def _begin_next(self, ended: Array) -> list[_Part]:
        if self._schedule.episodes is not None:
            self._is_live[ended] &= self._episode[ended] < self._schedule.episodes
        if self._can_wait:
            ended = ended[self._is_live[ended]]
        elif not self._is_live.any():
            return []
        elif np.count_nonzero(self._is_live[ended]) == np.count_nonzero(self._is_live):
            # Or a reset that is put off would wait for a step that never comes.
            return self._begin(self._slots)
        return self._begin(ended) if len(ended) else []

    def _begin(self, slots: Array) -> list[_Part]:
        episodes, is_all = self._episode[slots], len(slots) == len(self._slots)
        if np.count_nonzero(self._seed_for[slots] != episodes):
            self._draw_seeds(slots)
        first = self._env.reset(slots, self._seed[slots])
        self._returns[:, slots] = 0
        if first is None:
            if is_all or self._can_wait:
                raise ApiViolation(
                    "it gave nothing for a reset of all copies, or of any that can wait"
                )
            self._length[slots] = -1
            if self._tracker:
                self._tracker.begin(slots, acting=False)
            return []
        step = self._reader.read(first, episodes, is_first=True)
        self._length[slots] = 0
        if not self._can_wait:
            self._masks = self._masks or {seat: mask.copy() for seat, mask in step.masks.items()}
            batch.put(self._masks, slots, step.masks)
        due, ends = self._is_live[slots][None], step.terminated
        if step.acting is not None and self._tracker is None:
            self._tracker = SeatTracker(self._env, self._length, checks=not self._trusted)
        if self._tracker:
            acting = np.ones(step.rewards.shape, bool) if step.acting is None else step.acting
            self._tracker.begin(slots, acting)
            due, ends = due & acting, np.zeros(acting.shape, bool)
        move = np.zeros(due.shape, np.int32)
        return [
            (Bookkeeping(self._copy[slots], episodes, move, step.rewards, ends, ends, due), step)
        ]

    def _draw_seeds(self, beginning: Array) -> None:
        """For all slots that lack their next: many cost little more than one."""
        due = self._episode + self._schedule.stride
        due[beginning] = self._episode[beginning]
        stale = np.flatnonzero(self._seed_for != due)
        self._seed[stale] = seeds = self._schedule.seeds(due[stale])
        self._seed_for = due
        if self._on_seeds:
            self._on_seeds(stale, seeds)

    def _keep_last_numbers(self, slots: Array, step: Step, ends: Array) -> None:
        for seat, own in zip(self._seats, np.broadcast_to(ends, step.rewards.shape), strict=True):
            for name, values in step.infos.get(seat, {}).items():
                if values.ndim == 1 and values.dtype.kind in "biuf":
                    if (seat, name) not in self._last_numbers:
                        self._last_numbers[seat, name] = np.full(len(self._slots), np.nan)
                    self._last_numbers[seat, name][slots[own]] = values[own]

    def _finished(self, ended: Array) -> Episodes | None:
        slots = ended[self._is_live[ended]]
        numbers = {key: values[slots] for key, values in self._last_numbers.items()}
        length, returns = self._length[slots].astype(np.int64), self._returns.T[slots]
        finished = Episodes(self._episode[slots], length, returns, self._rounding[slots], numbers)
        self._rounding[ended] = 0
        for values in self._last_numbers.values():
            values[ended] = np.nan
        return finished if len(slots) else None

    def _result(self, parts: list[_Part], steps: int, finished: Episodes | None) -> StepResult:
        rows = assemble_rows(self._seats, parts, with_info=self._config.grant_info)
        if self._trusted:
            return StepResult(rows, steps, finished)
        for own in rows.values():
            self._reader.check_rows(own)
        warnings = {
            cause: about_env(self._config.id, text) for cause, text in self._warnings.items()
        }
        return StepResult(rows, steps, finished, warnings=warnings)

    def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, MemoryError | UnsupportedError):  # Building it anew would not help.
            raise error
        is_ours = isinstance(error, ApiViolation | ArenaError)
        what = error if is_ours else f"the env raised:\n{users_traceback(error)}"
        raise CopiesLostError(f"env {self._config.id!r}: {what}") from error
