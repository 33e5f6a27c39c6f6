"""Turns blocks of games into matrices of pairwise scores."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import TypeAlias

import numpy as np

from marl.batch import Array
from marl.ratings.games import GameOutcome, Series, score

Outcomes: TypeAlias = Mapping[int, Sequence[GameOutcome]]
"""By game id."""


@dataclass(frozen=True)
class Scores:
    """The scores in blocks that were played under the same conditions, and so can be resampled."""

    names: Sequence[str]
    points: Array
    """[blocks, names, names]: what i scored against j."""
    settled: Array
    """[names, names]: whether these two only ever repeat one result, which is counted once."""

    @property
    def overlap(self) -> float:
        return overlap(len(self.names))


def overlap(entrants: int) -> float:
    """The variance of a ranking of so many entrants, relative to that of independent games.

    One good game beats all k − 1 others at once. The variance of a rank is (k² − 1) / 12, where
    that of as many tosses of a coin is (k − 1) / 4.
    """
    return (entrants + 1) / 3


def head_to_head(outcomes: Sequence[GameOutcome]) -> Iterator[tuple[str, str, float]]:
    """`(a, b, score_of_a)`, both ways round. Each two entrants share one point between them."""
    names = [outcome.name for outcome in outcomes]
    for own, other in permutations(outcomes, 2):
        if own.name != other.name and (result := score(own, other)) is not None:
            yield own.name, other.name, result / (names.count(own.name) * names.count(other.name))


def between_rivals(series: Iterable[Series], outcomes: Outcomes) -> list[Scores]:
    """The scores of each pairing of a duel or a free-for-all."""
    samples = []
    for one in series:
        names = sorted(set(one.pairing))
        index = {name: i for i, name in enumerate(names)}
        points = np.zeros((len(one.evidence), len(names), len(names)))
        for block, games in zip(points, one.evidence.values(), strict=True):
            for game in games:
                for a, b, result in head_to_head(outcomes[game.id]):
                    block[index[a], index[b]] += result
        samples.append(Scores(names, points, np.full(points.shape[1:], one.repeats)))
    return samples


def within_side(side: int, series: Iterable[Series], outcomes: Outcomes) -> list[Scores]:
    """Scores among the entrants of one side, by who did better against the same opponents."""
    by_opponents = defaultdict(list)
    for one in series:
        by_opponents[one.pairing[:side] + one.pairing[side + 1 :]].append(one)
    return [_against(by_opponents[key], side, outcomes) for key in sorted(by_opponents)]


def _against(series: Sequence[Series], side: int, outcomes: Outcomes) -> Scores:
    rows = {n: row for row, n in enumerate(sorted({n for one in series for n in one.blocks}))}
    totals = np.full((len(rows), len(series)), np.nan)
    rounding = np.zeros(totals.shape)
    played, forfeited = np.zeros((2, *totals.shape), bool)
    for column, one in enumerate(series):
        for number, (game, *_) in one.blocks.items():
            own, cell = outcomes[game.id][side], (rows[number], column)
            played[cell], forfeited[cell] = True, own.forfeited
            # After any forfeit a stand-in plays, so the return is not against these opponents.
            if not game.forfeits and own.total is not None:
                totals[cell], rounding[cell] = own.total, own.rounding

    lead = totals[:, :, None] - totals[:, None, :]
    margin = np.maximum(rounding[:, :, None], rounding[:, None, :])
    walkovers = (played & ~forfeited)[:, :, None] & forfeited[:, None, :]
    points = (lead > margin) + 0.5 * (abs(lead) <= margin) + walkovers
    points *= ~np.eye(len(series), dtype=bool)

    repeats = np.array([one.repeats for one in series])
    settled = np.outer(repeats, repeats)
    meetings = (points + points.swapaxes(1, 2)).cumsum(axis=0)
    points[settled & (meetings > 1)] = 0
    return Scores([one.pairing[side] for one in series], points, settled)
