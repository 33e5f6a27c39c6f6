from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from marl import Seat
from marl.learners import ALGORITHMS
from tests.marl.learners.toys import (
    CHOOSING,
    ONE_UPDATE,
    VECTOR,
    Bandit,
    Loop,
    build,
    exercise,
    frozen,
    random_rows,
    rows_of,
    weights,
)

QUICK = {"copies": 128, "rollout": 256, "horizon": 1, "epochs": 4, "batch_size": 128, "lr": 3e-3}


def highest_legal(rows, action):
    return action == 5 + (rows.mask * np.arange(4)).argmax(axis=1)


def echo(rows, action):
    return (action == rows.observation).all(axis=1)


def aim(rows, action):
    return np.abs(action - (0.5 + 0.4 * rows.observation)).max(axis=1) < 0.15


BANDITS = {
    "masked": Bandit(Seat("a", 0, VECTOR, Discrete(4, start=5), masked=True), highest_legal),
    "multi-discrete": Bandit(Seat("a", 0, *[MultiDiscrete([2, 3], start=[1, -1])] * 2), echo),
    "continuous": Bandit(Seat("a", 0, VECTOR, Box(0, 1, (2,))), aim),
}


@pytest.mark.parametrize("toy", BANDITS.values(), ids=list(BANDITS))
def test_ppo_solves_a_bandit(toy):
    learner = build("ppo", toy.seat, **QUICK)
    assert toy.play(Loop(frozen(learner, greedy=False, copies=128)), range(1)) < 0.5
    toy.play(Loop(learner), range(60))
    assert toy.play(Loop(frozen(learner, copies=128)), range(100, 101)) > 0.95


def test_two_seats_with_shared_weights_are_credited_for_their_own_earlier_moves():
    """Each is paid at the end if its first move echoed what it saw, and sees nothing after that."""
    seats = [Seat(f"player_{i}", i, Discrete(3), Discrete(2)) for i in range(2)]
    rng, blank = np.random.default_rng(0), np.full(128, 2)

    def play(loop, lap):
        cues = rng.integers(2, size=(2, 128))
        first = [loop.turn(rows_of(seat, cues[seat.index], lap=lap)) for seat in seats]
        for seat in seats:
            loop.turn(rows_of(seat, blank, lap=lap, move=1))
        for seat, won in zip(seats, first == cues, strict=True):
            loop.turn(rows_of(seat, blank, lap=lap, move=2, reward=won, terminated=True))
        return np.mean(first == cues)

    loop = Loop(build("ppo", *seats, **QUICK | {"rollout": 512}))
    wins = [play(loop, lap) for lap in range(10)]
    assert wins[0] < 0.6 < 0.9 < wins[-1]


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2)])
def test_the_critic_bootstraps_through_a_time_limit_only(ending, value):
    seat = replace(CHOOSING, observation_space=Discrete(1), masked=False)
    loop, same = Loop(build("ppo", seat, gamma=0.5, **QUICK)), np.zeros(128, int)
    for lap in range(30):
        loop.turn(rows_of(seat, same, lap=lap))
        loop.turn(rows_of(seat, same, lap=lap, move=1, reward=1, **{ending: True}))
    critic = loop.agent.networks["critic"]
    assert critic.scale.to_env(critic(loop.agent.encode(same))) == pytest.approx(value, abs=0.1)


def test_a_ratio_of_tiny_probabilities_is_finite():
    """With 400 numbers in an action, its probability is 0 as a float32."""
    learner = build("ppo", Seat("a", 0, VECTOR, Box(-1, 1, (400,))), rollout=32, horizon=1)
    (report,) = exercise(learner, range(1))
    assert np.isfinite(report.metrics["kl"])


def test_metrics_are_means_over_updates():
    learner = build("ppo", rollout=32, horizon=1, epochs=3, batch_size=10, lr=1e-9)
    (report,) = exercise(learner, range(1))
    assert report.updates == 3 * 4
    assert report.metrics["entropy"] == pytest.approx(np.log(2), abs=1e-3)
    assert report.metrics["kl"] == pytest.approx(0, abs=1e-6)


def test_a_rollout_grows_with_the_copies_so_that_trajectories_stay_long():
    learner = build("ppo", copies=256, rollout=64, horizon=3)
    assert exercise(learner, range(2)) == []
    assert len(exercise(learner, range(2, 3))) == 1


@pytest.mark.parametrize("name", ["ppo", "mappo", "a2c"])
@pytest.mark.parametrize(
    ("steps", "anneal", "share"),
    [(100, True, 0.25), (70, True, 0), (100, False, 1), (None, True, 1)],
)
def test_the_learning_rate_falls_over_the_matchs_budget(name, steps, anneal, share):
    """Adam's first step moves a weight by the learning rate."""
    setup = build(name, lr=0.01, anneal=anneal, **ONE_UPDATE[name]).setup
    learner = ALGORITHMS[name].build(replace(setup, steps=steps))
    learner.step = 75
    before = safetensors.numpy.load(weights(learner))
    exercise(learner, range(1))
    after = safetensors.numpy.load(weights(learner))
    moved = max(np.abs(after[key] - before[key]).max() for key in before if "weight" in key)
    assert moved == pytest.approx(0.01 * share, rel=1e-3)


def test_a_frozen_learner_samples_if_it_is_not_greedy():
    player, rows = frozen(build("ppo"), greedy=False), random_rows(CHOOSING)
    assert not np.array_equal(player.act(rows).actions, player.act(rows).actions)


@pytest.mark.parametrize(("magnet_weight", "least", "most"), [(1.0, 0, 0.05), (0.0, 0.15, 1)])
def test_self_play_cycles_unless_a_magnet_holds_it(magnet_weight, least, most):
    """In matching pennies where two heads pay double, each should show heads 2 times in 5."""
    seats = [Seat(f"player_{i}", i, Discrete(1), Discrete(2)) for i in range(2)]
    pays, same = np.array([[2.0, -1.0], [-1.0, 1.0]]), np.zeros(1_024, int)
    settings = {"hidden": [], "agent_id": True, "entropy_weight": 0, "lr": 0.03, "magnet_tau": 0.1}
    settings |= {"horizon": 1, "epochs": 1, "batch_size": 2_048, "magnet_weight": magnet_weight}
    loop, heads = Loop(build("ppo", *seats, copies=1_024, **settings)), []
    for lap in range(200):
        first = [rows_of(seat, same, lap=lap) for seat in seats]
        heads.append([loop.agent.probabilities(rows[:1])[0, 0] for rows in first])
        won = pays[tuple(map(loop.turn, first))]
        for seat, reward in zip(seats, (won, -won), strict=True):
            loop.turn(rows_of(seat, same, lap=lap, move=1, reward=reward, terminated=True))
    assert least <= np.abs(np.array(heads[-80:]) - 0.4).mean() < most


@pytest.mark.parametrize("name", ["ppo", "mappo", "a2c"])
def test_probabilities_are_how_often_each_choice_is_sampled(name):
    seat = Seat("a", 0, Discrete(1), MultiDiscrete([2, 3]), masked=True)
    learner = build(name, seat)
    rows = rows_of(seat, np.zeros(4_000, int), mask=np.tile([1, 1, 1, 0, 1], (4_000, 1)) > 0)
    chances = learner.probabilities(rows)[0]
    taken = learner.act(rows).actions + np.array([0, 2])
    assert np.bincount(taken.ravel()) / 4_000 == pytest.approx(chances, abs=0.03)
    assert chances[3] == 0
