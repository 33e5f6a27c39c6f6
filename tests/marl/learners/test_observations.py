"""Observations of any scale are learnt from, and those that no network can read are named."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Discrete

from marl import ArenaError, InputError, Seat, actions
from marl.learners.common.checkpoints import WEIGHTS
from marl.learners.common.normaliser import Normaliser
from tests.marl.learners.toys import (
    ONE_UPDATE,
    SEATS,
    Bandit,
    Loop,
    actions_of,
    build,
    exercise,
    frozen,
    random_rows,
    rows_of,
    weights,
)

LARGEST = float(np.finfo(np.float32).max)


def trained(algorithm, **settings):
    learner = build(algorithm, **ONE_UPDATE[algorithm], **settings)
    exercise(learner, range(3))
    return learner


def test_running_statistics_are_those_of_all_the_values():
    values, normaliser = (
        np.random.default_rng(0).normal(1e6, 3, (90, 2)),
        Normaliser(Box(-np.inf, np.inf, (2,))),
    )
    for part in np.split(values, [1, 30]):
        normaliser.fit(part)
    np.testing.assert_allclose(
        normaliser(values), (values - values.mean(0)) / values.std(0), atol=1e-6
    )


def test_a_constant_feature_becomes_zero_and_an_outlier_is_clipped():
    normaliser = Normaliser(Box(-np.inf, np.inf, (2,)))
    normaliser.fit(np.array([[0.1, -1], [0.1, 1], [0.1, 0]]))
    np.testing.assert_allclose(normaliser(np.array([[0.1, 1e9]])), [[0, 10]], atol=1e-12)


def test_a_number_with_a_unit_range_is_only_stretched_and_only_if_it_hardly_varies():
    normaliser, values = Normaliser(Box(0, 1, (2,))), np.array([[0.2, 0.499], [0.8, 0.501]])
    normaliser.fit(values)
    np.testing.assert_allclose(normaliser(values), [[0.2, 0.4], [0.8, 0.6]])


def test_a_number_far_outside_its_unit_range_is_standardised():
    normaliser, values = Normaliser(Box(0, 1, (1,))), np.array([[11.0], [29.0]])
    normaliser.fit(values)
    np.testing.assert_allclose(normaliser(values), [[-1], [1]])


@pytest.mark.parametrize(("low", "high"), [(9e4, 9.01e4), (-1e-6, 1e-6)])
def test_readings_of_any_scale_are_learnt_from(algorithm, low, high):
    seat = replace(SEATS[algorithm], observation_space=Box(low, high, (1,)), masked=False)

    def reward(rows, taken):
        says_high = taken[:, 0] > 0.5 if taken.ndim == 2 else taken > 0
        return (says_high == (rows.observation[:, 0] > (low + high) / 2)).astype(float)

    settings = ONE_UPDATE[algorithm] | {"lr": 3e-3, "hidden": [32]}
    settings |= {"batch_size": 64, "rate": 1 / 16} if "rate" in settings else {}
    learner = build(algorithm, seat, copies=64, **settings)
    Bandit(seat, reward).play(Loop(learner), range(120))
    rows = random_rows(seat, seed=1_000, count=500)
    assert reward(rows, actions_of(frozen(learner).act(rows))).mean() > 0.9


def test_the_statistics_are_saved_with_the_weights_and_frozen_in_play(algorithm):
    learner = trained(algorithm)
    count, mean, _ = safetensors.numpy.load(weights(learner))["normaliser.0"]
    assert count.min() >= 48 and mean.all()
    player = frozen(learner)
    player.act(random_rows(SEATS[algorithm]))
    assert weights(player) == weights(learner)


@pytest.mark.parametrize("algorithm", ["ppo", "mappo"])
def test_a_rollout_is_learnt_from_with_the_statistics_that_it_was_played_with(algorithm):
    learner = build(algorithm, **ONE_UPDATE[algorithm], lr=0.05)
    _, *later = exercise(learner, range(6))
    assert [report.metrics["kl"] for report in later] == pytest.approx([0] * 5, abs=1e-10)


def test_weights_without_statistics_keep_to_raw_numbers(algorithm):
    raw, rows = trained(algorithm, normalise=False), random_rows(SEATS[algorithm])
    rows.observation *= 50
    answers = (actions_of(frozen(raw, normalise=each).act(rows)) for each in (False, True))
    np.testing.assert_array_equal(*answers)
    resumed = build(algorithm, **ONE_UPDATE[algorithm])
    resumed.load(raw.save())
    for learner in (raw, resumed):
        exercise(learner, range(3, 5))
    assert weights(resumed) == weights(raw)


def test_weights_with_statistics_cannot_do_without_them(algorithm):
    with pytest.raises(InputError, match="are for normalised observations"):
        build(algorithm, normalise=False).load({WEIGHTS: weights(trained(algorithm))})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("space", "value", "named"),
    [
        (Box(-1, 1, (2,)), np.float32([[0, np.nan]]), r"observation\[1\] is NaN"),
        (Box(-1, 1, (2,)), np.float32([[np.inf, 0]]), r"observation\[0\] is inf"),
        (Discrete(3, start=1), np.array([0]), r"observation is 0, outside Discrete\(3, start=1\)"),
    ],
)
def test_an_observation_that_cannot_be_read_is_named(algorithm, training, space, value, named):
    seat = replace(SEATS[algorithm], observation_space=space, masked=False)
    with pytest.raises(ArenaError, match=named):
        build(algorithm, seat, training=training).act(rows_of(seat, value))


@pytest.mark.parametrize(
    ("space", "last"), [(Box(-1, 1, (2,)), np.nan), (Discrete(3, start=1), 0)], ids=["nan", "zero"]
)
def test_an_invalid_last_observation_matters_only_where_it_is_bootstrapped_from(
    algorithm, space, last
):
    seat = replace(SEATS[algorithm], observation_space=space, masked=False)
    loop, first = Loop(build(algorithm, seat, **ONE_UPDATE[algorithm])), random_rows(seat)
    final = np.full_like(first.observation, last)
    loop.turn(first)
    loop.turn(rows_of(seat, final, move=1, reward=1.0, terminated=True))
    assert len(loop.reports) == 1

    with pytest.raises(ArenaError, match="a network cannot read that"):
        loop.turn(random_rows(seat, lap=1))
        loop.turn(rows_of(seat, final, lap=1, move=1, truncated=True))


@pytest.mark.parametrize(("low", "high"), [(-LARGEST, LARGEST), (0, 1e30), (-1e10, 1e10)])
def test_huge_bounds_count_as_none(low, high):
    seat = Seat("agent_0", 0, Box(-1, 1, (2,)), Box(low, high, (1,)))
    assert abs(actions_of(build("ppo", seat).act(random_rows(seat)))).max() < 10
    assert abs(actions.sample(seat.action_space, 50, None, np.random.default_rng(0))).max() < 10
    with pytest.raises(InputError, match="td3 needs bounded actions"):
        build("td3", seat)


def test_bounds_that_are_merely_large_still_count():
    seat = Seat("agent_0", 0, Box(-1, 1, (2,)), Box(1e9, 6e10, (1,)))
    assert actions_of(build("td3", seat, training=False).act(random_rows(seat))).min() > 2e10


def test_a_bfloat16_network_goes_on_from_its_checkpoint_bit_for_bit(algorithm, tmp_path):
    (tmp_path / "half.py").write_text(
        "import torch\n"
        "class Half(torch.nn.Linear):\n"
        "    def __init__(self, inputs, outputs):\n"
        "        super().__init__(inputs, outputs, dtype=torch.bfloat16)\n"
        "    def forward(self, features):\n"
        "        return super().forward(features.bfloat16()).float()\n"
    )
    network = f"{tmp_path}/half.py:Half"
    first = trained(algorithm, network=network)
    second = build(algorithm, seed=5, network=network, **ONE_UPDATE[algorithm])
    second.load(before := first.save())
    for learner in (first, second):
        exercise(learner, range(3, 6))
    assert weights(second) == weights(first) != before[WEIGHTS]
