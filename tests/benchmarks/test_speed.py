"""The benchmark's bookkeeping, on made-up readings."""

import ast
import json
from pathlib import Path

import pytest
from matplotlib.image import imread

from benchmarks.speed import chart, report
from benchmarks.speed.cases import CASES
from benchmarks.speed.comparison import Comparison, Result, Target, compare
from benchmarks.speed.measurement import ROOT, Measurement, MeasurementError

OURS, PEER, OTHER = (Measurement.of(name) for name in ("ours", "peer", "other"))
TWICE = Target("at least", 2)
EVERY_COMPARISON = [comparison for case in CASES.values() for comparison in case(1)]


def beside(peer: Measurement | float, target: Target = TWICE) -> Comparison:
    return Comparison("walking", OURS, "a snail", peer, "m/s", target)


def test_rounds_alternate_in_direction_and_take_a_shared_measurement_once():
    taken = []

    def take(measurement: Measurement) -> float:
        taken.append(measurement)
        return len(taken)

    results = compare([beside(PEER), beside(OTHER), beside(0.5)], 2, take)
    assert taken == [OURS, PEER, OTHER, OTHER, PEER, OURS]
    assert [result.ours for result in results] == [[1, 6]] * 3
    assert [result.peer for result in results] == [[2, 5], [3, 4], [0.5, 0.5]]


def test_a_row_has_medians_and_the_range_of_the_ratios_within_rounds():
    result = Result(beside(PEER), ours=[1_000, 4_000, 9_000], peer=[1_000, 4_000, 1_000])
    cells = [cell.strip() for cell in report.table([result]).splitlines()[-1].split("|")]
    assert cells[4:-1] == ["4,000", "1,000", "1.00 × (1.00–9.00)", "at least 2 ×", "**missed**"]


@pytest.mark.parametrize(
    ("bound", "verdicts"), [("at least", [False, True, True]), ("at most", [True, True, False])]
)
def test_a_target_is_met_on_its_own_side_of_the_bound(bound, verdicts):
    comparison = beside(PEER, Target(bound, 2))
    assert [Result(comparison, [ours], [1]).met for ours in (1.999, 2, 2.001)] == verdicts


def test_figures_have_three_significant_digits():
    numbers = [123_456, 999.7, 12.34, 0.04567, 0]
    assert list(map(report.figure, numbers)) == ["123,000", "1,000", "12.3", "0.0457", "0.00"]


def test_writing_replaces_the_results_and_keeps_the_method():
    page = (ROOT / "docs" / "speed.md").read_text("utf-8")
    written = report.with_results(report.with_results(page, "STALE"), "FRESH")
    assert "FRESH" in written and "STALE" not in written
    assert written.startswith(page.partition(report.BEGIN)[0])
    assert written.endswith(page.partition(report.END)[2])


def test_a_page_without_both_markers_is_refused():
    with pytest.raises(ValueError, match="needs a line"):
        report.with_results(f"{report.BEGIN}\nthe method", "results")


def test_the_chart_is_a_picture(tmp_path: Path):
    chart.draw([Result(each, [3, 4], [1, 1]) for each in EVERY_COMPARISON], tmp_path / "speed.png")
    assert imread(tmp_path / "speed.png").std() > 0


def test_every_case_names_work_that_exists_and_gives_its_arguments():
    sides = {side for each in EVERY_COMPARISON for side in (each.ours, each.peer)}
    for side in (side for side in sides if isinstance(side, Measurement)):
        module, name = side.function.split(":")
        # Parsed, since importing it would need the peers.
        tree = ast.parse((ROOT / f"benchmarks/speed/work/{module}.py").read_text("utf-8"))
        (function,) = (node for node in tree.body if getattr(node, "name", "") == name)
        required = function.args.args[: -len(function.args.defaults) or None]
        assert {each.arg for each in required} <= set(json.loads(side.arguments)), side


def test_a_reading_comes_back_from_its_process():
    assert Measurement.of("experience:raw_megabytes", rows=1_000_000).take() == 169


def test_a_failed_measurement_says_why():
    with pytest.raises(MeasurementError, match="required positional argument: 'rows'"):
        Measurement.of("experience:raw_megabytes").take()
