"""Turns a `BatchedEnv` into rows, with all the bookkeeping: episodes, moves, rewards and endings.

A slot is a copy's index in the env. Arrays here have the slots on their last axis.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from marl import batch
from marl.actions import sample
from marl.batch import Array, Batch, Index
from marl.envs.adapters import ApiViolation
from marl.envs.batched import BatchedEnv
from marl.errors import ArenaError, UnsupportedError
from marl.rows import Rows
from marl.system.references import users_traceback
from marl_server.envs.columns import json_safe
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

_ALL = slice(None)


class _Bookkeeping(NamedTuple):
    """Some slots' next rows, without what they show. The 2-D arrays have a row for each seat.

    Where all seats are alike, all but `reward` have one row for them all.
    """

    copy: Array
    episode: Array
    move: Array
    reward: Array
    terminated: Array
    truncated: Array
    shown: Array
    """Which seats get a row."""


_Part: TypeAlias = tuple[_Bookkeeping, Batch]
"""What a step or a reset adds to the rows: its columns, and what `_seen` gives."""


class _SeatTracker:
    """Each seat's part in each slot's episode, where seats take turns or end one by one."""

    def __init__(self, env: BatchedEnv, rows_so_far: Array) -> None:
        self._agents, self._turn_based = env.possible_agents, env.turn_based
        self._moves = np.tile(rows_so_far, (len(self._agents), 1))
        self._pending = np.zeros(self._moves.shape)
        self._done = np.zeros(self._moves.shape, bool)

    def clear(self, slots: Array) -> None:
        self._moves[:, slots] = self._pending[:, slots] = self._done[:, slots] = 0

    def advance(self, slots: Array, where: Index, step: Step) -> tuple[Array, Array, Array, Array]:
        """The move and reward of each seat's next row, whether it is due, and whether it ends."""
        was_done, moves = self._done.take(slots, 1), self._moves.take(slots, 1)
        ends = (step.terminated | step.truncated) & ~was_done
        done = was_done | ends
        acts = ~done if step.acting is None else step.acting & ~done
        if np.count_nonzero(was_done) and (late := was_done & (step.rewards != 0)).any():
            raise ApiViolation(
                f"{self._agents[late.any(axis=1).argmax()]} got a reward after it was terminated "
                "or truncated. Keep an agent in play for as long as it can earn."
            )
        # As in PettingZoo, an agent that never appeared has a final row only in a turn-based game.
        shown = acts | (ends if self._turn_based else ends & (moves > 0))
        reward = self._pending.take(slots, 1) + step.rewards
        self._pending[:, where] = reward * ~shown
        self._moves[:, where], self._done[:, where] = moves + shown, done
        return moves, reward, shown, ends

    def is_over(self, where: Index) -> Array:
        over: Array = np.logical_and.reduce(self._done[:, where])
        return over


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
        self._is_live = slots < len(schedule.first)
        self._length = np.zeros(len(slots), np.int32)
        """-1 while a slot's first observation is still to come."""
        self._returns = np.zeros((len(self._seats), len(slots)))
        self._rounding = np.zeros(len(slots))
        self._last_numbers: dict[tuple[str, str], Array] = {}
        self._tracker: _SeatTracker | None = None
        self._rng = np.random.default_rng(0)
        self._unread = {
            s: sample(env.action_spaces[s], len(slots), None, self._rng) for s in self._seats
        }
        """Actions for the seats that need none."""
        self._masks: tuple[Array | None, ...] = ()
        """The latest, if idle slots may need them."""

    def start(self) -> StepResult:
        try:
            return self._result([*filter(None, [self._begin(self._slots)])], 0, None)
        except Exception as error:
            raise self._failure(error) from error

    def step(self, actions: Mapping[str, Actions]) -> StepResult:
        given = {
            seat: (np.subtract(copy, self._first_copy, dtype=np.intp), action)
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
            raise self._failure(error) from error

    def close(self) -> None:
        self._env.close()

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
                "the others, as a seat's vector env makes it. Use one copy, or an Agent."
            )
        if len(moving) < len(self._slots):
            self._is_live &= self._length < 0
            self._is_live[moving] = True

    def _step(
        self, slots: Array, given: Mapping[str, tuple[Array, Batch]], steps: int
    ) -> StepResult:
        is_all = len(slots) == len(self._slots)
        where: Index = _ALL if is_all else slots  # A slice is much quicker.
        actions = {seat: self._padded(seat, slots, given.get(seat)) for seat in self._seats}
        env, length = self._env, self._length[where] + 1
        shown = env.step_copies(slots, actions) if self._can_wait else env.step(actions)
        step = self._reader.read(shown, self._episode[where], is_first=False)
        if cut_off := self._config.max_episode_steps:
            step = step._replace(
                truncated=step.truncated | ((length >= cut_off) & ~step.terminated)
            )
        elif not env.has_time_limit and (length[self._is_live[where]] == ENDLESS_STEPS).any():
            episode = self._episode[where][length == ENDLESS_STEPS][0]
            self._warnings.setdefault("endless", f"episode {episode}: {ENDLESS}")
        if self._tracker is None and len(step.terminated) + len(step.truncated) > 2:
            self._tracker = _SeatTracker(env, self._length + 1)
        self._length[where] = length
        self._returns[:, where] += step.rewards
        if not self._trusted:
            self._rounding[where] += rounding_errors(step.rewards).sum(axis=0)
        if not self._can_wait:
            self._masks = batch.apply(np.copy, step.masks)

        columns, over = self._account(slots, where, step, length)
        parts, finished = [(columns, self._seen(step))], None
        if len(ended := slots[over]):
            finished = self._finished(ended[self._is_live[ended]])
            self._episode[ended] += self._schedule.stride
            parts += filter(None, [self._begin_next(ended)])
        return self._result(parts, steps, finished)

    def _padded(self, seat: str, slots: Array, given: tuple[Array, Batch] | None) -> Batch:
        """The seat's actions, with a row for each of the slots."""
        if given and len(given[0]) == len(slots):
            return given[1]
        if self._can_wait or self._is_live.all():
            padded = batch.take(self._unread[seat], slots)
        else:
            mask = self._masks[self._seats.index(seat)]
            padded = sample(self._env.action_spaces[seat], len(slots), mask, self._rng)
        if given:
            rows = given[0] if len(slots) == len(self._slots) else slots.searchsorted(given[0])
            batch.put(padded, rows, given[1])
        return padded

    def _begin_next(self, ended: Array) -> _Part | None:
        if self._schedule.episodes is not None:
            self._is_live[ended] &= self._episode[ended] < self._schedule.episodes
        if self._can_wait:
            ended = ended[self._is_live[ended]]
        elif not self._is_live.any():
            return None
        elif np.count_nonzero(self._is_live[ended]) == np.count_nonzero(self._is_live):
            ended = (
                self._slots
            )  # Or a reset that is put off would wait for a step that never comes.
        return self._begin(ended) if len(ended) else None

    def _begin(self, slots: Array) -> _Part | None:
        episodes, is_all = self._episode[slots], len(slots) == len(self._slots)
        if is_all and self._schedule.episodes is not None:
            self._is_live &= episodes < self._schedule.episodes
        if np.count_nonzero(self._seed_for[slots] != episodes):
            self._draw_seeds(slots)
        first = self._env.reset(slots, self._seed[slots])
        self._returns[:, slots] = self._rounding[slots] = 0
        if self._tracker:
            self._tracker.clear(slots)
        if first is None:
            if is_all or self._can_wait:
                raise ApiViolation(
                    "it gave nothing for a reset of all copies, or of copies that can wait"
                )
            self._length[slots] = -1
            return None
        step = self._reader.read(first, episodes, is_first=True)
        if step.acting is not None and self._tracker is None:
            self._tracker = _SeatTracker(self._env, np.zeros_like(self._length))
        if is_all:
            self._masks = batch.apply(np.copy, step.masks)
        elif not self._can_wait:
            batch.put(self._masks, slots, step.masks)
        self._length[slots] = length = np.zeros(len(slots), np.int32)
        return self._account(slots, slots, step, length)[0], self._seen(step)

    def _draw_seeds(self, beginning: Array) -> None:
        """For all slots that lack their next: many cost little more than one."""
        due = self._episode + self._schedule.stride
        due[beginning] = self._episode[beginning]
        stale = np.flatnonzero(self._seed_for != due)
        self._seed[stale] = seeds = self._schedule.seeds(due[stale])
        self._seed_for = due
        if self._on_seeds:
            self._on_seeds(stale, seeds)

    def _account(
        self, slots: Array, where: Index, step: Step, length: Array
    ) -> tuple[_Bookkeeping, Array]:
        """The slots' next rows, and where the episode is over."""
        terminated, truncated, shown = step.terminated, step.truncated, self._is_live[slots][None]
        if tracker := self._tracker:
            move, reward, due, ends = tracker.advance(slots, where, step)
            over = tracker.is_over(where)
            if not self._trusted:
                self._require_movers(due & ~ends, over)
            terminated, truncated, shown = terminated & ends, truncated & ends, shown & due
        else:
            move, reward, ends = length[None], step.rewards, terminated | truncated
            over = ends[0]
        if step.infos and np.count_nonzero(ends):
            self._keep_last_numbers(slots, step, ends)
        copy, episode = self._copy[slots], self._episode[slots]
        return _Bookkeeping(copy, episode, move, reward, terminated, truncated, shown), over

    def _require_movers(self, acts: Array, over: Array) -> None:
        movers = acts.sum(axis=0)
        if (~over & (movers == 0)).any():
            raise ApiViolation("no agent is `acting` in a copy whose episode has not ended for all")
        if self._env.turn_based and (movers > 1).any():
            raise ApiViolation("it is turn-based, but several agents are `acting` in one copy")

    def _keep_last_numbers(self, slots: Array, step: Step, ends: Array) -> None:
        for seat, own in zip(self._seats, np.broadcast_to(ends, step.rewards.shape), strict=True):
            for name, values in step.infos.get(seat, {}).items():
                if values.ndim == 1 and values.dtype.kind in "biuf":
                    if (seat, name) not in self._last_numbers:
                        self._last_numbers[seat, name] = np.full(len(self._slots), np.nan)
                    self._last_numbers[seat, name][slots[own]] = values[own]

    def _finished(self, slots: Array) -> Episodes | None:
        numbers = {key: values[slots] for key, values in self._last_numbers.items()}
        for values in self._last_numbers.values():
            values[slots] = np.nan
        if not len(slots):
            return None
        length, returns = self._length[slots].astype(np.int64), self._returns.T[slots]
        return Episodes(self._episode[slots], length, returns, self._rounding[slots], numbers)

    def _seen(self, step: Step) -> Batch:
        """Each seat's observation, mask, info and state."""
        infos: tuple[Array | None, ...] = (None,) * len(self._seats)
        if self._config.grant_info:
            count = step.rewards.shape[1]
            infos = tuple(_dicts(step.infos.get(seat, {}), count) for seat in self._seats)
        return step.observations, step.masks, infos, step.state

    def _result(self, parts: list[_Part], steps: int, finished: Episodes | None) -> StepResult:
        result = StepResult(self._rows(*parts), steps, finished)
        if self._trusted:
            return result
        for rows in result.rows.values():
            self._reader.check_rows(rows)
        id = self._config.id
        return replace(result, warnings={c: about_env(id, t) for c, t in self._warnings.items()})

    def _rows(self, first: _Part, later: _Part | None = None) -> dict[str, Rows]:
        """The rows of a step and of the resets that followed it, in order of copy."""
        (columns, seen), order = first, None
        if later:
            pairs = zip(columns, later[0], strict=True)
            columns = _Bookkeeping(*[np.concatenate(pair, -1) for pair in pairs])
            seen, order = batch.concatenate([seen, later[1]]), columns.copy.argsort(kind="stable")
        observations, masks, infos, state = seen
        rows = {}
        for index, seat in enumerate(self._seats):
            if index < len(columns.shown):  # Or this seat shares the first one's.
                chosen = _chosen(columns.shown[index], order)
                copy, episode = columns.copy[chosen], columns.episode[chosen]
                move, own_state = columns.move[index][chosen], batch.take(state, chosen)
                terminated = columns.terminated[index][chosen]
                truncated = columns.truncated[index][chosen]
                flags = terminated, truncated, np.zeros(len(copy), bool), ~(terminated | truncated)
            if len(copy):
                observation = batch.take(observations[index], chosen)
                mask, info = batch.take(masks[index], chosen), batch.take(infos[index], chosen)
                reward = columns.reward[index][chosen]
                rows[seat] = Rows(
                    seat, copy, episode, move, observation, mask, reward, *flags, info, own_state
                )
        return rows

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError):
            return error
        is_ours = isinstance(error, ApiViolation | ArenaError)
        what = error if is_ours else f"the env raised:\n{users_traceback(error)}"
        return CopiesLostError(f"env {self._config.id!r}: {what}")


def _chosen(shown: Array, order: Array | None) -> Index:
    is_all = np.count_nonzero(shown) == len(shown)
    if order is None:
        return _ALL if is_all else shown.nonzero()[0]
    return order if is_all else order[shown[order]]


def _dicts(info: Mapping[str, Array], count: int) -> Array:
    rows = [json_safe({name: values[row] for name, values in info.items()}) for row in range(count)]
    return np.array(rows, object)
