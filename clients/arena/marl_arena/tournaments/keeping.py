"""Keeping the local entrants running: each is started, and started again whenever it drops out."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from marl import children
from marl.agent import Agent, Setup
from marl.errors import ArenaError
from marl.references import users_traceback
from marl.v1 import tournament_pb2 as pb
from marl_arena.lineup import Entry
from marl_arena.processes import AgentProcess, log_of
from marl_client.client import open_stream
from marl_client.connection import Connection
from marl_client.play import play
from marl_client.tournaments import Tournament

Recipe = Entry | Callable[[Setup], Agent]

_TRIES = 3
_BUSY_SECONDS = 5.0
"""One that takes longer to join is probably stuck, and holds up no other's start."""


class AgentThread:
    """An agent of the host's own program. A thread cannot be ended, so a late one is abandoned."""

    def __init__(
        self, build: Callable[[Setup], Agent], connection: Connection, ticket: str, log: Path
    ) -> None:
        def run() -> None:
            try:
                stream, join = open_stream(connection, None, [], ticket)
                play(stream, join, build, device="cpu", settings={}, about={})
            except ArenaError:
                pass  # The tournament has the reason.
            except BaseException as error:
                log.parent.mkdir(parents=True, exist_ok=True)
                with log.open("a", encoding="utf-8", errors="replace") as file:
                    print(users_traceback(error), file=file)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def exited(self, within: float = 0.0) -> bool:
        self._thread.join(within)
        return not self._thread.is_alive()

    def trim_log(self) -> None:
        """What it prints is the host's own output."""

    def kill(self) -> None:
        """It ends by itself, when it next reads its stream."""


@dataclass
class _Launch:
    agent: AgentProcess | AgentThread
    at: float
    joins: int
    """The entrant's, before this launch."""


class Keeper:
    def __init__(
        self,
        tournament: Tournament,
        connection: Connection,
        recipes: Mapping[str, Recipe],
        logs: Path,
    ) -> None:
        self._tournament, self._connection = tournament, connection
        self._recipes, self._logs = recipes, logs
        self._launches: dict[str, _Launch] = {}
        self._misfires = dict.fromkeys(recipes, 0)
        self._withdrawn: set[str] = set()
        self._epoch: int | None = None

    def tend(self) -> pb.Tournament:
        """Start those that are due, and return where the tournament stands."""
        # Asked first, or one that joined and died just now would seem never to have joined.
        exited = {name for name, launch in self._launches.items() if launch.agent.exited()}
        status = self._tournament.status()
        if status.epoch != self._epoch:
            self._begin(status.epoch)
        local = {p.entrant.name: p for p in status.entrants if p.entrant.name in self._recipes}
        starting = 0
        for name, launch in list(self._launches.items()):
            launch.agent.trim_log()
            if local[name].joins == launch.joins:
                starting += self._is_starting(name, name in exited, status.settings)
            elif not local[name].connected and not status.HasField("end"):
                self._misfires[name] = 0
                launch.agent.exited(within=0.2)  # It may be writing its traceback.
                self._launches.pop(name).agent.kill()
        # A few at a time, so that those who play are not starved into being late.
        passed = self._launches.keys() | self._withdrawn
        due = [name for name, presence in local.items() if presence.needed and name not in passed]
        for name in due[: max(0, children.cores() - starting)]:
            self._launch(name, local[name])
        return status

    def close(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        with contextlib.ExitStack() as stack:
            for launch in self._launches.values():
                stack.callback(launch.agent.kill)
                stack.callback(launch.agent.trim_log)
            for launch in self._launches.values():
                launch.agent.exited(within=max(0.0, deadline - time.monotonic()))

    def _begin(self, epoch: int) -> None:
        """A restarted server has forgotten who joined or was withdrawn. Those that live rejoin."""
        self._epoch, self._withdrawn = epoch, set()
        self._misfires = dict.fromkeys(self._recipes, 0)
        for launch in self._launches.values():
            launch.at, launch.joins = time.monotonic(), 0

    def _is_starting(self, name: str, exited: bool, settings: pb.TournamentSettings) -> bool:
        """For one that has not joined. It is ended if it has failed to, and soon given up."""
        limit, age = settings.startup_seconds, time.monotonic() - self._launches[name].at
        if not (exited or 0 < limit < age):
            return age < _BUSY_SECONDS
        self._launches.pop(name).agent.kill()
        self._misfires[name] += 1
        if self._misfires[name] >= _TRIES:
            how = "exited before it joined" if exited else f"did not join in {limit:g} s"
            self._withdraw(name, f"it {how}, {_TRIES} times running")
        return False

    def _launch(self, name: str, presence: pb.Tournament.Presence) -> None:
        recipe, ticket, server = self._recipes[name], presence.ticket, self._connection
        agent: AgentProcess | AgentThread
        if isinstance(recipe, Entry):
            rank = list(self._recipes).index(name)
            try:
                agent = AgentProcess(
                    recipe,
                    server.address,
                    ticket,
                    self._logs,
                    rank=rank,
                    threads=1,
                    name=name,
                    tls_ca=server.tls_ca,
                )
            except ArenaError as error:
                self._withdraw(name, str(error))
                return
        else:
            agent = AgentThread(recipe, self._connection, ticket, log_of(self._logs, name))
        self._launches[name] = _Launch(agent, time.monotonic(), presence.joins)

    def _withdraw(self, name: str, reason: str) -> None:
        self._withdrawn.add(name)
        self._tournament.withdraw(name, reason)
