"""Seeing one match through: create it, start its players, follow it, and leave nothing behind."""

import contextlib
import csv
import io
import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from marl.errors import ArenaError
from marl.files import replacing
from marl.v1 import match_pb2 as pb
from marl.v1.play_pb2 import End
from marl.wire.envs import encode_groups
from marl_arena import display
from marl_arena.hosting import Operator
from marl_arena.lineup import Entry
from marl_arena.players import LocalPlayers
from marl_arena.runs.files import as_cell
from marl_client.connection import ConnectionLostError
from marl_client.matches import Matches


def unique_name(purpose: str) -> str:
    """For a match on a server that others may use."""
    return f"{purpose}-{secrets.token_hex(4)}"


class Supervisor:
    """Use it in a `with` block, whose end deletes the match and ends the players."""

    def __init__(
        self,
        connection: Operator,
        settings: pb.MatchSettings,
        entries: Sequence[Entry],
        snapshot: Mapping[str, bytes] | None = None,
    ) -> None:
        """Given the files of a `snapshot`, the match goes on from there."""
        self.name = settings.name
        settings.players.extend(encode_groups(entry.seats for entry in entries))
        self._connection, self._entries = connection, entries
        self._matches = Matches(connection)
        self._players = LocalPlayers(connection, self.name, restarts=settings.training)
        self._cursor = 0
        self.status, self._tickets = connection.retry(lambda: self._create(settings, snapshot))

    @property
    def stopped(self) -> bool:
        """Whether the match was ended from outside, as by a server that is stopping."""
        return self.status.end.reason == End.REASON_DELETED

    def start_players(self, folder: Path) -> None:
        """Their logs, and the tickets of those that are remote, go in `folder`."""
        players = list(zip(self._entries, self._tickets, strict=True))
        self._players.start([p for p in players if not p[0].agent.is_invited], folder / "logs")
        if remote := {
            " ".join(e.seats): ticket for e, ticket in players if e.agent.kind == "remote"
        }:
            invite(remote, "seats", self._connection.joining, folder / "tickets.csv")
        for entry, ticket in players:
            if entry.agent.kind == "human":
                invite_person(" ".join(entry.seats), ticket, self._connection)

    def follow(self) -> Iterator[list[pb.ReadResultsResponse]]:
        """The new results, a few times a second. Raises if the match does not reach its budget."""
        voided, told = self.status.voided, False
        for status in self._matches.watch(self.name):
            self.status = status
            if status.voided > voided and not (told or status.end.reason == End.REASON_FAILED):
                display.say(f"an episode is void, and the match goes on: {status.void_reason}")
                told = True
            yield self.results()
            # The server would wait for one that has died to rejoin, but we know that it will not.
            if self._players.lost and not self._matches.get(self.name).HasField("end"):
                raise self._players.lost
        if self.status.end.reason == End.REASON_LEFT:
            self._players.await_exits()
            raise self._players.failure() or ArenaError(self.status.end.detail)
        if self.status.end.reason != End.REASON_FINISHED:
            raise ArenaError(self.status.end.detail)

    def refresh(self) -> None:
        """Bring `status` up to date: `follow` lags while its caller is busy."""
        self.status = self._matches.get(self.name)

    def results(self) -> list[pb.ReadResultsResponse]:
        pages = list(self._matches.results(self.name, self._cursor))
        self._cursor = pages[-1].cursor
        return pages

    def snapshot(self) -> Iterator[pb.FileChunk]:
        return self._matches.snapshot(self.name)

    def release_snapshot(self, steps: int) -> None:
        self._matches.release_snapshot(self.name, steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._players.stop_tending()
            with contextlib.suppress(ArenaError):
                if not isinstance(error, ConnectionLostError):  # It would be waited for again.
                    self._matches.discard(self.name)
            if self.status.end.reason == End.REASON_FINISHED:
                self._players.await_exits()  # They may have files of their own to close.
        finally:
            self._players.kill()

    def _create(
        self, settings: pb.MatchSettings, snapshot: Mapping[str, bytes] | None
    ) -> tuple[pb.Match, Sequence[str]]:
        try:
            created = (
                self._matches.restore(
                    snapshot, self.name, settings.steps, settings.snapshot_every, settings.workers
                )
                if snapshot
                else self._matches.create(settings)
            )
        except ConnectionLostError:  # It may exist, but its tickets are lost.
            self._matches.discard(self.name)
            raise
        return created.match, created.tickets


def invite_person(who: str, ticket: str, connection: Operator) -> None:
    display.say(f"{who} waits for a person at {connection.link(ticket)}")


def invite(tickets: Mapping[str, str], heading: str, joining: Sequence[str], path: Path) -> None:
    """Show, and keep in a file, how each remote player joins."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((heading, "ticket", "command"))
    for who, ticket in tickets.items():
        line = shlex.join(["marl", "agent", "AGENT", *joining, "--ticket", ticket])
        writer.writerow((as_cell(who), ticket, line))
        display.say(f"{who} waits for: {line}")
    with replacing(path, secret=True) as file:
        file.write(text.getvalue().encode())
