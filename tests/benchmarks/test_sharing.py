from types import SimpleNamespace

import numpy as np

from benchmarks.sharing import steps_to_reach
from marl_arena.runs.statistics import aggregate


def test_a_target_is_reached_where_the_line_between_checkpoints_first_meets_it():
    returns = {100: [0, 9, 0], 200: [8, 0, 1], 300: [0, 9, 1]}
    group = SimpleNamespace(checkpoints={step: aggregate(each) for step, each in returns.items()})
    np.testing.assert_equal(steps_to_reach(group, 2), [125, 100, np.nan])
