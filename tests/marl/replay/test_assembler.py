import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from marl.description import Seat
from marl.replay.transitions import TransitionAssembler
from tests.marl.examples import make_rows


def seen(*values):
    return np.float32(values)[:, None]


@pytest.fixture
def assembler():
    """Copies 0 and 1 have observed 10 and 11, and answered 3 and 4."""
    assembler = TransitionAssembler(Seat("agent_0", 7, Box(0, 99, (1,)), Discrete(5)), copies=2)
    assert not assembler.observe(make_rows([0, 1], episode=[0, 1], observation=seen(10, 11)))
    assembler.acted(np.array([3, 4]), {})
    return assembler


def test_action_is_paired_with_the_next_row_of_its_own_copy(assembler):
    got = assembler.observe(make_rows([1], episode=1, move=1, reward=2.5, observation=seen(21)))
    assert (got.seat, got.copy, got.episode, got.move) == (7, 1, 1, 0)
    assert (got.observation, got.action, got.reward, got.next_observation) == (11, 4, 2.5, 21)
    assert (got.discount, got.last, got.mask, got.next_mask) == (1, False, None, None)
    assembler.acted(np.array([0]), {})
    later = assembler.observe(make_rows([0], move=1))
    assert (later.observation, later.action) == (10, 3)


@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [(True, False, 0), (False, True, 1), (True, True, 0)]
)
def test_only_a_time_limit_bootstraps(assembler, terminated, truncated, discount):
    got = assembler.observe(make_rows([0], move=1, terminated=terminated, truncated=truncated))
    assert (got.discount, got.last) == (discount, True)


def test_episode_ends_with_its_own_last_observation(assembler):
    rows = make_rows(
        [0, 0], episode=[0, 2], move=[1, 0], truncated=[True, False], observation=seen(20, 30)
    )
    assert assembler.observe(rows).next_observation.tolist() == [[20]]
    assembler.acted(np.array([1]), {})
    got = assembler.observe(make_rows([0], episode=2, move=1))
    assert (got.episode, got.observation, got.action) == (2, 30, 1)


@pytest.mark.parametrize(
    "row",
    [{"move": 1, "void": True}, {"move": 2}, {"move": 1, "episode": 2}, {"terminated": True}],
    ids=["void", "missing move", "missing episode", "never moved"],
)
def test_row_without_an_outcome_or_a_predecessor_completes_nothing(assembler, row):
    assert len(assembler.observe(make_rows([0], **row))) == 0


def test_trajectory_resumes_after_a_gap(assembler):
    assembler.observe(make_rows([0], move=5, observation=seen(50)))
    assembler.acted(np.array([2]), {})
    got = assembler.observe(make_rows([0], move=6))
    assert (got.move, got.observation, got.action) == (5, 50, 2)


def test_extras_follow_their_action_and_are_nan_where_none_were_given(assembler):
    assembler.observe(make_rows([0, 1], episode=[0, 1], move=1))
    assembler.acted(np.array([0, 0]), {"value": np.array([[1, 2], [3, 4]])})
    assert assembler.observe(make_rows([0], move=2)).extras["value"].tolist() == [[1, 2]]
    assembler.acted(np.array([0]), {})
    got = assembler.observe(make_rows([0, 1], episode=[0, 1], move=[3, 2]))
    np.testing.assert_array_equal(got.extras["value"], [[np.nan, np.nan], [3, 4]])


def test_callers_may_overwrite_their_arrays():
    assembler = TransitionAssembler(
        Seat("agent_0", 0, Box(0, 99, (1,)), Discrete(2), masked=True), copies=1
    )
    rows, action = make_rows([0], observation=seen(1), mask=[[0, 1]]), np.array([1])
    assembler.observe(rows)
    rows.observation[:], rows.mask[:], rows.move[:], rows.reward[:] = 2, [1, 0], 1, 5
    assembler.acted(action, {})
    action[:] = 0
    got = assembler.observe(rows)
    assembler.acted(action, {})
    rows.observation[:], rows.mask[:], rows.reward[:] = 3, 0, 0
    assert (got.observation, got.action, got.reward, got.next_observation) == (1, 1, 5, 2)
    assert (got.mask.tolist(), got.next_mask.tolist()) == ([[0, 1]], [[1, 0]])
