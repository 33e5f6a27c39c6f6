"""A tournament's results, in an SQLite file that is written as each game ends."""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from marl.errors import ArenaError, InputError
from marl.ratings.games import Forfeit, Game
from marl.system.files import make_folder
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End

_SCHEMA = """
CREATE TABLE settings (
    json TEXT NOT NULL,
    ending TEXT  -- JSON; NULL while the tournament is under way
);
CREATE TABLE entrants (name TEXT PRIMARY KEY, ticket TEXT NOT NULL, json TEXT NOT NULL);
CREATE TABLE games (
    id INTEGER PRIMARY KEY,
    pairing TEXT NOT NULL,  -- JSON, as are seats, returns, forfeits and record
    block INTEGER NOT NULL,
    block_size INTEGER NOT NULL,
    seats TEXT NOT NULL,
    returns TEXT NOT NULL,
    forfeits TEXT NOT NULL,
    digest TEXT NOT NULL,
    record TEXT,  -- with the seed and the actions; NULL if the game was forfeited unplayed
    replaced INTEGER NOT NULL DEFAULT 0  -- 1 once one of its entrants has been replaced
);
CREATE TABLE voids (pairing TEXT NOT NULL, block INTEGER NOT NULL, reason TEXT NOT NULL);
"""
VERSION = 1
_FULL_BYTES = 1 << 16
_COLUMNS = "pairing, block, block_size, seats, returns, forfeits, digest"


class TournamentStore:
    def __init__(self, path: Path | None) -> None:
        """Open the file, or create it. Without a path the store is in memory."""
        self._path, self._name = path, path or "the tournament's store"
        try:
            if path and not path.exists():
                make_folder(path.parent)
                path.touch(mode=0o600)  # It holds the tickets and the seed.
            self._db = sqlite3.connect(path or ":memory:")
            self._prepare()
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot open {self._name}: {self._cause(error)}") from None

    def close(self) -> None:
        self._db.close()

    def settings(self) -> pb.TournamentSettings | None:
        with self._transaction() as db:
            row = db.execute("SELECT json FROM settings").fetchone()
            return json_format.Parse(row[0], pb.TournamentSettings()) if row else None

    def ending(self) -> End | None:
        """None if the tournament is under way, or was when its server stopped."""
        with self._transaction() as db:
            row = db.execute("SELECT ending FROM settings WHERE ending NOT NULL").fetchone()
            return json_format.Parse(row[0], End()) if row else None

    def end(self, end: End) -> None:
        with self._transaction() as db:
            db.execute("UPDATE settings SET ending = ?", [_as_json(end)])

    def entrants(self) -> list[tuple[pb.Entrant, str]]:
        """Each with its ticket, in order of entry."""
        with self._transaction() as db:
            rows = db.execute("SELECT json, ticket FROM entrants ORDER BY rowid")
            return [(json_format.Parse(text, pb.Entrant()), ticket) for text, ticket in rows]

    def enter(
        self, settings: pb.TournamentSettings, entrants: Iterable[tuple[pb.Entrant, str]]
    ) -> None:
        """Mark it as running, and add or replace entrants. A replaced one keeps its ticket."""
        with self._transaction() as db:
            db.execute("DELETE FROM settings")
            db.execute("INSERT INTO settings (json) VALUES (?)", [_as_json(settings)])
            for entrant, ticket in entrants:
                db.execute(
                    "INSERT INTO entrants VALUES (?, ?, ?) "
                    "ON CONFLICT (name) DO UPDATE SET json = excluded.json",
                    (entrant.name, ticket, _as_json(entrant)),
                )
                db.execute(
                    "UPDATE games SET replaced = 1 "
                    "WHERE ? IN (SELECT value FROM json_each(pairing))",
                    [entrant.name],
                )

    def add(self, games: Iterable[tuple[Game, str | None]]) -> list[Game]:
        """Store games with their records, all or none, and return them with their ids."""
        stored = []
        with self._transaction() as db:
            for game, record in games:
                forfeits = {seat: asdict(forfeit) for seat, forfeit in game.forfeits.items()}
                texts = map(json.dumps, (game.seats, game.returns, forfeits))
                row = (json.dumps(game.pairing), game.block, game.block_size, *texts, game.digest)
                insert = f"INSERT INTO games ({_COLUMNS}, record) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
                stored.append(replace(game, id=db.execute(insert, (*row, record)).lastrowid or 0))
        return stored

    def games(self) -> list[Game]:
        """The games that count, in the order in which they ended."""
        with self._transaction() as db:
            rows = db.execute(f"SELECT id, {_COLUMNS} FROM games WHERE NOT replaced ORDER BY id")
            return [
                Game(
                    id=id,
                    pairing=tuple(json.loads(pairing)),
                    block=block,
                    block_size=size,
                    seats=json.loads(seats),
                    returns=json.loads(returns),
                    forfeits={seat: Forfeit(**why) for seat, why in json.loads(forfeits).items()},
                    digest=digest,
                )
                for id, pairing, block, size, seats, returns, forfeits, digest in rows
            ]

    def record(self, game: int) -> str:
        return str(self._read("SELECT record FROM games WHERE id = ?", [game])[0][0] or "")

    def add_voids(self, pairing: Sequence[str], blocks: Iterable[int], reason: str) -> None:
        with self._transaction() as db:
            rows = [(json.dumps(pairing), block, reason) for block in blocks]
            db.executemany("INSERT INTO voids VALUES (?, ?, ?)", rows)

    def voids(self) -> tuple[int, str]:
        """How many there have been, and the latest's reason."""
        count, _, reason = self._read("SELECT count(*), max(rowid), reason FROM voids")[0]
        return count, reason or ""

    def _prepare(self) -> None:
        """A file that is newer, or is not a tournament, is refused before anything is written."""
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        tables = {name for (name,) in self._db.execute("SELECT name FROM sqlite_master")}
        if version > VERSION:
            raise InputError(f"{self._name} has format {version}, and this version reads {VERSION}")
        if (version or tables) and not (version > 0 and {"settings", "entrants"} <= tables):
            raise InputError(f"{self._name} is a database, but not a tournament's")
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if not version:
            self._db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;")

    def _cause(self, error: Exception) -> str:
        """SQLite reports some writes to a full disk as I/O errors."""
        if self._path and isinstance(error, sqlite3.OperationalError):
            with suppress(OSError):
                if "full" in str(error) or shutil.disk_usage(self._path).free < _FULL_BYTES:
                    return "the disk is full"
        return str(error)

    def _read(self, query: str, values: Sequence[object] = ()) -> list[Any]:
        with self._transaction() as db:
            return db.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._db:
                yield self._db
        except sqlite3.Error as error:
            raise StoreError(f"cannot use {self._name}: {self._cause(error)}") from None
        except (json.JSONDecodeError, json_format.ParseError) as error:
            raise StoreError(f"{self._name} is damaged: {error}") from None


class StoreError(ArenaError):
    """The disk is full, or the file is damaged."""


def _as_json(message: pb.TournamentSettings | pb.Entrant | End) -> str:
    return json_format.MessageToJson(message, preserving_proto_field_name=True, indent=None)
