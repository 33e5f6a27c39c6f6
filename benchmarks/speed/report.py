"""Results as Markdown, and their place in the docs."""

import math
from collections.abc import Sequence
from statistics import median

from benchmarks.speed.comparison import Result

BEGIN = "<!-- results: written by `make bench` -->"
END = "<!-- end of results -->"


def table(results: Sequence[Result]) -> str:
    header = ["work", "beside", "unit", "ours", "peer", "ratio (range)", "target", "verdict"]
    rows = [header, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def with_results(page: str, results: str) -> str:
    """The page, with `results` in place of whatever lay between its markers."""
    before, _, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"the page needs a line {BEGIN} and, below it, a line {END}")
    return f"{before}{BEGIN}\n\n{results}\n\n{END}{after}"


def figure(number: float) -> str:
    """To three significant digits, which is more than a timing can bear."""
    rounded = float(f"{number:.3g}")
    decimals = 2 - math.floor(math.log10(abs(rounded) or 1))
    return f"{rounded:,.{max(0, decimals)}f}"


def _cells(result: Result) -> list[str]:
    comparison, ratios = result.comparison, result.ratios
    return [
        comparison.work,
        comparison.beside,
        comparison.unit,
        figure(median(result.ours)),
        figure(median(result.peer)),
        f"{figure(result.ratio)} × ({figure(min(ratios))}–{figure(max(ratios))})",
        f"{comparison.target.bound} {comparison.target.ratio:g} ×",
        "met" if result.met else "**missed**",
    ]
