"""Setting two measurements side by side, and judging their ratio."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from benchmarks.speed.measurement import Measurement


@dataclass(frozen=True)
class Target:
    bound: Literal["at least", "at most"]
    ratio: float

    def is_met_by(self, ratio: float) -> bool:
        return ratio >= self.ratio if self.bound == "at least" else ratio <= self.ratio


@dataclass(frozen=True)
class Comparison:
    """One row of the table."""

    work: str
    ours: Measurement
    beside: str
    peer: Measurement | float
    """What ours is divided by: a measurement, or a fixed allowance."""
    unit: str
    target: Target


@dataclass(frozen=True)
class Result:
    """A comparison's readings, one of each side for each round."""

    comparison: Comparison
    ours: Sequence[float]
    peer: Sequence[float]

    @property
    def ratios(self) -> list[float]:
        """Within each round, so that a machine whose speed drifts affects both sides alike."""
        return [ours / peer for ours, peer in zip(self.ours, self.peer, strict=True)]

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    @property
    def met(self) -> bool:
        return self.comparison.target.is_met_by(self.ratio)


def compare(
    comparisons: Sequence[Comparison], repeats: int, take: Callable[[Measurement], float]
) -> list[Result]:
    """Take every distinct measurement once a round. Every other round runs backwards."""
    sides = [side for each in comparisons for side in (each.ours, each.peer)]
    readings: dict[Measurement | float, list[float]] = {side: [] for side in sides}
    order = list(readings)
    for _ in range(repeats):
        for side in order:
            readings[side].append(take(side) if isinstance(side, Measurement) else side)
        order.reverse()
    return [Result(each, readings[each.ours], readings[each.peer]) for each in comparisons]
