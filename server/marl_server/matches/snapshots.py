"""Snapshots of a training match: what they hold, their files, and when they are taken.

`FileChunk` in match.proto lists the files.
"""

import asyncio
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from google.protobuf import json_format

from marl.batch import Array
from marl.errors import ArenaError, InputError
from marl.replay.storage import METADATA, BufferSnapshot, Content, TensorReader
from marl.v1 import match_pb2 as pb
from marl.wire.handles import LEAST_BYTES, Buffer

VERSION = 1


@dataclass
class SavedPlayer:
    seats: list[str]
    ticket: str
    about: dict[str, str]
    updates: int
    credit: float
    generator: Mapping[str, Any]
    state: dict[str, Buffer]
    shared: dict[str, Array]


@dataclass
class Snapshot:
    settings: pb.MatchSettings
    tick: int
    steps: int
    episodes: int
    voided: int
    unfinished: Array
    """Each copy's first unfinished episode."""
    players: list[SavedPlayer]
    tables: dict[int, Content]
    """By the team's position. They are on disk."""

    def to_files(self) -> dict[str, Content]:
        """Call it, and read the files a slice at a time, in a thread: both can take long."""
        settings = json_format.MessageToDict(self.settings, preserving_proto_field_name=True)
        settings["env"].setdefault("ignore_action_masks", False)
        match = {
            "version": VERSION,
            "settings": settings,
            "tick": self.tick,
            "steps": self.steps,
            "episodes": self.episodes,
            "voided": self.voided,
            "unfinished": self.unfinished.tolist(),
            "players": list(map(_fields, self.players)),
        }
        tickets = {"version": VERSION, "tickets": [player.ticket for player in self.players]}
        files: dict[str, Content] = {"match.json": json.dumps(match, indent=1).encode()}
        files["tickets.json"] = json.dumps(tickets).encode()
        files |= {f"tables/{team}.safetensors": table for team, table in self.tables.items()}
        for number, player in enumerate(self.players):
            files |= {f"players/{number}/{name}": data for name, data in player.state.items()}
            if player.shared:
                alias = _alias(player.shared)
                shared = {alias if n == METADATA else n: t for n, t in player.shared.items()}
                files[f"shared/{number}.safetensors"] = BufferSnapshot({}, shared).to_bytes()
        return files

    @classmethod
    def from_files(cls, files: Mapping[str, Content]) -> Self:
        """Reads all the files but the tables, so call it in a thread."""
        try:
            match = json.loads(bytes(files["match.json"][:]))
            if match["version"] != VERSION:
                raise InputError(
                    f"the snapshot has format {match['version']}, and this server reads {VERSION}"
                )
            tickets = json.loads(bytes(files["tickets.json"][:]))["tickets"]
            tables = _within(files, "tables/")
            # A version that did not write this took no masks from the method.
            match["settings"]["env"].setdefault("ignore_action_masks", True)
            return cls(
                settings=json_format.ParseDict(match["settings"], pb.MatchSettings()),
                tick=int(match["tick"]),
                steps=int(match["steps"]),
                episodes=int(match["episodes"]),
                voided=int(match["voided"]),
                unfinished=np.array(match["unfinished"], np.int64),
                players=[
                    _player(files, number, fields, ticket)
                    for number, (fields, ticket) in enumerate(
                        zip(match["players"], tickets, strict=True)
                    )
                ],
                tables={int(name.partition(".")[0]): data for name, data in tables.items()},
            )
        except KeyError as error:
            raise InputError(f"the snapshot is damaged: it lacks {error}") from None
        except (
            ArithmeticError,
            AttributeError,
            IndexError,
            RecursionError,
            TypeError,
            ValueError,
            json_format.Error,
        ) as error:
            raise InputError(f"the snapshot is damaged: {error}") from None


def _fields(player: SavedPlayer) -> dict[str, Any]:
    plain = ("seats", "about", "updates", "credit", "generator")
    fields = {name: getattr(player, name) for name in plain}
    if METADATA in player.shared:
        fields["shared_names"] = {_alias(player.shared): METADATA}
    return fields


def _alias(shared: Mapping[str, Array]) -> str:
    """A free name for a tensor that has the one which safetensors keeps for itself."""
    return next(name for n in itertools.count() if (name := f"{METADATA}{n}") not in shared)


def _player(
    files: Mapping[str, Content], number: int, fields: Mapping[str, Any], ticket: str
) -> SavedPlayer:
    np.random.default_rng().bit_generator.state = fields["generator"]  # Raises if it is damaged.
    shown = pb.Match.Player(about=fields["about"], updates=int(fields["updates"]))  # So does this.
    shared = {}
    if content := files.get(f"shared/{number}.safetensors"):
        file, names = TensorReader(content), fields.get("shared_names", {})
        shared = {names.get(name, name): file.read(name) for name in file.names}
    state = {name: data[:] for name, data in _within(files, f"players/{number}/").items()}
    return SavedPlayer(
        seats=[str(seat) for seat in fields["seats"]],
        about=dict(sorted(shown.about.items())),
        updates=shown.updates,
        credit=float(fields["credit"]),
        generator=fields["generator"],
        ticket=str(ticket),
        # A view travels by handle.
        state={
            n: data if len(data) < LEAST_BYTES else memoryview(data) for n, data in state.items()
        },
        shared=shared,
    )


def _within(files: Mapping[str, Content], folder: str) -> dict[str, Content]:
    return {p.removeprefix(folder): data for p, data in files.items() if p.startswith(folder)}


class SnapshotRequests:
    """Decides when a snapshot is due. A periodic one is held until it has been fetched."""

    def __init__(self, periods: Sequence[int], steps: int) -> None:
        self._periods = [period for period in periods if period]
        self._due = self._next_after(steps)
        self._requests: list[asyncio.Future[Snapshot | None]] = []
        self._collected = asyncio.Event()
        self.held: Snapshot | None = None

    def wanted(self, steps: int) -> bool:
        return steps >= self._due or self.requested

    @property
    def requested(self) -> bool:
        return bool(self._requests)

    async def wait_for_release(self) -> None:
        """Wait until no snapshot is held: each is as large as the match's tables."""
        while self.held:
            self._collected.clear()
            await self._collected.wait()

    def give(self, snapshot: Snapshot) -> None:
        if not self.answer(snapshot) and snapshot.steps >= self._due:
            self.held = snapshot
        self._due = self._next_after(snapshot.steps)

    def fail(self, steps: int, error: ArenaError) -> None:
        """Pass on why there is no snapshot. Only a periodic one is worth the match's end."""
        if steps >= self._due:
            raise error
        for request in self._take_requests():
            request.set_exception(error)

    def release(self, steps: int) -> None:
        if self.held and self.held.steps == steps:
            self.held = None
            self._collected.set()

    def request(self) -> asyncio.Future[Snapshot | None]:
        """The next snapshot, or None if the match ends first."""
        self._requests.append(asyncio.Future())
        return self._requests[-1]

    def answer(self, snapshot: Snapshot | None) -> bool:
        """Resolve the open requests. Returns whether there were any."""
        for request in (waiting := self._take_requests()):
            request.set_result(snapshot)
        return bool(waiting)

    def _take_requests(self) -> list[asyncio.Future[Snapshot | None]]:
        requests, self._requests = self._requests, []
        return [request for request in requests if not request.done()]

    def _next_after(self, steps: int) -> float:
        multiples = ((steps // period + 1) * period for period in self._periods)
        return min(multiples, default=float("inf"))
