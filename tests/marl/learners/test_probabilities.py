"""The probabilities of the learners that are not trained by their log-probabilities."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from marl import InputError, Seat
from tests.marl.learners.toys import STEERING, build, random_rows, rows_of

TWO_PARTS = MultiDiscrete([2, 3], start=[0, 2])  # So an action's numbers are its columns.


@pytest.mark.parametrize("name", ["dqn", "vdn", "qmix"])
@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_a_value_based_learner_is_sure_of_the_action_that_it_then_takes(name, recurrent):
    seat = Seat("a", 0, Box(-1, 1, (4,)), TWO_PARTS, masked=True)
    asked, plain = (build(name, seat, training=False, recurrent=recurrent) for _ in range(2))
    for move in range(3):
        rows = random_rows(seat, seed=move, move=move)
        chances, taken = asked.probabilities(rows), plain.act(rows)
        assert np.array_equal(chances, np.eye(5)[taken].sum(axis=1))
        assert np.array_equal(asked.act(rows), taken)


def test_maddpgs_probabilities_are_how_often_it_samples_each_choice():
    seat = Seat("a", 0, Discrete(1), TWO_PARTS, masked=True)
    learner = build("maddpg", seat, training=False, greedy=False)
    for parameter in learner.networks.parameters():
        parameter.data *= 5
    rows = rows_of(seat, np.zeros(4_000, int), mask=np.tile([1, 1, 1, 0, 1], (4_000, 1)) > 0)
    chances = learner.probabilities(rows)[0]
    assert np.bincount(learner.act(rows).ravel()) / 4_000 == pytest.approx(chances, abs=0.03)
    assert chances[3] == 0


@pytest.mark.parametrize("name", ["ddpg", "td3", "maddpg", "sac", "ppo", "mappo", "a2c"])
def test_continuous_actions_have_no_probabilities(name):
    with pytest.raises(InputError, match="continuous actions has no probabilities"):
        build(name, STEERING, training=False).probabilities(random_rows(STEERING))
