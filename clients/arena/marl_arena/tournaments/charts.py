"""The data behind the report's charts and cross tables.

Positions are percentages, so that a chart stretches with the page and its text does not.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from marl.ratings.comparisons import head_to_head
from marl.ratings.games import Format, GameOutcome
from marl.ratings.standings import Standing

_TICKS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def over(cls, values: Iterable[float | None]) -> Self:
        known = [value for value in values if value is not None] or [0.0]
        room = 0.06 * (max(known) - min(known)) or 1.0
        return cls(min(known) - room, max(known) + room)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[float]:
        least = (self.high - self.low) / _TICKS
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
        return [step * n for n in range(math.ceil(self.low / step), int(self.high // step) + 1)]


@dataclass(frozen=True)
class Mark:
    """An estimate on an axis. An interval with no bound runs to the axis's end."""

    standing: Standing
    at: float
    start: float
    end: float


@dataclass(frozen=True)
class StrengthCurves:
    """Checkpoints' strength against their training steps."""

    steps: Axis
    runs: dict[str, list[tuple[float, Mark]]]
    """By label: each checkpoint's place on `steps`, and its strength."""


def strength(standing: Standing) -> float | None:
    """What a standing is ranked by."""
    if standing.group is None:
        return None
    return standing.mean_return if standing.rating is None else standing.rating


def marks(standings: Sequence[Standing]) -> tuple[Axis, dict[str, Mark]]:
    axis = Axis.over(value for s in standings for value in (strength(s), s.low, s.high))
    return axis, {
        s.name: Mark(
            s,
            axis.at(value),
            0 if s.low is None else axis.at(s.low),
            100 if s.high is None else axis.at(s.high),
        )
        for s in standings
        if (value := strength(s)) is not None
    }


def progress(
    marks: Mapping[str, Mark], steps: Mapping[str, tuple[str, int]]
) -> StrengthCurves | None:
    checkpoints = sorted((*steps[name], name) for name in marks if name in steps)
    if len(checkpoints) < 2:
        return None
    axis = Axis.over(step for _, step, _ in checkpoints)
    runs = defaultdict(list)
    for run, step, name in checkpoints:
        runs[run].append((axis.at(step), marks[name]))
    return StrengthCurves(axis, dict(runs))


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


def scores(names: Sequence[str], games: Sequence[Sequence[GameOutcome]]) -> CrossTable:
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
    games: Sequence[Sequence[GameOutcome]],
) -> CrossTable:
    """The row's mean return on `side`, with the column as its partner or on another side."""
    totals = defaultdict(list)
    for outcomes in games:
        for own in outcomes:
            if own.side == side and own.total is not None:
                for name in set(_others(format, own, outcomes)):
                    totals[own.name, name].append(own.total)
    means = {pair: fmean(values) for pair, values in totals.items()}
    low, high = min(means.values(), default=0), max(means.values(), default=0)
    cells = {
        pair: Cell(mean, len(totals[pair]), (2 * mean - low - high) / (high - low or 1))
        for pair, mean in means.items()
    }
    return CrossTable(rows, columns, cells)


def _others(format: Format, own: GameOutcome, outcomes: Sequence[GameOutcome]) -> Iterator[str]:
    for other in outcomes:
        if other is not own or (format == "coop" and len(outcomes) == 1):
            yield other.name
