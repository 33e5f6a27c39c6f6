"""From samples of points to a rating for each entrant, as far as the games can give one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from marl.batch import Array
from marl.ratings.comparisons import Sample
from marl.ratings.elo import ELO, fit, reach
from marl.ratings.intervals import lowest, margins


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None


Group: TypeAlias = dict[str, Estimate]
"""Entrants that can be compared with each other, by name."""


def rate(samples: Sequence[Sample], *, intervals: bool) -> list[Group]:
    """Elo in each group of entrants that results connect, the largest group first."""
    names = sorted({name for sample in samples for name in sample.names})
    points = pool(names, ((s.names, s.points.sum(axis=0)) for s in samples))
    independent = pool(names, ((s.names, s.points.sum(axis=0) / s.overlap) for s in samples))
    connected = {tuple(np.flatnonzero(row)) for row in reach(points + points.T > 0)}
    groups = []
    for members in sorted(connected, key=lambda members: (-len(members), members)):
        if len(members) > 1:
            among = np.ix_(members, members)
            scale = _Scale([names[i] for i in members], points[among])
            groups.append(scale.bounded(samples, independent[among]) if intervals else scale.bare())
    return groups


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
    """

    def __init__(self, names: Sequence[str], points: Array) -> None:
        self._names = names
        self._scored = reach(points > 0)
        same_tier = self._scored & self._scored.T
        sizes = same_tier.sum(axis=1)
        self._anchor: Array = sizes == sizes.max()
        strength = fit(points + _concession((points + points.T) * ~same_tier))
        self._strength = strength - strength[self._anchor].mean()

    def bare(self) -> Group:
        return {
            name: Estimate(_elo(strength))
            for name, strength in zip(self._names, self._strength, strict=True)
        }

    def bounded(self, samples: Sequence[Sample], independent: Array) -> Group:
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
            low = high = None
            if i in inner:
                low, high = _elo(strength - margin[i]), _elo(strength + margin[i])
            elif has_floor[i]:
                low = _elo(lowest(independent, self._strength, contrasts[i]))
            elif has_ceiling[i]:
                high = _elo(-lowest(independent, self._strength, -contrasts[i]))
            group[name] = Estimate(_elo(strength), low, high)
        return group


def _concession(one_sided: Array) -> Array:
    """Points that keep the gaps finite: up to one draw each, spread over the `one_sided` games."""
    totals = one_sided.sum(axis=1).clip(1)
    return np.asarray(0.5 * one_sided / np.maximum.outer(totals, totals))


def _elo(strength: float) -> float:
    """Rounded so that equal results tie, whatever the order of the arithmetic."""
    return round(float(ELO * strength), 6) + 0.0
