"""A run's picture of return against steps."""

import numpy as np

from marl.batch import Array
from marl_arena.runs import metrics
from marl_arena.runs.files import replacing
from marl_arena.runs.run import Run

_POINTS = 60
_NAMED_SEATS = 10


def draw(run: Run) -> None:
    from matplotlib.figure import Figure  # Slow to import, and needed only at the end.

    returns = metrics.read(run.metrics).get(metrics.RETURN, {})
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    # Allies often earn the same, so each line is thinner than the one that it may lie on.
    widths = np.linspace(1.2, min(1.2 * len(returns) + 0.6, 4.0), len(returns))[::-1]
    lines = [
        axes.plot(*smooth(pairs), linewidth=width, marker="o", markersize=width + 1)[0]
        for pairs, width in zip(returns.values(), widths, strict=True)
    ]
    if 0 < len(lines) <= _NAMED_SEATS:
        for text in axes.legend(lines, list(returns), frameon=False).get_texts():
            text.set_parse_math(False)
    axes.set_title(run.env.id, parse_math=False)
    axes.set(xlabel="steps", ylabel="mean return while training")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(run.path / "curve.png") as file:
        figure.savefig(file, format="png")


def smooth(pairs: Array) -> tuple[Array, Array]:
    """The mean step and value within each of some equal spans of steps."""
    steps, values = pairs.T
    _, span = np.unique(np.ceil(steps / max(steps.max(), 1) * _POINTS), return_inverse=True)
    counts = np.bincount(span)
    return np.bincount(span, steps) / counts, np.bincount(span, values) / counts
