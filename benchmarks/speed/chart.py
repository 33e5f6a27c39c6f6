"""A picture of the ratios."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.speed.comparison import Result
from benchmarks.speed.report import figure

_MET, _MISSED, _INK, _FAINT = "#5b9bd5", "#f0a04b", "#222222", "#6b6b6b"
_TARGET = {"marker": "D", "markersize": 5, "color": _INK, "linestyle": ""}


def draw(results: Sequence[Result], path: Path) -> None:
    """A bar for each speed. Memory and delay, where less is better, are left to the table."""
    speeds = [result for result in results if result.comparison.target.bound == "at least"]
    picture = Figure(figsize=(9, 1.2 + 0.45 * len(speeds)), layout="constrained")
    axes = picture.subplots()
    axes.set_xscale("log")
    for row, result in enumerate(speeds):
        _draw_row(axes, row, result)

    axes.axvline(1, color=_FAINT, linewidth=0.8)
    axes.set(yticks=[], ylim=(len(speeds) - 0.5, -0.5), xlabel="our speed over the peer's")
    axes.use_sticky_edges = False
    axes.xaxis.set_major_formatter("{x:g} ×")
    axes.minorticks_off()
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[["left", "right", "top"]].set_visible(False)
    keys = [
        Patch(color=_MET, label="met"),
        Patch(color=_MISSED, label="missed"),
        Line2D([], [], label="target", **_TARGET),
        Line2D([], [], label="range over rounds", color=_INK, linewidth=1),
    ]
    picture.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    picture.savefig(path, dpi=130, bbox_inches="tight", pad_inches=0.2)


def _draw_row(axes: Axes, row: int, result: Result) -> None:
    comparison = result.comparison
    axes.barh(row, result.ratio - 1, left=1, height=0.6, color=_MET if result.met else _MISSED)
    axes.hlines(row, min(result.ratios), max(result.ratios), color=_INK, linewidth=1)
    axes.plot(comparison.target.ratio, row, **_TARGET)

    margin = {"transform": axes.get_yaxis_transform(), "ha": "right"}
    axes.text(-0.02, row, comparison.work, va="bottom", color=_INK, **margin)
    axes.text(-0.02, row + 0.06, f"beside {comparison.beside}", va="top", color=_FAINT, **margin)
    axes.text(1.14, row, f"{figure(result.ratio)} ×", va="center", weight="bold", **margin)
