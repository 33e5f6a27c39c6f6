"""What holds for every learner."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from marl import ArenaError, InputError, Seat, Setup
from marl.learners import ALGORITHMS
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, SEATS, actions_of, build, exercise, weights


def test_settings_seats_and_the_cpu_are_checked_without_torch():
    script = """
import sys
from gymnasium.spaces import Box, Discrete
from marl import InputError, Seat, Setup
from marl.learners import ALGORITHMS
from marl.learners.common import devices
for algorithm in ALGORITHMS.values():
    is_q = algorithm.name in ("dqn", "vdn", "qmix")
    seat = Seat("a", 0, Box(0, 1), Discrete(2) if is_q else Box(0, 1))
    algorithm.check(Setup(seats={"a": seat}))
    algorithm.configure({"lr": 3e-4}).lessons()
    try:
        algorithm.build(Setup(seats={"a": seat}, settings={"lr": -1}))
    except InputError:
        print(devices.resolve("cpu"), "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["cpu False"] * len(ALGORITHMS)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gama": 0.9}, "no setting 'gama'. Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma=1.5 .* less than or equal to 1"),
        ({"lr": 0}, "lr=0 .* greater than 0"),
        ({"lr": float("inf")}, "lr=inf .* finite"),
        ({"lr": "fast"}, "lr='fast' .* number"),
        ({"hidden": [64, 0]}, r"hidden=\[64, 0\] .* greater than 0"),
        ({"hidden": 64}, r"hidden=64 .* a list, as in \[64,64\]"),
    ],
)
def test_a_wrong_setting_is_named(algorithm, values, message):
    with pytest.raises(InputError, match=f"{algorithm} .*{message}"):
        ALGORITHMS[algorithm].configure(values)


def test_settings_survive_json(algorithm):
    settings = ALGORITHMS[algorithm].configure({"hidden": [8], "lr": 3e-4})
    assert build(algorithm, **json.loads(settings.model_dump_json())).settings == settings


@pytest.mark.parametrize(
    ("name", "observations", "actions", "message"),
    [
        ("ddpg", toys.VECTOR, Discrete(5), r"continuous .* left has Discrete\(5\)\. Use ppo"),
        ("ddpg", toys.VECTOR, Box(0, np.inf, (2,)), r"bounded .* left has Box\(0, inf.*finite"),
        ("ddpg", toys.VECTOR, Box(0, 9, (2,), int), "floating-point .* left has Box.*Wrap"),
        ("ppo", Dict(action_mask=MultiBinary(2)), Discrete(2), "mask alone.* left observes Dict"),
        ("ppo", toys.VECTOR, Tuple([Discrete(2)]), "left has Tuple.*Wrap"),
        ("ppo", Dict(note=Text(4)), Discrete(2), r"Text.* left observes Dict\(note: .*Wrap"),
    ],
)
def test_a_refusal_names_the_seat_its_space_and_a_remedy(name, observations, actions, message):
    with pytest.raises(InputError, match=message):
        ALGORITHMS[name].check(Setup(seats={"left": Seat("left", 0, observations, actions)}))


@pytest.mark.parametrize("algorithm", [n for n in ALGORITHMS if not ALGORITHMS[n].whole_side])
def test_one_learner_cannot_hold_unlike_seats(algorithm):
    other = replace(SEATS[algorithm], name="other", index=1, observation_space=Discrete(2))
    with pytest.raises(InputError, match="agent_0 and other"):
        build(algorithm, SEATS[algorithm], other)


def test_a_learner_asks_for_the_lessons_that_its_settings_announce(algorithm):
    learner = build(algorithm, batch_size=7)
    assert learner.lessons == learner.settings.lessons()
    assert (learner.lessons is None) == (algorithm in ("ppo", "mappo", "a2c"))
    assert build(algorithm, training=False).lessons is None


@pytest.mark.parametrize(
    "space",
    [
        Box(-1, 1, (), np.float64),
        Box(0, 255, (6, 5, 3), np.uint8),
        Discrete(4, start=-1),
        Dict(a=MultiDiscrete([2, 3]), b=Tuple([MultiBinary([2, 2]), Box(0, 1, (2,), bool)])),
    ],
    ids=str,
)
def test_any_numeric_observation_is_learnt_from(algorithm, space):
    seat = replace(SEATS[algorithm], observation_space=space)
    learner = build(algorithm, seat, **ONE_UPDATE[algorithm])
    before = weights(learner)
    exercise(learner, range(1))
    assert weights(learner) != before


def test_the_seed_alone_decides_the_weights(algorithm):
    def trained(seed, global_seed):
        torch.manual_seed(global_seed)
        np.random.seed(global_seed)
        untouched = torch.get_rng_state()
        learner = build(algorithm, seed=seed, **ONE_UPDATE[algorithm])
        exercise(learner, range(3))
        assert torch.equal(torch.get_rng_state(), untouched)
        return weights(learner)

    assert trained(1, global_seed=1) == trained(1, global_seed=2)
    assert weights(build(algorithm, seed=1)) != weights(build(algorithm, seed=2))


def test_a_learner_explores_only_while_training(algorithm):
    rows = toys.random_rows(SEATS[algorithm])
    learner = build(algorithm)
    player = toys.frozen(learner)
    assert not np.array_equal(actions_of(learner.act(rows)), actions_of(learner.act(rows)))
    assert np.array_equal(player.act(rows), player.act(rows))


def test_a_loss_that_is_not_finite_stops_learning_and_saving(algorithm):
    learner = build(algorithm, **ONE_UPDATE[algorithm])
    poisoned = toys.Bandit(SEATS[algorithm], lambda rows, _: np.full(len(rows), np.nan))
    with pytest.raises(ArenaError, match="critic_loss is nan"):
        poisoned.play(toys.Loop(learner), range(1))
    with pytest.raises(ArenaError, match="weights are not finite"):
        learner.save()
