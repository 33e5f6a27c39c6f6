"""How each entrant did against, or with, each other one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from marl.ratings.comparisons import head_to_head
from marl.ratings.games import Format
from marl.ratings.outcomes import Outcome


@dataclass(frozen=True)
class Cell:
    mean: float
    games: int
    tint: float
    """From −1 for the worst that a cell can be, to 1 for the best."""


@dataclass(frozen=True)
class CrossTable:
    rows: Sequence[str]
    columns: Sequence[str]
    cells: dict[tuple[str, str], Cell]


def scores(names: Sequence[str], games: Sequence[Sequence[Outcome]]) -> CrossTable:
    """The row's share of the points in its games against the column."""
    points: dict[tuple[str, str], float] = defaultdict(float)
    for outcomes in games:
        for a, b, score in head_to_head(outcomes):
            points[a, b] += score
    cells = {}
    for (a, b), won in points.items():
        played = won + points[b, a]
        cells[a, b] = Cell(won / played, round(played), 2 * won / played - 1)
    return CrossTable(names, names, cells)


def returns(
    format: Format,
    side: int,
    rows: Sequence[str],
    columns: Sequence[str],
    games: Sequence[Sequence[Outcome]],
) -> CrossTable:
    """The row's mean return on `side`, with the column as its partner or on another side."""
    totals = defaultdict(list)
    for outcomes in games:
        for own in outcomes:
            if own.side == side and own.total is not None:
                for name in set(_company(format, own, outcomes)):
                    totals[own.name, name].append(own.total)
    means = {pair: fmean(values) for pair, values in totals.items()}
    low, high = min(means.values(), default=0), max(means.values(), default=0)
    cells = {
        pair: Cell(mean, len(totals[pair]), (2 * mean - low - high) / (high - low or 1))
        for pair, mean in means.items()
    }
    return CrossTable(rows, columns, cells)


def _company(format: Format, own: Outcome, outcomes: Sequence[Outcome]) -> Iterator[str]:
    for other in outcomes:
        if other is not own or (format == "coop" and len(outcomes) == 1):
            yield other.name
