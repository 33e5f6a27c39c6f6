import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from marl import Seat, actions
from marl.learners.common.deterministic import GumbelHead, gumbel_softmax
from tests.marl.learners.toys import VECTOR, random_rows


def head(space):
    return GumbelHead(space, "cpu", np.random.default_rng(0))


def test_a_gumbel_draw_is_one_hot_and_has_the_gradient_of_its_softmax():
    logits = torch.tensor([[0.0, 1.0]], requires_grad=True)
    drawn = gumbel_softmax(logits, torch.tensor([[1 + np.log(3), 0.0]]).float())
    assert drawn.tolist() == [[1, 0]]
    (gradient,) = torch.autograd.grad(drawn[0, 0], logits)
    assert gradient[0].tolist() == pytest.approx([3 / 16, -3 / 16])


def test_each_part_is_drawn_from_its_own_legal_choices():
    logits = torch.tensor([1.0, 3, 1, 100, 4]).log().expand(10_000, -1)
    mask = np.tile([True, True, True, False, True], (10_000, 1))
    shares = head(MultiDiscrete([2, 3])).action(logits, mask).mean(dim=0)
    assert shares.tolist() == pytest.approx([0.25, 0.75, 0.2, 0, 0.8], abs=0.02)
    assert shares[3] == 0


def test_a_final_mask_that_allows_nothing_leaves_the_choice_to_the_actor():
    drawn = head(Discrete(2)).action(torch.tensor([[0.0, 50.0]]), np.zeros((1, 2), bool))
    assert drawn.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
        MultiBinary(3),
    ],
    ids=str,
)
def test_an_action_comes_back_from_its_one_hot_form(space):
    taken = actions.sample(space, 32, None, np.random.default_rng(0))
    back = head(space).greedy(
        torch.tensor(head(space).encode_action(taken)), random_rows(Seat("a", 0, VECTOR, space))
    )
    np.testing.assert_array_equal(back, taken, strict=True)
