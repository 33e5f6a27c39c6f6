"""All that a training match needs in order to go on, and its form as files.

`FileChunk` in match.proto lists the files.
"""

import json
from collections.abc import Mapping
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
