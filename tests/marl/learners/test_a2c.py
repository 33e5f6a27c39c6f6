from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from marl import Lesson, actions
from marl.learners.common.distributions import LOG_PROB, UNCLIPPED
from marl.replay.transitions import TransitionAssembler
from tests.marl.learners.test_ppo import BANDITS
from tests.marl.learners.toys import (
    CHOOSING,
    STEERING,
    Loop,
    build,
    exercise,
    frozen,
    rows_of,
    weights,
)

QUICK = {"copies": 128, "rollout": 128, "horizon": 1, "rate": 1 / 128, "lr": 5e-3}
BLIND = replace(CHOOSING, observation_space=Discrete(1), masked=False)
either_way = pytest.mark.parametrize("replay", [False, True], ids=["on-policy", "replay"])


def lesson_of(learner, action, reward, **extras):
    """Episodes of one move, as a table gives them: NaN for the extras that nobody supplied."""
    seat, same = learner.setup.seat, np.zeros(len(action), int)
    assembler = TransitionAssembler(seat, len(action), extras=learner.lessons.extras)
    assembler.observe(rows_of(seat, same))
    assembler.acted(action, extras)
    return Lesson(assembler.observe(rows_of(seat, same, move=1, reward=reward, terminated=True)))


def value_of(learner):
    _, value = learner._network(torch.ones(1, 1))
    return learner._values.to_env(value).item()


@either_way
@pytest.mark.parametrize("toy", BANDITS.values(), ids=list(BANDITS))
def test_a2c_solves_a_bandit(toy, replay):
    learner = build("a2c", toy.seat, replay=replay, **QUICK)
    toy.play(Loop(learner), range(250))
    assert toy.play(Loop(frozen(learner, copies=128)), range(300, 301)) > 0.9


@either_way
@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2)])
def test_the_value_bootstraps_through_a_time_limit_only(ending, value, replay):
    learner = build("a2c", BLIND, gamma=0.5, replay=replay, **QUICK)
    loop, same = Loop(learner), np.zeros(128, int)
    for lap in range(80):
        loop.turn(rows_of(BLIND, same, lap=lap))
        loop.turn(rows_of(BLIND, same, lap=lap, move=1, reward=1, **{ending: True}))
    assert value_of(learner) == pytest.approx(value, abs=0.1)


def test_importance_weights_give_the_value_of_the_policy_and_not_of_the_behaviour():
    """Action 0 pays 1. The behaviour takes it 8 times in 10, and the uniform policy once in 3."""
    stays_uniform = {"entropy_weight": 100, "hidden": [], "lr": 0.01}
    learner = build("a2c", BLIND, replay=True, max_importance=4, **stays_uniform)
    action = np.array([0] * 8 + [1, 2])
    lesson = lesson_of(learner, action, action == 0, log_prob=np.log([0.8] * 8 + [0.1] * 2))
    for _ in range(200):
        learner.learn(lesson)
    assert value_of(learner) == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize(
    ("space", "best"), [(Discrete(3), 2), (STEERING.action_space, [0.8, 0.8])], ids=str
)
def test_a2c_learns_from_a_teammate_that_gives_no_probabilities(space, best):
    seat, rng = replace(BLIND, action_space=space), np.random.default_rng(0)
    learner = build("a2c", seat, replay=True, hidden=[], lr=0.02)
    for _ in range(200):
        action = actions.sample(space, 256, None, rng)
        lesson = lesson_of(learner, action, -np.abs(action - best).reshape(256, -1).sum(axis=1))
        learner.learn(lesson)
    assert np.isnan(lesson.transitions.extras[LOG_PROB]).all()
    chosen = frozen(learner).act(rows_of(seat, np.zeros(1, int)))
    assert chosen[0] == pytest.approx(best, abs=0.15)


def test_replay_asks_the_table_for_what_the_weights_need():
    assert build("a2c", CHOOSING, replay=True).lessons.extras == {LOG_PROB: ()}
    assert build("a2c", STEERING, replay=True).lessons.extras == {LOG_PROB: (), UNCLIPPED: (2,)}


def test_the_total_loss_is_the_sum_of_its_parts():
    learner = build("a2c", rollout=32, horizon=1, value_weight=0.3, entropy_weight=0.1)
    (report,) = exercise(learner, range(1))
    got = report.metrics
    assert got["entropy_loss"] == pytest.approx(-0.1 * np.log(2), abs=1e-4)
    parts = got["actor_loss"] + 0.3 * got["critic_loss"] + got["entropy_loss"]
    assert got["total_loss"] == pytest.approx(parts)


def test_learning_from_replay_resumes_bit_for_bit():
    learner, resumed = (build("a2c", STEERING, seed=s, replay=True, rate=1 / 32) for s in (0, 1))
    exercise(learner, range(10))
    resumed.load(learner.save())
    assert exercise(resumed, range(10, 20)) == exercise(learner, range(10, 20)) != []
    assert weights(resumed) == weights(learner)
