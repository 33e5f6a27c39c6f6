import os
import signal
import subprocess
import sys
import tempfile

import pytest

from marl_arena.cli import main
from tests.e2e.commands import ROOT, Result


@pytest.fixture(scope="session", autouse=True)
def _no_server_of_the_developers():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MARL_SERVER", "MARL_TOKEN", "MARL_TICKET"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_replays_unless_asked():
    """They would add seconds to every tournament in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("marl_arena.tournaments.game_list.REPLAYS_EACH", 0)
        yield


@pytest.fixture(scope="session")
def forks():
    """The socket of `docs/forks.py`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-u", "-m", "tests.docs.forks", address := f"{folder}/forks"]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, env=variables, process_group=0, **pipes) as server:
            assert server.stdout.readline() == b"ready\n"
            yield address


@pytest.fixture
def forked(forks, monkeypatch):
    """This process's agents and workers are forks, which start sooner than new interpreters.

    It is for tests that are not about how a process starts or dies.
    """
    from tests.docs.forks import fork_agents_and_workers

    fork_agents_and_workers(forks, monkeypatch.setattr)


@pytest.fixture
def marl(monkeypatch, capsys, tmp_path):
    """The `marl` command in an empty folder, but in this process, which saves its start-up."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["marl", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
