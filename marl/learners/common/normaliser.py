"""Normalises observations by their running mean and standard deviation."""

import numpy as np
from gymnasium.spaces import Box

from marl.batch import Array

CLIP = 10.0
"""In standard deviations. A feature that has hardly varied yet would otherwise be enormous."""
_LEAST_UNIT_DEVIATION = 0.1


def has_unit_range(space: Box) -> Array:
    """Which numbers are declared to lie within -1 to 1, and to span at least half of that."""
    low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
    return np.asarray((low >= -1) & (high <= 1) & (high - 1 >= low))


def updated_moments(moments: Array, values: Array) -> Array:
    """The count, mean and variance, [3, ...], after more values, [rows, ...] (Chan et al.)."""
    count, mean, variance = moments
    count = count + len(values)
    # For short rows, `einsum` sums several times as fast as `mean` and `var`.
    own_mean = np.einsum("i...->...", values) / len(values)
    centred = values - own_mean
    squares = np.einsum("i...,i...->...", centred, centred)
    share, shift = len(values) / count, own_mean - mean
    variance = (1 - share) * (variance + share * shift**2) + squares / count
    return np.array([count, mean + share * shift, variance])


class Normaliser:
    """Standardises a Box's values, as [rows, width]. Its statistics change only in `fit`.

    A number with a unit range, such as a cosine, was scaled by the env's author, and DQN explores
    Acrobot worse if those are centred. So it is only stretched about its mean, if it hardly varies.
    """

    def __init__(self, space: Box) -> None:
        self._is_unit = has_unit_range(space)
        self.restore(np.zeros((3, len(self._is_unit))))

    @property
    def is_fitted(self) -> bool:
        return bool(self.moments[0].all())

    def fit(self, values: Array) -> None:
        self.restore(updated_moments(self.moments, values.astype(np.float64)))

    def __call__(self, values: Array) -> Array:
        scaled: Array = values - self.mean
        scaled *= self.scale
        scaled += self.centre
        np.minimum(scaled, CLIP, out=scaled)  # Quicker than `clip` for a few rows.
        np.maximum(scaled, -CLIP, out=scaled)
        return scaled

    def restore(self, moments: Array) -> None:
        """`moments` are as in `updated_moments`."""
        _, mean, variance = self.moments = moments
        # Relative, so that any units will do. A constant feature is only shifted.
        scale = np.where(variance > (1e-12 * mean) ** 2, variance, 1.0) ** -0.5
        is_unit = self._is_unit & (mean**2 + variance <= 2)  # An env need not keep to its bounds.
        self.scale = np.where(is_unit, np.maximum(_LEAST_UNIT_DEVIATION * scale, 1), scale)
        self.mean, self.centre = mean, mean * is_unit
