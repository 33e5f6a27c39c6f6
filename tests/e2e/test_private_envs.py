"""Private envs against the upstream envs that they stand in for."""

import copy
import pickle
import sys
from contextlib import closing

import gymnasium
import mpe2  # noqa: F401  (registers its envs)
import numpy as np
import pettingzoo
import psutil
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

import marl_client
import marl_server
from marl.errors import ArenaError, InputError, NotFoundError, OutOfOrderError
from tests.e2e.commands import Command, run, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SPREAD = "mpe/simple_spread-v4"
MIRROR = """
import os, pathlib, time, gymnasium

class Mirror(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {"options": options, "pid": os.getpid()}

    def step(self, action):
        if action == "hang":
            pathlib.Path(__file__).with_name("hangs").touch()
            time.sleep(600)
        os._exit(3)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def server(folder):
    (folder / "mirror.py").write_text(MIRROR)
    with marl_server.serve(envs={"mirror": f"{folder}/mirror.py:Mirror"}, token="t") as server:
        yield server


@pytest.fixture
def client(server):
    with marl_client.connect(server.address, token="t") as client:
        yield client


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), f"{ours} != {theirs}"


def test_an_aec_env_passes_pettingzoos_tests_and_plays_as_upstream(client):
    id = "classic/leduc_holdem-v4"
    api_test(ours := client.make("aec", id), num_cycles=5)
    ours.close()
    seed_test(lambda: client.make("aec", id), num_cycles=5)
    envs = ours, pettingzoo.make("aec", id)
    for env in envs:
        env.reset(seed=3)
    for agent in envs[1].agent_iter():
        assert_same(*((env.agent_selection, env.rewards, env.last()) for env in envs))
        observation, _, over, *_ = ours.last()
        action = None if over else ours.action_space(agent).sample(observation["action_mask"])
        for env in envs:
            env.step(action)
    assert ours.agents == []
    with pytest.raises(NotImplementedError):
        ours.state()


def test_a_parallel_env_passes_pettingzoos_tests_and_plays_as_upstream(client):
    kwargs = {"N": 2, "max_cycles": 3, "continuous_actions": True}
    parallel_seed_test(lambda: client.make("parallel", SPREAD, **kwargs))
    with closing(client.make("parallel", SPREAD, **kwargs, render_mode="rgb_array")) as ours:
        envs = ours, pettingzoo.make("parallel", SPREAD, **kwargs, render_mode="rgb_array")
        parallel_api_test(ours, num_cycles=5)
        assert_same(*((env.metadata, env.reset(seed=3)) for env in envs))
        while ours.agents:
            actions = {agent: ours.action_space(agent).sample() for agent in ours.agents}
            assert_same(*((env.step(actions), env.agents, env.state()) for env in envs))
        assert_same(*(env.render() for env in envs))
        assert ours.state() in ours.state_space


def test_a_gymnasium_env_passes_check_env_and_plays_as_upstream(client, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")  # check_env also tries render_mode="human".
    ours, theirs = client.make("gymnasium", "CartPole-v1"), gymnasium.make("CartPole-v1")
    with pytest.raises(gymnasium.error.ResetNeeded):
        ours.step(0)
    check_env(ours)
    options = {"low": 0.1, "high": 0.2}
    assert_same(*((env.reset(seed=3, options=options), env.step(1)) for env in (ours, theirs)))
    with pytest.raises(AssertionError, match="raised in step") as caught:
        ours.step(7)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ArenaError)
    assert_same(ours.step(0), theirs.step(0))

    twin = copy.deepcopy(ours)
    with pytest.raises(OutOfOrderError, match="reset"):
        twin.step(0)
    ours.close()
    assert_same(twin.reset(seed=4), theirs.reset(seed=4))


@pytest.mark.parametrize(
    ("package", "id"), [("lbforaging", "Foraging-5x5-2p-1f-v3"), ("rware", "rware-tiny-2ag-v2")]
)
def test_a_tuple_env_plays_as_an_upstream_one_with_the_same_past(client, package, id):
    theirs = gymnasium.make(f"{package}:{id}", disable_env_checker=True)
    theirs.action_space.seed(0)
    with closing(client.make("gymnasium", id)) as ours:
        for seed in (0, 0, 1):
            assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
            for _ in range(20):
                action = theirs.action_space.sample()
                assert_same(ours.step(action), theirs.step(action))


def test_what_cannot_be_made_or_sent_is_refused(client):
    with pytest.raises(NotFoundError, match="Make it as 'aec'"):
        client.make("parallel", "classic/tictactoe-v3")
    with pytest.raises(InputError, match="Did you mean 'gymnasium'"):
        client.make("gymnasum", "CartPole-v1")
    with pytest.raises(InputError, match="names a path"):
        client.make("gymnasium", "mirror").reset(options={"map": "/maps/a"})


def test_large_values_travel_and_a_crash_ends_only_that_env(client):
    env, options = client.make("gymnasium", "mirror"), {7: np.arange(1 << 20)}
    assert_same(env.reset(options=options)[1]["options"], options)
    with pytest.raises(ArenaError, match="died"):
        env.step("crash")
    assert env.reset()[0] == 0


def test_the_worker_goes_when_its_client_is_killed(server, folder):
    script = f"""
import sys, marl_client
env = marl_client.connect({server.address!r}, token="t").make("gymnasium", "mirror")
print(env.reset()[1]["pid"], "pettingzoo" in sys.modules, "torch" in sys.modules, flush=True)
env.step("hang")
"""
    with Command("-c", script, program=sys.executable) as command:
        pid, *imported = command.stdout.readline().split()
        assert imported == ["False", "False"]
        wait_until((folder / "hangs").exists)
    wait_until(lambda: not psutil.pid_exists(int(pid)))


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="SuperSuit's tinyscaler has no wheel")
def test_supersuit_vectorises_them_in_forked_processes(server):
    script = f"""
import mpe2, numpy as np, pettingzoo, supersuit, marl_client

def play(env):
    vector = supersuit.pettingzoo_env_to_vec_env_v1(env)
    vector = supersuit.concat_vec_envs_v1(vector, 2, num_cpus=2)
    played = vector.reset(seed=1)[0], *vector.step(np.arange(4))[:2]
    vector.close()
    return played

env = marl_client.connect({server.address!r}, token="t").make("parallel", {SPREAD!r}, N=2)
np.testing.assert_equal(play(env), play(pettingzoo.make("parallel", {SPREAD!r}, N=2)))
env.reset()
"""
    result = run("-c", script, program=sys.executable)
    assert result.status == 0, result.err
