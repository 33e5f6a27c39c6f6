"""Seeded simulations with known strengths."""

from functools import partial
from statistics import fmean

import numpy as np
import pytest

from marl.ratings.standings import assess
from tests.marl.ratings.results import (
    DUEL,
    TAG,
    TEAM,
    THREE,
    cross_play,
    free_for_all,
    hunts,
    round_robin,
)

TWO = {"a": 50, "b": -50}
FIVE = {"a": 160, "b": 60, "c": 0, "d": -80, "e": -140}
SKILL = {"a": 1, "b": 0, "c": -1}
CLASS = dict(zip("abcdefghijkl", np.linspace(-200, 200, 12), strict=True))


@pytest.mark.parametrize(
    ("format", "sides", "truth", "play", "trials"),
    [
        ("duel", DUEL, TWO, partial(round_robin, blocks=25), 500),
        ("duel", DUEL, FIVE, partial(round_robin, blocks=10, draws=0.5), 120),
        ("duel", DUEL, FIVE, partial(round_robin, blocks=10, twins=0.8), 120),
        ("duel", DUEL, CLASS, partial(round_robin, blocks=2), 50),
        ("free-for-all", THREE, FIVE, partial(free_for_all, blocks=3), 120),
        ("roles", TAG, CLASS, partial(hunts, preys="xy", blocks=5), 60),
        ("coop", TEAM, SKILL, partial(cross_play, blocks=6), 200),
    ],
    ids=["two", "draws", "alike in a block", "few blocks", "free-for-all", "roles", "coop"],
)
def test_95_percent_intervals_cover_the_truth(format, sides, truth, play, trials):
    generator = np.random.default_rng(0)
    covered = [
        (s.low is None or s.low <= truth[s.name]) and (s.high is None or truth[s.name] <= s.high)
        for _ in range(trials)
        for s in assess(format, sides, truth, play(truth, generator=generator)).standings
        if s.name in truth
    ]
    assert 0.92 <= fmean(covered) <= 0.98
