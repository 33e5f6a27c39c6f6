"""macOS and Windows, as far as Linux can stand in: `systems/` takes away the calls that they lack.

The client on Windows is in `test_installs.py`.
"""

import os
import resource
import signal
import sys

import psutil
import pytest

import marl_client
import marl_server
from marl.errors import InputError, LimitError
from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.process import AgentProcess
from tests.e2e.commands import COUNTER, QUICK, ROOT, SPREAD, listening, run, wait_until

HOARDER = """
import time

def make():
    make.hoard = [b"x" * (1 << 20) for _ in range(600)]
    time.sleep(60)
"""


@pytest.fixture
def macos(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests/e2e/systems/macos", prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def test_on_macos_a_team_trains_and_a_tournament_is_played(macos):
    flags = ("--algo", "ddpg", *QUICK, "--steps", 320, "--no-fast", "--json")
    trained = run("train", *SPREAD, *flags).json()
    assert [learner["updates"] > 0 for learner in trained["learners"]] == [True, True]
    played = run("tournament", COUNTER, "a=random", "b=random", "--blocks", 1, "--json").json()
    assert played["games"] == 2


def test_on_macos_a_worker_still_keeps_to_its_memory(macos, tmp_path):
    (tmp_path / "hoarder.py").write_text(HOARDER)
    with (
        listening("--env", "hoarder=hoarder.py:make", limits="worker_bytes=400MB") as server,
        marl_client.connect(server.address) as client,
    ):
        with pytest.raises(LimitError, match="over the limit worker_bytes"):
            client.create_match("hoarder", name="m")
        with client.make("gymnasium", "counter") as env:
            assert env.reset(seed=1)[0] == [0]


def test_a_suspended_agent_is_noticed_without_waitid(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "waitid", raising=False)
    before = set(psutil.Process().children())
    spec = AgentSpec(("seat",), names.parse("cmd:sleep 600"))
    agent = AgentProcess(spec, "127.0.0.1:1", "ticket", tmp_path, threads=1)
    try:
        (child,) = (p for p in set(psutil.Process().children()) - before if p.name() == "sleep")
        assert agent.state() == (None, False, None)
        child.suspend()
        wait_until(lambda: agent.state().stopped)
        child.resume()
        wait_until(lambda: not agent.state().stopped)
    finally:
        agent.kill()
    assert agent.state() == (-signal.SIGKILL, False, None)


def test_a_server_is_not_held_to_the_256_files_of_macos():
    _, ceiling = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, ceiling))
    try:
        with marl_server.serve():
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_on_windows_a_server_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(InputError, match="a server needs Linux or macOS; on Windows, use WSL"):
        marl_server.serve()


def test_on_windows_marl_agent_joins_a_server(address, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests/e2e/systems/windows", prepend=os.pathsep)
    with marl_client.connect(address) as client:
        client.create_match("counter", name="windows", episodes=2)
        played = run("agent", "random", "--match", "windows", "--server", address, "--json")
        assert played.json()["steps"] > 0
        client.delete_match("windows")
