"""Observations and actions that need no code from the user."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from marl import InputError, Seat, Setup
from marl.learners import ALGORITHMS
from marl.learners.common.networks import Convolutions
from marl.replay.preprocessing import ImagePreprocessor, View, is_image
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, SEATS, build, exercise, weights


def pixels(*shape, high=255):
    return Box(0, high, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "convolved"),
    [
        pytest.param(pixels(16, 20, 3), True, id="channels last"),
        pytest.param(pixels(3, 16, 20), True, id="channels first"),
        pytest.param(pixels(16, 20), True, id="grey"),
        pytest.param(Dict(eye=pixels(16, 16, 3), gear=Discrete(3)), True, id="in a Dict"),
        pytest.param(Tuple([toys.VECTOR, pixels(16, 16), pixels(1, 16, 16)]), True, id="two"),
        pytest.param(pixels(19, 19, 2, high=1), False, id="board"),
    ],
)
def test_images_are_convolved_and_every_layer_learns(algorithm, space, convolved):
    seat = replace(SEATS[algorithm], observation_space=space)
    learner = build(algorithm, seat, **ONE_UPDATE[algorithm])
    before = safetensors.numpy.load(weights(learner))
    exercise(learner, range(3))
    after = safetensors.numpy.load(weights(learner))
    assert any("readers" in name for name in after) == convolved
    assert [name for name in after if np.array_equal(before[name], after[name])] == []


@pytest.mark.parametrize(
    "space", [pixels(7, 7, 3), pixels(8, 8, 111), pixels(128), Box(0, 255, (84, 84, 3))], ids=str
)
def test_small_grids_memory_and_floats_are_not_images(space):
    assert not is_image(space)


@pytest.mark.parametrize("shape", [(19, 23), (84, 84, 4), (240, 256, 3)], ids=str)
def test_convolutions_see_every_pixel(shape):
    network = Convolutions(shape, np.random.default_rng(0))
    image = torch.tensor(np.random.default_rng(0).random((4, np.prod(shape)), np.float32))
    features = network(image.requires_grad_())
    features.sum().backward()
    assert features.shape == (4, network.width)
    assert image.grad.abs().sum(dim=0).all()


def test_an_image_is_read_alike_with_its_channels_first_or_last():
    last = torch.tensor(np.random.default_rng(0).random((2, 16, 20, 3), np.float32))
    features = [
        Convolutions(images.shape[1:], np.random.default_rng(0))(images.flatten(1))
        for images in (last, last.permute(0, 3, 1, 2))
    ]
    torch.testing.assert_close(*features)


@pytest.mark.parametrize(
    "view", [View(frames=2), View(size=(16, 18)), View(greyscale=True, frames=2)], ids=str
)
def test_a_view_is_alike_with_channels_first_or_last(view):
    last, first = (
        Seat("a", 0, space, Discrete(2)) for space in (pixels(20, 24, 3), pixels(3, 20, 24))
    )
    rows = toys.random_rows(last, count=2)
    moved = replace(rows, observation=rows.observation.transpose(0, 3, 1, 2))
    seen = ImagePreprocessor(view, first, 2)(moved).observation
    assert np.array_equal(seen, ImagePreprocessor(view, last, 2)(rows).observation)
    assert seen[0] in view.seat(first).observation_space


def test_a_learner_takes_what_its_view_gives(algorithm):
    seat = replace(
        SEATS[algorithm], observation_space=Dict(eye=pixels(40, 48, 3), gear=Discrete(2))
    )
    learner = build(algorithm, seat, resize=[16, 20], greyscale=True, frames=2)
    rows = ImagePreprocessor(learner.view, seat, 32)(toys.random_rows(seat))
    assert rows.observation["eye"].shape == (32, 16, 20, 2)
    assert len(toys.actions_of(learner.act(rows))) == 32


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"greyscale": True}, r"for uint8 images, and seat agent_0 observes Box\(-1, 1"),
        ({"resize": [84]}, r"resize=\[84\] .* two numbers"),
        ({"resize": [84, 84, 3]}, "two numbers"),
        ({"resize": [8, 84]}, "greater than or equal to 16"),
    ],
)
def test_a_view_that_cannot_apply_is_refused(algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        ALGORITHMS[algorithm].check(Setup(seats={"agent_0": SEATS[algorithm]}, settings=settings))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", [n for n in ALGORITHMS if SEATS[n].action_space == Discrete(3)])
def test_each_part_of_a_multidiscrete_action_is_learnt(name, masked):
    seat = Seat("agent_0", 0, toys.VECTOR, MultiDiscrete([2, 4], start=[1, -1]), masked)
    learner = build(name, seat, **ONE_UPDATE[name] | {"lr": 0.01})
    toy = toys.Bandit(seat, lambda _, taken: (taken == [2, 0]).sum(axis=1))
    toy.play(toys.Loop(learner), range(60))
    rows = toys.random_rows(seat)
    rows.mask = np.ones_like(rows.mask) if masked else None
    assert (toys.frozen(learner).act(rows) == [2, 0]).mean() > 0.9
