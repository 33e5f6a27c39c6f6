import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from marl import InputError, Setup, Transitions
from marl.learners.common.encoding import Encoder
from marl.learners.common.networks import NetworkFactory
from marl.learners.common.recurrent import RecurrentState
from marl.learners.common.rollout_buffer import Chunks, continues
from marl.learners.settings.base import MemorySettings
from tests.e2e.commands import ROOT
from tests.marl.learners.toys import CHOOSING, build

OWN, NETS = ROOT / "examples/my_network.py", ROOT / "tests/marl/learners/nets.py"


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


def test_chunks_cut_trajectories_and_never_join_them():
    chunks = Chunks.of(np.array([1, 1, 1, 1, 0, 0, 1, 0], bool), 2)
    assert chunks.starts.tolist() == [0, 2, 4, 5, 6]
    assert chunks[np.array([4, 2, 0])].rows.tolist() == [6, 7, 4, 0, 1]


def test_a_rollout_is_followed_on_from_where_the_last_one_stopped():
    net, features = network("lstm"), noise(2, 5, 3)
    states = RecurrentState(Setup(seats={"agent_0": CHOOSING}, copies=2), net)

    def follow(first, end):
        copy, move = np.mgrid[:2, first:end].reshape(2, -1)
        rollout = Transitions(copy * 0, copy, copy, move, *[None] * 3, move, *[None] * 3, move < 0)
        outputs, _, _ = states.follow(
            rollout, continues(rollout), lambda r: features[copy[r], move[r]]
        )
        return outputs.view(2, -1, 2)

    torch.testing.assert_close(torch.cat([follow(0, 3), follow(3, 5)], dim=1), net(features)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recurrent": "rnn"}, "should be 'gru', 'lstm' or 'custom'"),
        ({"recurrent": "gru", "hidden": []}, "needs a width"),
        ({"recurrent": "custom"}, "needs your own recurrent module"),
        ({"recurrent": "custom", "network": f"{OWN}:Residual"}, "needs a positive integer"),
        ({"network": f"{OWN}:MinGRU"}, "Set recurrent=custom"),
        ({"recurrent": "custom", "network": f"{NETS}:Stateless"}, r"float32 \[2, 4\], not float32"),
    ],
)
def test_a_memory_that_cannot_be_built_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build("ppo", **settings)


def test_features_can_end_with_the_seat():
    encode = Encoder(Box(-1, 1, (1,)), "cpu", agent_ids=3)
    observation = np.array([[0.5], [-1]], np.float32)
    assert encode.width == 4
    assert encode(observation, 1).tolist() == [[0.5, 0, 1, 0], [-1, 0, 1, 0]]
    assert encode(observation, np.array([2, 0])).tolist() == [[0.5, 0, 0, 1], [-1, 1, 0, 0]]
