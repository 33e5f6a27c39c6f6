"""Normalises observations by their running mean and standard deviation."""

import numpy as np

from marl.batch import Array

CLIP = 10.0
"""In standard deviations. A feature that has hardly varied yet would otherwise be enormous."""


def updated_moments(moments: Array, values: Array) -> Array:
    """The count, mean and variance, [3, ...], after more values, [rows, ...] (Chan et al.)."""
    count, mean, variance = moments
    count = count + len(values)
    share, shift = len(values) / count, values.mean(axis=0) - mean
    variance = (1 - share) * (variance + share * shift**2) + share * values.var(axis=0)
    return np.stack([count, mean + share * shift, variance])


class Normaliser:
    """Standardises each feature of [rows, width]. Its statistics change only in `fit`."""

    def __init__(self, moments: Array) -> None:
        """`moments` are as in `updated_moments`; zeros to begin with."""
        self._adopt(moments)

    @property
    def is_fitted(self) -> bool:
        return bool(self.moments[0].all())

    def fit(self, values: Array) -> None:
        self._adopt(updated_moments(self.moments, values.astype(np.float64)))

    def __call__(self, values: Array) -> Array:
        scaled: Array = (values - self._mean) * self._scale
        np.minimum(scaled, CLIP, out=scaled)  # Quicker than `clip` for a few rows.
        np.maximum(scaled, -CLIP, out=scaled)
        return scaled

    def _adopt(self, moments: Array) -> None:
        _, self._mean, variance = self.moments = moments
        # Relative, so that any units will do. A constant feature is only shifted, to 0.
        varies = variance > (1e-12 * self._mean) ** 2
        self._scale = np.where(varies, variance, 1.0) ** -0.5
