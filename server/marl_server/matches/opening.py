"""Random first steps, which give deterministic players different games."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from marl.rows import Rows
from marl_server.matches.standin import StandIn


class Opening:
    """Gives each episode's first steps to a stand-in.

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
