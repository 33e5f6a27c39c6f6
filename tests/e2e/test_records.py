"""What is played through the server is what upstream's envs play."""

import json
import pickle
from contextlib import closing

import gymnasium
import mpe2  # noqa: F401  (registers its envs)
import numpy as np
import pettingzoo
import pytest

import marl_arena
from marl import spaces
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig
from tests.e2e.commands import BOTS
from tests.server.envs.playing import skip_if_no_wheel, upstream

pytestmark = pytest.mark.usefixtures("forked")

FAMILIES = ("classic/", "butterfly/", "sisl/", "mpe/")
ENVS = sorted(id for id in pettingzoo.aec_registry if id.startswith(FAMILIES))
SMALLER = {"classic/go-v6": {"board_size": 5}, "butterfly/pistonball-v6": {"n_pistons": 4}}


def record(env, agent, folder, address, **options):
    kw = SMALLER.get(env, {}) | ({"max_cycles": 5} if env in pettingzoo.parallel_registry else {})
    path = folder / "record.jsonl"
    result = marl_arena.evaluate(
        env, group={"*": agent}, kw=kw, episodes=3, copies=2, record=path, server=address, **options
    )
    return result, [json.loads(line) for line in path.read_text().splitlines()]


def replay(line):
    """Each seat's return in the upstream env. This uses nothing of ours."""

    def action(agent, step):
        space = env.action_space(agent)
        boxed = isinstance(space, gymnasium.spaces.Box)
        return np.array(step[agent], space.dtype) if boxed else step[agent]

    with closing(pettingzoo.make(line["api"], line["env"], **line["kwargs"])) as env:
        env.reset(seed=line["seed"])
        returns = dict.fromkeys(env.possible_agents, 0.0)
        for step in line["actions"]:
            if line["api"] == "parallel":
                rewards = env.step({agent: action(agent, step) for agent in step})[1]
            else:
                env.step(action(env.agent_selection, step))
                rewards = env.rewards
            for agent, reward in rewards.items():
                returns[agent] += float(reward)
        assert all(env.terminations[agent] or env.truncations[agent] for agent in env.agents)
    return returns


def test_every_family_is_installed():
    assert {id.partition("/")[0] + "/" for id in ENVS} == set(FAMILIES)


@pytest.mark.parametrize("env", ENVS)
def test_a_record_gives_the_same_returns_in_the_upstream_env(env, address, tmp_path):
    skip_if_no_wheel(env)
    result, lines = record(env, "random", tmp_path, address)
    assert [line["episode"] for line in lines] == [0, 1, 2]
    assert result.steps == sum(len(line["actions"]) for line in lines)
    for line in lines:
        assert replay(line) == line["returns"]
    for seat, estimate in result.returns.items():
        assert estimate.mean == pytest.approx(np.mean([line["returns"][seat] for line in lines]))


@pytest.mark.parametrize(
    "env",
    [
        "butterfly/cooperative_pong-v6",
        "classic/hanabi-v5",
        "classic/leduc_holdem-v4",
        "mpe/simple_speaker_listener-v4",
        "sisl/pursuit-v6",
        "Taxi-v4",
    ],
)
def test_a_player_is_given_upstreams_observations_and_masks_row_by_row(env, address, tmp_path):
    diary = tmp_path / "diary"
    _, lines = record(env, f"{BOTS}:Diarist", tmp_path, address, set={"file": str(diary)})
    description = describe(EnvConfig(env, lines[0]["kwargs"]))
    given = {}
    with diary.open("rb") as file:
        while file.peek(1):
            rows = pickle.load(file)
            seen = spaces.unstack(description.seats[rows.seat].observation_space, rows.observation)
            for i, observation in enumerate(seen):
                mask = None if rows.mask is None else rows.mask[i]
                given[rows.episode[i], rows.seat, rows.move[i]] = observation, mask, rows.reward[i]
    expected = {
        (line["episode"], seat, move): row[:3]
        for line in lines
        for seat, rows in upstream(description, line["seed"], line["actions"]).rows.items()
        for move, row in enumerate(rows[:-1])
    }
    assert expected
    np.testing.assert_equal(given, expected)


def test_a_record_has_every_episode_however_small_the_servers_results(marl, monkeypatch, tmp_path):
    monkeypatch.delenv("MARL_SERVER", raising=False)
    monkeypatch.setenv("MARL_LIMITS", "results_bytes=20000")
    flags = ("--seat", "*=random", "--episodes", 2_000, "--copies", 100, "--record", "all.jsonl")
    assert marl("eval", "classic/tictactoe-v3", *flags, "--json").json()["episodes"] == 2_000
    lines = (tmp_path / "all.jsonl").read_text().splitlines()
    assert [json.loads(line)["episode"] for line in lines] == list(range(2_000))
