"""Converts observations to a network's features, and a network's outputs to actions."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, flatdim
from torch import Tensor

from marl import spaces
from marl.actions import choices
from marl.batch import Array, Batch
from marl.learners.settings.requirements import inputs
from marl.spaces import Space

ILLEGAL_LOGIT = -1e30
"""Gives a probability of exactly 0, where -inf would make the entropy's 0 × log 0 a NaN."""


def tensor(array: Array, device: str | torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy on the device.

    Even on a CPU: the array may be read-only, and BLAS rounds differently at other alignments.
    """
    return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=device)


class DiscreteLayout:
    """How a network holds a discrete space, whose parts are the integers in one value.

    Flat, the parts' choices lie side by side, as in a mask: [rows, width]. Padded, every part is
    as long as the longest: [rows, *shape], where `shape` is (parts, most choices).
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._start, count = (np.broadcast_to(n, space.shape or ()).ravel() for n in choices(space))
        self._offsets = count.cumsum() - count
        self._exists = np.arange(count.max()) < count[:, None]
        self.counts: list[int] = count.tolist()
        self.width = sum(self.counts)
        self.shape, self.padded_width = self._exists.shape, self._exists.size

    def legal(self, mask: Array | None, device: str | torch.device) -> Tensor:
        """The mask, padded. With no mask, one row that stands for all.

        A final row's mask may allow nothing, and a time limit must bootstrap all the same. So a
        part that has no legal choice is given them all.
        """
        legal = self._exists[None]
        if mask is not None:
            allowed = np.zeros((len(mask), *self.shape), bool)
            allowed[:, self._exists] = mask
            legal = np.where(allowed.any(axis=2, keepdims=True), allowed, legal)
        return tensor(legal, device, torch.bool)

    def to_env(self, choice: Array) -> Array:
        """Choices counted from 0, [rows, parts], to values of the space."""
        values = np.asarray(choice + self._start, self._space.dtype)
        return values.reshape(-1, *self._space.shape or ())

    def from_env(self, values: Array) -> Array:
        """The inverse of `to_env`."""
        return np.asarray(values.reshape(len(values), -1) - self._start)

    def one_hot(self, values: Array, device: str) -> Tensor:
        """Values of the space as flat one-hot vectors."""
        columns = tensor(self.from_env(values) + self._offsets, device, torch.int64)
        return torch.zeros(len(values), self.width, device=device).scatter_(1, columns, 1.0)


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
            return partial(DiscreteLayout(space).one_hot, device=device)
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
