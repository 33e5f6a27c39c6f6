import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from marl import Lesson, Seat
from marl.learners.common.losses import n_step_target
from tests.marl.learners.toys import build, rows_of, steps_of

# Zeros lie outside both spaces, so padding must never be read.
SEAT = Seat("a", 0, Discrete(5, start=1), Discrete(2, start=1), masked=True)
EPISODE = [3, 1, 4, 1, 5]


def remembering(recurrent="gru", **settings):
    lengths = {"burn_in": 2, "sequence_length": 3, "hidden": [8], "gamma": 0.5}
    return build("dqn", SEAT, copies=1, recurrent=recurrent, **lengths | settings)


def sequences(*drawn, probabilities=None, **columns):
    """Of `EPISODE`'s four moves: from two before each that is drawn, to two after it."""
    moves = np.array(drawn)[:, None] + np.arange(-2, 3)
    valid = (moves >= 0) & (moves < 4)
    seen = {
        "observation": np.take(EPISODE, moves, mode="clip"),
        "next_observation": np.take(EPISODE, moves + 1, mode="clip"),
    }
    steps = steps_of(SEAT, valid, action=1, **seen, **columns)
    return Lesson(steps, probabilities and np.array(probabilities), valid=valid)


@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_a_sequence_is_valued_as_it_was_when_it_was_played(recurrent):
    q, played = remembering(recurrent)._q, []
    q._head.register_forward_hook(lambda _, __, values: played.append(values.flatten().tolist()))
    for move, seen in enumerate(EPISODE):
        q.act(rows_of(SEAT, np.array([seen]), move=move), exploration=None)
    first, best = [values[0] for values in played], [max(values) for values in played]
    assert first[1] != first[3]  # The same observation, after others.

    lesson = sequences(0, 1, 2)
    estimates = q.estimate(lesson.transitions, lesson.valid)
    expected = [first[0:3], first[1:4], [*first[2:4], 0]], [best[1:4], best[2:5], [*best[3:5], 0]]
    got = estimates.value.detach(), estimates.next_value
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_one_update_has_the_numbers_worked_by_hand():
    learner = remembering(n_step=2, importance_exponent=1)
    for network in learner._q.network, learner._q.target.network:
        network[0].head.weight.data.zero_()
        network[0].head.bias.data[:] = torch.tensor([4.0, 0, 8])  # The values are 0 and 8.
    reward = [[0, 0, 1, 2, 4], [99, 99, 4, 8, 0]]
    discount = [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]
    lesson = sequences(0, 2, reward=reward, discount=discount, probabilities=[0.1, 0.2])
    report = learner.learn(lesson)
    # The first is cut off by its length. The second terminates, and has half the weight.
    first, second = [1 + 2 / 2 + 8 / 4, 2 + 4 / 2 + 8 / 4, 4 + 8 / 2], [4 + 8 / 2, 8]
    loss = (np.square(first).sum() + np.square(second).sum() / 2) / 5
    assert report.metrics["critic_loss"] == pytest.approx(loss)
    assert report.priorities == pytest.approx([0.9 * 8 + 0.1 * 6, 8], abs=1e-4)


def test_an_n_step_target_bootstraps_where_a_trajectory_is_cut_off():
    reward, discount, next_value = torch.tensor([[[1.0, 2, 0]], [[1, 1, 0]], [[10, 20, 99]]])
    valid = np.array([[True, True, False]])
    target = n_step_target(reward, discount, next_value, valid, gamma=0.5, n=3)
    assert target[0, :2].tolist() == [1 + 2 / 2 + 20 / 4, 2 + 20 / 2]


def test_only_a_memory_asks_for_sequences_and_then_for_fewer():
    def asked(**settings):
        lessons = build("dqn", sequence_length=5, burn_in=3, **settings).lessons
        return lessons.batch_size, lessons.sequence_length, lessons.burn_in, lessons.n_step

    assert asked() == (128, 0, 0, 8)
    assert asked(recurrent="gru") == (32, 5, 3, 1)
    assert asked(recurrent="gru", batch_size=128) == (128, 5, 3, 1)
