"""A tournament's results, in an SQLite file that is written as each game ends."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from google.protobuf import json_format

from marl.ratings.games import Forfeit, Game
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl_server.tournaments.database import Database, Row, Transaction, UnreadableStoreError

M = TypeVar("M", pb.TournamentSettings, pb.Entrant, End)

_MIGRATIONS = (
    (
        """CREATE TABLE settings (
            json TEXT NOT NULL,
            ending TEXT  -- JSON; NULL while the tournament is under way
        )""",
        "CREATE TABLE entrants (name TEXT PRIMARY KEY, ticket TEXT NOT NULL, json TEXT NOT NULL)",
        """CREATE TABLE games (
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
        )""",
        "CREATE TABLE voids (pairing TEXT NOT NULL, block INTEGER NOT NULL, reason TEXT NOT NULL)",
    ),
    ("ALTER TABLE games ADD COLUMN rounding REAL NOT NULL DEFAULT 0",),
)
"""A format's number is how many of these it has had."""


@dataclass
class Contents:
    """All that a store holds, but for the games' records."""

    settings: pb.TournamentSettings
    ending: End | None = None
    """None if the tournament is under way, or was when its server stopped."""
    entrants: dict[str, pb.Entrant] = field(default_factory=dict)
    """By name, in order of entry."""
    tickets: dict[str, str] = field(default_factory=dict)
    games: list[Game] = field(default_factory=list)
    """Those that count, in the order in which they ended."""
    voided: int = 0
    void_reason: str = ""
    """Why the latest game was voided."""


class TournamentStore:
    def __init__(self, path: Path | None) -> None:
        """The file is created by the first write. Without a path the store is in memory."""
        self.path, self._database = path, Database(path, _MIGRATIONS)

    def close(self) -> None:
        """Close the file. The store can still be used."""
        self._database.close()

    def is_under_way(self) -> bool:
        """Unlike `load`, this reads little."""
        with self._database.reading() as db:
            settings = list(db.rows("settings")) if self._has_tables(db) else []
            return any("ending" not in row for row in settings)

    def load(self) -> Contents | None:
        """Read and check all of it. None if no tournament has been stored."""
        with self._database.reading() as db:
            if not self._has_tables(db):
                return None
            db.check_structure()
            settings, entrants = list(db.rows("settings")), list(db.rows("entrants"))
            if not (settings or entrants):
                return None
            (row,), voids = settings, list(db.rows("voids"))
            return Contents(
                settings=_parse(row["json"], pb.TournamentSettings()),
                ending=_parse(row["ending"], End()) if "ending" in row else None,
                entrants={e["name"]: _parse(e["json"], pb.Entrant()) for e in entrants},
                tickets={e["name"]: e["ticket"] for e in entrants},
                games=[_game(game) for game in db.rows("games") if not game["replaced"]],
                voided=len(voids),
                void_reason=voids[-1]["reason"] if voids else "",
            )

    def records(self, games: Iterable[int], within_bytes: int) -> list[str]:
        """The records of the games with these ids, until they are over that size in all.

        That of a game that was forfeited unplayed is empty.
        """
        records = []
        with self._database.reading() as db:
            for game in games:
                records.append(record := _record(db.row("games", game)))
                if (within_bytes := within_bytes - len(record)) < 0:
                    break
        return records

    def find_record(self, game: int) -> str | None:
        """Check all the games, and return one's record. None if there is no such game."""
        with self._database.reading() as db:
            if not self._has_tables(db):
                return None
            db.check_structure()
            found = [_record(row) for row in db.rows("games") if row["id"] == game]
            return found[0] if found else None

    def enter(
        self,
        settings: pb.TournamentSettings,
        entrants: Iterable[pb.Entrant],
        tickets: Mapping[str, str],
        remove: Sequence[str] = (),
    ) -> None:
        """Mark it as under way, and add, replace or remove entrants."""
        with self._database.writing() as db:
            if rows := list(db.rows("settings")):
                db.update("settings", rows[0]["rowid"], json=_as_json(settings), ending=None)
            else:
                db.insert("settings", json=_as_json(settings))
            replaced = _put_entrants(db, entrants, tickets)
            for row in [row for row in db.rows("entrants") if row["name"] in remove]:
                db.delete("entrants", row["rowid"])
                replaced.add(row["name"])
            games = db.rows("games") if replaced else ()
            for id in [g["id"] for g in games if replaced.intersection(json.loads(g["pairing"]))]:
                db.update("games", id, replaced=1)
        self._database.sync()  # Games that a power cut takes are played again. This would be lost.

    def update_entrants(self, entrants: Iterable[pb.Entrant], tickets: Mapping[str, str]) -> None:
        """Add entrants, or change what is stored of them. Their games still count."""
        with self._database.writing() as db:
            _put_entrants(db, entrants, tickets)
        self._database.sync()

    def end(self, end: End) -> None:
        with self._database.writing() as db:
            (row,) = db.rows("settings")
            db.update("settings", row["rowid"], ending=_as_json(end))

    def add(self, games: Iterable[tuple[Game, str | None]]) -> list[Game]:
        """Store games with their records, all or none, and return them with their ids."""
        with self._database.writing() as db:
            return [
                replace(game, id=db.insert("games", **_row(game), record=record))
                for game, record in games
            ]

    def add_voids(self, pairing: Sequence[str], blocks: Iterable[int], reason: str) -> None:
        with self._database.writing() as db:
            for block in blocks:
                db.insert("voids", pairing=json.dumps(pairing), block=block, reason=reason)

    def _has_tables(self, db: Transaction) -> bool:
        """False for an empty file. Another program's database is refused."""
        tables = set(db.tables())
        if (db.version or tables) and not (db.version > 0 and {"settings", "entrants"} & tables):
            raise UnreadableStoreError(f"{self.path} is a database, but not a tournament's")
        return bool(tables)


def _put_entrants(
    db: Transaction, entrants: Iterable[pb.Entrant], tickets: Mapping[str, str]
) -> set[str]:
    """Returns those that were there before."""
    known, replaced = {row["name"]: row["rowid"] for row in db.rows("entrants")}, set()
    for entrant in entrants:
        values = {"ticket": tickets[entrant.name], "json": _as_json(entrant)}
        if entrant.name in known:
            db.update("entrants", known[entrant.name], **values)
            replaced.add(entrant.name)
        else:
            db.insert("entrants", name=entrant.name, **values)
    return replaced


def _record(row: Row) -> str:
    """Version 0.1 left forfeits out of a record, so a stand-in would pass for the entrant."""
    record: str = row.get("record", "")
    if not record or row["forfeits"] == "{}":
        return record
    known = {"entrants": json.loads(row["seats"]), "forfeits": json.loads(row["forfeits"])}
    return json.dumps(known | json.loads(record))


def _row(game: Game) -> Row:
    return {
        "pairing": json.dumps(game.pairing),
        "block": game.block,
        "block_size": game.block_size,
        "seats": json.dumps(game.seats),
        "returns": json.dumps(game.returns),
        "forfeits": json.dumps({seat: asdict(why) for seat, why in game.forfeits.items()}),
        "digest": game.digest,
        "rounding": game.rounding,
    }


def _game(row: Row) -> Game:
    return Game(
        id=row["id"],
        pairing=tuple(json.loads(row["pairing"])),
        block=row["block"],
        block_size=row["block_size"],
        seats=json.loads(row["seats"]),
        returns=json.loads(row["returns"]),
        forfeits={seat: Forfeit(**why) for seat, why in json.loads(row["forfeits"]).items()},
        digest=row["digest"],
        rounding=row.get("rounding", 0.0),
    )


def _as_json(message: M) -> str:
    return json_format.MessageToJson(message, preserving_proto_field_name=True, indent=None)


def _parse(text: str, message: M) -> M:
    try:
        return json_format.Parse(text, message)
    except json_format.ParseError as error:
        raise ValueError(error) from None
