from collections import Counter

import numpy as np
import pytest

from marl.ratings.elo import ELO
from marl.ratings.sprt import (
    SequentialTest,
    chance_undecided,
    expected_blocks,
    log_likelihood_ratio,
    sequential_test,
)
from tests.marl.ratings.results import DUEL, duel, game


def test_the_worked_example_is_just_decided():
    leads = np.repeat([-1, -0.5, 0, 0.5, 1], [379, 10170, 21828, 10640, 343])
    assert log_likelihood_ratio(Counter(leads.tolist()), 0, 2) == pytest.approx(2.946, abs=5e-4)


def test_no_games_decide_nothing():
    verdict = sequential_test([], DUEL, "a", 0, 5)
    assert (verdict.llr, verdict.blocks, verdict.decision) == (0, 0, None)
    assert (verdict.lower, verdict.upper) == pytest.approx((-2.944439, 2.944439))


def test_only_complete_blocks_count():
    games = duel("a", "b", [1, 0.5, 1, 1, 0])
    verdict = sequential_test(games, DUEL, "a", 0, 50)
    assert verdict == sequential_test(games[:4], DUEL, "a", 0, 50)
    assert verdict.blocks == 2


@pytest.mark.parametrize(
    ("score", "first", "decision"), [(1, "a", "H1"), (1, "b", "H0"), (0.5, "a", "H0")]
)
def test_a_run_of_one_result_is_decided(score, first, decision):
    games = duel("a", "b", [score] * 400)
    assert sequential_test(games, DUEL, first, 0, 50).decision == decision
    assert sequential_test(games[:6], DUEL, first, 0, 50).decision is None


@pytest.mark.parametrize("elos", [(0, 5), (-1000, 1000)])
def test_identical_blocks_decide_nothing(elos):
    verdict = sequential_test(duel("a", "b", [1] * 1000, digest=0), DUEL, "a", *elos)
    assert (verdict.blocks, verdict.decision) == (500, None)


def test_a_forfeit_is_a_loss_whatever_the_returns():
    games = [game(DUEL, "ab", (1, -1), block=n // 2, size=2, forfeits=[0]) for n in range(60)]
    assert sequential_test(games, DUEL, "a", 0, 50).decision == "H0"


def test_games_may_come_one_at_a_time_and_in_any_order():
    generator = np.random.default_rng(0)
    games = duel("a", "b", generator.choice([0, 0.5, 1, 1], 61).tolist())
    test = SequentialTest(DUEL, "a", 0, 50)
    for index in generator.permutation(len(games)):
        test.add([games[index]])
    assert test.verdict() == sequential_test(games, DUEL, "a", 0, 50)
    assert test.verdict().blocks == 30


@pytest.mark.parametrize("truth", [0, 80])
def test_the_wrong_hypothesis_is_accepted_about_one_time_in_twenty(truth):
    t = truth / (2 * ELO)
    chance = (1 + t / np.hypot(1, t)) / 2
    generator = np.random.default_rng(0)
    wrong = 0
    for _ in range(400):
        leads, llr = Counter(), 0
        while abs(llr) < np.log(19):
            leads.update((generator.binomial(2, chance, 2) - 1).tolist())
            llr = log_likelihood_ratio(leads, 0, 80)
        wrong += (llr > 0) != (truth > 0)
    assert 0.01 <= wrong / 400 <= 0.07


def test_the_length_of_a_test_is_foretold():
    generator = np.random.default_rng(0)
    lengths = []
    for _ in range(300):
        leads = Counter()
        while abs(log_likelihood_ratio(leads, 0, 30)) < np.log(19):
            leads.update((generator.binomial(2, 0.5, 4) - 1).tolist())
        lengths.append(leads.total())
    assert expected_blocks(0, 30) == pytest.approx(np.mean(lengths), rel=0.15)
    for cap in (1, 150, 300, 600, 10**6):
        undecided = np.mean(np.array(lengths) > cap)
        assert chance_undecided(0, 30, cap) == pytest.approx(undecided, abs=0.08)


def test_a_test_of_0_against_5_is_undecided_after_10_000_blocks_more_often_than_not():
    assert chance_undecided(0, 5, 10_000) > 0.5 > 0.05 > chance_undecided(0, 5, 40_000)
