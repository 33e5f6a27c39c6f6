"""Each entrant's Elo, or mean return in a cooperative game, with a 95% confidence interval."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from statistics import fmean
from typing import TypeAlias

import numpy as np

from marl.batch import Array
from marl.ratings.comparisons import Outcomes, Scores
from marl.ratings.elo import ELO, fit, information, likelihood_gradient, log_likelihood, reach
from marl.ratings.games import Series

_REPLICATES = 2000
_TAIL = 0.025


@dataclass(frozen=True)
class Rating:
    value: float
    low: float | None = None
    high: float | None = None


Group: TypeAlias = dict[str, Rating]
"""Entrants that can be compared with each other, by name."""


def rate(samples: Sequence[Scores], *, intervals: bool, retired: Set[str]) -> list[Group]:
    """Elo in each group of entrants that results connect, the largest group first.

    The `retired` are fitted with the rest, and then left out.
    """
    names = sorted({name for sample in samples for name in sample.names})
    points = pool(names, ((s.names, s.points.sum(axis=0)) for s in samples))
    independent = pool(names, ((s.names, s.points.sum(axis=0) / s.overlap) for s in samples))
    connected = {tuple(np.flatnonzero(row)) for row in reach(points + points.T > 0)}
    groups = []
    for members in sorted(connected, key=lambda members: (-len(members), members)):
        if len(members) > 1 and not all(names[i] in retired for i in members):
            among = np.ix_(members, members)
            scale = _Scale([names[i] for i in members], points[among], retired)
            groups.append(
                scale.with_intervals(samples, independent[among]) if intervals else scale.ratings()
            )
    return sorted(groups, key=len, reverse=True)


def pool(names: Sequence[str], parts: Iterable[tuple[Sequence[str], Array]]) -> Array:
    """[names, names]: the sum of square tables that each cover some of the names."""
    index = {name: i for i, name in enumerate(names)}
    whole = np.zeros((len(names), len(names)))
    for some, table in parts:
        who = np.array([index[name] for name in some])
        whole[who[:, None], who] += table
    return whole


class _Scale:
    """The strengths of connected entrants.

    A tier is entrants who all scored against each other, directly or through others. The gap
    between two tiers is unbounded, so 0 is the mean of the largest tier (or tiers): the anchor.
    Each tier is fitted to its own games, and then moved as a whole by those between tiers.
    """

    def __init__(self, names: Sequence[str], points: Array, retired: Set[str]) -> None:
        self._names, self._retired = names, retired
        self._scored = reach(points > 0)
        same_tier = self._scored & self._scored.T
        sizes = same_tier.sum(axis=1)
        self._anchor: Array = sizes == sizes.max()
        tier_means = same_tier / sizes
        strength = fit(points * same_tier, free=np.eye(len(names)) - tier_means)
        if not same_tier.all():
            between = points * ~same_tier
            between += _virtual_draws(between + between.T, same_tier)
            strength = fit(between, strength, free=tier_means - 1 / len(names))
        self._strength = strength - strength[self._anchor].mean()

    def ratings(self) -> Group:
        return {
            name: Rating(_elo(strength))
            for name, strength in zip(self._names, self._strength, strict=True)
            if name not in self._retired
        }

    def with_intervals(self, samples: Sequence[Scores], independent: Array) -> Group:
        """`independent` is the points, scaled to the independent games that they are worth."""
        has_floor = np.asarray(self._scored[:, self._anchor].all(axis=1))
        has_ceiling = np.asarray(self._scored[self._anchor].all(axis=0))
        inner = np.flatnonzero(has_floor & has_ceiling).tolist()
        margin = np.zeros(len(self._names))
        if inner:
            margin[inner] = margins(samples, [self._names[i] for i in inner], self._strength[inner])

        contrasts = np.eye(len(self._names)) - self._anchor / self._anchor.sum()
        group = {}
        for i, (name, strength) in enumerate(zip(self._names, self._strength, strict=True)):
            if name in self._retired:
                continue
            low = high = None
            if i in inner:
                low, high = _elo(strength - margin[i]), _elo(strength + margin[i])
            elif has_floor[i]:
                low = _elo(lowest(independent, self._strength, contrasts[i]))
            elif has_ceiling[i]:
                high = _elo(-lowest(independent, self._strength, -contrasts[i]))
            group[name] = Rating(_elo(strength), low, high)
        return group


def _virtual_draws(one_sided: Array, same_tier: Array) -> Array:
    """Points that keep the gaps finite: a draw for each tier, spread over its `one_sided` games.

    Of two tiers the one with fewer such games decides, or a busy opponent would thin its draw out.
    """
    totals = (same_tier @ one_sided.sum(axis=1)).clip(1)
    return np.asarray(0.5 * one_sided / np.minimum.outer(totals, totals))


def _elo(strength: float) -> float:
    """Rounded so that equal results tie, whatever the order of the arithmetic."""
    return round(float(ELO * strength), 6) + 0.0


def margins(samples: Iterable[Scores], names: Sequence[str], strength: Array) -> Array:
    """[names]: the half-width of each strength's bootstrap interval, relative to their mean.

    Each replicate resamples every sample's blocks, and moves the fit by one Newton step: a full fit
    would be infinite whenever a draw happened to give someone a perfect score.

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
        noise[who] += _resample(likelihood_gradient(points, strength[who]), generator).T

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
    others = np.eye(len(points)) - 1 / len(points) - np.outer(contrast, direction)
    for _ in range(100):
        strength = fit(points, strength, free=others)
        slope = max(float(likelihood_gradient(points, strength) @ direction), 1e-9)
        step = max((target - log_likelihood(points, strength)) / slope, -2.0)
        strength = strength + step * direction
        if abs(step) < 1e-5 or contrast @ strength > start:
            break
    return min(float(contrast @ strength), start)


def mean_returns(series: Iterable[Series], outcomes: Outcomes, *, intervals: bool) -> Group:
    """Each entrant's mean return over its partners, itself included, each weighted equally."""
    by_name: dict[str, list[Array]] = defaultdict(list)
    for one in series:
        for name in dict.fromkeys(one.pairing):
            blocks = [
                [
                    outcome.total
                    for game in games
                    for outcome in outcomes[game.id]
                    if outcome.name == name and outcome.total is not None
                ]
                for games in one.evidence.values()
            ]
            if means := [fmean(totals) for totals in blocks if totals]:
                by_name[name].append(np.array(means))
    if not by_name:
        return {}
    spread = _variance(np.concatenate([blocks for each in by_name.values() for blocks in each]))
    group = {}
    for name, partners in by_name.items():
        mean = fmean(fmean(blocks) for blocks in partners)
        if intervals and spread:
            margin = _margin(partners, spread)
            group[name] = Rating(mean, mean - margin, mean + margin)
        else:
            group[name] = Rating(mean)
    return group


def _margin(partners: Sequence[Array], spread: float) -> float:
    """Half of Welch's 95% interval for the mean of the partners' means, each over its blocks.

    Blocks that all return the same show no variance, which does not prove that there is none.
    They are given that of one block among them which varies as the whole tournament does.
    """
    from scipy.special import stdtrit  # Slow to import, and live standings never need it.

    counts = np.array([len(blocks) for blocks in partners])
    variances = (
        np.array([_variance(blocks) or spread / len(blocks) for blocks in partners]) / counts
    )
    shares = variances / variances.sum()
    freedom = 1 / (shares**2 / (counts - 1).clip(1)).sum()
    return float(stdtrit(freedom, 0.975) * np.sqrt(variances.sum()) / len(partners))


def _variance(values: Array) -> float:
    return float(values.var(ddof=1)) if np.ptp(values) else 0.0
