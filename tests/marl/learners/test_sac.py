import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from marl.learners.common.checkpoints import WEIGHTS
from marl.learners.sac import squashed_gaussian
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, STEERING, Loop, build, random_rows, weights


def test_the_density_is_that_of_a_gaussian_through_tanh():
    mean, std, noise = torch.tensor([[[0.5, -1.0]], [[0.2, 1.5]], [[1.0, -0.3]]])
    action, log_prob = squashed_gaussian(torch.cat([mean, std.log()], dim=1), noise)
    expected = TransformedDistribution(Normal(mean, std), TanhTransform()).log_prob(action)
    assert action[0].tolist() == pytest.approx([math.tanh(0.7), math.tanh(-1.45)])
    assert log_prob.item() == pytest.approx(expected.sum().item(), abs=1e-5)


def test_the_density_is_finite_where_tanh_is_saturated():
    _, log_prob = squashed_gaussian(torch.tensor([[50.0, 0.0]]), torch.zeros(1, 1))
    assert log_prob.item() == pytest.approx(100 - math.log(4) - math.log(math.tau) / 2)


class Still:
    """A generator whose every draw is 0."""

    standard_normal = staticmethod(np.zeros)


@pytest.mark.parametrize("values", [(10, 30), (30, 10)])
@pytest.mark.parametrize("end", ["truncated", "terminated"])
def test_one_update_has_the_numbers_worked_by_hand(values, end):
    learner = build("sac", gamma=0.9, temperature=0.5, lr=1e-9, rate=1 / 32)
    with torch.no_grad():
        learner._actor.output.weight.zero_()
        for critic, value in zip(learner._critics, values, strict=True):
            critic.body.output.weight.zero_()
            critic.body.output.bias.fill_(value)
    learner.load({WEIGHTS: weights(learner)})
    learner.rng, loop = Still(), Loop(learner)
    loop.turn(random_rows(STEERING))
    loop.turn(random_rows(STEERING, move=1, reward=1, **{end: True}))
    # Two standard Gaussians at their means, where tanh has the slope 1: a density of 1 / 2π.
    entropy = math.log(math.tau)
    soft_value = 10 + 0.5 * entropy
    target = 1 + 0.9 * soft_value if end == "truncated" else 1
    assert loop.reports[0].metrics == pytest.approx(
        {
            "critic_loss": ((10 - target) ** 2 + (30 - target) ** 2) / 2,
            "actor_loss": -soft_value,
            "entropy": entropy,
            "temperature": 0.5,
        }
    )


@pytest.mark.parametrize(("target", "step"), [(-1.0, -0.01), (0.69, 0.01)])
def test_the_temperature_moves_the_entropy_towards_its_target(target, step):
    settings = {"target_entropy": target, "temperature": 0.5, "lr": 0.01}
    learner = build("sac", **ONE_UPDATE["sac"], **settings)
    with torch.no_grad():
        learner._actor.output.bias[2:] = -1.0  # An entropy of about 0.3 per number.
    _, second = toys.exercise(learner, range(2))
    assert second.metrics["temperature"] == pytest.approx(0.5 * math.exp(step))


def test_it_draws_its_actions_in_play_unless_it_is_greedy():
    player, rows = toys.frozen(build("sac"), greedy=False), random_rows(STEERING)
    assert not np.array_equal(player.act(rows), player.act(rows))
