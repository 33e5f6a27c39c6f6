from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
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


@pytest.fixture(params=["ddpg", "td3", "maddpg"])
def algorithm(request):
    """Alone in its team, each of them must do what DDPG does."""
    return request.param


def test_a_learner_learns_to_aim_within_uneven_bounds(algorithm):
    seat = Seat("a", 0, VECTOR, Box(np.float32([0, 10]), np.float32([1, 30])))

    def reward(rows, action):
        aim = (action - [0.5, 20]) / [0.5, 10]
        return -np.abs(aim - 0.8 * rows.observation).mean(axis=1)

    toy, learner = Bandit(seat, reward), build(algorithm, seat, batch_size=64, rate=0.5)
    assert toy.play(Loop(frozen(learner)), range(1)) < -0.3
    toy.play(Loop(learner), range(40))
    assert toy.play(Loop(frozen(learner)), range(100, 101)) > -0.1


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2)])
def test_the_critic_bootstraps_through_a_time_limit_only(algorithm, ending, value):
    loop = Loop(build(algorithm, gamma=0.5, tau=0.2, batch_size=32, rate=0.25, critic_lr=0.01))
    for lap in range(20):
        loop.turn(random_rows(STEERING, seed=lap, lap=lap))
        loop.turn(random_rows(STEERING, seed=99 + lap, lap=lap, move=1, reward=1, **{ending: True}))
    assert -loop.reports[-1].metrics["actor_loss"] == pytest.approx(value, abs=0.15)


@pytest.mark.parametrize(("noise", "memory"), [("ou", 0.85), ("gaussian", 0.0)])
def test_the_noise_setting_decides_whether_exploration_has_a_memory(algorithm, noise, memory):
    other = replace(STEERING, name="agent_1", index=1)
    learner = build(algorithm, STEERING, other, copies=2_000, noise=noise, sigma=0.1)
    rows = random_rows(other, count=2_000, move=1)
    *_, before, after = (learner.act(rows).ravel() for _ in range(30))
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(memory, abs=0.06)


@pytest.mark.parametrize("hidden", [[], [16, 8]])
def test_the_gradients_by_hand_are_autograds(hidden):
    settings = ONE_UPDATE["ddpg"] | {"saturation_penalty": 0.3, "critic_weight_decay": 0.1}
    by_hand, by_torch = (build("ddpg", hidden=hidden, lr=0.02, **settings) for _ in range(2))
    assert by_hand._by_hand
    by_torch._by_hand = None
    loops = Loop(by_hand), Loop(by_torch)
    for loop in loops:
        for move in range(8):
            loop.turn(random_rows(STEERING, move, move=move, reward=move, terminated=move == 7))
    for got, expected in zip(*(loop.reports for loop in loops), strict=True):
        assert got.metrics == pytest.approx(expected.metrics, rel=1e-4)
    for name, data in by_torch.save().items():  # With Adam's moments, which show any scale.
        got = safetensors.numpy.load(by_hand.save()[name])
        for key, expected in safetensors.numpy.load(data).items():
            np.testing.assert_allclose(got[key], expected, rtol=1e-3, atol=1e-5, err_msg=key)


def test_without_noise_a_learner_acts_as_it_does_when_frozen(algorithm):
    learner, rows = build(algorithm, sigma=0), random_rows(STEERING)
    assert np.array_equal(learner.act(rows), frozen(learner).act(rows))


def test_unless_greedy_a_frozen_learner_keeps_its_noise(algorithm):
    learner, rows = build(algorithm, sigma=0.2), random_rows(STEERING, count=32)
    noise = frozen(learner, greedy=False).act(rows) - frozen(learner).act(rows)
    assert noise.std() == pytest.approx(0.1, abs=0.03)  # The Box is half as wide as the scale.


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
def test_a_setting_reaches_the_weights(algorithm, change):
    usual, changed = (build(algorithm, **ONE_UPDATE[algorithm] | each) for each in ({}, change))
    for learner in (usual, changed):
        exercise(learner, range(6))
    assert weights(usual) != weights(changed)
