"""Transitions that span several moves, for n-step returns."""

import numpy as np

from marl import batch
from marl.batch import Array
from marl.experience.transitions import Transitions


class MultiStep:
    """Lengthens one seat's transitions to `n` moves, or to where their trajectory ends or breaks.

    Over k moves the reward is r₁ + γ r₂ + … and the discount is γᵏ⁻¹, or 0 at a terminal state. So
    the target is reward + γ × discount × value(next_observation), as it is for one move.
    """

    def __init__(self, n: int, gamma: float, copies: int, empty: Transitions) -> None:
        self._n, self._gamma, self._copies = n, gamma, copies
        self._open = empty
        self._spans = np.zeros(0, np.int32)

    def add(self, new: Transitions, broken: Array) -> Transitions:
        """Take a turn's transitions, and the copies with a void row; return all that are whole."""
        position = np.full(self._copies, -1)
        position[new.copy] = np.arange(len(new))
        growing = np.flatnonzero(position[self._open.copy] >= 0)
        self._extend(growing, new[position[self._open.copy[growing]]])

        both = Transitions.concatenate([self._open, new])
        spans = np.concatenate([self._spans, np.ones(len(new), np.int32)])
        whole = (spans == self._n) | both.last | np.isin(both.copy, broken)
        self._open, self._spans = both[~whole], spans[~whole]
        return both[whole]

    def _extend(self, growing: Array, following: Transitions) -> None:
        earlier, weight = self._open, self._gamma ** self._spans[growing].astype(np.float64)
        earlier.reward[growing] += weight * following.reward
        earlier.discount[growing] = weight * following.discount
        earlier.last[growing] = following.last
        batch.put(earlier.next_observation, growing, following.next_observation)
        batch.put(earlier.next_mask, growing, following.next_mask)
        self._spans[growing] += 1
