import json
import math

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from marl.description import EnvDescription, Seat
from marl_server.envs.interface import Episodes
from marl_server.limits import Limits
from marl_server.matches.results import EpisodeResults
from marl_server.web.curves import Curve, Curves


def env_of(*names):
    seats = {name: Seat(name, n, Discrete(2), Discrete(2)) for n, name in enumerate(names)}
    return EnvDescription("toy", {}, "parallel", seats, (names,), (names,), True, False, None)


def test_a_curve_keeps_few_points_and_each_is_a_mean():
    curve = Curve()
    for step in range(10_000):
        curve.add(step, 3 * step + (-1) ** step * 500)
    steps, values = np.array(curve.points()).T
    assert 80 <= len(steps) <= 160
    assert values == pytest.approx(3 * steps, abs=2)


def test_a_long_match_is_drawn_from_a_bounded_sample_of_what_it_still_keeps():
    results = EpisodeResults(Limits.of({"results_bytes": "2MB"}))
    for step in range(40_000):
        results.add_metrics(step, "ab"[step % 2], {"loss": step})
    assert len(results.sample(0, 3000).metrics) == 3000
    _, losses = Curves(env_of("a", "b"), results).charts(now=0)
    assert [line["name"] for line in losses["lines"]] == ["a", "b"]
    for line in losses["lines"]:
        assert line["points"][-1] == pytest.approx((40_000, 40_000), rel=0.01)


def test_a_crowd_has_one_line_for_its_role():
    results, one = EpisodeResults(Limits()), np.ones(1, np.int64)
    results.add_episodes(5, Episodes(one, one, np.arange(11.0)[None], one), [])
    (returns,) = Curves(env_of(*(f"piston_{n}" for n in range(11))), results).charts(now=0)
    assert returns["lines"] == [{"name": "piston_*", "colour": 0, "points": [(5, 5.0)]}]


def test_a_metric_is_cut_to_a_name_and_a_size_that_a_page_can_draw():
    results = EpisodeResults(Limits())
    results.add_metrics(1, "a", {"x" * 100_000: 5e-324})
    _, chart = Curves(env_of("a"), results).charts(now=0)
    assert (chart["name"], chart["lines"][0]["points"]) == ("x" * 100, [(1, 0.0)])


def test_a_players_metrics_neither_spoil_the_json_nor_add_charts_without_end():
    results = EpisodeResults(Limits())
    results.add_metrics(1, "a", {"nan": math.nan, "huge": 1e308, "endless": -math.inf})
    curves = Curves(env_of("a"), results)
    curves.charts(now=0)
    results.add_metrics(2, "a", {f"metric {n}": 1 for n in range(100)})
    assert len(json.loads(json.dumps(curves.charts(now=1), allow_nan=False))) == 13
