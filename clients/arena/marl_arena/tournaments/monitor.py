"""Keeps the local entrants of a tournament or a ladder running, and reads its games."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from marl.errors import ArenaError
from marl.ratings.games import Game
from marl.ratings.standings import Assessment
from marl.v1 import tournament_pb2 as pb
from marl.wire.games import decode_game
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.process import AgentProcess, AgentThread, Process, log_of
from marl_arena.launch.sandbox import Sandbox
from marl_arena.launch.server import OperatorConnection
from marl_arena.launch.supervisor import Child, EntrantRestarts, Supervisor
from marl_arena.tournaments.entrants import Program
from marl_arena.tournaments.summary import assessment
from marl_client.services import TournamentClient

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 2.0
_ENTRANTS_A_SECOND = 200
"""A poll looks at every entrant, so polls are rarer where there are many and all is well."""
_EXIT_SECONDS = 2.0


class Monitor:
    """Runs a tournament's local entrants. Leaving the block stops the tournament, and then them."""

    def __init__(
        self,
        tournament: TournamentClient,
        connection: OperatorConnection,
        logs: Path,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.tournament, self.connection, self._logs = tournament, connection, logs
        self.sandbox, self._policy = sandbox, EntrantRestarts(tournament)
        self._supervisor = Supervisor(self._policy)
        self._games: list[Game] = []

    def add(self, name: str, program: Program) -> None:
        """It is started by a `poll`, once it is needed. The tournament must know it by then."""
        server = self.connection
        launch: Callable[[str], Process]
        if isinstance(program, AgentSpec):
            launch = partial(
                AgentProcess,
                program,
                server.address,
                logs=self._logs,
                threads=1,
                name=name,
                tls_ca=server.tls_ca,
                sockets=server.sockets,
                sandbox=self.sandbox,
            )
        else:
            launch = partial(AgentThread, program, server, log=log_of(self._logs, name))
        self._supervisor.children.append(Child(name, launch))

    def remove(self, name: str) -> None:
        """End its process, and start no other."""
        for child in [child for child in self._supervisor.children if child.name == name]:
            self._supervisor.children.remove(child)
            child.kill()
            self.tournament.report_exit(name)  # Or a game that it was in would wait for ever.

    def poll(self) -> pb.Tournament:
        """Start and restart entrants. Call it every `pause` seconds."""
        self._supervisor.poll()
        return self.status

    @property
    def status(self) -> pb.Tournament:
        """As of the latest `poll`."""
        return self._policy.status

    @property
    def pause(self) -> float:
        seconds = len(self.status.entrants) / _ENTRANTS_A_SECOND if self._policy.is_settled else 0.0
        return min(max(seconds, _POLL_SECONDS), _LONGEST_POLL_SECONDS)

    def games(self) -> list[Game]:
        """All that have ended. Only the new ones are fetched."""
        after = self._games[-1].id if self._games else 0
        self._games += map(decode_game, self.tournament.games(after=after))
        return self._games

    def assess(self, *, intervals: bool) -> Assessment:
        return assessment(self.status, self.games(), intervals=intervals)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            stop(self.tournament)  # First, or the entrants would forfeit when they are killed.
            self._supervisor.wait(_EXIT_SECONDS)
            for process in self._supervisor.processes:
                process.trim_log()
        finally:
            self._supervisor.kill()


def stop(tournament: TournamentClient) -> None:
    """Stop it, if the server is there and has it."""
    with contextlib.suppress(ArenaError):
        tournament.stop()
