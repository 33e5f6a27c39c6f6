"""A run's pictures: its returns against steps, and its losses."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from marl.batch import Array
from marl.errors import InputError
from marl.system.files import replacing
from marl_arena.runs import metrics
from marl_arena.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POINTS = 60
_NAMED_LINES = 10
_PANELS, _COLUMNS = 6, 3


def draw(run: Run) -> None:
    series = metrics.read(run.metrics)
    figure, (axes,) = panels(1)
    _plot(axes, series.pop(metrics.RETURN, {}))
    axes.set_title(title(run), parse_math=False)
    axes.set_ylabel("mean return while training")
    save(figure, run.path / "curve.png")

    if names := [*filter(metrics.is_loss, series)][:_PANELS]:
        figure, grid = panels(len(names))
        for axes, name in zip(grid, names, strict=True):
            _plot(axes, series[name])
            axes.set_title(name, parse_math=False)
        save(figure, run.path / "losses.png")


def title(run: Run) -> str:
    return Path(run.env.id).name if run.factory else run.env.id


def panels(count: int) -> tuple["Figure", list["Axes"]]:
    """A figure of empty plots against steps."""
    from matplotlib.figure import Figure  # Slow to import, and needed only at the end.

    columns = min(count, _COLUMNS)
    rows = -(-count // columns)
    size = (7, 4) if count == 1 else (4.5 * columns, 3.2 * rows)
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    grid = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes in grid:
        against_steps(axes)
    return figure, grid


def against_steps(axes: "Axes") -> None:
    from matplotlib.ticker import EngFormatter

    axes.set_xlabel("steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def legend(axes: "Axes", lines: Sequence[Any], names: Sequence[str]) -> None:
    if 0 < len(lines) <= _NAMED_LINES:
        for text in axes.legend(lines, names, frameon=False).get_texts():
            text.set_parse_math(False)


def save(figure: "Figure", path: Path) -> None:
    import matplotlib

    kind = format_of(path)
    # TrueType, since many publishers refuse the Type 3 fonts that are the default.
    with matplotlib.rc_context({"pdf.fonttype": 42}), replacing(path) as file:
        figure.savefig(file, format=kind)


def format_of(path: Path) -> str:
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise InputError(f"cannot draw {path}: its name must end in .png, .svg or .pdf")
    return kind


def _plot(axes: "Axes", by_seat: Mapping[str, Array]) -> None:
    # Allies often earn the same, so each line is thinner than the one that it may lie on.
    widths = np.linspace(1.2, min(1.2 * len(by_seat) + 0.6, 4.0), len(by_seat))[::-1]
    lines = []
    for sums, width in zip(by_seat.values(), widths, strict=True):
        points = metrics.means(sums, max(sums[:, 0].max(), 1) / _POINTS)
        lines += axes.plot(*points, linewidth=width, marker="o", markersize=width + 1)
    legend(axes, lines, list(by_seat))
