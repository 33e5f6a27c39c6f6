from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from gymnasium.spaces import Box

from marl.errors import InputError
from marl.learners.settings.off_policy import MADDPGSettings
from marl.v1 import match_pb2 as pb
from marl_arena.agents import lineup
from marl_arena.training import plan
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig
from tests.e2e.commands import BOTS


@pytest.fixture(scope="module")
def unequal():
    return describe(EnvConfig("mpe/simple_speaker_listener-v4", {}))


def completed(env, agent, teams=()):
    lineup.prepare(specs := lineup.from_flags(env, {"*": agent}, {}), env.seats, {}, trust=False)
    plan.complete(settings := pb.MatchSettings(), env, specs, teams)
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


def test_the_state_cannot_be_granted_by_an_env_that_has_none(unequal):
    with pytest.raises(InputError, match="--grant-state needs an env with a global state"):
        plan.complete(
            pb.MatchSettings(grant_state=True), replace(unequal, state_space=None), [], []
        )


def test_planning_validates_each_learners_settings_once(unequal, monkeypatch):
    monkeypatch.setattr(MADDPGSettings, "parse", parse := Mock(wraps=MADDPGSettings.parse))
    specs = lineup.from_flags(unequal, {"*": "maddpg"}, {})
    lineup.resolve(unequal, specs, {"lr": 0.5}, "cpu", trust=False)
    plan.complete(pb.MatchSettings(), unequal, specs, [])
    assert [spec.settings["lr"] for spec in specs] == [0.5, 0.5]
    assert parse.call_count == 2


def test_each_sides_qmix_has_a_joint_table_of_its_own_with_the_state():
    tag = describe(EnvConfig("mpe/simple_tag-v4", {}))
    settings = completed(tag, "qmix")
    assert (*(tuple(team.names) for team in settings.teams), settings.grant_state) == (
        *tag.sides,
        True,
    )


@pytest.mark.parametrize("agent", ["qmix", "vdn"])
def test_value_decomposition_is_refused_where_seats_take_turns(agent):
    with pytest.raises(InputError, match=r"tictactoe-v3 take turns\. Use ppo"):
        completed(describe(EnvConfig("classic/tictactoe-v3", {})), agent)
