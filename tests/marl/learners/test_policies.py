import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from marl import Seat, actions
from marl.learners.common.distributions import LOG_PROB, UNCLIPPED, policy_for
from marl.learners.common.networks import MLP
from marl.learners.common.transfers import send
from marl.replay.transitions import TransitionAssembler
from tests.marl.learners.toys import VECTOR, random_rows


def draw(space, masked=False, count=200, same_rows=False):
    """A policy, some features, and the transitions of the actions that it drew for them."""
    rng = np.random.default_rng(0)
    policy = policy_for(space, lambda outputs: MLP([2, outputs], torch.tanh, rng))
    policy.requires_grad_(False)
    seat = Seat("a", 0, VECTOR, space, masked)
    rows = random_rows(seat, count=count)
    if same_rows:
        rows.observation[:], rows.mask[:] = rows.observation[0], rows.mask[0]
    features = torch.tensor(rows.observation)
    decision = policy.sample(features, rows.mask, rng)
    for chosen in (decision.actions, policy.likeliest(features, rows.mask)):
        np.testing.assert_array_equal(actions.conform(space, chosen, rows), chosen, strict=True)
    assembler = TransitionAssembler(seat, count)
    assembler.observe(rows)
    assembler.acted(decision.actions, decision.extras)
    return policy, features, assembler.observe(random_rows(seat, count=count, move=1))


@pytest.mark.parametrize(
    ("space", "masked"),
    [
        (Discrete(4, start=-2), True),
        (MultiDiscrete([2, 4, 3], start=[5, -1, 0]), True),
        (MultiDiscrete([[2, 5], [3, 1]], dtype=np.int32), False),
        (MultiBinary([2, 3]), False),
        (Box(0, 1, (2, 3)), False),
        (Box(-np.inf, np.inf, (), np.float64), False),
    ],
    ids=str,
)
def test_actions_are_legal_and_score_as_they_were_drawn(space, masked):
    policy, features, taken = draw(space, masked, count=5_000)
    log_prob, entropy = policy.score(features, send(policy.columns(taken), "cpu"))
    np.testing.assert_allclose(log_prob, taken.extras[LOG_PROB], atol=1e-4)
    assert entropy.item() == pytest.approx(-log_prob.mean().item(), abs=0.06)


@pytest.mark.parametrize("widths", [[3, 2], [3, 8, 2], [3, 8, 8, 1]])
def test_many_rows_of_a_tanh_network_give_what_few_do(widths):
    network = MLP(widths, torch.tanh_, np.random.default_rng(0))
    for parameter in network.parameters():
        parameter.data += 0.1  # So that no bias is 0.
    features = 3 * torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
    outputs = network(features), torch.cat([network(part) for part in features.split(100)])
    torch.testing.assert_close(*outputs)
    gradients = (
        torch.autograd.grad(each.square().mean(), network.parameters()) for each in outputs
    )
    torch.testing.assert_close(*gradients)


def test_choices_are_drawn_as_often_as_their_probabilities_say():
    _, _, taken = draw(Discrete(4), masked=True, count=20_000, same_rows=True)
    frequency = np.bincount(taken.action)[taken.action] / len(taken)
    np.testing.assert_allclose(frequency, np.exp(taken.extras[LOG_PROB]), atol=0.01)


def test_a_clipped_action_has_the_probability_of_its_draw():
    policy, features, taken = draw(Box(0, 1, (3,)))
    drawn = taken.extras[UNCLIPPED]
    assert np.abs(drawn).max() > 1
    np.testing.assert_allclose(taken.action, (drawn.clip(-1, 1) + 1) / 2, atol=1e-6)
    normal = torch.distributions.Normal(policy.body(features), policy.log_std.exp())
    expected = normal.log_prob(torch.tensor(drawn)).sum(dim=1)
    np.testing.assert_allclose(taken.extras[LOG_PROB], expected, atol=1e-4)


def test_the_likeliest_action_is_found_among_logits_that_hardly_differ():
    policy = policy_for(Discrete(2), lambda _: torch.nn.Identity())
    assert policy.likeliest(torch.tensor([[0.0, 1e-9]]), None).tolist() == [1]
