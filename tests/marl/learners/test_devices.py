import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from marl import ArenaError, InputError, Lesson, Setup, actions
from marl.learners import ALGORITHMS
from marl.learners.common import transfers
from marl.learners.common.devices import GPUClaim, for_learner, resolve
from marl.replay.transitions import TransitionAssembler
from marl_client.play import LearningLoop
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, build, exercise, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
OBSERVATIONS = {
    "vector": toys.VECTOR,
    "nested": Dict(eye=Box(0, 255, (16, 16, 3), np.uint8), gear=Discrete(3)),
}


def seats_for(algorithm, observations):
    """One for each kind of action that the algorithm takes."""
    seats = []
    for seat in (toys.STEERING, toys.CHOOSING):
        with suppress(InputError):
            ALGORITHMS[algorithm].check(Setup(seats={seat.name: seat}))
            seats.append(replace(seat, observation_space=observations))
    assert seats
    return seats


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        # Names that no other test, and no real player, has claimed.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(uuid4().hex for _ in range(count)))

    return pretend


def test_players_take_the_gpu_that_is_least_used(gpus):
    gpus(2)
    claims = [GPUClaim() for _ in range(3)]
    assert [claim.take("auto") for claim in claims] == ["cuda:0", "cuda:1", "cuda:0"]
    claims[1].release()
    assert claims[2].take("auto") == "cuda:1"
    assert [resolve(name) for name in ("cpu", "cuda", "cuda:1")] == ["cpu", "cuda:0", "cuda:1"]
    with pytest.raises(InputError, match=r"cuda:2 is missing.* only cuda:0, cuda:1"):
        resolve("cuda:2")


def test_a_gpu_that_is_named_is_shared_only_if_there_is_no_other(gpus):
    gpus(2)
    claims = [GPUClaim() for _ in range(5)]
    assert claims[0].take("cuda") == "cuda:0"
    assert {claim.take("auto") for claim in claims[1:]} == {"cuda:1"}
    gpus(1)
    assert [claims[0].take("cuda"), claims[1].take("auto")] == ["cuda:0"] * 2


def test_another_process_keeps_its_gpu_until_it_dies_however_it_numbers_it(gpus):
    gpus(2)
    script = (
        "from marl.learners.common import devices; (held := devices.GPUClaim()).reserve('cuda:1');"
        "print(flush=True); input()"
    )
    backwards = ",".join(reversed(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": backwards}
    with subprocess.Popen([sys.executable, "-c", script], env=variables, **pipes) as other:
        other.stdout.readline()
        assert GPUClaim().take("auto") == "cuda:1"
        other.kill()
    assert GPUClaim().take("auto") == "cuda:0"


@pytest.mark.parametrize(
    ("algorithm", "settings", "training", "device", "reason"),
    [
        ("ppo", {}, True, "cpu", "4,224 weights in batches of 256 are too few"),
        ("ppo", {"hidden": [512, 512]}, True, "cuda:0", "263,168 weights in batches of 256"),
        ("ppo", {"hidden": [512, 512]}, False, "cpu", "in batches of 32 are too few"),
        ("ppo", {"batch_size": 10**6}, True, "cpu", "in batches of 2,048 are too few"),
        ("a2c", {"rollout": 8_192}, True, "cuda:0", "in batches of 8,192 are enough"),
        (
            "dqn",
            {"recurrent": "gru", "batch_size": 256},
            True,
            "cuda:0",
            "114,944 weights in batches of 8,192",
        ),
        ("dqn", {"network": "mine.py:Net"}, True, "cuda:0", "your own"),
    ],
)
def test_auto_chooses_by_size_and_says_why(gpus, algorithm, settings, training, device, reason):
    gpus(1)
    setup = Setup(seats={"a": toys.CHOOSING}, copies=32, training=training, device="auto")
    settings = ALGORITHMS[algorithm].configure(settings)
    chosen, why = for_learner(setup, settings, GPUClaim())
    assert chosen == device
    assert reason in why
    assert for_learner(replace(setup, device="cuda"), settings, GPUClaim()) == ("cuda:0", None)


def test_auto_gives_pictures_a_gpu_and_has_nothing_to_say_without_one(gpus, algorithm):
    seat = replace(toys.SEATS[algorithm], observation_space=OBSERVATIONS["nested"])
    setup = Setup(seats={"a": seat}, training=True, device="auto")
    for count, expected in enumerate([("cpu", None), ("cuda:0", "it has convolutions")]):
        gpus(count)
        assert for_learner(setup, ALGORITHMS[algorithm].configure({}), GPUClaim()) == expected


def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_refused(gpus):
    gpus(0)
    assert GPUClaim().take("auto") == "cpu"
    with pytest.raises(InputError, match=r"no GPU\. Use --device cpu"):
        resolve("cuda")


def test_apples_gpu_is_used_only_by_name_and_only_where_there_is_one(gpus, monkeypatch):
    gpus(0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [GPUClaim().take(name) for name in ("mps", "mps:0", "auto")] == ["mps", "mps", "cpu"]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"no Apple GPU\. Use --device cpu"):
        resolve("mps")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0 ", ""])
def test_a_bad_name_is_refused(name):
    with pytest.raises(InputError, match="Use auto, cpu, cuda, cuda:N or mps"):
        resolve(name)


class Elsewhere(TorchFunctionMode):
    """Makes torch's "meta" device, which has shapes but no data, as strict as a GPU.

    No operation may mix it with the CPU, and what is properly read back from it is zeros. Like
    Apple's, it has no float64.
    """

    _READS = frozenset({"cpu", "item", "tolist", "__float__", "__bool__", "__int__"})

    def __init__(self):
        super().__init__()
        self.called = set()
        self.copies = self.reads = 0
        self.fill = 0.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.is_meta for each in tensors):
            self.called.add(name)
            if name in self._READS or (name == "numpy" and kwargs.get("force")):
                self.reads += 1
                args = (torch.full(args[0].shape, self.fill).to(args[0].dtype),)
            elif name not in ("copy_", "__getitem__", "_has_compatible_shallow_copy_type"):
                assert all(each.is_meta or not each.ndim for each in tensors), f"{name} mixes"
        elif name in ("linear", "conv2d", "_fused_adam_"):
            self.called.add(f"{name} on the CPU")
        result = function(*args, **kwargs)
        is_there = isinstance(result, torch.Tensor) and result.is_meta
        is_data = name in ("tensor", "as_tensor") or (name == "to" and not args[0].is_meta)
        self.copies += is_there and is_data
        assert not (is_there and result.dtype == torch.float64), f"{name} gives float64"
        return result


@pytest.mark.parametrize("observations", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_all_of_training_keeps_to_the_device(algorithm, observations, monkeypatch):
    monkeypatch.setattr(actions, "conform", lambda space, taken, rows: taken)  # Zeros obey no mask.
    for seat in seats_for(algorithm, observations):
        first = build(algorithm, seat, **ONE_UPDATE[algorithm])
        exercise(first, range(1))
        state = first.save()
        with Elsewhere() as mode:
            learner = build(algorithm, seat, device="meta", **ONE_UPDATE[algorithm])
            learner.load(state)
            exercise(learner, range(1, 3))
            assert learner.save().keys() == state.keys()
        assert mode.called >= {"linear", "_fused_adam_"}
        assert not [name for name in mode.called if name.endswith("on the CPU")]


@pytest.mark.parametrize("observations", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_a_lesson_is_one_copy_to_the_device_and_nothing_is_read_back(algorithm, observations):
    """A rollout is one copy, and its advantages, which need its values on the host, another."""
    seat = replace(toys.SEATS[algorithm], observation_space=observations)
    settings = ONE_UPDATE[algorithm] | (
        {"epochs": 3, "batch_size": 8} if "ppo" in algorithm else {}
    )
    rows, assembler = toys.random_rows(seat), TransitionAssembler(seat, 32)
    assembler.observe(rows)
    answer = build(algorithm, seat).act(rows)
    assembler.acted(toys.actions_of(answer), getattr(answer, "extras", {}))
    steps = assembler.observe(toys.random_rows(seat, move=1, terminated=True))
    lesson = Lesson(steps, joint={seat.name: steps}, present={seat.name: np.ones(32, bool)})
    with Elsewhere() as mode:
        learner = build(algorithm, seat, device="meta", **settings)
        mode.copies = 0
        report = learner.learn(lesson) if learner.lessons else learner.remember(steps)
        assert (mode.copies, mode.reads) == ((1, 0) if learner.lessons else (2, 1))

        loop, mode.reads = LearningLoop(learner, learner.setup), 0
        loop._collect(report)
        assert not mode.reads
        mode.fill = np.nan
        with pytest.raises(ArenaError, match="learning diverged: critic_loss is nan"):
            loop.progress()


def test_arrays_that_share_a_copy_keep_their_values_and_dtypes():
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(255, size=(3, 7), dtype=np.uint8),
        rng.random((5, 3), np.float32).T,
        np.zeros((0, 2), np.float32),
        np.broadcast_to([True, False, True], (2, 3)),
        np.array([-(2**40), 3]),
    ]
    for sent, array in zip(transfers.packed(arrays, "cpu"), arrays, strict=True):
        np.testing.assert_array_equal(sent.numpy(), array, strict=True)


@needs_gpu
def test_a_lesson_is_learnt_from_without_waiting_for_the_gpu():
    steps = toys.steps_of(toys.STEERING, np.ones(32, bool))
    learner = build("sac", device="cuda:0")
    learner.learn(Lesson(steps))
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = learner.learn(Lesson(steps))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(report.metrics["critic_loss"])


@needs_gpu
@pytest.mark.parametrize("observations", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_training_moves_to_a_gpu_and_back(algorithm, observations, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for seat in seats_for(algorithm, observations):
        first, stays, last = (build(algorithm, seat, **ONE_UPDATE[algorithm]) for _ in range(3))
        exercise(first, range(2))
        moved = build(algorithm, seat, device="cuda:0", **ONE_UPDATE[algorithm])
        for learner in (moved, stays):
            learner.load(first.save())
        assert moved.save() == first.save()
        for got, expected in zip(*(exercise(x, range(2, 4)) for x in (moved, stays)), strict=True):
            assert got.metrics == pytest.approx(expected.metrics, abs=1e-3)
        last.load(moved.save())
        assert last.save() == moved.save()


@needs_gpu
def test_the_users_network_trains_on_a_gpu_and_leaves_its_generator_alone(algorithm):
    network = f"{Path(toys.__file__).with_name('nets.py')}:Awkward"
    learner = build(algorithm, device="cuda:0", network=network, **ONE_UPDATE[algorithm])
    before, untouched = weights(learner), torch.cuda.get_rng_state()
    exercise(learner, range(2))
    assert torch.equal(torch.cuda.get_rng_state(), untouched)
    assert weights(toys.frozen(learner)) == weights(learner) != before
