"""The figure of `marl compare`, as wide as a paper's page, and legible without colour."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from marl_arena.results import GroupSummary, Improvement
from marl_arena.runs import metrics, plots
from marl_arena.runs.groups import LearningCurves
from marl_arena.runs.run import Run
from marl_arena.runs.statistics import interquartile_mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INCHES = 7.0
# Okabe and Ito's, which people who are colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_ROW_WIDTH, _LEGEND_WIDTH, _AXIS_WIDTH = 14, 30, 44
"""In characters, after which a name is wrapped. None is cut, since two may differ anywhere."""
_MEASURES = {"training": (-0.19, "white"), "evaluation": (0.19, None)}
"""How far each lies from the middle of its row, and what fills its marker instead of the colour."""
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "text.parse_math": False,
}


def draw(
    runs: Mapping[str, Sequence[Run]],
    curves: Mapping[str, LearningCurves],
    groups: Mapping[str, GroupSummary],
    improvements: Sequence[Improvement],
    seat: str,
) -> "Figure":
    """Above, returns against steps. Below, the final returns, and how the first group fares."""
    import matplotlib  # Slow to import, and needed only at the end.
    from matplotlib.figure import Figure

    scored = {name: _checkpoint_curves(group) for name, group in groups.items()}
    first = [each for each in improvements if each.group == next(iter(groups))]
    row_lines = max(_wrapped(f"over {name}", _ROW_WIDTH).count("\n") + 1 for name in groups)
    heights = 2.3, 0.75 + 0.18 * max(2, row_lines) * len(groups)
    with matplotlib.rc_context(_STYLE):
        figure = Figure((_INCHES, sum(heights) + 0.6), dpi=300, layout="constrained")
        panels = figure.subplot_mosaic(
            [
                ["training", "checkpoints" if any(scored.values()) else "training"],
                ["final", "improvement" if first else "final"],
            ],
            height_ratios=heights,
        )
        lines = draw_curves(panels["training"], curves)
        panels["training"].set(title="In training, with exploration", ylabel="return")
        if axes := panels.get("checkpoints"):
            draw_curves(axes, scored, marker="o")
            against = " against random" if _is_against_random(runs, groups) else ", held out"
            axes.set(title=f"Checkpoints{against}", ylabel="return")
            limits = [*axes.get_ylim(), *panels["training"].get_ylim()]
            axes.sharey(panels["training"])
            axes.set_ylim(min(limits), max(limits))
        _draw_final(panels["final"], groups)
        if first:
            _draw_improvements(panels["improvement"], first)
        for letter, axes in zip("abcd", panels.values(), strict=False):
            axes.set_title(f"({letter}) {axes.get_title()}", loc="left")
            axes.set_title("")
        figure.suptitle(_title(runs, seat), wrap=True)
        _draw_legend(figure, lines, curves, any(group.evaluation for group in groups.values()))
    return figure


def draw_curves(
    axes: "Axes", groups: Mapping[str, LearningCurves | None], marker: str = ""
) -> list[Any]:
    """Each group's interquartile mean, in a band of its 95% interval. Returns the lines."""
    lines = []
    for number, group in enumerate(groups.values()):
        if group is None:
            continue
        middle, low, high = np.array([*map(interquartile_mean, group.returns.T)], float).T
        colour, dashes = _colour(number), _DASHES[number % len(_DASHES)]
        dots = marker or "o" * (len(middle) == 1)
        lines += axes.plot(group.steps, middle, color=colour, ls=dashes, lw=1.4, marker=dots, ms=3)
        axes.fill_between(group.steps, low, high, color=colour, alpha=0.18, lw=0)
    # Few runs make wide intervals, which would flatten the curves.
    returns = np.concatenate([group.returns.ravel() for group in groups.values() if group])
    margin = 0.1 * np.ptp(returns) or 1.0
    axes.set_ylim(returns.min() - margin, returns.max() + margin)
    plots.against_steps(axes)
    axes.set_xlim(left=0)
    return lines


def labels(groups: Mapping[str, LearningCurves]) -> list[str]:
    counts = {name: len(group.returns) for name, group in groups.items()}
    texts = (f"{name} ({count} run{'s' * (count > 1)})" for name, count in counts.items())
    return [_wrapped(text, _LEGEND_WIDTH) for text in texts]


def _checkpoint_curves(group: GroupSummary) -> LearningCurves | None:
    if not (steps := list(group.checkpoints)):
        return None
    returns = np.array([each.values for each in group.checkpoints.values()]).T
    return LearningCurves(np.array(steps), returns, steps[-1])


def _draw_final(axes: "Axes", groups: Mapping[str, GroupSummary]) -> None:
    for row, group in enumerate(groups.values()):
        for measure, (offset, _) in _MEASURES.items():
            if each := getattr(group, measure):
                values = np.array(each.values, float)
                axes.plot(values, [row + offset] * len(values), "k|", ms=6, mew=0.7, zorder=4)
                _draw_interval(axes, row, measure, _colour(row), each.iqm, each.low, each.high)
    _name_rows(axes, list(groups))
    axes.set(title="Final return", xlabel="interquartile mean, with 95% interval")


def _draw_improvements(axes: "Axes", improvements: Sequence[Improvement]) -> None:
    axes.axvline(0.5, color="grey", lw=0.8, ls=":")
    for row, improvement in enumerate(improvements):
        for measure in _MEASURES:
            if each := getattr(improvement, measure):
                colour = _colour(row + 1)
                _draw_interval(axes, row, measure, colour, each.value, each.low, each.high)
    _name_rows(axes, [f"over {each.over}" for each in improvements])
    axes.set(
        title="Probability of improvement",
        xlabel=_wrapped(f"P({improvements[0].group} > other), with 95% interval", _AXIS_WIDTH),
        xlim=(-0.04, 1.04),
    )


def _draw_interval(
    axes: "Axes", row: int, measure: str, colour: str, value: float, *bounds: float | None
) -> None:
    offset, fill = _MEASURES[measure]
    if None not in bounds:
        ends, at = np.array(bounds), [row + offset] * 2
        axes.plot(ends, at, color=colour, lw=4, alpha=0.35, solid_capstyle="butt")
    axes.plot(value, row + offset, "o", color=colour, mfc=fill or colour, ms=6, zorder=3)


def _name_rows(axes: "Axes", names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [_wrapped(name, _ROW_WIDTH) for name in names])
    axes.set_ylim(len(names) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_legend(
    figure: "Figure", lines: Sequence[Any], groups: Mapping[str, LearningCurves], evaluated: bool
) -> None:
    from matplotlib.lines import Line2D

    marks = {"end of training": Line2D([], [], ls="", marker="o", color="k", mfc="white")}
    if evaluated:
        marks["held-out evaluation"] = Line2D([], [], ls="", marker="o", color="k")
    marks["one run"] = Line2D([], [], ls="", marker="|", color="k", mew=0.7)
    names = [*labels(groups), *marks]
    fits = sum(len(name) + 7 for name in names) < 115
    figure.legend(
        [*lines, *marks.values()],
        names,
        loc="outside lower center",
        ncols=len(names) if fits else 3,
        frameon=False,
        columnspacing=1.2,
        handletextpad=0.4,
    )


def _is_against_random(
    runs: Mapping[str, Sequence[Run]], groups: Mapping[str, GroupSummary]
) -> bool:
    return any(
        match.random_seats
        for name, group in groups.items()
        for step in list(group.checkpoints)[:1]
        for match in runs[name][0].validation(step)
    )


def _title(runs: Mapping[str, Sequence[Run]], seat: str) -> str:
    envs = dict.fromkeys(plots.title(run) for some in runs.values() for run in some)
    return ", ".join(envs) + f", {seat}" * (seat != "*")


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _wrapped(text: str, width: int) -> str:
    """Also made printable: a control character would break an SVG file."""
    return textwrap.fill(metrics.label(text), width)
