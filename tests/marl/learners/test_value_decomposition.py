"""VDN and QMIX."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from marl import InputError, Lesson, Seat, Setup
from marl.learners import ALGORITHMS
from marl.learners.common.checkpoints import TRAINING, WEIGHTS
from tests.marl.learners.toys import STEERING, VECTOR, build, random_rows, steps_of

# Zeros lie outside the spaces of the first, so an absent seat's rows must never be read.
SPEAKER = Seat("speaker", 0, Discrete(3, start=1), Discrete(2, start=1), masked=True)
LISTENER = Seat("listener", 1, VECTOR, Discrete(3))
TWIN = replace(LISTENER, name="twin", index=2)
STATE = Box(-9, 9, (1,))
HERE = np.ones((1, 1), bool)


@pytest.fixture(params=["vdn", "qmix"])
def algorithm(request):
    return request.param


def team(algorithm, *seats, training=True, state_space=None, seed=0, **settings):
    setup = Setup(
        seats={seat.name: seat for seat in seats or (SPEAKER, LISTENER)},
        sides=(("speaker", "listener", "twin"),),
        state_space=state_space,
        copies=32,
        seed=seed,
        training=training,
        settings=settings,
    )
    return ALGORITHMS[algorithm].build(setup)


def give(layer, outputs):
    layer.weight.data.zero_()
    layer.bias.data[:] = torch.tensor(outputs)


def believing(algorithm, speaker, listener, **settings):
    """A team whose networks and their targets give these values, whatever is observed."""
    learner = team(algorithm, hidden=[], gamma=0.5, **settings)
    for group, values in zip(learner.groups, (speaker, listener), strict=True):
        for network in group.q.network, group.q.target.network:
            give(network[0].output, [np.mean(values), *values])
    return learner


def lesson(speaker=(), listener=(), *, speaks=HERE, listens=HERE, state=None):
    """The seats take their first actions, unless their columns say otherwise."""
    spoken = {"observation": 1, "next_observation": 2, "action": 1, **dict(speaker)}
    joint = {
        "speaker": steps_of(SPEAKER, speaks, **spoken),
        "listener": steps_of(LISTENER, listens, **dict(listener)),
    }
    first = joint["speaker"]
    if state is not None:
        now, then = (np.float32(each).reshape(-1, 1) for each in state)
        first = replace(first, state=now, next_state=then)
    present = {"speaker": speaks.ravel(), "listener": listens.ravel()}
    valid = None if speaks.shape[1] == 1 else speaks | listens
    return Lesson(first, joint=joint, present=present, valid=valid)


def numbers(value, target):
    return pytest.approx({"value": value, "critic_loss": (target - value) ** 2}, abs=1e-4)


def update(learner, *columns, **more):
    metrics = learner.learn(lesson(*columns, **more)).metrics
    return {name: metrics[name] for name in ("value", "critic_loss")}


@pytest.mark.parametrize(
    ("speaker", "listener", "next_value"),
    [
        pytest.param({}, {}, 100 + 30, id="both go on"),
        pytest.param({"next_mask": [1, 0]}, {}, 1 + 30, id="the best is illegal"),
        pytest.param({"next_mask": [0, 0]}, {}, 100 + 30, id="a time limit allows nothing"),
        pytest.param({"discount": 0, "next_observation": 0}, {}, 30, id="one dies"),
        pytest.param({"discount": 0}, {"discount": 0}, 0, id="both die"),
    ],
)
def test_vdns_target_adds_up_the_best_legal_values_of_the_living(speaker, listener, next_value):
    learner = believing("vdn", [1, 100], [10, 20, 30])
    got = update(learner, speaker | {"reward": 2}, listener | {"reward": 6, "action": 1})
    assert got == numbers(1 + 20, target=(2 + 6) / 2 + 0.5 * next_value)


def test_a_dead_seat_adds_nothing_and_learns_nothing():
    learner = believing("vdn", [1, 100], [10, 20, 30], reward_scale=3)
    before = learner.save()
    assert update(learner, {}, {"reward": 6}, speaks=~HERE) == numbers(10, 3 * 6 / 2 + 0.5 * 30)
    after = learner.save()
    assert after[WEIGHTS] == before[WEIGHTS]
    assert after["weights.1.safetensors"] != before["weights.1.safetensors"]


def test_a_target_of_several_moves_goes_on_after_one_seat_has_died():
    learner = believing("vdn", [0, 100], [0, 0, 8], n_step=2, sequence_length=3)
    assert (learner.lessons.n_step, learner.lessons.sequence_length) == (1, 3)
    present = {"speaks": np.array([[1, 0, 0]], bool), "listens": np.array([[1, 1, 0]], bool)}
    got = update(learner, {"discount": 0}, {"reward": [[2, 4, 0]]}, **present)
    second = 4 / 2 + 0.5 * 8
    assert got["critic_loss"] == pytest.approx(((2 / 2 + 0.5 * second) ** 2 + second**2) / 2)


def test_qmixs_update_has_the_numbers_worked_by_hand():
    settings = {"mixer_width": 2, "hypernetwork": [], "state_space": STATE, "normalise": False}
    learner = believing("qmix", [1, 5], [2, 3, 4], **settings)
    for mixer in learner._mixer, learner._target.network:
        # The weights from the speaker and from the listener, the biases, the last layer, its bias.
        give(mixer.hypernetwork.output, [-2, 0, 1, -1, 0, -3, -0.5, 1, 0])
        mixer.hypernetwork.output.weight.data[-1] = 1.0  # That bias is the state.
    got = update(learner, {"reward": 1}, {"reward": 1}, state=(3, 7))
    value = 0.5 * (2 * 1 + 1 * 2) + math.expm1(1 * 2 - 3) + 3
    next_value = 0.5 * (2 * 5 + 1 * 4) + (1 * 4 - 3) + 7
    assert got == numbers(value, target=1 + 0.5 * next_value)


def test_the_teams_value_never_falls_as_a_seats_rises():
    mixer, draw = team("qmix", state_space=STATE)._mixer, torch.Generator().manual_seed(0)
    values = torch.randn(500, 1, 2, generator=draw).mul(10).requires_grad_()
    mixer(values, torch.randn(500, 1, 1, generator=draw) * 10).sum().backward()
    assert values.grad.min() >= 0 < values.grad.max()


def test_the_mixers_weights_are_bounded_in_states_far_beyond_those_seen():
    mixer = team("qmix", state_space=STATE)._mixer
    far, further = (mixer(torch.ones(1, 1, 2), torch.full((1, 1, 1), x)) for x in (1e6, 1e9))
    assert far.item() == pytest.approx(further.item())


@pytest.mark.parametrize("space", [None, Box(0, 255, (32, 32, 3), np.uint8)], ids=["none", "image"])
def test_without_a_state_that_it_can_read_the_mixer_reads_the_observations(space):
    values = []
    for seen in (0.0, 0.5):
        learner = believing("qmix", [1, 5], [2, 3, 4], state_space=space, normalise=False)
        values.append(update(learner, {}, {"observation": seen})["value"])
    assert values[0] != values[1]
    assert not learner.lessons.state
    assert team("qmix", state_space=STATE).lessons.state


def test_a_terminal_state_is_never_read():
    learner, ended = team("qmix", state_space=STATE), {"discount": 0}
    assert math.isfinite(update(learner, ended, ended, state=(1, np.nan))["critic_loss"])


def test_the_rate_is_per_step_of_the_team(algorithm):
    assert team(algorithm, rate=0.5).lessons.rate == 0.25


@pytest.mark.parametrize("agent_id", [True, False])
def test_shared_weights_act_by_their_seat_if_they_are_told_it(algorithm, agent_id):
    learner = team(algorithm, LISTENER, TWIN, training=False, agent_id=agent_id)
    first, second = (learner.act(random_rows(seat)) for seat in (LISTENER, TWIN))
    assert len(learner.groups) == 1
    assert np.array_equal(first, second) != agent_id


def train(learner, laps):
    """On sequences in which the speaker dies early and the listener comes late."""
    speaks, listens = np.array([[[0, 1, 1, 0], [1, 1, 0, 0]], [[0, 0, 1, 1], [0, 1, 1, 0]]], bool)
    if not learner.lessons.sequence_length:
        speaks, listens = speaks.reshape(-1, 1), listens.reshape(-1, 1)
    for lap in laps:
        rng = np.random.default_rng(lap)
        seen, following = rng.uniform(-1, 1, (2, *listens.shape, 2))
        reward = learner.act(random_rows(LISTENER, seed=lap, move=lap)).mean()
        listener = {"observation": seen, "next_observation": following, "reward": reward}
        state = rng.normal(size=(2, speaks.size))
        learner.learn(lesson({}, listener, speaks=speaks, listens=listens, state=state))
    return learner


@pytest.mark.parametrize("state_space", [None, STATE], ids=["observations", "state"])
@pytest.mark.parametrize("recurrent", [None, "gru", "lstm"])
def test_unequal_seats_resume_bit_for_bit(algorithm, recurrent, state_space):
    settings = {"recurrent": recurrent, "burn_in": 1, "sequence_length": 3, "hidden": [8]}
    first, second = (team(algorithm, seed=s, state_space=state_space, **settings) for s in (0, 9))
    second.load(halfway := train(first, range(2)).save())
    assert train(second, range(2, 4)).save() == train(first, range(2, 4)).save()
    assert [name for name, data in first.save().items() if data == halfway[name]] == [
        "weights.groups.safetensors"
    ]


@pytest.mark.parametrize("seat", [SPEAKER, LISTENER], ids=["speaker", "listener"])
def test_the_weights_play_any_one_of_unequal_seats(algorithm, seat):
    learner = train(team(algorithm, epsilon=0), range(2))
    alone = team(algorithm, seat, training=False, seed=9)
    alone.load({name: data for name, data in learner.save().items() if name.startswith("weights")})
    assert np.array_equal(alone.act(random_rows(seat)), learner.act(random_rows(seat)))


def test_a_mixer_for_another_state_is_refused_and_the_weights_are_not():
    saved, learner = (
        team("qmix", LISTENER, state_space=STATE).save(),
        team("qmix", LISTENER, seed=9),
    )
    before = learner.save()
    with pytest.raises(InputError, match="mixer was saved for another state"):
        learner.load(saved)
    assert learner.save() == before
    learner.load({name: data for name, data in saved.items() if name != TRAINING})
    assert learner.save()[WEIGHTS] == saved[WEIGHTS]


def test_continuous_actions_in_any_seat_and_a_pool_are_refused(algorithm):
    with pytest.raises(InputError, match=f"{algorithm} needs Discrete.* agent_0 has Box.* or ppo"):
        team(algorithm, SPEAKER, STEERING)
    with pytest.raises(InputError, match="learns for one side, so it has no pool"):
        build(algorithm, pool=2)
