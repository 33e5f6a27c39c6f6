"""Envs from other packages: those with Tuple spaces, and Atari."""

import gymnasium
import numpy as np
import pytest

from marl.errors import InputError
from marl_server.envs import facts
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig
from tests.server.envs.playing import hosted, schedule


class Pair(gymnasium.Env):
    """Its parts end after one step and after two, or it is one agent with two hands."""

    observation_space = action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(3)] * 2)

    def __init__(self, alone):
        self.alone = alone

    def reset(self, seed=None, options=None):
        self.steps = 0
        return (0, 0), {}

    def step(self, action):
        self.steps += 1
        if self.alone:
            return action, 1.0, True, False, {}
        return action, np.array([1, 10]), [True, self.steps == 2], False, {}


@pytest.mark.parametrize(
    ("alone", "returns"), [(True, {"agent_0": 1}), (False, {"agent_0": 2, "agent_1": 20})]
)
def test_only_a_list_of_rewards_makes_a_tuple_several_seats(alone, returns):
    config = EnvConfig("pair", {"alone": alone}, {"pair": f"{__file__}:Pair"})
    assert hosted(config, schedule())[0].returns == returns


@pytest.mark.parametrize(
    ("id", "kwargs", "sides"),
    [("Foraging-5x5-2p-1f-v3", {}, 2), ("rware-tiny-2ag-v2", {"max_steps": 10}, 1)],
)
def test_each_seat_gets_its_entry_of_what_a_new_upstream_env_gives(id, kwargs, sides):
    assert len(describe(EnvConfig(id, kwargs)).sides) == sides
    plan = schedule(episodes=12)
    for episode, history in hosted(EnvConfig(id, kwargs), plan).items():
        env = gymnasium.make(id, disable_env_checker=True, **kwargs)
        observations, _ = env.reset(seed=plan.seeds(np.array([episode])).item())
        steps = [env.step((step["agent_0"], step["agent_1"])) for step in history.actions]
        for index, rows in enumerate(history.rows.values()):
            expected = [(observations[index], 0, False)]
            expected += [(seen[index], paid[index], done) for seen, paid, done, *_ in steps]
            np.testing.assert_equal(
                [(r.observation, r.reward, r.terminated) for r in rows], expected
            )


@pytest.mark.parametrize(
    ("id", "seats"), [("atari/boxing-v2", ["first_0", "second_0"]), ("ALE/Pong-v5", ["agent_0"])]
)
def test_atari_finds_its_roms_and_tells_nobody_where(id, seats):
    env = describe(EnvConfig(id))
    assert (list(env.seats), env.kwargs) == (seats, {})


def test_an_id_of_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setattr(facts, "find_spec", lambda module: None)
    with pytest.raises(InputError, match="needs the atari extra"):
        describe(EnvConfig("ALE/Missing-v5"))
