"""A policy from `load`: sampling, batches and wrong input."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from marl import Agent, InputError, Seat, spaces
from marl_arena import load
from tests.arena.policies import masks, observations, trained_run, write_run
from tests.marl.learners.conftest import one_thread  # noqa: F401
from tests.marl.learners.toys import CHOOSING, SEATS, STEERING, VECTOR

SEEN = np.tile(np.float32([0.3, -0.2]), (4_000, 1))


@pytest.mark.parametrize("algorithm", SEATS)
def test_a_batch_gets_the_actions_of_its_rows(algorithm, tmp_path):
    seat, rng = SEATS[algorithm], np.random.default_rng(0)
    policy = load(trained_run(tmp_path, algorithm, seat))
    for count in (3, 20, 1):
        seen, legal = observations(VECTOR, count, rng), masks(seat, count, rng)
        singly = [policy.act(seen[i], None if legal is None else legal[i]) for i in range(count)]
        np.testing.assert_allclose(policy.act_batch(seen, legal), singly, atol=1e-6)


@pytest.mark.parametrize("algorithm", ["ppo", "mappo", "a2c", "maddpg", "dqn", "vdn", "qmix"])
def test_actions_are_sampled_by_their_probabilities(algorithm, tmp_path):
    policy, mask = load(trained_run(tmp_path, algorithm, CHOOSING), greedy=False), [1, 0, 1]
    taken = policy.act_batch(SEEN, np.tile(mask, (len(SEEN), 1)))
    chances = policy.probabilities(SEEN[0], mask)
    assert np.bincount(taken, minlength=3) / len(SEEN) == pytest.approx(chances, abs=0.03)
    assert (chances[1], chances.argmax()) == (0, load(tmp_path).act(SEEN[0], mask))


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "sac", "ddpg", "td3", "maddpg"])
def test_a_seed_repeats_the_draws_and_no_draw_comes_twice(algorithm, tmp_path):
    def draws(**options):
        policy = load(tmp_path, **options)
        return np.vstack([policy.act(SEEN[0]), *(policy.act_batch(SEEN[:n]) for n in (2, 5, 2))])

    trained_run(tmp_path, algorithm, STEERING)
    first = draws(greedy=False, seed=1)
    assert np.array_equal(first, draws(greedy=False, seed=1))
    inside = np.vstack([first, draws(greedy=False, seed=2)])
    inside = inside[(inside > 0) & (inside < 1)]
    assert len(set(inside)) == len(inside) > 10
    assert np.ptp(draws(), axis=0).max() < 1e-6


def test_by_default_a_policy_plays_as_its_run_says(tmp_path):
    trained_run(tmp_path, "ppo", CHOOSING, greedy=False)
    assert len(set(load(tmp_path).act_batch(SEEN))) > 1
    assert len(set(load(tmp_path, greedy=True).act_batch(SEEN))) == 1


@pytest.mark.parametrize("memory", [{"recurrent": "lstm"}, {"frames": 3}])
def test_each_row_of_a_batch_has_its_own_episode(memory, tmp_path):
    run, rng = trained_run(tmp_path, "ppo", STEERING, **memory), np.random.default_rng(0)
    together, apart = load(run), [load(run) for _ in range(3)]
    for ended in ([], [1], (), (0, 2), []):
        seen = observations(VECTOR, 3, rng)
        singly = [policy.act(row) for policy, row in zip(apart, seen, strict=True)]
        np.testing.assert_allclose(together.act_batch(seen), singly, atol=1e-5)
        together.reset(ended)
        for row in ended:
            apart[row].reset()

    with pytest.raises(InputError, match=r"for each of 3 rows, and was given 2.*reset\(\)"):
        together.act_batch(seen[:2])
    with pytest.raises(InputError, match="positions among the last batch's 3"):
        together.reset([3])
    with pytest.raises(InputError, match="or a bool for each, and these numbers name a row twice"):
        together.reset(np.int8([0, 0, 1]))
    together.reset()
    assert np.array_equal(together.act_batch(seen[:2]), load(run).act_batch(seen[:2]))


def test_a_nested_batch_may_be_columns_or_a_list_and_has_its_own_masks(tmp_path):
    parts = Tuple([MultiBinary(2), MultiBinary(3)])
    space = Dict(action_mask=parts, seen=Tuple([Discrete(4), Box(-1, 1, (2,))]))
    seat, rng = Seat("a", 0, space, MultiDiscrete([2, 3]), masked=True), np.random.default_rng(0)
    policy, legal = load(trained_run(tmp_path, "ppo", seat)), masks(seat, 50, rng)
    seen = observations(space, 50, rng) | {"action_mask": (legal[:, :2], legal[:, 2:])}
    rows = spaces.unstack(space, seen)
    expected = [policy.act(row, mask) for row, mask in zip(rows, legal, strict=True)]
    for arguments in ([seen], [rows], [seen, legal], [rows, [row["action_mask"] for row in rows]]):
        assert np.array_equal(policy.act_batch(*arguments), expected)


def test_rows_may_come_in_tuples_and_their_masks_may_all_be_none(tmp_path):
    seat = replace(CHOOSING, observation_space=Dict(action_mask=MultiBinary(3), seen=VECTOR))
    policy = load(write_run(tmp_path, "random", [seat]))
    legal = tuple(np.eye(3))
    seen = tuple({"action_mask": mask, "seen": SEEN[0]} for mask in legal)
    assert policy.act_batch(seen, legal[::-1]).tolist() == [2, 1, 0]
    assert policy.act_batch(seen, [None] * 3).tolist() == [0, 1, 2]


def test_a_mask_that_is_only_advice_refuses_no_action(tmp_path):
    policy = load(write_run(tmp_path, "random", [replace(CHOOSING, advisory_mask=True)]))
    assert set(policy.act_batch(SEEN[:50], [[1, 0, 0]] * 50)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("actions", "message"),
    [(MultiDiscrete([2, 3]), "a legal action for every part"), (VECTOR, "takes no mask")],
)
def test_a_mask_that_no_action_can_keep_to_is_refused(actions, message, tmp_path):
    policy = load(write_run(tmp_path, "random", [Seat("a", 0, VECTOR, actions)]))
    with pytest.raises(InputError, match=message):
        policy.probabilities(SEEN[0], [0, 0, 1, 1, 1])


class Chooser(Agent):
    declared_settings = {"greedy": True}  # noqa: RUF012

    def act(self, rows):
        return np.full(len(rows), self.setup.settings["greedy"])


def test_greedy_reaches_a_class_that_declares_it_and_random_samples_already(tmp_path):
    run = write_run(tmp_path / "class", f"{__name__}:Chooser", [CHOOSING])
    assert [load(run, greedy=g, trust=True).act(SEEN[0]) for g in (None, False)] == [1, 0]
    policy = load(write_run(tmp_path / "random", "random", [CHOOSING]), greedy=False)
    assert set(policy.act_batch(SEEN)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("seen", "legal", "message"),
    [
        (SEEN[0], None, "needs a batch or a list of observations of Box"),
        ([], None, "needs a batch"),
        ([[0, 0], [0]], None, "needs a batch"),
        (None, None, "needs a batch"),
        (SEEN[:2], [1, 1, 1], "a mask of 3 with a legal action, in each of 2 rows"),
        (SEEN[:2], [[1, 1, 1]], "in each of 2 rows"),
        (SEEN[:2], [[1, 1, 1], [0, 0, 0]], "in each of 2 rows"),
    ],
)
def test_a_wrong_batch_is_refused(seen, legal, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write_run(tmp_path, "random", [CHOOSING])).act_batch(seen, legal)


@pytest.mark.parametrize(
    ("option", "message"),
    [({"greedy": True}, "random has no setting `greedy`"), ({"seed": -1}, "seed must be a whole")],
)
def test_a_wrong_option_is_refused(option, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write_run(tmp_path, "random", [CHOOSING]), **option)


def test_a_policy_outlives_its_run(tmp_path):
    policy = load(run := trained_run(tmp_path / "run", "dqn", CHOOSING))
    shutil.rmtree(run)
    assert set(policy.act_batch(SEEN[:9])) == {policy.act(SEEN[0])}
