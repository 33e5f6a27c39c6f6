"""Exploration: epsilon-greedy for discrete actions, and additive noise for continuous ones."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from marl.batch import Array
from marl.learners.common.transfers import tensor
from marl.rows import Rows


class EpsilonGreedy:
    """Epsilon falls linearly from `first` to `least`, by `decay` at each update."""

    def __init__(self, first: float, least: float, decay: float, rng: np.random.Generator) -> None:
        self._first, self._least, self._decay, self._rng = first, min(first, least), decay, rng
        self._updates = 0

    @property
    def epsilon(self) -> float:
        return max(self._least, self._first - self._decay * self._updates)

    def advance(self) -> None:
        self._updates += 1

    def explore(self, values: Tensor) -> Tensor:
        """Replace each part's Q-values, [rows, parts, choices], by noise with chance epsilon.

        The argmax of noise over the legal choices is a uniform legal action.
        """
        explores = self._rng.random((*values.shape[:2], 1)) < self.epsilon
        noise = tensor(self._rng.random(values.shape), values.device)
        return noise.where(tensor(explores, values.device, torch.bool), values)

    def state(self) -> Mapping[str, Array]:
        return {"updates": np.array(self._updates, np.int64)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._updates = int(state["updates"])


class OrnsteinUhlenbeckNoise:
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
        """Noise that was saved for other seats or copies is dropped, and starts at 0."""
        for seat, levels in self._levels.items():
            if seat in state and state[seat].shape == levels.shape:
                levels[:] = state[seat]
