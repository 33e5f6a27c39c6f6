"""The statistics over runs, and their coverage by simulation.

Running this file prints the table of coverages in docs/comparing.md.
"""

import numpy as np
import pytest
from scipy import stats

from marl_arena.results import Probability, estimate_mean
from marl_arena.runs.statistics import aggregate, interquartile_mean, probability_of_improvement


def failing(share):
    """A run that fails lies ten deviations below the others."""
    return lambda rng, size: rng.normal(size=size) - 10 * (rng.random(size) < share)


SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: -rng.exponential(size=size),
    "heavy tails": lambda rng, size: rng.standard_t(3, size),
    "20% fail": failing(0.2),
    "35% fail": failing(0.35),
}
RIVALS = [(0, 1), (1, 1), (3, 1), (0, 4), (3, 4)]
"""Our runs' mean and deviation, where theirs are 0 and 1."""


def percentile_bootstrap(values):
    count = len(values)
    resamples = np.sort(np.random.default_rng(0).choice(values, (1_000, count)))
    iqms = resamples[:, count // 4 : count - count // 4].mean(axis=1)
    return None, *np.percentile(iqms, [2.5, 97.5])


def coverage(shape, runs, trials, method=interquartile_mean):
    rng = np.random.default_rng(runs)
    truth = stats.trim_mean(SHAPES[shape](rng, 200 * trials), 0.25)
    intervals = map(method, SHAPES[shape](rng, (trials, runs)))
    return np.mean([low <= truth <= high for _, low, high in intervals])


def improvement_coverage(mean, deviation, ours, theirs, trials):
    rng, truth = np.random.default_rng(ours), stats.norm.cdf(mean / np.hypot(1, deviation))
    found = (
        probability_of_improvement(rng.normal(mean, deviation, ours), rng.normal(size=theirs))
        for _ in range(trials)
    )
    return np.mean([each.low <= truth <= each.high for each in found])


@pytest.mark.parametrize("runs", [3, 4, 5, 10])
def test_the_iqms_interval_covers_about_95_percent(runs):
    for shape in ("normal", "skewed", "heavy tails", "20% fail"):
        assert 0.91 <= coverage(shape, runs, 800) < 0.995, shape


def test_a_percentile_bootstrap_would_not_at_three_runs():
    assert coverage("normal", 3, 400, percentile_bootstrap) < 0.8


@pytest.mark.parametrize(("ours", "theirs"), [(3, 3), (5, 5), (3, 10), (10, 10)])
def test_the_improvements_interval_covers_about_95_percent(ours, theirs):
    for rival in RIVALS:
        assert improvement_coverage(*rival, ours, theirs, 500) >= 0.91, rival


@pytest.mark.parametrize("runs", range(1, 13))
def test_the_iqm_is_scipys_trimmed_mean_in_any_order(runs):
    values = np.random.default_rng(runs).normal(size=runs)
    assert interquartile_mean(values)[0] == pytest.approx(stats.trim_mean(values, 0.25))
    assert interquartile_mean(values) == interquartile_mean(values[::-1])


def test_three_runs_get_students_interval_and_two_get_none():
    found, student = aggregate([1.0, None, 2.0, 6.0]), estimate_mean(np.array([1.0, 2.0, 6.0]))
    assert (found.values, found.mean, found.iqm) == ([1, None, 2, 6], 3, 3)
    assert found.high - found.low == pytest.approx(student.high - student.low, rel=0.02)
    assert interquartile_mean(np.array([1.0, 2.0])) == (1.5, None, None)
    assert aggregate([None]) is None


def test_a_tie_is_half_an_improvement():
    found = probability_of_improvement(np.array([1.0, 3.0]), np.array([0.0, 1.0, 5.0]))
    assert found == Probability(pytest.approx(3.5 / 6), None, None)


@pytest.mark.parametrize(("runs", "is_shown"), [(3, False), (4, True)])
def test_groups_that_do_not_overlap_show_an_improvement_from_four_runs(runs, is_shown):
    """As in Mann-Whitney's exact test: by chance it happens to 10% of threes, and 3% of fours."""
    found = probability_of_improvement(np.arange(runs) + 10, np.arange(runs))
    assert (found.value, found.high, found.low > 0.5) == (1, 1, is_shown)


if __name__ == "__main__":
    for runs in (3, 4, 5, 10, 20):
        shares = [
            coverage("normal", runs, 10_000, percentile_bootstrap),
            *(coverage(shape, runs, 10_000) for shape in SHAPES),
            min(improvement_coverage(*rival, runs, runs, 10_000) for rival in RIVALS),
        ]
        print(f"| {runs} | {' | '.join(f'{share:.0%}' for share in shares)} |")
