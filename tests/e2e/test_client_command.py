"""`python -m marl_client`. `test_installs.py` runs it where nothing else is installed."""

import json
import shlex
import signal
import sys
from pathlib import Path

import pytest

import marl_client
from marl_client.__main__ import main
from tests.e2e.commands import Command, Result, run

PYTHON = f"{shlex.quote(sys.executable)} -m marl_client"
DICE = """
import random
from pathlib import Path

import numpy as np
from helper import sides

def act(observation, mask):
    return (random.randrange(sides) + np.random.randint(int(Path("weights").read_text()))) % 3
"""


@pytest.fixture
def client(address, served, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with marl_client.connect(address) as client:
        client.create_match("counter", name="light", episodes=2)
        yield client
        client.delete_match("light")


@pytest.fixture
def command(monkeypatch, capsys):
    """The command in this process, which saves its start-up."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["marl_client", *arguments])
        return Result(main(), *capsys.readouterr())

    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run


def script(path, line):
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def test_it_keeps_every_rule_of_the_protocol(marl):
    result = marl("check", "--agent", f"cmd:{PYTHON} random")
    assert result.status == 0, result.out + result.err


def test_a_folder_plays_the_same_moves_as_under_the_marl_command(marl, served):
    (alice := Path("alice")).mkdir()
    for name, text in {"bot.py": DICE, "helper.py": "sides = 3", "weights": "3"}.items():
        (alice / name).write_text(text)
    script(Path("bob/run"), f"exec {PYTHON} ../alice")
    records = []
    for agent in ("alice", f"cmd:{PYTHON} alice", f"cmd:{PYTHON} bob"):
        flags = ("--episodes", 8, "--record", record := Path(f"{len(records)}.jsonl"))
        assert marl("eval", "counter", "--seat", f"*={agent}", *flags).status == 0
        records.append([json.loads(line)["actions"] for line in record.read_text().splitlines()])
    assert records[0] == records[1] == records[2]
    assert len(set(map(str, records[0]))) > 1


@pytest.mark.parametrize("agent", ["ppo", "runs/duo", "runs/duo@best", "remote", ""])
def test_a_learner_or_a_run_is_refused_with_what_to_install(client, command, agent):
    Path("runs/duo").mkdir(parents=True)
    status, _, err = command(agent, "--match", "light")
    assert (status, "needs the whole project: `pip install .`" in err) == (2, True)


def test_wrong_input_exits_with_2_and_names_the_cause(client, command):
    script(Path("bob/run"), "exit 3")
    for arguments, cause in [
        (("random",), "name a match, or give a ticket"),
        (("bot.py", "--match", "light"), "no file 'bot.py'"),
        (("random", "--match", "lite"), "no match 'lite'"),
        (("random", "--ticket", "f00d"), "nor a ticket"),
        (("random", "--match", "light", "--tls-ca", "none.pem"), "cannot read the certificate"),
        (("bob", "--match", "light"), "it needs a ticket"),
    ]:
        status, _, err = command(*arguments)
        assert (status, err.startswith("error: "), cause in err) == (2, True, True), err
    assert command("bob", "--ticket", "f00d") == (1, "", "error: bob exited with 3\n")


def test_a_bot_that_raises_exits_with_1_and_its_own_traceback(client):
    Path("bot.py").write_text("def act(observation, mask):\n    return 1 / 0\n")
    status, _, err = run("-m", "marl_client", "bot.py", "--match", "light", program=sys.executable)
    assert (status, "return 1 / 0" in err, "marl_client" in err) == (1, True, False), err


@pytest.mark.parametrize("by", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_exits_with_130(client, by):
    client.create_match("counter", name=f"bot-{by.name}")
    with Command(
        "-m", "marl_client", "random", "--match", f"bot-{by.name}", program=sys.executable
    ) as bot:
        assert bot.stderr.readline() == f"joined bot-{by.name} as agent_0\n"
        bot.send_signal(by)
        assert bot.result() == (130, "", "")
    client.delete_match(f"bot-{by.name}")
