import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from marl.learners.common import losses


def test_gae_stops_at_an_episodes_end_and_keeps_the_last_reward():
    advantage = losses.gae(np.array([0, 0, 10, 1]), np.array([1, 0, 1, 0], bool), 0.99 * 0.95)
    assert advantage == pytest.approx([0, 0, 10.9405, 1])


@given(
    st.lists(st.tuples(st.floats(-9, 9), st.booleans() | st.just(True)), min_size=1, max_size=70),
    st.floats(0, 1),
)
def test_gae_equals_its_recurrence(rows, decay):
    expected = [0.0]
    for td_error, continues in reversed(rows):
        expected.insert(0, td_error + decay * continues * expected[0])
    td_errors, continues = map(np.array, zip(*rows, strict=True))
    assert losses.gae(td_errors, continues, decay) == pytest.approx(expected[:-1], abs=1e-9)


def test_gae_of_a_million_moves_does_not_take_quadratic_time():
    moves = 1_000_000
    advantage = losses.gae(np.ones(moves), np.ones(moves, bool), 1.0)
    assert np.array_equal(advantage, np.arange(moves, 0, -1))


def test_a_target_bootstraps_unless_terminated_and_carries_no_gradient():
    next_value = torch.tensor([10.0, 10.0], requires_grad=True)
    target = losses.td_target(torch.ones(2), torch.tensor([1.0, 0.0]), next_value, 0.9)
    assert target.tolist() == [10, 1]
    assert not target.requires_grad


def test_importance_weights_are_truncated_constants_even_for_tiny_or_unknown_probabilities():
    log_prob = torch.tensor([-2.0, -1.0, -1.0, -901.0, -3.0], requires_grad=True)
    behaviour = torch.tensor([-1.0, -2.0, -900.0, -900.0, np.nan])
    weights = losses.importance_weights(log_prob, behaviour, limit=2.0)
    assert weights.tolist() == pytest.approx([np.exp(-1), 2, 2, np.exp(-1), np.exp(-3)])
    assert not weights.requires_grad


def test_the_surrogate_has_no_gradient_once_a_ratio_has_moved_far_enough():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = losses.clipped_surrogate(log_ratio, torch.tensor([1.0, -1.0, 1.0, -1.0]), clip=0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8) / 4)
    assert log_ratio.grad.tolist() == pytest.approx([0, 1.5 / 4, -0.5 / 4, 0])


@pytest.mark.parametrize(
    "formula",
    [
        losses.squared_error,
        losses.weighted_mean,
        lambda a, b: losses.importance_weights(a, b, 1.0),
        lambda a, b: losses.clipped_surrogate(a, b, 0.2),
        lambda a, b: losses.td_target(a, a, b, 0.9),
    ],
)
def test_a_column_is_never_broadcast_against_a_row(formula):
    with pytest.raises(ValueError, match=r"\[3, 1\]"):
        formula(torch.ones(3), torch.ones(3, 1))
