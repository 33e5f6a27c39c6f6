from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple

from marl import InputError, Lesson, Seat, Setup
from marl.learners import ALGORITHMS
from marl.learners.common.checkpoints import WEIGHTS
from marl.learners.common.losses import priority, priority_weights
from marl.learners.common.q_learning import DuelingHead
from marl.replay.transitions import TransitionAssembler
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

PAIR = Seat("a", 0, VECTOR, Discrete(2), masked=True)


def believing(values, target=None, seat=PAIR, steps=None, **settings):
    """A learner whose networks give these values for an observation of zeros."""
    settings = {"hidden": [], "gamma": 0.9, **settings}
    setup = Setup(seats={seat.name: seat}, training=True, steps=steps, settings=settings)
    learner = ALGORITHMS["dqn"].build(setup)
    for network, outputs in (
        (learner._q.network, values),
        (learner._q.target.network, target or values),
    ):
        network[0].output.bias.data[:] = torch.tensor([np.mean(outputs), *outputs])
    return learner


def beliefs(network):
    return network(torch.zeros(1, 2)).flatten().tolist()


def lesson(rewards=(1,), next_mask=(1, 1), ending="truncated", probabilities=None):
    """Rows in which `PAIR` took the action 0, from an observation of zeros to another."""
    count = len(rewards)
    assembler, zeros = TransitionAssembler(PAIR, count), np.zeros((count, 2), np.float32)
    assembler.observe(rows_of(PAIR, zeros, mask=np.ones((count, 2), bool)))
    assembler.acted(np.zeros(count, np.int64), {})
    mask = np.tile(np.array(next_mask, bool), (count, 1))
    final = rows_of(PAIR, zeros, move=1, mask=mask, reward=np.array(rewards), **{ending: True})
    return Lesson(assembler.observe(final), probabilities and np.array(probabilities))


def target_of(learner, **row):
    """Worked out from the loss, for a target that is above the value."""
    metrics = learner.learn(lesson(**row)).metrics
    return pytest.approx(metrics["value"] + metrics["critic_loss"] ** 0.5, abs=1e-4)


@pytest.mark.parametrize(
    "space", [Discrete(3, start=-1), MultiDiscrete([3, 2], start=[5, -2]), MultiBinary(2)], ids=str
)
def test_dqn_learns_which_choice_each_observation_calls_for(space):
    def reward(rows, action):
        choice = (action - getattr(space, "start", 0)).reshape(len(rows), -1)
        return (choice == (rows.observation[:, : choice.shape[1]] > 0)).all(axis=1)

    seat = Seat("a", 0, VECTOR, space)
    toy, learner = Bandit(seat, reward), build("dqn", seat, hidden=[32], lr=0.01, rate=0.25)
    toy.play(Loop(learner), range(30))
    assert toy.play(Loop(frozen(learner)), range(100, 101)) > 0.9


@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1)])
@pytest.mark.parametrize("next_mask", [(1, 1), (0, 0)], ids=["all legal", "none legal"])
def test_only_a_time_limit_bootstraps_whatever_the_final_mask(ending, target, next_mask):
    learner = believing([0, 10])
    assert target_of(learner, ending=ending, next_mask=next_mask) == target
    assert learner.save()  # It refuses weights that are not finite.


@pytest.mark.parametrize("double", [True, False])
def test_the_next_value_is_that_of_the_best_legal_action(double):
    learner = believing([1, 100], gamma=1, double=double)
    assert target_of(learner, rewards=[0], next_mask=(1, 0)) == 1


@pytest.mark.parametrize(("double", "target"), [(True, 3), (False, 7)])
def test_the_target_network_values_the_action_that_double_q_picks(double, target):
    learner = believing([0, 1], target=[7, 3], gamma=1, double=double)
    assert target_of(learner, rewards=[0]) == target


def test_no_gradient_flows_through_the_target_which_trails_by_tau():
    learner = believing([0, 10], lr=0.5, tau=0.1)
    learner.learn(lesson())
    # Adam's first step moves both the observation's value and the action's advantage by lr.
    assert beliefs(learner._q.network) == pytest.approx([1, 10], abs=1e-5)
    assert beliefs(learner._q.target.network) == pytest.approx([0.1, 10], abs=1e-5)


def test_a_dueling_head_centres_each_parts_advantages_on_the_value():
    assert DuelingHead((2, 2))(torch.tensor([[10.0, 1, 3, 7, 7]])).tolist() == [[[9, 11], [10, 10]]]


def test_the_target_starts_from_the_weights_that_are_given():
    learner = believing([0, 0])
    learner.load({WEIGHTS: weights(believing([0, 10]))})
    assert target_of(learner) == 10


def test_the_table_is_asked_for_the_learners_own_steps_discount_and_priorities():
    asked = build("dqn", n_step=4, gamma=0.5, priority_exponent=0.6).lessons
    assert (asked.n_step, asked.gamma, asked.priority_exponent) == (4, 0.5, 0.6)


@pytest.mark.parametrize(("step", "loss"), [(0, (4 + 16 / 2) / 2), (100, (4 + 16 / 4) / 2)])
def test_a_likely_row_counts_for_less_and_is_given_its_error_as_priority(step, loss):
    learner = believing([0, 0], steps=100, importance_exponent=0.5)
    learner.step = step
    report = learner.learn(lesson(rewards=[2, -4], probabilities=[0.1, 0.4]))
    assert report.metrics["critic_loss"] == pytest.approx(loss)
    assert report.priorities == pytest.approx([2, 4], abs=1e-4)


def test_uniform_rows_count_alike_and_get_no_priorities():
    report = believing([0, 0]).learn(lesson(rewards=[2, -4]))
    assert (report.metrics["critic_loss"], report.priorities) == (10, None)


def test_full_importance_weights_undo_the_chances_and_no_priority_is_zero():
    chances = np.array([0.1, 0.2, 0.7])
    assert chances * priority_weights(chances, 1.0) == pytest.approx(0.1)
    assert priority(torch.zeros(1, 1), np.ones((1, 1), bool)) > 0


@pytest.mark.parametrize(
    ("anneal", "steps", "moved"),
    [(True, 100, 0.25), (True, 50, 0), (True, None, 1), (False, 100, 1)],
)
def test_the_learning_rate_falls_to_zero_over_a_budget(anneal, steps, moved):
    learner = believing([0, 0], steps=steps, lr=0.5, anneal=anneal)
    learner.step = 75
    learner.learn(lesson())
    assert beliefs(learner._q.network)[0] == pytest.approx(moved)


def test_epsilon_falls_by_the_update_and_is_resumed():
    schedule = {"epsilon": 1, "epsilon_min": 0.05, "epsilon_decay": 0.25}
    learner, resumed = (believing([0, 0], **schedule) for _ in range(2))
    before = [learner.learn(lesson()).metrics["epsilon"] for _ in range(2)]
    resumed.load(learner.save())
    after = [resumed.learn(lesson()).metrics["epsilon"] for _ in range(3)]
    assert before + after == [0.75, 0.5, 0.25, 0.05, 0.05]


@pytest.mark.parametrize("epsilon", [0, 0.6, 1])
def test_each_part_explores_uniformly_among_its_legal_choices(epsilon):
    seat = Seat("a", 0, VECTOR, MultiDiscrete([2, 4], start=[1, 0]), masked=True)
    # The first part has two outputs of padding, which must never be chosen.
    learner = believing([0, 1, 9, 9, 0, 9, 2, 1], seat=seat, epsilon=epsilon)
    mask = np.tile(np.array([1, 1, 1, 0, 1, 1], bool), (10_000, 1))
    first, second = learner.act(rows_of(seat, np.zeros((10_000, 2)), mask=mask)).T
    half, third = epsilon / 2, epsilon / 3
    assert np.bincount(first) / 10_000 == pytest.approx([0, half, 1 - half], abs=0.02)
    shares = np.bincount(second, minlength=4) / 10_000
    assert shares == pytest.approx([third, 0, 1 - 2 * third, third], abs=0.02)
    assert shares[1] == 0


def test_a_frozen_learner_plays_what_one_without_epsilon_does():
    learner, rows = build("dqn", **ONE_UPDATE["dqn"], epsilon=0), random_rows(CHOOSING)
    exercise(learner, range(1))
    assert np.array_equal(frozen(learner, epsilon=1).act(rows), learner.act(rows))


@pytest.mark.parametrize(
    ("space", "remedy"), [(Box(0, 1), "Use ddpg or ppo"), (Tuple([Discrete(2)]), "Wrap the env")]
)
def test_actions_that_are_not_choices_are_refused(space, remedy):
    with pytest.raises(InputError, match=f"dqn needs Discrete, .* agent_0 has .*{remedy}"):
        ALGORITHMS["dqn"].check(
            Setup(seats={"a": replace(CHOOSING, action_space=space, masked=False)})
        )
