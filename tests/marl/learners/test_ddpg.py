from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box

from marl import Seat
from tests.marl.learners.toys import (
    ONE_UPDATE,
    STEERING,
    VECTOR,
    Bandit,
    Loop,
    build,
    exercise,
    frozen,
    random_rows,
    weights,
)


def test_ddpg_learns_to_aim_within_uneven_bounds():
    seat = Seat("a", 0, VECTOR, Box(np.float32([0, 10]), np.float32([1, 30])))

    def reward(rows, action):
        aim = (action - [0.5, 20]) / [0.5, 10]
        return -np.abs(aim - 0.8 * rows.observation).mean(axis=1)

    toy, learner = Bandit(seat, reward), build("ddpg", seat, batch_size=64, rate=0.5)
    assert toy.play(Loop(frozen(learner)), range(1)) < -0.3
    toy.play(Loop(learner), range(40))
    assert toy.play(Loop(frozen(learner)), range(100, 101)) > -0.1


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2)])
def test_the_critic_bootstraps_through_a_time_limit_only(ending, value):
    loop = Loop(build("ddpg", gamma=0.5, tau=0.2, batch_size=32, rate=0.25, critic_lr=0.01))
    for lap in range(20):
        loop.turn(random_rows(STEERING, seed=lap, lap=lap))
        loop.turn(random_rows(STEERING, seed=99 + lap, lap=lap, move=1, reward=1, **{ending: True}))
    assert -loop.reports[-1].metrics["actor_loss"] == pytest.approx(value, abs=0.15)


@pytest.mark.parametrize(("noise", "memory"), [("ou", 0.85), ("gaussian", 0.0)])
def test_the_noise_setting_decides_whether_exploration_has_a_memory(noise, memory):
    other = replace(STEERING, name="agent_1", index=1)
    learner = build("ddpg", STEERING, other, copies=2_000, noise=noise, sigma=0.1)
    rows = random_rows(other, count=2_000, move=1)
    *_, before, after = (learner.act(rows).ravel() for _ in range(30))
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(memory, abs=0.06)


def test_without_noise_a_learner_acts_as_it_does_when_frozen():
    learner, rows = build("ddpg", sigma=0), random_rows(STEERING)
    assert np.array_equal(learner.act(rows), frozen(learner).act(rows))


@pytest.mark.parametrize(
    "change",
    [
        {"lr": 1e-4},
        {"critic_lr": 1e-4},
        {"critic_weight_decay": 1e-4},
        {"critic_max_grad_norm": None},
        {"saturation_penalty": 0},
    ],
    ids=str,
)
def test_a_setting_reaches_the_weights(change):
    usual, changed = (build("ddpg", **ONE_UPDATE["ddpg"] | each) for each in ({}, change))
    for learner in (usual, changed):
        exercise(learner, range(3))
    assert weights(usual) != weights(changed)
