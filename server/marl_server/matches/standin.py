"""The random stand-in that finishes an episode from which a seat has resigned."""

from collections.abc import Mapping

import numpy as np

from marl import actions, batch
from marl.description import Seat
from marl.rows import Rows
from marl_server.envs.copies import Actions


class StandIn:
    def __init__(self, seats: Mapping[str, Seat], copies: int, seed: int) -> None:
        self._seats, self._copies, self._seed = seats, copies, seed
        self._episodes: dict[str, batch.Array] = {}  # The last that a seat resigned, by copy.
        self._waiting: dict[str, Rows] = {}

    def divert(self, rows: dict[str, Rows]) -> dict[str, Rows]:
        """Keep the rows of resigned episodes, and return those for the players."""
        for seat in self._episodes.keys() & rows.keys():
            ours = self._episodes[seat][rows[seat].copy] == rows[seat].episode
            if ours.any():
                self._wait(rows[seat][ours])
                rows[seat] = rows[seat][~ours]
        return {seat: some for seat, some in rows.items() if some} if self._episodes else rows

    def take_over(self, rows: Rows) -> None:
        """Answer these rows, and the rest of their episodes."""
        if rows.seat not in self._episodes:
            self._episodes[rows.seat] = np.full(self._copies, -1, np.int64)
        self._episodes[rows.seat][rows.copy] = rows.episode
        self._wait(rows)

    def add_actions(self, chosen: dict[str, Actions]) -> None:
        """Put the stand-in's actions among the players'."""
        for seat in sorted(self._waiting):
            rows = self._waiting.pop(seat)
            drawn = batch.concatenate([self._draw(rows[i : i + 1]) for i in range(len(rows))])
            both = [(rows.copy, drawn), *([tuple(chosen[seat])] if seat in chosen else [])]
            copy, action = batch.concatenate(both)
            chosen[seat] = Actions(*batch.take((copy, action), np.argsort(copy)))

    def _draw(self, row: Rows) -> batch.Batch:
        """Seeded by the move, so that it is the same whatever the copies, and after a snapshot."""
        seat = self._seats[row.seat]
        rng = np.random.default_rng([self._seed, seat.index, row.episode.item(), row.move.item()])
        return actions.sample(seat.action_space, 1, row.mask, rng)

    def _wait(self, rows: Rows) -> None:
        if acting := rows.acting():
            earlier = [self._waiting[rows.seat]] if rows.seat in self._waiting else []
            self._waiting[rows.seat] = Rows.concatenate([*earlier, acting])
