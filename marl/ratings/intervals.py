"""95% bounds on Bradley–Terry strengths."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from marl.batch import Array
from marl.ratings.comparisons import Sample
from marl.ratings.elo import fit, information, log_likelihood, surplus

_REPLICATES = 2000
_TAIL = 0.025


def margins(samples: Iterable[Sample], names: Sequence[str], strength: Array) -> Array:
    """[names]: how far each strength may be from the truth, both measured from their mean.

    Each replicate draws every sample's blocks anew, and moves the fit by one Newton step: a full
    fit would be infinite whenever a draw happened to give someone a perfect score.

    Resampling n blocks shows the variance of only n − 1, and none if they all score the same. So
    each sample also gets the noise of one more block, as the model would play it.
    """
    generator = np.random.default_rng(0)
    index = {name: i for i, name in enumerate(names)}
    games, unseen = np.zeros((2, len(names), len(names)))
    noise = np.zeros((len(names), _REPLICATES))
    for sample in samples:
        kept = [i for i, name in enumerate(sample.names) if name in index]
        if len(kept) < 2:
            continue
        who = [index[sample.names[i]] for i in kept]
        points = sample.points[:, kept][:, :, kept]
        played = points + points.swapaxes(1, 2)
        games[np.ix_(who, who)] += played.sum(axis=0)
        unseen[np.ix_(who, who)] += played.max(axis=0) * sample.overlap
        noise[who] += _resample(surplus(points, strength[who]), generator).T

    variances, directions = np.linalg.eigh(information(unseen, strength))
    root = directions * np.sqrt(variances.clip(0)) @ directions.T
    noise += root @ generator.standard_normal(noise.shape)
    shifts = np.linalg.solve(information(games, strength) + 1 / len(names), noise)
    return np.asarray(np.quantile(np.abs(shifts), 1 - 2 * _TAIL, axis=1))


def _resample(rows: Array, generator: np.random.Generator) -> Array:
    """[replicates, k]: how the sum of `rows`, [n, k], changes when n are drawn with replacement."""
    kinds, counts = np.unique(rows, axis=0, return_counts=True)
    drawn = generator.multinomial(len(rows), counts / len(rows), size=_REPLICATES)
    return np.asarray((drawn - counts) @ kinds)


def lowest(points: Array, strength: Array, contrast: Array) -> float:
    """A lower bound on `contrast @ strength` where a perfect score leaves nothing to resample.

    It is where the results, with all else refitted, are 2.5% as likely as at best. For a run of
    wins against one opponent that is the exact binomial bound. It never exceeds its start.
    """
    target = log_likelihood(points, fit(points, strength)) + math.log(_TAIL)
    start = float(contrast @ strength)
    direction = contrast / (contrast @ contrast)
    for _ in range(100):
        strength = fit(points, strength, held=contrast)
        slope = max(float(surplus(points, strength) @ direction), 1e-9)
        step = max((target - log_likelihood(points, strength)) / slope, -2.0)
        strength = strength + step * direction
        if abs(step) < 1e-5 or contrast @ strength > start:
            break
    return min(float(contrast @ strength), start)
