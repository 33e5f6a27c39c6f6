"""The values of discrete actions, with one branch of a network's output for each part of them.

An action's value is the mean of its choices' values. So the best action is the best choice in
each branch, and the outputs grow with the sum of the parts' sizes and not with their product.
"""

import numpy as np
import torch
from torch import Tensor, nn

from marl.batch import Array
from marl.learners.encoding import choices, tensor
from marl.spaces import Space


class Branches:
    """Lays out a discrete space as [parts, most choices]. A part with fewer is padded."""

    def __init__(self, space: Space, device: str) -> None:
        self._space, self._device = space, device
        self._start, count = choices(space)
        self._exists = np.arange(count.max()) < count[:, None]
        self.shape = self._exists.shape
        self.width = self._exists.size

    def legal(self, mask: Array | None) -> Tensor:
        """bool [rows, parts, most choices]; with no mask, one row that stands for all.

        A final row's mask may allow nothing, and a time limit must bootstrap all the same. So a
        part that has no legal choice is given them all.
        """
        legal = self._exists[None]
        if mask is not None:
            allowed = np.zeros((len(mask), *self.shape), bool)
            allowed[:, self._exists] = mask
            legal = np.where(allowed.any(axis=2, keepdims=True), allowed, legal)
        return tensor(legal, self._device, torch.bool)

    def to_env(self, choice: Tensor) -> Array:
        """[rows, parts] to actions."""
        actions = np.asarray(choice.numpy(force=True) + self._start, self._space.dtype)
        return actions.reshape(-1, *self._space.shape or ())

    def from_env(self, actions: Array) -> Tensor:
        """Actions to int64 [rows, parts]."""
        return tensor(actions.reshape(len(actions), -1) - self._start, self._device, torch.int64)


def best_choice(values: Tensor, legal: Tensor) -> Tensor:
    """Each part's legal choice of most value: [rows, parts, choices] to [rows, parts]."""
    return values.where(legal, -torch.inf).argmax(dim=2)


def value_of(values: Tensor, choice: Tensor) -> Tensor:
    """The value of whole actions: [rows, parts, choices] and [rows, parts] to [rows]."""
    return values.gather(2, choice.unsqueeze(2)).mean(dim=(1, 2))


class Dueling(nn.Module):
    """The head of Wang et al. (2016): [rows, 1 + parts × choices] to [rows, parts, choices].

    The first input is the observation's value, and the rest are advantages. The value takes up the
    error that all actions share, which would otherwise drown the small differences between them.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape = shape

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantages = outputs[:, :1, None], outputs[:, 1:].reshape(-1, *self._shape)
        return value + advantages - advantages.mean(dim=2, keepdim=True)
