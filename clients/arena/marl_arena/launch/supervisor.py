"""Keeps agents' processes running: starts them, notices failures, and restarts them.

One `Supervisor` serves matches and tournaments. A `RestartPolicy` holds what differs between them.
Its time limits leave out the time in which the server gave no answer, or this process was stopped.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from marl.errors import ArenaError
from marl.system.processes import cores
from marl.v1 import match_pb2, tournament_pb2
from marl_arena import console
from marl_arena.launch.process import Process
from marl_client.services import MatchClient, TournamentClient
from marl_server.sessions.timers import LONG_STALL_SECONDS, RECOVERY_SECONDS, Stopwatch

_FROZEN_SECONDS = 10.0  # Well within the server's grace, in which a new process must still join.
_ENTRANT_TRIES = 3
_SLOW_START_SECONDS = 5.0
_REJOIN_SECONDS = 0.2
_POLL_SECONDS = 0.25
"""About how often `poll` is called while a time limit runs."""


@dataclass
class Child:
    """One supervised agent, across all of its processes."""

    name: str
    launch: Callable[[str], Process]
    """Starts a process, given the ticket."""
    ticket: str = ""
    process: Process | None = None
    joins: int = 0
    """How often the server has seen it join."""
    earlier_joins: int = 0
    """That count when its current process was started."""
    failures: int = 0

    @property
    def has_joined(self) -> bool:
        return self.joins != self.earlier_joins

    def start(self) -> None:
        self.process = self.launch(self.ticket)
        self.earlier_joins = self.joins

    def kill(self) -> None:
        process, self.process = self.process, None
        if process:
            process.kill()


class RestartPolicy(Protocol):
    def refresh(self, children: Sequence[Child]) -> None:
        """Ask the server for its status, and update each child's `joins`."""

    def should_kill(self, child: Child, process: Process, exited: bool) -> bool:
        """Whether the process has failed, and must make way for a new one."""

    def on_killed(self, child: Child, process: Process) -> None:
        """That process is gone, and the next has yet to start."""

    def due(self, children: Sequence[Child]) -> Sequence[Child]:
        """The children to start now."""

    def give_up(self, child: Child, error: ArenaError) -> None:
        """The child cannot be kept running."""


class Supervisor:
    def __init__(self, policy: RestartPolicy) -> None:
        self.children: list[Child] = []
        self.stopped = threading.Event()
        self._policy, self._lock = policy, threading.Lock()

    def poll(self) -> None:
        """Replace the processes that have failed, and start those that are due."""
        # Exits are read first. Otherwise a process could join, or finish its match, and then exit
        # after the server's answer, and would seem to have failed.
        running = [(c, process, process.exited()) for c in self.children if (process := c.process)]
        self._policy.refresh(self.children)
        with self._lock:
            if self.stopped.is_set():
                return
            for child, process, exited in running:
                if self._policy.should_kill(child, process, exited):
                    child.kill()
                    self._policy.on_killed(child, process)
            for child in self._policy.due(self.children):
                try:
                    child.start()
                except ArenaError as error:
                    self._policy.give_up(child, error)

    @property
    def processes(self) -> list[Process]:
        return [child.process for child in self.children if child.process]

    def stop(self) -> None:
        """Restart nothing from now on."""
        with self._lock:
            self.stopped.set()

    def wait(self, seconds: float) -> None:
        """Stop, and give the processes this long to exit by themselves."""
        self.stop()
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.exited(within=max(0.0, deadline - time.monotonic()))

    def kill(self) -> None:
        self.stop()
        with contextlib.ExitStack() as stack:
            for child in self.children:
                stack.callback(child.kill)


class PlayerRestarts:
    """For a match: a player that dies or freezes is restarted, up to `restarts` times."""

    def __init__(self, matches: MatchClient, match: str, restarts: int) -> None:
        self._matches, self._match, self._restarts = matches, match, restarts
        self._status = match_pb2.Match()
        self._stopwatch = Stopwatch(_POLL_SECONDS, LONG_STALL_SECONDS)
        self._last_seen: dict[str, float] = {}
        self.error: ArenaError | None = None
        """Why a player is gone for good."""

    @property
    def is_over(self) -> bool:
        return self.error is not None or self._status.HasField("end")

    def refresh(self, children: Sequence[Child]) -> None:
        self._status, now = self._matches.get(self._match), self._stopwatch.time()
        for child in children:
            player = next(p for p in self._status.players if child.name in p.seats)
            suspended = (process := child.process) and process.state().stopped
            starting = player.joins == child.earlier_joins and not suspended
            if player.connected or starting or player.joins != child.joins:
                self._last_seen[child.name] = now
            child.joins = player.joins

    def should_kill(self, child: Child, process: Process, exited: bool) -> bool:
        now = self._stopwatch.time()
        unseen = now - self._last_seen.setdefault(child.name, now)
        if self.is_over or not (exited or unseen > _FROZEN_SECONDS):
            return False
        frozen = ArenaError(f"{process.who} is frozen: it has stopped answering the server")
        cause, state = process.cause() if exited else frozen, process.state()
        # A new process would only repeat an exception, or a failure to start.
        was_killed = (state.code or 0) < 0
        repeats = state.error is not None or (exited and not (self._status.started or was_killed))
        if exited and self._restarts and self._stopwatch.since_stall() < RECOVERY_SECONDS:
            console.say(
                f"{process.who} gave up on the silent server\n"
                "restarting it from the last snapshot, if there is one"
            )
        elif repeats or not self._restarts:
            self.give_up(child, cause)
        elif child.failures == self._restarts:
            self.give_up(child, ArenaError(f"after {child.failures} restarts, {cause}"))
        else:
            child.failures += 1
            count = f"{child.failures} of {self._restarts}"
            console.say(f"{cause}\nrestarting it from the last snapshot, if there is one ({count})")
        return not self.error

    def on_killed(self, child: Child, process: Process) -> None:
        pass

    def due(self, children: Sequence[Child]) -> Sequence[Child]:
        return [child for child in children if not (child.process or self.is_over)]

    def give_up(self, child: Child, error: ArenaError) -> None:
        self.error = error


class EntrantRestarts:
    """For a tournament: an entrant is started when it is needed, and whenever it drops out.

    One that fails to join three times running is withdrawn.
    """

    def __init__(self, tournament: TournamentClient) -> None:
        self._tournament = tournament
        self._presence: dict[str, tournament_pb2.Tournament.Presence] = {}
        self._idle: set[str] = set()
        """Those that have had no match from the poll before the latest until the latest."""
        self._withdrawn: set[str] = set()
        self._stopwatch = Stopwatch(_POLL_SECONDS, LONG_STALL_SECONDS)
        self._started_at: dict[str, float] = {}
        self._missed_at: dict[str, float] = {}
        """When a process that had joined was first found not to be connected."""
        self.status = tournament_pb2.Tournament()

    @property
    def is_settled(self) -> bool:
        """Whether all who are to be kept running are connected, so that no time limit runs."""
        return all(p.connected for p in self.status.entrants if p.needed and p.entrant.supervised)

    def refresh(self, children: Sequence[Child]) -> None:
        epoch, self.status = self.status.epoch, self._tournament.status(reports_exits=True)
        now = self._stopwatch.time()
        earlier = {name: presence.idle_since for name, presence in self._presence.items()}
        self._presence = {presence.entrant.name: presence for presence in self.status.entrants}
        self._idle = {
            name
            for name, presence in self._presence.items()
            if presence.HasField("idle_since") and presence.idle_since == earlier.get(name)
        }
        for child in children:
            presence = self._presence[child.name]
            child.ticket, child.joins = presence.ticket, presence.joins
            if self.status.epoch != epoch:  # A restarted server forgets joins and withdrawals.
                self._started_at[child.name], child.earlier_joins, child.failures = now, 0, 0
                self._withdrawn.discard(child.name)

    def should_kill(self, child: Child, process: Process, exited: bool) -> bool:
        process.trim_log()
        now, recovering = self._stopwatch.time(), self._stopwatch.since_stall() < RECOVERY_SECONDS
        if child.has_joined:
            is_over = self.status.HasField("end")
            process.set_idle(child.name in self._idle and not is_over)
            if self._presence[child.name].connected or is_over:
                self._missed_at.pop(child.name, None)
                return False
            child.failures = 0
            # It may be writing its traceback. Or it may rejoin, and be killed in its next game.
            missed = now - self._missed_at.setdefault(child.name, now)
            return exited or (missed >= _REJOIN_SECONDS and not recovering)
        limit = self.status.settings.startup_seconds
        if not (exited or 0 < limit < now - self._started_at[child.name]):
            return False
        child.failures += not recovering
        if child.failures >= _ENTRANT_TRIES:
            how = "exited before it joined" if exited else f"did not join in {limit:g} s"
            why = process.breach() or f"it {how}"
            self.give_up(child, ArenaError(f"{why}, {_ENTRANT_TRIES} times running"))
        return True

    def on_killed(self, child: Child, process: Process) -> None:
        """The games from which it dropped wait for this, so that their forfeits can say why."""
        if child.has_joined:
            self._tournament.report_exit(child.name, process.breach() or "")

    def due(self, children: Sequence[Child]) -> Sequence[Child]:
        """One start for each core at a time, so that entrants in play are not made late."""
        now = self._stopwatch.time()
        starting = [c for c in children if c.process and not c.has_joined]
        # An older start is probably stuck.
        recent = sum(now - self._started_at[c.name] < _SLOW_START_SECONDS for c in starting)
        idle = [c for c in children if not (c.process or c.name in self._withdrawn)]
        due = [c for c in idle if self._presence[c.name].needed][: max(0, cores() - recent)]
        for child in due:
            self._started_at[child.name] = now
            self._missed_at.pop(child.name, None)
        return due

    def give_up(self, child: Child, error: ArenaError) -> None:
        self._withdrawn.add(child.name)
        self._tournament.withdraw(child.name, str(error))
