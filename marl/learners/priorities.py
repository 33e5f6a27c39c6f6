"""The formulas of Schaul et al., "Prioritized experience replay", 2016."""

import numpy as np
from torch import Tensor

from marl.batch import Array

# Without it, a row that was once valued exactly would never be drawn again.
_LEAST_PRIORITY = 1e-6


def priority(td_error: Tensor) -> Array:
    """How much each row deserves to be drawn again; [batch]."""
    return np.asarray(np.abs(td_error.numpy(force=True)) + _LEAST_PRIORITY)


def importance_weights(probabilities: Array, exponent: float) -> Array:
    """Weights, at most 1, for rows drawn with these chances; [batch].

    With the exponent 1, a weighted loss is in proportion to that of a uniform draw.
    """
    return np.asarray((probabilities.min() / probabilities) ** exponent)
