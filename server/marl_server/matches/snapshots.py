"""Snapshots of a training match: what they hold, their files, and when they are taken.

`FileChunk` in match.proto lists the files.
"""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from google.protobuf import json_format

from marl.batch import Array
from marl.errors import InputError
from marl.v1 import match_pb2 as pb

VERSION = 1


@dataclass
class SavedPlayer:
    seats: list[str]
    ticket: str
    about: dict[str, str]
    updates: int
    credit: float
    generator: Mapping[str, Any]
    state: dict[str, bytes]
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
    tables: dict[int, bytes]
    """By the team's position."""

    def to_files(self) -> dict[str, bytes]:
        plain = ("seats", "about", "updates", "credit", "generator")
        match = {
            "version": VERSION,
            "settings": json_format.MessageToDict(self.settings, preserving_proto_field_name=True),
            "tick": self.tick,
            "steps": self.steps,
            "episodes": self.episodes,
            "voided": self.voided,
            "unfinished": self.unfinished.tolist(),
            "players": [{name: getattr(player, name) for name in plain} for player in self.players],
        }
        tickets = {"version": VERSION, "tickets": [player.ticket for player in self.players]}
        files = {"match.json": json.dumps(match, indent=1).encode()}
        files["tickets.json"] = json.dumps(tickets).encode()
        files |= {f"tables/{team}.safetensors": table for team, table in self.tables.items()}
        for number, player in enumerate(self.players):
            files |= {f"players/{number}/{name}": data for name, data in player.state.items()}
            if player.shared:
                files[f"shared/{number}.safetensors"] = safetensors.numpy.save(player.shared)
        return files

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        try:
            match = json.loads(files["match.json"])
            if match["version"] != VERSION:
                raise InputError(
                    f"the snapshot has format {match['version']}, and this server reads {VERSION}"
                )
            tickets = json.loads(files["tickets.json"])["tickets"]
            tables = _within(files, "tables/")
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
            RecursionError,
            TypeError,
            ValueError,
            json_format.Error,
            safetensors.SafetensorError,
        ) as error:
            raise InputError(f"the snapshot is damaged: {error}") from None


def _player(
    files: Mapping[str, bytes], number: int, fields: Mapping[str, Any], ticket: str
) -> SavedPlayer:
    np.random.default_rng().bit_generator.state = fields["generator"]  # Raises if it is damaged.
    shared = files.get(f"shared/{number}.safetensors")
    return SavedPlayer(
        seats=[str(seat) for seat in fields["seats"]],
        about=dict(fields["about"]),
        updates=int(fields["updates"]),
        credit=float(fields["credit"]),
        generator=fields["generator"],
        ticket=str(ticket),
        state=_within(files, f"players/{number}/"),
        shared=safetensors.numpy.load(shared) if shared else {},
    )


def _within(files: Mapping[str, bytes], folder: str) -> dict[str, bytes]:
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
        return steps >= self._due or bool(self._requests)

    async def wait_for_release(self) -> None:
        """Wait until no snapshot is held: each is as large as the match's tables."""
        while self.held:
            self._collected.clear()
            await self._collected.wait()

    def give(self, snapshot: Snapshot) -> None:
        if not self.answer(snapshot) and snapshot.steps >= self._due:
            self.held = snapshot
        self._due = self._next_after(snapshot.steps)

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
        waiting = [request for request in self._requests if not request.done()]
        self._requests.clear()
        for request in waiting:
            request.set_result(snapshot)
        return bool(waiting)

    def _next_after(self, steps: int) -> float:
        multiples = ((steps // period + 1) * period for period in self._periods)
        return min(multiples, default=float("inf"))
