"""`marl compare`: return against steps for groups of runs, with intervals over the runs."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from marl.batch import Array
from marl.description import select_seats
from marl.errors import InputError, NotFoundError
from marl_arena.results import Comparison, Estimate, GroupSummary, estimate_mean
from marl_arena.runs import metrics, plots
from marl_arena.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 50

Globs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def compare(
    groups: Mapping[str, Globs], *, out: str | os.PathLike[str] = "compare.png", seat: str = "*"
) -> Comparison:
    """Draw the return in training of each named group of runs, summed over the seats in `seat`."""
    if not groups:
        raise InputError("name the runs to compare, as in shared='runs/shared-*'")
    runs = {name: _runs(globs) for name, globs in groups.items()}
    curves = {name: LearningCurves.of(some, seat) for name, some in runs.items()}
    figure, (axes,) = plots.panels(1)
    draw(axes, curves)
    envs = dict.fromkeys(plots.title(run) for some in runs.values() for run in some)
    axes.set_title(", ".join(envs), parse_math=False)
    plots.save(figure, path := Path(out).expanduser())
    return Comparison(
        out=str(path),
        groups={
            name: GroupSummary([str(run.path) for run in runs[name]], each.last_step, each.final())
            for name, each in curves.items()
        },
    )


@dataclass(frozen=True)
class LearningCurves:
    """Several runs' returns at the same steps, as far as the shortest run goes."""

    steps: Array
    returns: Array
    """[runs, steps]"""
    last_step: int

    @classmethod
    def of(cls, runs: Sequence[Run], seat: str = "*") -> Self:
        series = [_returns(run, seat) for run in runs]
        last = min(sums[:, 0].max() for seats in series for sums in seats)
        span = last / _POINTS
        means = [
            [metrics.means(sums[sums[:, 0] <= last], span) for sums in seats] for seats in series
        ]
        if not all(len(steps) for seats in means for steps, _ in seats):
            raise InputError(f"{runs[0].path} and the runs beside it have no steps in common")
        # Where episodes end together, many spans are empty, so the first run's steps are used.
        steps = means[0][0][0]
        totals = [sum(np.interp(steps, *points) for points in seats) for seats in means]
        return cls(steps, np.array(totals), int(last))

    def final(self) -> Estimate:
        """The mean return over the last tenth of the steps."""
        return estimate_mean(self.returns[:, self.steps >= 0.9 * self.steps[-1]].mean(axis=1))


def draw(axes: "Axes", groups: Mapping[str, LearningCurves]) -> None:
    """Each group's mean, in a band of its 95% interval."""
    lines, names = [], []
    for name, group in groups.items():
        estimates, count = [*map(estimate_mean, group.returns.T)], len(group.returns)
        means = [estimate.mean for estimate in estimates]
        lines += axes.plot(group.steps, means, marker="o" if len(means) == 1 else "")
        names.append(f"{name} ({count} run{'s' * (count > 1)})")
        if count > 1:
            low, high = np.array([(estimate.low, estimate.high) for estimate in estimates]).T
            axes.fill_between(group.steps, low, high, color=lines[-1].get_color(), alpha=0.2, lw=0)
    # Few runs make wide intervals, which would flatten the curves.
    returns = np.concatenate([group.returns.ravel() for group in groups.values()])
    margin = 0.1 * np.ptp(returns) or 1.0
    axes.set(ylim=(returns.min() - margin, returns.max() + margin), ylabel="return while training")
    plots.legend(axes, lines, names)


def _runs(globs: Globs) -> list[Run]:
    paths: list[Path] = []
    for pattern in [globs] if isinstance(globs, str | os.PathLike) else globs:
        text = str(Path(pattern).expanduser())
        matches = [text] if Path(text).is_dir() else sorted(glob.glob(text))  # noqa: PTH207
        if not (found := [Path(match) for match in matches if Run.is_named_by(match)]):
            raise NotFoundError(f"no run matches {os.fspath(pattern)!r}")
        paths += found
    return [Run.open(path) for path in dict.fromkeys(paths)]


def _returns(run: Run, seat: str) -> list[Array]:
    """For each of the seats, its returns, as in a `metrics.Series`."""
    by_seat = metrics.read(run.metrics).get(metrics.RETURN, {})
    if not by_seat:
        raise InputError(f"{run.path} has no finished episode yet")
    return [by_seat[name] for name in select_seats([seat], list(by_seat))]
