"""A tournament command that is refused changes nothing, on a private server or a shared one."""

import shutil
from pathlib import Path

import pytest

import marl_arena
import marl_server
from marl.agent import RandomAgent
from marl.errors import ArenaError, InputError
from marl.system.files import locked
from marl_arena.tournaments.folder import TournamentFile
from marl_client.client import open_connection
from marl_client.services import TournamentClient
from tests.compatibility.storing import STORED
from tests.e2e.disks import small_disk
from tests.e2e.test_tournaments import FUNCTIONS, TICTACTOE

pytestmark = pytest.mark.usefixtures("marl", "forked")


@pytest.fixture
def shared():
    with marl_server.serve(data="data") as server:
        yield server.address


@pytest.fixture(params=["private", "shared"])
def server(request):
    return request.getfixturevalue("shared") if request.param == "shared" else None


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(words, *arguments, **keywords):
    before = everything()
    with pytest.raises(InputError, match=words):
        marl_arena.tournament(*arguments, **keywords)
    assert everything() == before


def test_a_refused_resume_leaves_every_file_as_it_was(server):
    Path("c.py").write_text("def act(observation, mask):\n    return mask.argmax()\n")
    marl_arena.tournament(TICTACTOE, {**FUNCTIONS, "c": "c.py"}, blocks=1, out="cup", server=server)
    Path("c.py").unlink()
    resume = {"resume": "cup", "server": server}
    assert_refused("entrant 'c'", entrants={**FUNCTIONS, "high": "random"}, **resume)
    assert_refused("give it again", entrants={"c": RandomAgent, "low": "random"}, **resume)
    assert_refused("at most 2,000,000 games", entrants=FUNCTIONS, blocks=10**9, **resume)
    Path("cup/tickets.csv").mkdir()
    assert_refused("tickets.csv", entrants={**FUNCTIONS, "c": "remote"}, **resume)


def test_a_refused_resume_does_not_migrate_a_store():
    shutil.copytree(STORED / "0.1/cup", "cup")
    assert_refused("at most 2,000,000 games", resume="cup", entrants=FUNCTIONS, blocks=10**9)


def test_a_refused_resume_leaves_a_shared_tournament_running(shared):
    marl_arena.tournament(TICTACTOE, FUNCTIONS, blocks=1, out="cup", server=shared)
    connection = open_connection(shared, None)
    with connection.channel:
        hosted = TournamentClient(connection, TournamentFile.read(Path("cup")).name)
        running = hosted.resume([], blocks=2)
        assert_refused("give it again", resume="cup", server=shared)
        assert_refused("at most", resume="cup", entrants=FUNCTIONS, blocks=10**9, server=shared)
        assert hosted.status() == running


def test_a_refused_new_tournament_leaves_no_file_or_folder(server):
    assert_refused("no entrant 'c'", TICTACTOE, FUNCTIONS, gauntlet="c", server=server)
    Path("file").touch()
    assert_refused("cannot write file/cup", TICTACTOE, FUNCTIONS, out="file/cup", server=server)
    Path("busy").mkdir()
    with locked(Path("busy")):
        assert_refused("another command", TICTACTOE, FUNCTIONS, out="busy", server=server)


def test_a_tournament_that_a_full_disk_refuses_leaves_no_store(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        disk.fill()
        serve = disk.command("serve", "--listen", "127.0.0.1:0", "--data", disk.path)
        with serve, pytest.raises(ArenaError, match="the disk is full"):
            address = serve.stdout.readline().split()[-1]
            marl_arena.tournament(TICTACTOE, FUNCTIONS, out="cup", server=address)
        assert [path.name for path in disk.outside.iterdir()] == ["filler"]
        assert not Path("cup").exists()


def test_a_released_tournament_is_watched_in_a_read_only_folder_and_not_resumed(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        shutil.copytree(STORED / "0.1/cup", disk.outside / "cup")
        disk.make_read_only()
        cup = disk.path / "cup"
        with disk.command("watch", cup, "--game", 1, "--out", tmp_path / "game.gif") as watch:
            assert watch.result().status == 0
        with disk.command("tournament", "--resume", cup, "--blocks", 3) as resume:
            result = resume.result()
    assert (result.status, "Read-only file system" in result.err) == (2, True)
