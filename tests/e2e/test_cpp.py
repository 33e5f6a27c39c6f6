"""The C++ client's programs, against real servers. `ctest` has its other tests."""

import pytest

from tests.e2e.any_client import AnyClient
from tests.e2e.commands import ROOT, built, run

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
    standings = run("tournament", "classic/connect_four-v3", *entrants, *flags).json()["standings"]
    assert [(row["games"], row["forfeits"]) for row in standings] == [(12, 0)] * 3
    assert (standings[0]["name"], standings[0]["wins"]) == ("search", 12)


class TestTheClient(AnyClient):
    @pytest.fixture
    def command(self):
        return built(BUILD / "random_agent")
