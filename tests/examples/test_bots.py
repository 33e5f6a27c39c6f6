import random
import runpy
from collections import Counter
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pettingzoo
import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "bots"
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@cache
def bot(name):
    return runpy.run_path(str(FOLDER / f"{name}.py"))["act"]


def anything(observation, mask):
    return random.choice(mask.nonzero()[0].tolist())


def odds(first, second):
    """The first player's exact chances to win, draw and lose, where `random.choice` gives all."""

    @cache
    def value(board, mover):
        if any(all(board[square] == 1 - mover for square in line) for line in LINES):
            return np.array([mover, 0, 1 - mover]) * Fraction(1)
        if None not in board:
            return np.array([0, 1, 0]) * Fraction(1)
        planes = np.array([[mark == mover, mark == 1 - mover] for mark in board], np.int8)
        observation = {"observation": planes.reshape(3, 3, 2)}
        moves = np.atleast_1d((first, second)[mover](observation, ~planes.any(axis=1)))
        after = [value((*board[:move], mover, *board[move + 1 :]), 1 - mover) for move in moves]
        return sum(after) / len(after)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random, "choice", list)
        return [str(chance) for chance in value((None,) * 9, 0)]


def test_the_enumeration_gives_the_odds_of_random_play():
    assert odds(anything, anything) == ["737/1260", "8/63", "121/420"]


def test_the_perfect_bot_never_loses_and_wins_as_often_as_it_should():
    perfect = bot("tictactoe_perfect")
    assert odds(perfect, anything)[::2] == ["75257/77760", "0"]
    assert odds(anything, perfect)[::2] == ["0", "2645/3402"]
    assert odds(perfect, perfect) == ["0", "1", "0"]


def test_the_lowest_legal_move_has_its_exact_odds():
    assert odds(bot("lowest"), anything) == ["25/32", "1/24", "17/96"]


def position(name, moves):
    env = pettingzoo.make("aec", name)
    env.reset()
    for move in moves:
        env.step(move)
    return env


def ask(act, env):
    observation = env.observe(env.agent_selection)
    return act(observation, observation["action_mask"].astype(bool))


def test_the_perfect_bot_reads_the_envs_own_board():
    assert ask(bot("tictactoe_perfect"), position("classic/tictactoe-v3", [0, 4, 1])) == 2


@pytest.mark.parametrize("name", ["connect_four_blocker", "connect_four_search"])
@pytest.mark.parametrize(
    ("moves", "best"),
    [
        ([6, 0, 6, 0, 6, 0], 6),
        ([0, 0, 1, 1, 3], 2),
        ([0, 1, 1, 2, 2, 3, 2, 3, 3, 6], 3),
        ([6, 5, 5, 4, 3, 4, 4, 3, 0, 3, 0], 3),
    ],
    ids=["win before blocking", "block a gap", "win on a diagonal", "block the other diagonal"],
)
def test_connect_four_bots_win_or_else_block(name, moves, best):
    assert ask(bot(name), position("classic/connect_four-v3", moves)) == best


def test_the_search_beats_the_blocker():
    random.seed(0)
    points = Counter()
    for names in [("search", "blocker"), ("blocker", "search")] * 5:
        env = position("classic/connect_four-v3", [])
        seats = dict(zip(env.possible_agents, names, strict=True))
        while not any(env.terminations.values()):
            env.step(ask(bot(f"connect_four_{seats[env.agent_selection]}"), env))
        points.update({seats[seat]: reward for seat, reward in env.rewards.items()})
    assert points["search"] == -points["blocker"] >= 6
