"""Learning curves for the live page, each with a bounded number of points."""

import math
import os.path
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from marl.description import EnvDescription
from marl.v1.page_pb2 import AnnotateRequest
from marl.wire.tensors import decode_tensor
from marl_server.matches.results import EpisodeResults
from marl_server.web.streaming import Json

_POINTS = 160
_FIRST_ENTRIES, _LATER_ENTRIES = 3000, 200
_MOST_LINES = 6
_MOST_METRICS, _NAME_LENGTH = 12, 100


class Curve:
    """Means over equal spans of steps. The spans double when there are too many."""

    def __init__(self) -> None:
        self._span = 1
        self._sums: dict[int, tuple[float, float, float]] = {}  # Of steps, values and weights.

    def add(self, step: float, value: float, weight: float = 1.0) -> None:
        if not abs(value) < 1e100:  # Skip NaN and infinities, which JSON cannot hold.
            return
        value = value if abs(value) > 1e-100 else 0.0  # No axis can be divided so finely.
        while step >= self._span * _POINTS:
            sums, self._sums = self._sums, {}
            self._span *= 2
            for place, parts in sums.items():
                self._merge(place // 2, *parts)
        self._merge(int(step // self._span), step * weight, value * weight, weight)

    def points(self) -> list[tuple[int, float]]:
        ordered = (self._sums[place] for place in sorted(self._sums))
        return [(round(step / n), float(f"{value / n:.5g}")) for step, value, n in ordered]

    def _merge(self, place: int, step: float, value: float, weight: float) -> None:
        steps, values, weights = self._sums.get(place, (0.0, 0.0, 0.0))
        self._sums[place] = steps + step, values + value, weights + weight


class Curves:
    """One match's curves. They are updated only on request, from a sample of the new results."""

    def __init__(self, env: EnvDescription, results: EpisodeResults) -> None:
        self._results, self._cursor = results, 0
        self._line_of = _lines(env)
        self._columns = defaultdict[str, list[int]](list)
        for seat in env.seats.values():
            self._columns[self._line_of[seat.name]].append(seat.index)
        self._returns = defaultdict[str, Curve](Curve)
        self._metrics: dict[str, defaultdict[str, Curve]] = {}
        self._earlier: dict[str, list[AnnotateRequest.Curve]] = {}
        self._read_at = -math.inf

    def add_earlier(self, curves: Iterable[AnnotateRequest.Curve]) -> None:
        """A metric's are drawn once the match reports it too, since a run also logs infos."""
        self._earlier = {}
        for curve in curves:
            if curve.seat in self._line_of:
                self._earlier.setdefault(curve.name, []).append(curve)

    def charts(self, now: float) -> list[Json]:
        """The returns, then the losses, then the other metrics."""
        most = min(_FIRST_ENTRIES, _LATER_ENTRIES * (now - self._read_at))
        self._catch_up(math.ceil(most))
        self._read_at = now
        metrics = sorted(self._metrics.items(), key=lambda pair: ("loss" not in pair[0], pair[0]))
        charts = [("return", self._returns), *metrics]
        for name, curves in charts:
            for earlier in self._earlier.pop(name, ()):
                for step, value in zip(earlier.steps, earlier.values, strict=False):
                    curves[self._line_of[earlier.seat]].add(step, value)
        return [
            {
                "name": name[:_NAME_LENGTH],
                "lines": [
                    {"name": line, "colour": colour, "points": curves[line].points()}
                    for colour, line in enumerate(self._columns)
                    if line in curves
                ],
            }
            for name, curves in charts
        ]

    def _catch_up(self, most: int) -> None:
        page = self._results.sample(self._cursor, most)
        self._cursor = page.cursor
        for episodes in page.episodes:
            returns = decode_tensor(episodes.returns)
            means = (np.add.reduce(returns) / len(returns)).tolist()
            for line, columns in self._columns.items():
                mean = sum(means[column] for column in columns) / len(columns)
                self._returns[line].add(episodes.step, mean, len(returns))
        for metrics in page.metrics:
            for name, value in metrics.values.items():
                if name not in self._metrics and len(self._metrics) < _MOST_METRICS:
                    self._metrics[name] = defaultdict(Curve)
                if name in self._metrics:
                    self._metrics[name][self._line_of[metrics.seat]].add(metrics.step, value)


def _lines(env: EnvDescription) -> dict[str, str]:
    """Each seat's line: its own or, if they are many, one for its role or for all."""
    for groups in ([(seat,) for seat in env.seats], env.roles):
        if len(groups) <= _MOST_LINES:
            return {
                seat: f"{os.path.commonprefix(group)}*" if group[1:] else seat  # noqa: RUF071
                for group in groups
                for seat in group
            }
    return dict.fromkeys(env.seats, "all seats")
