"""Tracks the open episodes, so that every seat gets its one final row whatever happens."""

import numpy as np

from marl import batch, spaces
from marl.batch import Array
from marl.description import EnvDescription
from marl.rows import Rows
from marl.spaces import Space
from marl_server.envs.interface import EpisodeSchedule

_FINISHED = -1
_TICKS_AT_ONCE = 16


class EpisodeTracker:
    def __init__(
        self, env: EnvDescription, schedule: EpisodeSchedule, state_space: Space | None, info: bool
    ) -> None:
        self.current = schedule.first.copy()
        """Each copy's first unfinished episode."""
        self._seats = env.seats
        # A seat that has had no row yet is owed a final row only in an AEC env.
        self._unseen = 0 if env.api == "aec" else _FINISHED
        self._budget, self._state_space, self._info = schedule.episodes, state_space, info
        # For each seat and copy: the episode of its latest row, and the move of its next.
        self._episode = {seat: np.full(schedule.stride, -1, np.int64) for seat in self._seats}
        self._move = {seat: np.zeros(schedule.stride, np.int32) for seat in self._seats}
        # Rows are entered several ticks at a time, which costs little more than one.
        self._unread: dict[str, list[tuple[Array, ...]]] = {seat: [] for seat in self._seats}

    def finish(self, episodes: Array) -> None:
        copies = len(self.current)
        np.maximum.at(self.current, episodes % copies, episodes + copies)

    def copies_in(self, episodes: Array) -> Array:
        """The copies whose current episode is one of these."""
        return np.flatnonzero(np.isin(self.current, episodes))

    def record(self, rows: Rows) -> None:
        """Call this with the rows that a seat's player is sent."""
        unread = self._unread[rows.seat]
        unread.append((rows.copy, rows.episode, rows.move, rows.acts))
        if len(unread) == _TICKS_AT_ONCE:
            self._read(rows.seat)

    def void(self, name: str, among: Array | None = None) -> Rows:
        """A void row for each copy, or each of `among`, where the seat's episode is still open."""
        self._read(name)
        seat = self._seats[name]
        move = np.where(self._episode[name] == self.current, self._move[name], self._unseen)
        is_open = move != _FINISHED
        if self._budget is not None:
            is_open &= self.current < self._budget
        copy = np.flatnonzero(is_open) if among is None else among[is_open[among]]
        count = len(copy)
        mask_shape = (count, spaces.mask_size(seat.action_space))
        rows = Rows(
            seat=name,
            copy=copy.astype(np.int32),
            episode=self.current[copy],
            move=move[copy].astype(np.int32),
            observation=spaces.zeros(seat.observation_space, count),
            mask=np.zeros(mask_shape, bool) if seat.masked else None,
            reward=np.zeros(count),
            terminated=np.zeros(count, bool),
            truncated=np.zeros(count, bool),
            void=np.ones(count, bool),
            acts=np.zeros(count, bool),
            info=np.full(count, {}, object) if self._info else None,
            state=None if self._state_space is None else spaces.zeros(self._state_space, count),
        )
        self.record(rows)
        return rows

    def _read(self, seat: str) -> None:
        if unread := self._unread[seat]:
            copy, episode, move, acts = batch.concatenate(unread)
            self._episode[seat][copy] = episode
            self._move[seat][copy] = np.where(acts, move + 1, _FINISHED)
            unread.clear()
