import subprocess
import sys

import choix
import numpy as np
import pytest

import marl
from marl.ratings import bradley_terry
from marl.ratings.elo import ELO


def results(a, b, wins, losses):
    return [(a, b, 1)] * wins + [(a, b, 0)] * losses


def test_a_score_of_75_percent_is_191_elo():
    for games in (results("a", "b", 3, 1), [("a", "b", 1), ("b", "a", 0.5)]):
        ratings = bradley_terry(games)
        assert ratings == pytest.approx({"a": 190.8485 / 2, "b": -190.8485 / 2}, abs=1e-4)


def test_all_games_are_fitted_at_once():
    games = results("B", "C", 20, 10) + results("A", "B", 20, 10) + results("A", "C", 40, 10)
    ratings = bradley_terry(games)
    assert list(ratings) == ["A", "B", "C"]
    assert ratings["A"] - ratings["C"] == pytest.approx(240.824, abs=1e-3)
    assert ratings["B"] - ratings["C"] == pytest.approx(120.412, abs=1e-3)


def test_ratings_agree_with_choix_in_any_order():
    generator = np.random.default_rng(0)
    strength = generator.normal(size=12)
    pairs = [generator.choice(12, 2, replace=False) for _ in range(600)]
    won = [(a, b) if generator.logistic() < strength[a] - strength[b] else (b, a) for a, b in pairs]
    ratings = bradley_terry((str(a), str(b), 1) for a, b in won)
    expected = ELO * choix.ilsr_pairwise(12, won, tol=1e-12)
    assert [ratings[str(i)] for i in range(12)] == pytest.approx(expected, abs=1e-4)
    assert bradley_terry((str(b), str(a), 0) for a, b in won[::-1]) == ratings


def test_a_long_chain_of_wide_gaps_is_fitted():
    games = [game for n in range(20) for game in results(f"{n}", f"{n + 1}", 999, 1)]
    ratings = bradley_terry(games)
    assert ratings["0"] - ratings["20"] == pytest.approx(20 * 400 * np.log10(999))


def test_a_prior_is_drawn_games_between_those_who_met():
    assert bradley_terry([("a", "b", 1)], prior=1)["a"] == pytest.approx(190.8485 / 2)


def test_no_games_give_no_ratings():
    assert bradley_terry([]) == {}


@pytest.mark.parametrize(
    ("games", "prior", "message"),
    [
        ([("a", "b", 1)], 0, "lead of 'a' over 'b'.*prior=1"),
        ([("a", "b", 0.5), ("c", "d", 0.5)], 1, "no games connect 'a' with 'c'"),
        ([("a", "a", 1)], 0, "two different names"),
        ([("a", "b", float("nan"))], 0, "score from 0 to 1"),
        ([("a", "b", 0.5)], -1, "prior"),
    ],
)
def test_what_has_no_answer_is_named(games, prior, message):
    with pytest.raises(marl.InputError, match=message):
        bradley_terry(games, prior)


def test_importing_marl_brings_ratings_but_not_scipy():
    code = "import sys, marl; marl.ratings.bradley_terry; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
