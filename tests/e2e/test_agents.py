"""Every way of naming an agent. In `counter`, an episode's return is three times the action."""

import csv
import shlex
import sys
import tempfile

import pytest

import marl_server
from marl_server.sessions.sockets import LocalSockets
from tests.e2e.commands import BOTS, COUNTER, MARL, Command, run, wait_until


@pytest.fixture(autouse=True)
def _logs_stay_with_the_test(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def alice(tmp_path):
    """A folder whose bot needs a module and a file that lie beside it."""
    (folder := tmp_path / "alice").mkdir()
    (folder / "action.txt").write_text("2")
    (folder / "helper.py").write_text("ACTION = int(open('action.txt').read())")
    (folder / "bot.py").write_text("import helper\ndef act(o, mask): return helper.ACTION")


def score(marl, agent, *flags):
    result = marl("eval", "counter", "--seat", f"*={agent}", "--episodes", 2, "--json", *flags)
    return result.json()["total"]["mean"]


@pytest.mark.parametrize("agent", ["alice", "alice/bot.py"])
def test_a_bot_runs_in_its_own_folder(marl, served, alice, agent):
    assert score(marl, agent) == 6


def test_a_class_in_a_module_is_given_its_settings(marl, served):
    assert score(marl, "tests.e2e.bots:Constant", "--set", "action=2") == 6


def test_a_folders_program_runs_there(marl, served, alice, tmp_path):
    (tmp_path / "alice/bot.py").rename(tmp_path / "alice/main.py")
    (tmp_path / "alice/run").write_text(f"#!/bin/sh\nexec {shlex.quote(str(MARL))} agent main.py")
    (tmp_path / "alice/run").chmod(0o755)
    assert score(marl, "alice/") == 6


def test_a_run_starts_its_program_again_only_if_trusted(marl, served, alice):
    program = "cmd:" + shlex.join([str(MARL), "agent", "alice"])
    marl("train", "counter", "--seat", f"*={program}", "--steps", 9, "--out", "r", "--json").json()
    assert "--trust" in marl("eval", "r").err
    assert marl("eval", "r", "--trust", "--json").json()["total"]["mean"] == 6


def test_a_remote_seat_is_played_by_the_line_in_tickets_csv(marl, tmp_path):
    tickets = tmp_path / "run/tickets.csv"
    with Command(
        "train", COUNTER, "--seat", "*=remote", "--steps", 48, "--out", "run", "--json"
    ) as training:
        wait_until(tickets.exists)
        assert tickets.stat().st_mode & 0o777 == 0o600
        (invitation,) = csv.DictReader(tickets.read_text().splitlines())
        _, *arguments = shlex.split(invitation["command"].replace("AGENT", "random"))
        assert run(*arguments).status == 0
        assert training.result().json()["steps"] == 48


def test_the_token_reaches_no_agent(marl, monkeypatch, tmp_path):
    monkeypatch.setenv("MARL_TOKEN", "the-operators-own")
    (tmp_path / "bot.py").write_text(
        "import os, sys\n"
        "assert 'the-operators-own' not in str([os.environ, sys.orig_argv])\n"
        "def act(observation, mask): return 1"
    )
    with marl_server.serve(envs={"counter": COUNTER}, token="the-operators-own") as server:
        assert score(marl, "bot.py", "--server", server.address) == 3


def test_a_bot_that_raises_shows_its_own_traceback_and_none_of_ours(marl, served):
    result = marl("eval", "counter", "--seat", f"*={BOTS}:raises")
    assert result.status == 1
    assert 'return {}["the missing key"]' in result.err
    assert result.err.count('File "') == 1


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (f"{BOTS}:crashes", f"after 3 restarts, {BOTS}:crashes in agent_0 died (Killed)"),
        ("cmd:" + shlex.join([sys.executable, "-c", "exit('no ' + 'luck')"]), "no luck"),
    ],
    ids=["while playing", "before joining"],
)
def test_an_agent_that_dies_fails_the_command_and_frees_the_folder(marl, served, agent, message):
    result = marl("train", "counter", "--seat", f"*={agent}", "--out", "run")
    assert result.status == 1
    assert message in result.err
    assert "is not a run" in marl("eval", "run").err


@pytest.mark.parametrize(
    "command",
    [
        ("eval", "classic/tictactoe-v3", "--seat", "*=random", "--episodes", 1),
        ("tournament", "classic/tictactoe-v3", "a=random", "b=random", "--blocks", 1),
    ],
    ids=lambda command: command[0],
)
def test_a_private_servers_own_agents_play_through_its_sockets(marl, monkeypatch, command):
    claim, claimed = LocalSockets.claim, []
    monkeypatch.setattr(LocalSockets, "claim", lambda *both: claimed.append(both) or claim(*both))
    assert marl(*command).status == 0
    assert len(claimed) == 2
