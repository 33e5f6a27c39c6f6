"""Random play by the server: for a seat that has resigned, and for a game's opening moves."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from marl import actions
from marl.batch import Array
from marl.description import Seat
from marl.rows import Rows
from marl_server.envs.interface import Actions, EpisodeSchedule, merged_actions

# NumPy ignores a seed's trailing zeros, so without this a draw could repeat the env's own.
_NOT_THE_ENVS = 1


class StandIn:
    """Plays random legal actions for the rest of an episode from which a seat has resigned."""

    def __init__(self, seats: Mapping[str, Seat], schedule: EpisodeSchedule) -> None:
        self._seats, self._schedule = seats, schedule
        self._episodes: dict[str, Array] = {}  # The last that a seat resigned, by copy.
        self._drawn: dict[str, list[Actions]] = defaultdict(list)

    def holds(self, rows: Rows) -> Array:
        """Which of the rows are of episodes from which their seat has resigned."""
        if rows.seat not in self._episodes:
            return np.zeros(len(rows), bool)
        resigned: Array = self._episodes[rows.seat][rows.copy] == rows.episode
        return resigned

    def seats_in(self, episode: int) -> list[str]:
        """The seats that have resigned from an episode which is open, or has just ended."""
        return [seat for seat, episodes in self._episodes.items() if episode in episodes]

    def divert(self, rows: dict[str, Rows]) -> dict[str, Rows]:
        """Answer the rows of resigned episodes, and return the rest, which are for the players."""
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
            self._drawn[rows.seat].append(Actions(row.copy, drawn))

    def add_actions(self, chosen: dict[str, Actions]) -> None:
        """Put the stand-in's actions among the players'."""
        while self._drawn:
            seat, drawn = self._drawn.popitem()
            chosen[seat] = merged_actions([*drawn, *filter(None, [chosen.get(seat)])])

    def _finish(self, rows: Rows) -> None:
        self.answer(rows, self._schedule.seeds(rows.episode))


class RandomOpening:
    """Has a stand-in play each episode's first steps, so that deterministic bots' games differ.

    Players see no rows of them: a player's first row is move 0, with all that its seat has earned.
    """

    def __init__(self, steps: int, seeds: Sequence[int], seats: Iterable[str]) -> None:
        """`seeds` has one for each episode. Episodes with the same seed open alike."""
        self._steps, self._seeds = steps, np.array(seeds)
        self._taken = np.zeros(len(seeds), np.int64)
        self._hidden = {seat: np.zeros(len(seeds), np.int32) for seat in seats}
        self._earned = {seat: np.zeros(len(seeds)) for seat in seats}

    def divert(self, rows: Mapping[str, Rows], stand_in: StandIn) -> dict[str, Rows]:
        """Hand the rows of openings to the stand-in, and return the rest."""
        shown, stepping = {}, []
        for seat, own in rows.items():
            opens = own.acts & (self._taken[own.episode] < self._steps)
            hidden, rest = own[opens], own[~opens]
            stand_in.answer(hidden, self._seeds[hidden.episode])
            stepping.append(hidden.episode)
            self._hidden[seat][hidden.episode] += 1
            self._earned[seat][hidden.episode] += hidden.reward
            if rest:
                move = rest.move - self._hidden[seat][rest.episode]
                reward = rest.reward + self._earned[seat][rest.episode]
                shown[seat] = replace(rest, move=move, reward=reward)
                self._earned[seat][rest.episode] = 0.0
        if stepping:
            self._taken[np.concatenate(stepping)] += 1  # Once, however many seats move in a step.
        return shown
