"""Seeing one match through: create it, start its players, follow it, and leave nothing behind."""

import contextlib
import csv
import io
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from marl import children
from marl.errors import ArenaError
from marl.files import replacing
from marl.v1 import match_pb2 as pb
from marl.v1.play_pb2 import End
from marl.wire.envs import encode_groups
from marl_arena import display
from marl_arena.lineup import Entry
from marl_arena.processes import AgentProcess
from marl_arena.runs.files import as_cell
from marl_client.connection import Connection
from marl_client.matches import Matches

_EXIT_SECONDS = 3.0
_MOST_THREADS = 4
_SEEKS_GPU = ("learner", "auto")


def unique_name(purpose: str) -> str:
    """For a match on a server that others may use."""
    return f"{purpose}-{secrets.token_hex(4)}"


class Supervisor:
    """Use it in a `with` block, whose end deletes the match and ends the players."""

    def __init__(
        self,
        connection: Connection,
        settings: pb.MatchSettings,
        entries: Sequence[Entry],
        snapshot: Mapping[str, bytes] | None = None,
    ) -> None:
        """Given the files of a `snapshot`, the match goes on from there."""
        self.name = settings.name
        settings.players.extend(encode_groups(entry.seats for entry in entries))
        self._address, self._entries = connection.address, entries
        self._matches = Matches(connection)
        self._processes: list[AgentProcess] = []
        self._cursor = 0
        created = (
            self._matches.restore(
                snapshot, self.name, settings.steps, settings.snapshot_every, settings.workers
            )
            if snapshot
            else self._matches.create(settings)
        )
        self.status, self._tickets = created.match, created.tickets

    def start_players(self, folder: Path, public_address: str | None = None) -> None:
        """Their logs, and the tickets of those that are remote, go in `folder`."""
        players = list(zip(self._entries, self._tickets, strict=True))
        local = [player for player in players if player[0].agent.kind != "remote"]
        # The share must not depend on the workers, since the threads change a learner's rounding.
        threads = min(max(1, (children.cores() - 1) // max(1, len(local))), _MOST_THREADS)
        # Ranks deal out the GPUs, so no other player may stand between two learners that want one.
        local.sort(key=lambda player: (player[0].agent.kind, player[0].device) != _SEEKS_GPU)
        for rank, (entry, ticket) in enumerate(local):
            self._processes.append(
                AgentProcess(
                    entry, self._address, ticket, folder / "logs", rank=rank, threads=threads
                )
            )
        if remote := {
            " ".join(e.seats): ticket for e, ticket in players if e.agent.kind == "remote"
        }:
            invite(remote, "seats", public_address or self._address, folder / "tickets.csv")

    def follow(self) -> Iterator[list[pb.ReadResultsResponse]]:
        """The new results, a few times a second. Raises if the match does not reach its budget."""
        for status in self._matches.watch(self.name):
            self.status = status
            yield self.results()
            # The server would wait for one that has died to rejoin, but we know that it will not.
            dead = next(filter(AgentProcess.exited, self._processes), None)
            if dead and not self._matches.get(self.name).HasField("end"):
                raise dead.cause()
        if self.status.end.reason != End.REASON_FINISHED:
            raise self._culprit() or ArenaError(self.status.end.detail)

    def refresh(self) -> None:
        """Bring `status` up to date: `follow` lags while its caller is busy."""
        self.status = self._matches.get(self.name)

    def results(self) -> list[pb.ReadResultsResponse]:
        pages = list(self._matches.results(self.name, self._cursor))
        self._cursor = pages[-1].cursor
        return pages

    def snapshot(self) -> Iterator[pb.FileChunk]:
        return self._matches.snapshot(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            with contextlib.suppress(ArenaError):
                self._matches.delete(self.name)
            if self.status.end.reason == End.REASON_FINISHED:
                self._await_exits()  # They may have files of their own to close.
        finally:
            while self._processes:
                self._processes.pop().kill()

    def _culprit(self) -> ArenaError | None:
        if self.status.end.reason != End.REASON_LEFT:
            return None
        self._await_exits()
        return next(filter(None, map(AgentProcess.failure, self._processes)), None)

    def _await_exits(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self._processes:
            process.exited(within=max(0.0, deadline - time.monotonic()))


def invite(tickets: Mapping[str, str], heading: str, address: str, path: Path) -> None:
    """Show, and keep in a file, how each remote player joins."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((heading, "ticket", "command"))
    for who, ticket in tickets.items():
        line = shlex.join(["marl", "agent", "AGENT", "--server", address, "--ticket", ticket])
        writer.writerow((as_cell(who), ticket, line))
        display.say(f"{who} waits for: {line}")
    with replacing(path, secret=True) as file:
        file.write(text.getvalue().encode())
