"""Exploration noise for continuous actions."""

from collections.abc import Iterable, Mapping

import numpy as np

from marl.batch import Array
from marl.rows import Rows


class Noise:
    """An Ornstein-Uhlenbeck process for each seat and copy, which starts every episode at 0.

    At each move, x becomes (1 − theta) × x + sigma × N(0, 1). With theta 1 it has no memory, and
    is plain Gaussian noise.
    """

    def __init__(
        self,
        seats: Iterable[str],
        shape: tuple[int, int],
        theta: float,
        sigma: float,
        rng: np.random.Generator,
    ) -> None:
        """`shape` is [copies, width of an action]."""
        self._levels = {seat: np.zeros(shape) for seat in seats}
        self._theta = theta
        self._sigma = sigma
        self._rng = rng

    def draw(self, rows: Rows) -> Array:
        """Advance the rows' own processes by a move; [rows, width]."""
        levels = self._levels[rows.seat]
        kept = (1 - self._theta) * (rows.move > 0)[:, None] * levels[rows.copy]
        drawn: Array = kept + self._sigma * self._rng.standard_normal(kept.shape)
        levels[rows.copy] = drawn
        return drawn

    def state(self) -> Mapping[str, Array]:
        return self._levels

    def restore(self, state: Mapping[str, Array]) -> None:
        """A match with other seats or copies has other episodes, whose noise starts at 0."""
        for seat, levels in self._levels.items():
            if seat in state and state[seat].shape == levels.shape:
                levels[:] = state[seat]
