"""The random stand-in that finishes an episode from which a seat has resigned."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from marl import actions, batch
from marl.batch import Array, Batch
from marl.description import Seat
from marl.rows import Rows
from marl_server.envs.copies import Actions, Schedule

# NumPy ignores a seed's trailing zeros, so without this a draw could repeat the env's own.
_NOT_THE_ENVS = 1


class StandIn:
    def __init__(self, seats: Mapping[str, Seat], schedule: Schedule) -> None:
        self._seats, self._schedule = seats, schedule
        self._episodes: dict[str, Array] = {}  # The last that a seat resigned, by copy.
        self._drawn: dict[str, list[tuple[Array, Batch]]] = defaultdict(list)

    def holds(self, rows: Rows) -> Array:
        """Which of the rows are of episodes from which their seat has resigned."""
        if rows.seat not in self._episodes:
            return np.zeros(len(rows), bool)
        resigned: Array = self._episodes[rows.seat][rows.copy] == rows.episode
        return resigned

    def divert(self, rows: dict[str, Rows]) -> dict[str, Rows]:
        """Keep the rows of resigned episodes, and return those for the players."""
        for seat in self._episodes.keys() & rows.keys():
            ours = self.holds(rows[seat])
            if ours.any():
                self._finish(rows[seat][ours].acting())
                rows[seat] = rows[seat][~ours]
        return {seat: some for seat, some in rows.items() if some} if self._episodes else rows

    def take_over(self, rows: Rows) -> None:
        """Answer these rows, and the rest of their episodes."""
        if rows.seat not in self._episodes:
            self._episodes[rows.seat] = np.full(self._schedule.stride, -1, np.int64)
        self._episodes[rows.seat][rows.copy] = rows.episode
        self._finish(rows)

    def answer(self, rows: Rows, seeds: Array) -> None:
        """Answer just these rows. A draw depends on the row's seed, seat and move alone."""
        seat = self._seats[rows.seat]
        for i, seed in enumerate(seeds.tolist()):
            row = rows[i : i + 1]
            rng = np.random.default_rng([seed, seat.index, row.move.item(), _NOT_THE_ENVS])
            drawn = actions.sample(seat.action_space, 1, row.mask, rng)
            self._drawn[rows.seat].append((row.copy, drawn))

    def add_actions(self, chosen: dict[str, Actions]) -> None:
        """Put the stand-in's actions among the players'."""
        while self._drawn:
            seat, drawn = self._drawn.popitem()
            given = [tuple(chosen[seat])] if seat in chosen else []
            copy, action = batch.concatenate([*drawn, *given])
            chosen[seat] = Actions(*batch.take((copy, action), np.argsort(copy)))

    def _finish(self, rows: Rows) -> None:
        self.answer(rows, self._schedule.seeds(rows.episode))
