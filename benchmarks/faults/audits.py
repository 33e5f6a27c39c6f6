"""Follows the match and the tournament as their operator, and notes every broken promise."""

import json
from collections import Counter
from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from benchmarks.faults.stage import PATIENCE_SECONDS
from benchmarks.faults.toys import LENGTH, SEATS
from marl.batch import Array
from marl.v1 import match_pb2, tournament_pb2
from marl.v1.play_pb2 import Clock
from marl.wire.envs import encode_env, encode_groups
from marl.wire.tensors import decode_tensor
from marl_client.connection import Connection
from marl_client.services import MatchClient, TournamentClient

ENTRANTS, _BLOCKS = ("a", "b", "c", "d"), 5_000
_NAME = "faults"
_CLEAN_GAMES = 2
"""An entrant that has finished so many since its fault is no longer affected by it."""


class TrainingAudit:
    def __init__(self, connection: Connection, seed: int) -> None:
        self._matches, self._retry = MatchClient(connection), connection.retry
        settings = match_pb2.MatchSettings(
            name=_NAME,
            env=encode_env("march", {}),
            players=encode_groups([seat] for seat in SEATS),
            copies=4,
            workers=2,
            seed=seed,
            training=True,
            followed=True,
        )
        self.tickets = dict(zip(SEATS, self._matches.create(settings).tickets, strict=True))
        self.rows = np.zeros((0, 3), np.int64)
        """The seat, episode and move of each row in the latest snapshot that was fetched."""
        self._finished: list[tuple[int, int]] = []  # The step and the episode of each result.
        self._cursor = self._settled_at = 0

    def mark(self) -> None:
        self._settled_at = self._matches.get(_NAME).steps + 10 * LENGTH

    def has_recovered(self) -> bool:
        for page in self._matches.results(_NAME, self._cursor):
            if page.HasField("rewound_to"):
                self._finished = [each for each in self._finished if each[0] <= page.rewound_to]
            for episodes in page.episodes:
                numbers = decode_tensor(episodes.episode).tolist()
                self._finished += [(episodes.step, number) for number in numbers]
            self._cursor = page.cursor
        status = self._matches.get(_NAME)
        if status.HasField("end"):
            raise RuntimeError(f"the match has ended: {status.end.detail}")
        return status.steps >= self._settled_at and all(p.connected for p in status.players)

    def violations(self) -> Iterator[str]:
        """Take a snapshot, and compare it with the last one and with the results."""
        files = self._retry(self._snapshot)
        steps, episodes = (json.loads(files["match.json"])[key] for key in ("steps", "episodes"))
        before, self.rows = self.rows, _rows(files["tables/0.safetensors"])
        self.has_recovered()
        finished = [episode for step, episode in self._finished if step <= steps]
        if not np.array_equal(self.rows[: len(before)], before):
            yield "a row of the last snapshot is lost or changed"
        if len(np.unique(self.rows, axis=0)) < len(self.rows):
            yield "a row is doubled"
        if len(self.rows) != len(SEATS) * steps:
            yield f"{steps} steps have left {len(self.rows)} rows"
        if not len(finished) == len(set(finished)) == episodes:
            yield f"{episodes} episodes have {len(finished)} results, {len(set(finished))} distinct"
        counts = Counter(self.rows[:, 1].tolist())
        if any(counts[episode] != len(SEATS) * LENGTH for episode in finished):
            yield "a finished episode lacks rows"

    def _snapshot(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for chunk in self._matches.snapshot(_NAME):
            files[chunk.path] = files.get(chunk.path, b"") + chunk.data
        return files


def _rows(file: bytes) -> Array:
    arrays = safetensors.numpy.load(file)
    return np.column_stack([arrays[f"columns/{name}"] for name in ("seat", "episode", "move")])


class TournamentAudit:
    def __init__(self, connection: Connection, seed: int) -> None:
        self._tournament = TournamentClient(connection, _NAME)
        settings = tournament_pb2.TournamentSettings(
            env=encode_env("classic/tictactoe-v3", {}),
            blocks=_BLOCKS,
            seed=seed,
            clock=Clock(move_seconds=PATIENCE_SECONDS),
            wait_seconds=300,
            concurrency=2,
            no_fast=True,
        )
        entrants = [tournament_pb2.Entrant(name=name) for name in ENTRANTS]
        status = self._tournament.create(settings, entrants)
        self.tickets = {each.entrant.name: each.ticket for each in status.entrants}
        self.games: list[tournament_pb2.Game] = []
        self.forfeits = 0
        self.at_fault: str | None = None
        """The entrant that has been killed or frozen, and so may forfeit."""
        self._clean = Counter[str]()
        self._wrongly_charged: list[str] = []

    def mark(self) -> None:
        self._read()
        self._clean.clear()

    def has_recovered(self) -> bool:
        self._read()
        if (status := self._tournament.status()).HasField("end"):
            raise RuntimeError(f"the tournament has ended: {status.end.detail}")
        return all(self._clean[name] >= _CLEAN_GAMES for name in ENTRANTS)

    def violations(self) -> Iterator[str]:
        """Compare the stored games with those that were read as they ended."""
        stored = list(self._tournament.games())
        if stored[: len(self.games)] != self.games:
            yield "a finished game is lost or changed"
        if len({(game.block, *game.entrants) for game in stored}) < len(stored):
            yield "a game is doubled"
        yield from self._wrongly_charged
        self._wrongly_charged = []

    def _read(self) -> None:
        for game in self._tournament.games(after=self.games[-1].id if self.games else 0):
            self.games.append(game)
            self.forfeits += len(game.forfeits)
            for seat, name in zip(game.seats, game.entrants, strict=True):
                if seat not in game.forfeits:
                    self._clean[name] += 1
                elif name != self.at_fault:
                    self._wrongly_charged.append(f"{name} forfeits: {game.forfeits[seat].detail}")
