"""Where the report's marks go. Positions are percentages, so drawings stretch and text does not."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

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
class Progress:
    """Strength against training."""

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


def progress(marks: Mapping[str, Mark], steps: Mapping[str, tuple[str, int]]) -> Progress | None:
    checkpoints = sorted((*steps[name], name) for name in marks if name in steps)
    if len(checkpoints) < 2:
        return None
    axis = Axis.over(step for _, step, _ in checkpoints)
    runs = defaultdict(list)
    for run, step, name in checkpoints:
        runs[run].append((axis.at(step), marks[name]))
    return Progress(axis, dict(runs))
