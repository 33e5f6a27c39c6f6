from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box

from marl.errors import InputError
from marl.v1 import match_pb2 as pb
from marl_arena import lineup, plans
from marl_server.envs.catalogue import describe
from marl_server.envs.copies import Recipe
from tests.e2e.commands import BOTS


@pytest.fixture(scope="module")
def unequal():
    return describe(Recipe("mpe/simple_speaker_listener-v4", {}))


def completed(env, agent, teams=()):
    plans.complete(settings := pb.MatchSettings(), env, lineup.named(env, {"*": agent}, {}), teams)
    return settings


@pytest.mark.parametrize("agent", ["maddpg", "remote", "cmd:true", f"{BOTS}:Tally"])
def test_unequal_seats_can_be_a_team_of_agents_that_may_want_a_joint_table(unequal, agent):
    (team,) = completed(unequal, agent, [["*"]]).teams
    assert team.names == ["speaker_0", "listener_0"]


@pytest.mark.parametrize("agent", ["dqn", "random", str(BOTS)])
def test_unequal_seats_cannot_be_a_team_of_any_others(unequal, agent):
    with pytest.raises(InputError, match="unequal spaces"):
        completed(unequal, agent, [["*"]])


def test_the_state_is_sent_only_if_a_critic_will_read_it(unequal):
    screen = replace(unequal, state_space=Box(0, 255, (560, 880, 3), np.uint8))
    assert completed(unequal, "mappo").grant_state
    assert not completed(unequal, "ppo").grant_state
    assert not completed(screen, "mappo").grant_state
