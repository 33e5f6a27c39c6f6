import json
import sys

import pytest

from benchmarks.coordinator import GRID, fit
from tests.e2e.commands import ROOT, run


def test_the_grid_tells_the_four_costs_apart():
    readings = [50 + 400 * load.workers + 250 * load.players + 0.7 * load.rows for load in GRID]
    costs, fitted = fit(GRID, readings)
    assert costs == pytest.approx([50, 400, 250, 0.7])
    assert fitted == pytest.approx(readings)


def test_a_reading_counts_ticks_and_the_server_apart_from_the_rest():
    script = """if True:  # In a process of its own, since it pins that and all its children.
        import json, marl_server
        from benchmarks.coordinator import Load, measure
        with marl_server.serve(envs={"blank": "benchmarks.coordinator:Blank"}) as server:
            print(json.dumps(measure(server.address, Load(2, 4, training=True), 1)))
    """
    ticks, server, others = json.loads(run("-c", script, program=sys.executable, cwd=ROOT).out)
    assert ticks > 0 and others > 0
    assert 0 < server < 1.1
