import pytest

from marl.errors import InputError
from marl.learners.common import devices
from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch import ray_process


def entries(*asked, agent="ppo"):
    return [AgentSpec(("seat",), names.parse(agent), gpus=devices.share(name)) for name in asked]


@pytest.mark.parametrize(
    ("asked", "free", "shares"),
    [
        (["auto", "auto"], 0, [0, 0]),
        (["auto", "auto"], 8, [1, 1]),
        (["auto"] * 3, 2, [0.5] * 3),
        (["auto"] * 3, 1.5, [0.3333] * 3),
        (["auto", "cpu", ".25gpu", "cuda"], 3, [1, 0, 0.25, 1]),
        (["auto", "0.5gpu"], 1, [0, 0.5]),
        (["auto", *["0.6gpu"] * 3], 3, [0, 0.6, 0.6, 0.6]),
    ],
)
def test_auto_divides_the_gpus_that_others_leave(asked, free, shares):
    assert ray_process.gpu_shares(entries(*asked), free) == shares


def test_shares_must_fit_gpu_by_gpu():
    ray_process.require_room([0.4, 0.4, 0.6, 0.6, 0], 2)
    ray_process.require_room([0.1] * 10, 1)
    with pytest.raises(InputError, match=r"1\.8 GPUs in all, which take 3 .* has 2"):
        ray_process.require_room([0.6] * 3, 2)


def test_a_class_gets_a_gpu_only_if_it_asks():
    assert ray_process.gpu_shares(entries("auto", "0.5gpu", agent="mine:Agent"), 4) == [0, 0.5]


@pytest.mark.parametrize("device", ["cuda:1", "0gpu", "2gpu", "gpu", "-1gpu"])
def test_a_device_that_is_no_share_of_one_gpu_is_refused(device):
    with pytest.raises(InputError, match=r"such as 0\.25gpu"):
        devices.share(device)


def test_a_share_needs_a_cluster():
    with pytest.raises(InputError, match="--ray"):
        devices.resolve("0.5gpu")


def test_nodes_on_other_machines_need_a_server_beyond_loopback():
    ray_process.require_reachable("127.0.0.1:5000", set())
    ray_process.require_reachable("head:5000", {"192.0.2.7"})
    with pytest.raises(InputError, match=r"192\.0\.2\.7 .* Add --listen"):
        ray_process.require_reachable("127.0.0.1:5000", {"192.0.2.7"})
