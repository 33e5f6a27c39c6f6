"""Measure marl-arena beside its peers, and print the ratios."""

import argparse
import sys

from benchmarks.speed import chart, machine, report
from benchmarks.speed.cases import CASES
from benchmarks.speed.comparison import compare
from benchmarks.speed.measurement import ROOT, Measurement, MeasurementError

PAGE = ROOT / "docs" / "speed.md"
CHART = PAGE.with_suffix(".png")


def main() -> None:
    options = _parse()
    comparisons = [each for name in options.cases or CASES for each in CASES[name](options.seconds)]
    try:
        results = compare(comparisons, options.repeats, _take_aloud)
    except MeasurementError as error:
        sys.exit(f"error: {error}")
    text = (
        f"{report.table(results)}\n\n"
        f"Medians with `--repeats {options.repeats} --seconds {options.seconds:g}`.\n"
        f"{machine.describe()}"
    )
    print(text)
    if options.write:
        chart.draw(results, CHART)
        section = f"![Our speed over each peer's]({CHART.name})\n\n{text}"
        PAGE.write_text(report.with_results(PAGE.read_text("utf-8"), section), "utf-8")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    add("--repeats", type=int, default=5, metavar="N", help="rounds (default: 5)")
    add("--seconds", type=float, default=2, metavar="S", help="of work per reading (default: 2)")
    add("--write", action="store_true", help="put the table and the chart in docs/speed.md")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no case {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    if options.repeats <= 0 or options.seconds <= 0:
        parser.error("--repeats and --seconds must be above 0")
    if options.write and options.cases:
        parser.error("--write replaces the whole table, so it runs every case. Name none.")
    return options


def _take_aloud(measurement: Measurement) -> float:
    reading = measurement.take()
    print(f"{report.figure(reading):>10}  {measurement}", file=sys.stderr)
    return reading


if __name__ == "__main__":
    main()
