"""Nobody is charged for the time in which the server, or the command, was stopped."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

import marl_client
from marl.agent import RandomAgent
from marl.errors import ArenaError
from marl.v1.tournament_pb2 import Entrant, TournamentSettings
from marl.wire.envs import encode_env
from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.process import AgentProcess
from marl_arena.launch.supervisor import Child, EntrantRestarts, Supervisor
from marl_client.services import MatchClient, TournamentClient
from tests.e2e import entrants
from tests.e2e.commands import COUNTER, Command, alive, listening, wait_until
from tests.e2e.test_tournaments import PATIENT, TICTACTOE, bots

pytestmark = pytest.mark.usefixtures("marl")
LONG = 1.2
"""A stall that is long for the servers and commands here."""
HASTY = """if True:
    from marl_server.sessions import timers
    timers.LONG_STALL_SECONDS = 1
    from marl_arena.cli import main
    main()
"""
GIVES_UP = """
import os
import time
from pathlib import Path
from marl.agent import RandomAgent

class GivesUp(RandomAgent):
    def act(self, rows):
        if not Path("playing").exists():
            Path("playing").touch()
            while not Path("silent").exists():
                time.sleep(0.02)
            os._exit(1)
        return super().act(rows)

    def remember(self, transitions):
        pass
"""


@pytest.fixture(autouse=True)
def _signs(monkeypatch, tmp_path):
    monkeypatch.setenv("SIGNS", str(tmp_path))


@pytest.fixture(scope="module")
def server():
    with listening(limits="silence_seconds=2") as server:
        yield server


@pytest.fixture
def client(server):
    with marl_client.connect(server.address) as client:
        yield client


@contextmanager
def stopped(process, seconds=LONG):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
        time.sleep(seconds)
    finally:
        process.send_signal(signal.SIGCONT)


def hasty(*arguments):
    return Command("-c", HASTY, *arguments, program=sys.executable)


def agents(command):
    family = psutil.Process(command.pid).children()
    return [child for child in family if "marl_arena.launch.agent_main" in child.cmdline()]


def forfeits(command):
    result = command.result().json()
    return result["games"], result["voided"], sum(s["forfeits"] for s in result["standings"])


@pytest.mark.parametrize("shared", [True, False])
def test_the_game_of_bots_that_gave_up_on_a_stopped_server_is_played_again(server, shared):
    where = ("--server", server.address) if shared else ()
    options = ("--blocks", 2, *PATIENT, "--replays", 0, "--json", *where)
    with hasty("tournament", TICTACTOE, *bots("sleeps", "lowest"), *options) as cup:
        wait_until(Path("sleeps").exists)
        with stopped(server if shared else cup):
            first, second = agents(cup)
            first.kill()  # As they end by themselves, after a minute without an answer.
            second.kill()
        assert forfeits(cup) == (4, 0, 0)


def test_a_learner_that_gave_up_on_its_stopped_command_is_restarted():
    Path("learner.py").write_text(GIVES_UP)
    with hasty(
        "train", COUNTER, "--seat", "*=learner.py:GivesUp", "--steps", 40, "--json"
    ) as train:
        wait_until(Path("playing").exists)
        (learner,) = agents(train)
        with stopped(train):
            Path("silent").touch()
            wait_until(lambda: not alive(learner))
        result = train.result()
    assert result.json()["steps"] >= 40
    assert "gave up on the silent server" in result.err


def create(client, name, *entrants, **settings):
    hosted = TournamentClient(client._connection, name)
    settings = TournamentSettings(env=encode_env(TICTACTOE, {}), blocks=1, **settings)
    return hosted, [presence.ticket for presence in hosted.create(settings, entrants).entrants]


def test_a_stall_is_not_counted_in_the_wait_for_an_absent_entrant(server, client):
    hosted, tickets = create(client, "wait", Entrant(name="a"), Entrant(name="b"), wait_seconds=2)
    with stopped(server, 2):
        pass
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda ticket: client.play(entrants.lowest, ticket=ticket), tickets))
    assert [len(game.forfeits) for game in hosted.games()] == [0, 0]


def test_a_stall_is_not_counted_in_a_players_grace(server, client):
    client.create_match(TICTACTOE, name="grace", grace=2)
    status = partial(MatchClient(client._connection).get, "grace")
    joining = ("--match", "grace", "--seat", "player_2", "--server", server.address)
    with ThreadPoolExecutor() as threads:
        with Command("agent", "random", *joining):
            stayer = threads.submit(client.play, RandomAgent, "grace", "player_1")
            wait_until(lambda: status().steps)
        wait_until(lambda: not all(player.connected for player in status().players))
        with stopped(server, 2):
            pass
        assert not status().HasField("end")
        with pytest.raises(ArenaError, match="player_2 lost its connection"):
            stayer.result()


def test_time_in_which_the_supervisor_had_no_answer_is_not_start_up_time(client):
    entered = [Entrant(name=name, supervised=True) for name in "ab"]
    hosted, _ = create(client, "start", *entered, startup_seconds=1)
    spec = AgentSpec(("player_1",), names.parse("cmd:sleep 600"))
    child = Child("a", partial(AgentProcess, spec, "", logs=Path("logs"), threads=1))
    supervisor = Supervisor(EntrantRestarts(hosted))
    supervisor.children.append(child)
    try:
        supervisor.poll()
        first = child.process
        time.sleep(LONG)
        supervisor.poll()
        assert (child.process, child.failures) == (first, 0)
        wait_until(lambda: supervisor.poll() or child.failures)
    finally:
        supervisor.kill()
