"""The Bradley–Terry model: i beats j with probability sigmoid(strength[i] − strength[j]).

Throughout, `points` is [n, n]: what i scored against j, with half a point each for a draw.
"""

import math
from collections.abc import Iterable

import numpy as np

from marl.batch import Array
from marl.errors import InputError

ELO = 400 / math.log(10)
"""Elo points in one unit of strength."""

_LONGEST_STEP = 2.0
_MOST_STEPS = 500


def bradley_terry(games: Iterable[tuple[str, str, float]], prior: float = 0) -> dict[str, float]:
    """Elo by name, best first and with a mean of 0, that makes `(a, b, score_of_a)` most likely.

    A score is 1 for a win, 0.5 for a draw and 0 for a loss. `prior` adds that many draws between
    each two who met, which keeps the rating of a perfect score finite.
    """
    if not 0 <= prior < math.inf:
        raise InputError(f"prior is a number of drawn games, so it cannot be {prior}")
    games = sorted(games)
    names = sorted({name for a, b, _ in games for name in (a, b)})
    if not names:
        return {}
    index = {name: i for i, name in enumerate(names)}
    points = np.zeros((len(names), len(names)))
    for a, b, score in games:
        if a == b or not 0 <= score <= 1:
            raise InputError(f"{(a, b, score)} is not two different names and a score from 0 to 1")
        points[index[a], index[b]] += score
        points[index[b], index[a]] += 1 - score
    met = points + points.T > 0
    points += met * prior / 2

    for i, j in np.argwhere(~reach(met))[:1]:
        raise InputError(f"no games connect {names[i]!r} with {names[j]!r}. Rate them apart.")
    for i, j in np.argwhere(met & ~reach(points > 0))[:1]:
        raise InputError(
            f"nothing bounds the lead of {names[j]!r} over {names[i]!r}, who never scored against "
            "it. Pass prior=1 to add a draw between each two who met."
        )
    ratings = ELO * fit(points)
    return {names[i]: float(ratings[i]) for i in np.argsort(-ratings, kind="stable")}


def reach(edges: Array) -> Array:
    """[n, n] booleans: whether a path of `edges`, perhaps an empty one, leads from i to j."""
    paths: Array = edges | np.eye(len(edges), dtype=bool)
    for via in range(len(edges)):
        paths |= paths[:, via, None] & paths[via]
    return paths


def log_chances(strength: Array) -> Array:
    """[n, n]: the logarithm of i's expected score against j."""
    logarithms: Array = -np.logaddexp(0, strength - strength[:, None])
    return logarithms


def log_likelihood(points: Array, strength: Array) -> float:
    return float((points * log_chances(strength)).sum())


def likelihood_gradient(points: Array, strength: Array) -> Array:
    """[..., n]: points scored beyond those expected, which is the log-likelihood's gradient."""
    games = points + points.swapaxes(-1, -2)
    excess: Array = (points - games * np.exp(log_chances(strength))).sum(axis=-1)
    return excess


def information(games: Array, strength: Array) -> Array:
    """[n, n]: the Fisher information, which is minus the log-likelihood's Hessian."""
    logarithms = log_chances(strength)
    variances = games * np.exp(logarithms + logarithms.T)
    covariance: Array = np.diag(variances.sum(axis=1)) - variances
    return covariance


def fit(points: Array, start: Array | None = None, free: Array | None = None) -> Array:
    """The most likely strengths, by Newton's method. Their mean stays that of `start`, or 0.

    `free`, [n, n], projects onto the directions in which they may move. None may change the mean.
    Where a lead is unbounded, it grows until the likelihood has nothing more to gain.
    """
    count = len(points)
    strength = np.zeros(count) if start is None else start
    free = np.eye(count) - 1 / count if free is None else free
    fixed = np.eye(count) - free
    for _ in range(_MOST_STEPS):
        gradient = free @ likelihood_gradient(points, strength)
        curvature = free @ information(points + points.T, strength) @ free
        step = np.linalg.solve(curvature + fixed + 1e-9 * free, gradient)
        if gradient @ step < 1e-8:
            break
        step /= max(1.0, np.abs(step).max() / _LONGEST_STEP)
        before = log_likelihood(points, strength)
        while log_likelihood(points, strength + step) < before:
            step /= 2
        strength = strength + step
    return np.asarray(strength + step)
