"""Exploration for discrete actions."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from marl.batch import Array
from marl.learners.encoding import tensor


class EpsilonGreedy:
    """A chance of choosing at random, which falls from `first` to `least` by `decay` an update."""

    def __init__(self, first: float, least: float, decay: float, rng: np.random.Generator) -> None:
        self._first, self._least, self._decay, self._rng = first, min(first, least), decay, rng
        self._updates = 0

    @property
    def epsilon(self) -> float:
        return max(self._least, self._first - self._decay * self._updates)

    def advance(self) -> None:
        self._updates += 1

    def scramble(self, values: Tensor) -> Tensor:
        """[rows, parts, choices], where each part has the chance epsilon of random values.

        The best of any set of such a part's choices, such as the legal ones, is uniform over it.
        """
        explores = self._rng.random((*values.shape[:2], 1)) < self.epsilon
        noise = tensor(self._rng.random(values.shape), values.device)
        return noise.where(tensor(explores, values.device, torch.bool), values)

    def state(self) -> Mapping[str, Array]:
        return {"updates": np.array(self._updates, np.int64)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._updates = int(state["updates"])
