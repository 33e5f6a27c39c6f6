import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Discrete

from marl import InputError
from marl.learners import ALGORITHMS
from marl.learners.common import checkpoints
from marl.learners.common.checkpoints import TRAINING, WEIGHTS
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, build, exercise, weights

CARRY_ON = """
import sys, torch
from pathlib import Path
from tests.marl.learners.toys import ONE_UPDATE, build, exercise
torch.set_num_threads(1)
for folder in Path(sys.argv[1]).iterdir():
    algorithm, _, pipeline = folder.name.partition(" ")
    learner = build(algorithm, seed=123, pipeline=bool(pipeline), **ONE_UPDATE[algorithm])
    learner.load({file.name: file.read_bytes() for file in folder.iterdir()})
    exercise(learner, range(10, 20))
    for name, data in learner.save().items():
        (folder / name).write_bytes(data)
assert "torch._dynamo" not in sys.modules, "importing the compiler delays every start by seconds"
"""


def trained(algorithm, laps=3, **options):
    learner = build(algorithm, **ONE_UPDATE[algorithm] | options)
    exercise(learner, range(laps))
    return learner


def test_ten_updates_and_ten_more_in_a_new_process_are_twenty_bit_for_bit(tmp_path):
    cases = {tmp_path / algorithm: (algorithm, False) for algorithm in ALGORITHMS}
    cases |= {tmp_path / f"{name} pipelined": (name, True) for name in ("ppo", "mappo")}
    for folder, (algorithm, pipeline) in cases.items():
        folder.mkdir()
        for name, data in trained(algorithm, 10, pipeline=pipeline).save().items():
            (folder / name).write_bytes(data)
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", CARRY_ON, tmp_path], cwd=root, check=True)
    for folder, (algorithm, pipeline) in cases.items():
        learner = build(algorithm, pipeline=pipeline, **ONE_UPDATE[algorithm])
        reports = [*exercise(learner, range(20)), learner.finish_update()]
        assert sum(report.updates for report in reports if report) == 20
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == learner.save()


@pytest.mark.parametrize("observations", [toys.VECTOR, Discrete(3)], ids=str)
@pytest.mark.parametrize("seat", [toys.STEERING, toys.CHOOSING], ids=["continuous", "masked"])
def test_an_unfinished_rollout_is_resumed(seat, observations):
    seat = replace(seat, observation_space=observations)
    learner, resumed = (build("ppo", seat, seed=s, rollout=96, horizon=1) for s in (0, 1))
    assert exercise(learner, range(2)) == []
    resumed.load(learner.save())
    assert exercise(resumed, range(2, 3)) == exercise(learner, range(2, 3)) != []
    assert weights(resumed) == weights(learner)


def test_the_weights_alone_play_and_are_saved_unchanged(algorithm):
    learner = trained(algorithm)
    assert set(learner.save()) == {WEIGHTS, TRAINING}
    assert toys.frozen(learner).save() == {WEIGHTS: weights(learner)}


def test_a_frozen_learner_does_not_read_the_training_file(algorithm):
    learner, player = trained(algorithm), build(algorithm, training=False)
    player.load({**learner.save(), TRAINING: b"damaged"})
    assert weights(player) == weights(learner)


def test_training_resumes_with_another_number_of_copies(algorithm):
    resumed = build(algorithm, copies=64, **ONE_UPDATE[algorithm])
    resumed.load(trained(algorithm).save())
    assert exercise(resumed, range(1))


def test_ddpg_starts_its_targets_from_the_weights_that_it_is_given():
    learner = build("ddpg", seed=1)
    learner.load({WEIGHTS: weights(trained("ddpg"))})
    saved = {name: safetensors.numpy.load(data) for name, data in learner.save().items()}
    del saved[WEIGHTS]["normaliser.0"]  # The targets read the same features.
    for name, array in saved[WEIGHTS].items():
        assert np.array_equal(saved[TRAINING]["target_" + name.replace(".", "/", 1)], array)


@pytest.mark.parametrize("name", [WEIGHTS, TRAINING])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: safetensors.numpy.save({"other": np.zeros(1)}),
    ],
    ids=["empty", "cut short", "one bit", "a stranger's"],
)
def test_a_damaged_file_is_named_and_changes_nothing(algorithm, name, damage):
    state = dict(trained(algorithm).save())
    state[name] = damage(state[name])
    learner = build(algorithm, seed=1)
    before = learner.save()
    with pytest.raises(InputError, match=f"{name} is damaged"):
        learner.load(state)
    assert learner.save() == before


def test_weights_for_something_else_are_refused():
    state = build("ddpg").save()
    wider = replace(toys.STEERING, action_space=Box(-1, 1, (2,)))
    with pytest.raises(InputError, match=r"actions Box\(0, 1, .*not for .*actions Box\(-1, 1, "):
        build("ddpg", wider).load(state)
    with pytest.raises(InputError, match=r"are for ddpg .* not for ppo"):
        build("ppo", toys.STEERING).load(state)
    with pytest.raises(InputError, match="other sizes"):
        build("ddpg", hidden=[8]).load(state)
    with pytest.raises(InputError, match=f"has no {WEIGHTS}"):
        build("ddpg").load({})
    with pytest.raises(InputError, match="not saved with these weights"):
        build("ddpg").load({**state, WEIGHTS: weights(build("ddpg", seed=1))})


def test_a_later_format_is_refused_by_its_version(algorithm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", 2)
        state = build(algorithm).save()
    with pytest.raises(InputError, match="format version 2"):
        build(algorithm).load(state)
