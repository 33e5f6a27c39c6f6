"""The public building blocks, and the example that is made of them."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from marl import InputError, Seat, Setup, actions, blocks
from marl_client import agents
from tests.e2e.commands import ROOT
from tests.marl.learners.conftest import one_thread  # noqa: F401
from tests.marl.learners.toys import CHOOSING, Loop, exercise, rows_of

EXAMPLE = ROOT / "examples/munchausen.py"


def munchausen(seat=CHOOSING, seed=0, training=True, **settings):
    setup = Setup(
        seats={seat.name: seat}, copies=32, seed=seed, training=training, settings=settings
    )
    return agents.load(f"{EXAMPLE}:Munchausen")(setup)


def test_the_example_is_under_80_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_the_example_learns_to_give_up_a_reward_now_for_a_larger_one_later():
    """Echoing the cue costs 1, and leads to a state that pays 3. Action 2 is never legal."""
    seat, rng = Seat("a", 0, Discrete(4), Discrete(3), masked=True), np.random.default_rng(0)
    mask = np.tile([True, True, False], (32, 1))

    def play(loop, lap):
        cue = rng.integers(2, size=32)
        echoed = loop.turn(rows_of(seat, cue, lap=lap, mask=mask)) == cue
        loop.turn(rows_of(seat, 2 + echoed, lap=lap, move=1, mask=mask, reward=-1.0 * echoed))
        final = {"mask": mask & False, "reward": 3.0 * echoed, "terminated": True}
        loop.turn(rows_of(seat, cue, lap=lap, move=2, **final))
        return echoed.mean()

    loop, player = Loop(munchausen(seat)), munchausen(seat, training=False)
    assert play(Loop(player), 0) < 0.8
    for lap in range(25):
        play(loop, lap)
    player.load({"weights.safetensors": loop.agent.save()["weights.safetensors"]})
    assert play(Loop(player), 0) == 1


def test_the_example_resumes_bit_for_bit():
    learner, resumed = munchausen(), munchausen(seed=1)
    exercise(learner, range(2))
    resumed.load(learner.save())
    assert exercise(resumed, range(2, 4)) == exercise(learner, range(2, 4))
    assert resumed.save() == learner.save()


def test_weights_alone_start_the_target_as_their_copy():
    learner = munchausen(seed=1)
    learner.load({"weights.safetensors": munchausen().save()["weights.safetensors"]})
    assert torch.equal(learner.target.network(torch.ones(1, 2)), learner.q(torch.ones(1, 2)))


def test_weights_that_do_not_fit_are_refused_and_change_nothing():
    learner = munchausen(Seat("a", 0, CHOOSING.observation_space, Discrete(5)))
    before = learner.save()
    with pytest.raises(InputError, match=r"q/output.bias was saved as \[3\], and is now \[5\]"):
        learner.load(munchausen().save())
    assert learner.save() == before


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop, torch.optim.AdamW])
def test_any_of_torchs_optimisers_carries_on(kind):
    def learner(seed):
        net = blocks.network(2, 1, np.random.default_rng(seed), hidden=[4])
        optimiser = kind(
            net.parameters(), lr=0.1, **{"momentum": 0.9} if kind is torch.optim.SGD else {}
        )

        def update():
            optimiser.zero_grad()
            net(torch.ones(1, 2)).square().sum().backward()
            optimiser.step()

        return update, blocks.Checkpointer({"net": net}, {"optimiser": optimiser})

    (update, first), (update_second, second) = learner(0), learner(1)
    update()
    second.load(first.save())
    update()
    update_second()
    assert second.save() == first.save()


def test_a_part_that_cannot_be_saved_is_refused_at_once():
    with pytest.raises(InputError, match="cannot hold steps, which is a list"):
        blocks.Checkpointer({}, {"steps": [3]})


def test_a_network_reads_nested_observations_with_images_and_further_numbers():
    space = Dict(image=Box(0, 255, (16, 16, 3), np.uint8), kind=Discrete(3), at=Box(-9, 9, (2,)))
    encode, rng = blocks.ObservationEncoder(space), np.random.default_rng(0)
    features = encode(actions.sample(space, 5, None, rng))
    assert features.shape == (5, encode.width) == (5, 16 * 16 * 3 + 3 + 2)
    critic = blocks.network([encode, 4], 1, rng)
    assert critic(torch.cat([features, torch.zeros(5, 4)], dim=1)).shape == (5, 1)


def test_exploration_is_uniform_over_the_legal_actions():
    explorer = blocks.EpsilonGreedyPolicy(1.0, 0.0, 0.5, np.random.default_rng(0))
    values, mask = torch.tensor([[0.0, 1, 9]] * 1_000), np.tile([True, True, False], (1_000, 1))
    assert np.bincount(explorer.choose(values, mask)) == pytest.approx([500, 500], abs=50)
    assert (explorer.choose(values, mask, explore=False) == 1).all()
    explorer.advance()
    assert explorer.epsilon == 0.5
