import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from marl.agent import Setup
from marl.learners.common.encoding import Encoder
from marl.learners.common.networks import NetworkFactory
from marl.learners.settings.base import MemorySettings


def network(kind):
    settings = MemorySettings(recurrent=kind, hidden=(8, 8))
    factory = NetworkFactory(Setup(seats={}), settings, torch.relu_, np.random.default_rng(0))
    return factory.recurrent([3], 2)


def noise(*shape):
    return torch.tensor(np.random.default_rng(1).normal(size=shape), dtype=torch.float32)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_an_unroll_with_resets_is_its_single_steps(kind):
    net, features = network(kind), noise(4, 6, 3)
    resets = np.random.default_rng(2).random((4, 6)) < 0.3
    state = noise(4, net.state_size)
    outputs, last = net(features, state, resets)
    for step in range(6):
        output, state = net.step(features[:, step], state * ~torch.tensor(resets[:, step, None]))
        torch.testing.assert_close(outputs[:, step], output)
    torch.testing.assert_close(last, state)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_burn_in_ignores_its_padding(kind):
    net, features = network(kind), noise(3, 4, 3)
    state = net.burn_in(features, np.arange(4) >= np.array([[0], [3], [4]]))
    torch.testing.assert_close(state[0], net(features[:1])[1][0])
    torch.testing.assert_close(state[1], net(features[1:2, 3:])[1][0])
    assert not state[2].any()
    assert not state.requires_grad


def test_features_can_end_with_the_seat():
    encode = Encoder(Box(-1, 1, (1,)), "cpu", agent_ids=3)
    observation = np.array([[0.5], [-1]], np.float32)
    assert encode.width == 4
    assert encode(observation, 1).tolist() == [[0.5, 0, 1, 0], [-1, 0, 1, 0]]
    assert encode(observation, np.array([2, 0])).tolist() == [[0.5, 0, 0, 1], [-1, 1, 0, 0]]
