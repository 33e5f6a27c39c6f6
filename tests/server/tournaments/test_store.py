"""The store notices damage, and is changed only by a write."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from marl.errors import InputError
from marl.ratings.games import Forfeit, Game
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl_server.tournaments.database import Database, StoreError
from marl_server.tournaments.store import TournamentStore
from tests.compatibility.storing import STORED

FIRST_FORMAT = STORED / "0.1/cup/tournament.sqlite"


def game(*names, **changes):
    seats, returns = dict(zip("xy", names, strict=True)), {"x": 0.1, "y": -1.0}
    usual = {"id": 0, "block": 0, "block_size": 2, "forfeits": {}, "digest": "123"}
    return Game(pairing=names, seats=seats, returns=returns, **usual | changes)


def fill(store):
    """With a value in every column, and a replaced game."""
    settings, tickets = pb.TournamentSettings(name="t", seed=7), {n: n * 8 for n in "abc"}
    store.enter(settings, [pb.Entrant(name=name) for name in "abc"], tickets)
    late = game("a", "b", block=1, forfeits={"x": Forfeit("late", "slow")})
    store.add(
        [(game("a", "b", rounding=1e-7), '{"seed": 1}'), (game("a", "c"), "{}"), (late, None)]
    )
    store.add_voids(("a", "b"), [0, 1], "it broke")
    store.enter(settings, [pb.Entrant(name="c", agent="new")], tickets)
    store.end(End(reason=End.REASON_FINISHED, detail="over"))


@pytest.fixture
def path(tmp_path):
    with closing(TournamentStore(tmp_path / "t.sqlite")) as store:
        fill(store)
    return store.path


def everything(path):
    contents = (store := TournamentStore(path)).load()
    records = store.records([game.id for game in contents.games], 1 << 20)
    return contents, list(contents.entrants), records


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def files(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_what_is_stored_comes_back(path):
    contents, names, records = everything(path)
    assert [(game.id, game.rounding) for game in contents.games] == [(1, 1e-7), (3, 0)]
    assert contents.games[0] == replace(game("a", "b", rounding=1e-7), id=1)
    assert (names, contents.entrants["c"].agent, records) == ([*"abc"], "new", ['{"seed": 1}', ""])
    assert (contents.voided, contents.void_reason, contents.ending.detail) == (
        2,
        "it broke",
        "over",
    )
    found = [TournamentStore(path).find_record(id) for id in (2, 3, 4)]
    assert found == ["{}", "", None]


def test_a_changed_byte_is_named_or_alters_nothing_that_is_read(path):
    whole, data, noticed = everything(path), path.read_bytes(), 0
    # Most of the file is zeros that are not in use, so those are only sampled.
    places = [at for at in range(len(data)) if at % 64 == 0 or any(data[max(0, at - 2) : at + 3])]
    with path.open("r+b", buffering=0) as file:
        for at in places:
            file.seek(at)
            file.write(bytes([data[at] ^ 1 << at % 8]))
            try:
                assert everything(path) == whole, at
            except InputError as error:
                assert str(path) in str(error)
                noticed += 1
            file.seek(at)
            file.write(data[at : at + 1])
    assert noticed > len(places) / 2


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("DELETE FROM games WHERE id = 3", "games has 2 rows, and should have 3"),
        ("DELETE FROM voids", "voids has 0 rows"),
        ("DELETE FROM entrants WHERE name = 'c'", "entrants has 2 rows"),
        ("DELETE FROM settings", "settings has 0 rows"),
        ("DELETE FROM checksums WHERE name = 'games'", "checksum of its table games is missing"),
        ("UPDATE games SET replaced = 0", "row 2 of its table games"),
        ("UPDATE settings SET ending = NULL", "row 1 of its table settings"),
        ("UPDATE entrants SET rowid = 9 WHERE name = 'a'", "row 9 of its table entrants"),
        ("DROP TABLE voids", "schema"),
        ("PRAGMA user_version = 1", "has checksums"),
    ],
)
def test_an_edit_is_named(path, script, words):
    execute(path, script)
    with pytest.raises(InputError, match=f"t.sqlite is damaged: .*{words}"):
        TournamentStore(path).load()


def test_damage_after_loading_is_noticed_by_a_read_and_not_hidden_by_a_write(path):
    (store := TournamentStore(path)).load()
    execute(path, "UPDATE games SET record = '{}' WHERE id = 1")
    with pytest.raises(InputError, match="row 1 of its table games"):
        store.records([1], 100)
    with pytest.raises(InputError, match="row 1 of its table games"):
        store.enter(pb.TournamentSettings(), [pb.Entrant(name="a")], {"a": "a"})


def test_reading_changes_no_file_even_after_a_kill(tmp_path):
    (tmp_path / "live").mkdir()
    with closing(TournamentStore(tmp_path / "live/t.sqlite")) as store:
        fill(store)
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    assert (len(files(killed)), len(files(tmp_path / "live"))) == (3, 1)
    for folder in killed, tmp_path / "live":
        before = files(folder)
        assert everything(folder / "t.sqlite")[0].ending.detail == "over"
        assert files(folder) == before


def test_the_first_format_is_read_as_it_is_and_migrated_whole_by_a_write(tmp_path):
    path = shutil.copy(FIRST_FORMAT, tmp_path / "t.sqlite")
    contents, *rest = everything(path)
    assert len(contents.games) == 4
    assert files(tmp_path) == {path: FIRST_FORMAT.read_bytes()}
    with closing(TournamentStore(path)) as store:
        store.end(contents.ending)
    assert everything(path) == (contents, *rest)
    execute(path, "UPDATE games SET block = 5 WHERE id = 4")
    with pytest.raises(InputError, match="row 4 of its table games"):
        everything(path)


def test_a_write_that_fails_takes_its_migration_back(tmp_path):
    path = shutil.copy(FIRST_FORMAT, tmp_path / "t.sqlite")
    with pytest.raises(StoreError, match="NOT NULL"):
        TournamentStore(path).add([(game("a", "b", digest=None), None)])
    assert files(tmp_path) == {path: FIRST_FORMAT.read_bytes()}


def test_tables_and_columns_of_a_later_format_are_covered_and_old_damage_is_not_adopted(tmp_path):
    formats = [["CREATE TABLE a (x)"], [], ["ALTER TABLE a ADD y DEFAULT 1", "CREATE TABLE b (z)"]]
    with closing(Database(path := tmp_path / "d", formats[:2])) as old, old.writing() as db:
        db.insert("a", x=b"\0")
    execute(damaged := shutil.copy(path, tmp_path / "damaged"), "UPDATE a SET x = 2")
    with pytest.raises(InputError, match="its table a"), Database(damaged, formats).writing():
        pass
    with closing(new := Database(path, formats)), new.writing() as db:
        db.insert("b", z=0.5)
        assert [(row["x"], row["y"]) for row in db.rows("a")] == [(b"\0", 1)]
    execute(path, "UPDATE a SET y = 2; DELETE FROM b")
    for table in "ab":
        with pytest.raises(InputError, match=f"its table {table}"), new.reading() as db:
            list(db.rows(table))
