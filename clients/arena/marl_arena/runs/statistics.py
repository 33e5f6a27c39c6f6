"""Statistics over runs, as in Agarwal et al. (2021), with 95% intervals that hold for few runs.

That paper's percentile bootstrap pools many tasks. On one task it is much too narrow.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from marl.batch import Array
from marl_arena.results import Aggregate, Probability

LEAST_RUNS = 3
"""For an interval."""
ENOUGH_RUNS = 5
_RESAMPLES = 5_000
_Z = 1.959964


def aggregate(values: Sequence[float | None]) -> Aggregate | None:
    """Of the runs that have a value, if any has."""
    known = np.array([value for value in values if value is not None])
    if not len(known):
        return None
    iqm, low, high = interquartile_mean(known)
    return Aggregate(list(values), float(known.mean()), iqm, low, high)


def interquartile_mean(values: Array) -> tuple[float, float | None, float | None]:
    """With its interval: Student's t times the bootstrap's standard error, to either side."""
    from scipy.special import stdtrit  # Slow to import, and agent processes never need it.

    values, count = np.sort(values), len(values)
    iqm = float(values[_middle(count)].mean())
    if count < LEAST_RUNS:
        return iqm, None, None
    resampled = values[_resamples(count)].mean(axis=0) - iqm
    # The bootstrap's variance divides by n, where an unbiased one divides by n - 1.
    margin = float(stdtrit(count - 1, 0.975) * resampled.std() * np.sqrt(count / (count - 1)))
    return iqm, iqm - margin, iqm + margin


def probability_of_improvement(ours: Array, theirs: Array) -> Probability:
    """That one of our runs beats one of theirs, with a tie as half: Mann-Whitney's U / mn.

    The interval is Newcombe's (2006) score interval, with a continuity correction. A bootstrap's
    would have no width whenever the groups do not overlap. Both groups count as the size of the
    smaller, which keeps the coverage when that one varies more.
    """
    estimate = float((1 + np.sign(np.subtract.outer(ours, theirs)).mean()) / 2)
    if (n := min(len(ours), len(theirs))) < LEAST_RUNS:
        return Probability(estimate, None, None)
    p = np.linspace(0, 1, 1_001)
    variance = p * (1 - p) * (1 + (n - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / n**2
    plausible = p[abs(estimate - p) - 0.5 / n**2 <= _Z * np.sqrt(variance)].round(3)
    return Probability(estimate, float(plausible[0]), float(plausible[-1]))


def too_few(count: int) -> str | None:
    """What to say of an interval over this many runs, unless they are enough."""
    if count < LEAST_RUNS:
        return f"too few for an interval, which takes {LEAST_RUNS}. Train {ENOUGH_RUNS} or more."
    if count < ENOUGH_RUNS:
        return (
            "too few to rely on the interval: it is too narrow if a run sometimes fails and "
            f"none of these has. Train {ENOUGH_RUNS} or more."
        )
    return None


def _middle(count: int) -> slice:
    """All but a quarter at each end, rounded down, as in `scipy.stats.trim_mean`."""
    return slice(count // 4, count - count // 4)


@cache
def _resamples(count: int) -> Array:
    """The ranks in the middle of each resample, [ranks, resamples]. They are the same each time."""
    ranks = np.random.default_rng(0).integers(count, size=(count, _RESAMPLES))
    return np.sort(ranks, axis=0)[_middle(count)]
