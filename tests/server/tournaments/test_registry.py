"""What the server holds of a tournament, and for how long."""

import asyncio
import gc
import shutil
import sqlite3
import weakref
from contextlib import closing

import psutil
import pytest

from marl.errors import ArenaError, InputError, NotFoundError
from marl.v1.tournament_pb2 import Entrant
from tests.server.in_process import InProcessServer
from tests.server.tournaments.field import TICTACTOE, Bot, Field
from tests.server.tournaments.test_schedule import two


@pytest.fixture(scope="module")
def forgetful():
    with closing(InProcessServer(abandoned_seconds=0.1)) as stage:
        yield stage


def wait_until_reclaimed(field):
    async def reclaimed():
        while list(field.tournaments):
            await asyncio.sleep(0.01)

    field.stage.wait(reclaimed())


def test_a_tournament_that_has_ended_keeps_no_file_open(field, tmp_path):
    def open_files():
        return [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]

    tournament = field.create(TICTACTOE, bots := two())
    assert len(open_files()) == 3
    field.finish(tournament, bots)
    assert len(tournament.store.records([1, 2], 1 << 20)) == 2
    assert not open_files()


def test_a_reclaimed_tournament_is_freed_and_can_be_read_and_resumed(forgetful, tmp_path):
    with closing(Field(forgetful, tmp_path)) as field:
        played = field.play(TICTACTOE, two())
        games, ticket, played = played.games, played.entrants["a"].ticket, weakref.ref(played)
        wait_until_reclaimed(field)
        gc.collect()
        assert (played(), field.tournaments.holder(ticket)) == (None, None)
        assert forgetful.wait(field.tournaments.get("t")).games == games
        wait_until_reclaimed(field)
        resumed = field.resume({}, blocks=3)
        assert field.tournaments.holder(ticket) is resumed.entrants["a"]
        assert len(field.finish(resumed, two()).games) == 6


def test_without_a_folder_one_that_has_ended_goes_and_one_that_was_resumed_stays(forgetful):
    with closing(Field(forgetful)) as field:
        field.play(TICTACTOE, two())
        resumed = field.resume({"c": Bot()})
        forgetful.wait(asyncio.sleep(0.3))
        assert list(field.tournaments) == [resumed]
        field.finish(resumed, {**two(), "c": Bot()})
        wait_until_reclaimed(field)
        with pytest.raises(NotFoundError, match="no tournament 't'"):
            field.resume({})


def test_a_ticket_opens_the_tournament_under_way_and_not_an_ended_copy(field, tmp_path):
    field.play(TICTACTOE, two())
    shutil.copy(tmp_path / "t.sqlite", tmp_path / "copy.sqlite")
    entrant = field.resume({}, blocks=3).entrants["a"]
    assert field.stage.wait(field.tournaments.get("copy")).settings.name == "copy"
    assert field.tournaments.holder(entrant.ticket) is entrant


def test_a_preview_says_who_would_play_and_changes_nothing(field, tmp_path):
    played = field.play(TICTACTOE, {**two(), "c": Bot()}, gauntlet="a")
    before = played.status(), (tmp_path / "t.sqlite").read_bytes()
    plan = field.stage.wait(field.tournaments.preview("t", [Entrant(name="b")], 0))
    assert plan.scheduler.entrants() == {"a", "b"}
    assert (played.status(), (tmp_path / "t.sqlite").read_bytes()) == before


def test_a_resume_that_cannot_be_stored_leaves_the_tournament_running(field, tmp_path):
    tournament = field.create(TICTACTOE, bots := two())
    tournament.store._database._writer.execute("PRAGMA query_only = 1")
    with pytest.raises(ArenaError, match=r"cannot use .*t\.sqlite"):
        field.resume({"c": Bot()})
    assert len(field.finish(tournament, bots).games) == 4


def test_a_file_that_was_damaged_since_its_tournament_ended_is_not_resumed(field, tmp_path):
    field.play(TICTACTOE, two())
    with closing(sqlite3.connect(tmp_path / "t.sqlite")) as store, store:
        store.execute("DELETE FROM games WHERE id = 2")
    with pytest.raises(InputError, match="is damaged: its table games has 3 rows"):
        field.resume({}, blocks=3)
