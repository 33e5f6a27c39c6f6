"""The C++ client's programs, against real servers. `ctest` has its other tests."""

import pytest

import marl_arena
from tests.e2e.any_client import AnyClient
from tests.e2e.any_simulator import AnySimulator
from tests.e2e.commands import ROOT, built, run

pytestmark = pytest.mark.usefixtures("forked")

BUILD = ROOT / "clients/cpp/build"
NODE_AGENT = ROOT / "clients/node/dist/examples/random-agent.js"


def test_the_random_agent_keeps_every_rule():
    result = run("check", "--agent", f"cmd:{built(BUILD / 'random_agent')}")
    assert result.status == 0, result.out + result.err


def test_three_languages_meet_in_a_tournament_and_the_search_wins(tmp_path):
    entrants = (
        "python=random",
        f"node=cmd:node {built(NODE_AGENT)}",
        f"search=cmd:{built(BUILD / 'connect_four')}",
    )
    flags = ("--blocks", 3, "--seed", 0, "--move-time", 60, "--out", tmp_path / "cup", "--json")
    result = run("tournament", "classic/connect_four-v3", *entrants, *flags, "--replays", 0)
    standings = result.json()["standings"]
    assert [(row["games"], row["forfeits"]) for row in standings] == [(12, 0)] * 3
    assert (standings[0]["name"], standings[0]["wins"]) == ("search", 12)


class TestTheClient(AnyClient):
    @pytest.fixture
    def command(self):
        return built(BUILD / "random_agent")


class TestTheSimulator(AnySimulator):
    @pytest.fixture
    def command(self):
        return built(BUILD / "simulator")

    def test_ppo_learns_it(self, command, tmp_path):
        """An episode costs each agent its length, which is at most 21."""
        env = f"cmd:{command}"
        chance = marl_arena.evaluate(env, group={"*": "random"})
        trained = marl_arena.train(env, group={"*": "ppo"}, steps=8000, seed=0, out=tmp_path / "r")
        assert chance.returns["red"].high < -12
        assert trained.evaluation.returns["red"].low > -5
