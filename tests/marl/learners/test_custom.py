from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from marl import InputError
from marl.learners.common.custom import CustomNetwork
from marl.learners.common.optimisers import TargetNetwork
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, SEATS, build, exercise, weights

NETS = Path(__file__).with_name("nets.py")
EXAMPLE = f"{Path(__file__).parents[3] / 'examples' / 'my_network.py'}:Residual"


def trained(algorithm, laps, network=f"{NETS}:Awkward", seed=0):
    learner = build(algorithm, seed=seed, network=network, **ONE_UPDATE[algorithm])
    exercise(learner, range(laps))
    return learner


def awkward():
    return CustomNetwork(f"{NETS}:Awkward", 2, 3, np.random.default_rng(0))


def test_the_example_learns_to_choose():
    toy = toys.Bandit(toys.CHOOSING, lambda rows, taken: taken == rows.mask.argmax(axis=1))
    learner = build("ppo", network=EXAMPLE, rollout=32, horizon=1, epochs=4)
    assert toy.play(toys.Loop(learner), range(20)) > 0.9


def test_the_seed_alone_decides_the_weights_despite_dropout(algorithm):
    torch.manual_seed(1)
    first = weights(trained(algorithm, 3))
    untouched = torch.manual_seed(2).get_state()
    assert weights(trained(algorithm, 3)) == first != weights(trained(algorithm, 3, seed=1))
    assert torch.equal(torch.get_rng_state(), untouched)


def test_it_resumes_bit_for_bit(algorithm):
    resumed = trained(algorithm, 0, seed=1)
    resumed.load(trained(algorithm, 3).save())
    exercise(resumed, range(3, 6))
    assert resumed.save() == trained(algorithm, 6).save()


def test_layers_and_buffers_move_but_not_what_is_frozen_or_unused(algorithm):
    before, after = (safetensors.numpy.load(weights(trained(algorithm, n))) for n in (0, 4))
    moved = {name.split(".")[-1] for name in before if (before[name] != after[name]).any()}
    assert moved >= {"weight", "running_mean"}
    assert not moved & {"frozen", "unused"}


def test_acting_changes_nothing_and_works_on_one_row(algorithm):
    learner, rows = trained(algorithm, 2), toys.random_rows(SEATS[algorithm])
    before = weights(learner)
    assert [len(toys.actions_of(learner.act(some))) for some in (rows, rows[:1])] == [32, 1]
    assert weights(learner) == before
    player = toys.frozen(learner)
    np.testing.assert_allclose(player.act(rows[:1]), player.act(rows)[:1], atol=1e-6)


def test_a_target_takes_its_leaders_buffers_and_has_no_dropout():
    leader, features = awkward(), torch.arange(8.0).view(4, 2)
    target = TargetNetwork(leader)
    assert not torch.equal(leader(features), leader(features))
    target.polyak_update(0.5)
    with torch.no_grad():
        expected = leader(features)
    assert torch.equal(target.network(features), expected)


def test_the_features_are_left_as_they_were():
    features = torch.zeros(4, 2)
    awkward()(features)
    assert not features.any()


def test_how_weights_lie_in_memory_makes_no_difference():
    assert weights(trained("ppo", 2, f"{NETS}:Transposed")) == weights(
        trained("ppo", 2, "torch.nn:Linear")
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torch", "is not a subclass of torch.nn.Module"),
        ("Sizeless", r"needs __init__\(self, inputs, outputs\)"),
        ("Wide", r"must turn \[2, 2\] into float32 \[2, 3\], not float32 \[2, 4\]"),
        ("Squeezing", r"must turn \[1, 2\] into float32 \[1, 3\], not float32 \[3\]"),
        ("Doubling", r"not float64 \[2, 3\]"),
        ("Recurrent", "not a tuple"),
        ("Listed", "no parameters to learn.*ModuleList"),
    ],
)
def test_a_network_that_cannot_serve_is_refused(name, message):
    with pytest.raises(InputError, match=f"nets.py:{name}.*{message}"):
        build("ppo", network=f"{NETS}:{name}")
