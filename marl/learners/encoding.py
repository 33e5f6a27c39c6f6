"""Between an env's values and a network's: observations as features, and actions on one scale."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, flatdim
from torch import Tensor

from marl import spaces
from marl.batch import Array, Batch
from marl.learners.requirements import inputs
from marl.spaces import Space


def tensor(array: Array, device: str | torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy on the device.

    Even on a CPU: the array may be read-only, and BLAS rounds differently at other alignments.
    """
    return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=device)


def choices(space: Space) -> tuple[Array, Array]:
    """The first choice and the number of choices, for each integer in a discrete space: [parts]."""
    if isinstance(space, MultiBinary):
        parts = int(np.prod(space.shape))
        return np.zeros(parts, np.int64), np.full(parts, 2)
    assert isinstance(space, Discrete | MultiDiscrete)
    count = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(space.start).astype(np.int64), np.ravel(count).astype(np.int64)


class Encoder:
    """Turns a batch of observations into float32 features, [rows, width], on a device.

    Choices become one-hot, uint8 is scaled to at most 1, and other numbers stay as they are.
    """

    def __init__(self, space: Space, device: str) -> None:
        self._space = space
        self._device = device
        seen = inputs(space)
        self._leaves = {position: self._encoder_of(leaf) for position, leaf in seen.items()}
        self.leaves = list(seen.values())
        """The spaces whose features lie side by side, each flattened."""
        self.width = sum(map(flatdim, self.leaves))

    def __call__(self, observation: Batch) -> Tensor:
        arrays = [a.reshape(len(a), -1) for a in spaces.flatten(self._space, observation)]
        parts = [encode(arrays[position]) for position, encode in self._leaves.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _encoder_of(self, space: Space) -> Callable[[Array], Tensor]:
        device = self._device
        if isinstance(space, Discrete | MultiDiscrete):
            start, count = choices(space)
            shift, width = count.cumsum() - count - start, int(count.sum())
            return lambda values: torch.zeros(len(values), width, device=device).scatter_(
                1, tensor(values + shift, device, torch.int64), 1.0
            )
        if isinstance(space, Box) and space.dtype == np.uint8:
            brightest = float(space.high.max(initial=1))
            return lambda values: tensor(values, device, torch.uint8) / brightest
        return lambda values: tensor(values, device)


class ActionScale:
    """Maps a Box of actions to the flat range from -1 to 1 in which networks work.

    A number that lacks a bound keeps the env's own scale.
    """

    def __init__(self, space: Space) -> None:
        assert isinstance(space, Box)
        self._space = space
        bounded = (space.bounded_below & space.bounded_above).ravel()
        low = np.where(bounded, space.low.ravel(), -1).astype(np.float64)
        high = np.where(bounded, space.high.ravel(), 1).astype(np.float64)
        self._centre = (high + low) / 2
        self._radius = np.where(high > low, (high - low) / 2, 1.0)
        self.width = len(bounded)

    def to_env(self, scaled: Array) -> Array:
        """[rows, width] to actions, clipped to the Box."""
        actions = (self._centre + self._radius * scaled).reshape(-1, *self._space.shape)
        return np.asarray(actions.clip(self._space.low, self._space.high), self._space.dtype)

    def from_env(self, actions: Array) -> Array:
        """Actions to [rows, width]."""
        return np.asarray((actions.reshape(-1, self.width) - self._centre) / self._radius)
