"""The processes that we start for a match's players. In training, one that dies is replaced."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from marl import children
from marl.errors import ArenaError
from marl.v1 import match_pb2 as pb
from marl_arena import display, placing
from marl_arena.hosting import Operator
from marl_arena.lineup import Entry
from marl_arena.placed import PlacedProcess
from marl_arena.processes import AgentProcess, Process
from marl_client.matches import Matches
from marl_server.workers import cluster

RESTARTS = 3
"""For each player."""
_EXIT_SECONDS = 3.0
_FROZEN_SECONDS = 10.0  # Well within the grace, in which a new process must still join.
_LOOK_SECONDS = 0.25
_MOST_THREADS = 4
_SEEKS_GPU = ("learner", "auto")


@dataclass
class _Player:
    launch: Callable[[], Process]
    process: Process
    restarts: int = 0
    joins: int = 0
    """The server's count, before this process."""
    heard: tuple[int, float] = (-1, 0.0)
    """That count when it last changed or the player was connected, and the time."""

    def is_frozen(self, seen: pb.Match.Player, patience: float) -> bool:
        """Whether it stays away though it is alive. One that is slow to start is waited for."""
        starting = seen.joins == self.joins and not self.process.is_stopped()
        if seen.connected or starting or seen.joins != self.heard[0]:
            self.heard = seen.joins, time.monotonic()
        return time.monotonic() - self.heard[1] > patience


class LocalPlayers:
    """Tends them on a thread, because the server's grace runs on while our caller is busy."""

    def __init__(self, connection: Operator, match: str, *, restarts: bool) -> None:
        self._connection, self._match = connection, match
        self._most_restarts = RESTARTS if restarts else 0
        self._players: list[_Player] = []
        self._tending, self._done = threading.Lock(), threading.Event()
        self.lost: ArenaError | None = None
        """Why one of them is gone for good."""

    def start(self, players: Sequence[tuple[Entry, str]], logs: Path) -> None:
        """Each comes with its ticket."""
        if placed := [p for p in players if p[0].placed]:
            self._start_on_cluster(placed, logs)
        self._start_here([p for p in players if not p[0].placed], logs)
        threading.Thread(target=self._tend, daemon=True).start()

    def _start_on_cluster(self, players: Sequence[tuple[Entry, str]], logs: Path) -> None:
        address, tls_ca = placing.server_address(self._connection), self._connection.public_ca
        shares = placing.shares([entry for entry, _ in players], cluster.gpus(free=True))
        for (entry, ticket), gpus in zip(players, shares, strict=True):
            launch = partial(PlacedProcess, entry, address, ticket, logs, gpus, tls_ca)
            self._players.append(_Player(launch, launch()))

    def _start_here(self, players: Sequence[tuple[Entry, str]], logs: Path) -> None:
        address, tls_ca = self._connection.address, self._connection.tls_ca
        # The share must not depend on the workers, since the threads change a learner's rounding.
        threads = min(max(1, (children.cores() - 1) // max(1, len(players))), _MOST_THREADS)
        # Ranks deal out the GPUs, so no other player may stand between two learners that want one.
        ranked = sorted(players, key=lambda p: (p[0].agent.kind, p[0].device) != _SEEKS_GPU)
        for rank, (entry, ticket) in enumerate(ranked):
            launch = partial(
                AgentProcess,
                entry,
                address,
                ticket,
                logs,
                rank=rank,
                threads=threads,
                tls_ca=tls_ca,
            )
            self._players.append(_Player(launch, launch()))

    def failure(self) -> ArenaError | None:
        """That of one which has exited with an error."""
        return next(filter(None, (player.process.failure() for player in self._players)), None)

    def stop_tending(self) -> None:
        with self._tending:
            self._done.set()

    def await_exits(self) -> None:
        self.stop_tending()
        deadline = time.monotonic() + _EXIT_SECONDS
        for player in self._players:
            player.process.exited(within=max(0.0, deadline - time.monotonic()))

    def kill(self) -> None:
        self.stop_tending()
        while self._players:
            self._players.pop().process.kill()

    def _tend(self) -> None:
        matches = Matches(self._connection)
        # A lost server is for our caller to report. Its channel, once closed, raises ValueError.
        with contextlib.suppress(ArenaError, ValueError):
            while not (self.lost or self._done.wait(_LOOK_SECONDS)):
                # Asked first, or one that exited at the match's end would seem to have died.
                exited = [player.process.exited() for player in self._players[:]]
                status = matches.get(self._match)
                with self._tending:
                    if self._done.is_set() or status.HasField("end"):
                        return
                    for player, has_exited in zip(self._players, exited, strict=True):
                        self.lost = self.lost or self._look_at(player, has_exited, status)

    def _look_at(self, player: _Player, exited: bool, status: pb.Match) -> ArenaError | None:
        """Restart it if that is needed. Returns why not, if it cannot be."""
        process = player.process
        seen = next(p for p in status.players if process.entry.seats[0] in p.seats)
        if exited:
            cause = process.cause()
        elif player.is_frozen(seen, _FROZEN_SECONDS):
            cause = ArenaError(f"{process.who} is frozen: it has stopped answering the server")
        else:
            return None
        repeats_itself = process.said_why() or (
            exited and not (status.started or process.was_killed())
        )
        if repeats_itself or not self._most_restarts:
            return cause
        if player.restarts == self._most_restarts:
            return ArenaError(f"after {player.restarts} restarts, {cause}")
        process.kill()
        try:
            player.process = player.launch()
        except ArenaError as error:
            return error
        player.restarts, player.joins = player.restarts + 1, seen.joins
        count = f"{player.restarts} of {self._most_restarts}"
        display.say(f"{cause}\nrestarting it from the last snapshot, if there is one ({count})")
        return None
