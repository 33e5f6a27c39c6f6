import numpy as np
import pytest
import torch

from marl import InputError
from marl.learners.devices import resolve
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, build, exercise, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


def test_learners_take_the_gpus_in_turn(gpus):
    gpus(2)
    assert [resolve("auto", rank) for rank in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [resolve(name, 1) for name in ("cpu", "cuda", "cuda:1")] == ["cpu", "cuda:0", "cuda:1"]
    with pytest.raises(InputError, match=r"cuda:2 is missing.* only cuda:0, cuda:1"):
        resolve("cuda:2")


def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_refused(gpus):
    gpus(0)
    assert resolve("auto", 3) == "cpu"
    with pytest.raises(InputError, match=r"no GPU\. Use --device cpu"):
        resolve("cuda")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0 ", ""])
def test_a_bad_name_is_refused(name):
    with pytest.raises(InputError, match="Use auto, cpu, cuda or cuda:N"):
        resolve(name)


def test_networks_and_their_inputs_are_on_the_device(algorithm):
    """Torch's "meta" device computes shapes and holds no data, so only reading the result fails."""
    learner = build(algorithm, device="meta")
    with pytest.raises(NotImplementedError, match="copy out of meta"):
        learner.act(toys.random_rows(toys.SEATS[algorithm]))


@needs_gpu
@pytest.mark.parametrize(
    ("name", "seat"), [("ddpg", toys.STEERING), ("ppo", toys.STEERING), ("ppo", toys.CHOOSING)]
)
def test_training_moves_to_a_gpu_and_back(name, seat):
    first, stays, last = (build(name, seat, **ONE_UPDATE[name]) for _ in range(3))
    exercise(first, range(2))
    before = torch.cuda.memory_allocated()
    moved = build(name, seat, device="cuda:0", **ONE_UPDATE[name])
    assert torch.cuda.memory_allocated() > before
    for learner in (moved, stays):
        learner.load(first.save())
    for got, expected in zip(*(exercise(x, range(2, 4)) for x in (moved, stays)), strict=True):
        np.testing.assert_allclose([*got.metrics.values()], [*expected.metrics.values()], atol=1e-3)
    last.load(moved.save())
    assert weights(last) == weights(moved)
