"""The server's simulators: those that it starts, and those that connect with an env's ticket."""

import asyncio
import json
import secrets
import shlex
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from marl.description import Api, EnvDescription
from marl.envs.adapters import ApiViolation
from marl.envs.families import family_of
from marl.errors import ArenaError, InputError, LimitError, OutOfOrderError
from marl.system.processes import Reaper, environment
from marl.v1 import simulator_pb2 as pb
from marl_server import logs
from marl_server.envs.arguments import admit
from marl_server.envs.description import describe_batched
from marl_server.envs.interface import COMMAND, REMOTE, EnvConfig, is_simulator
from marl_server.limits import Limits
from marl_server.sessions.session import ticket_digest
from marl_server.workers.simulator import Simulator
from marl_server.workers.worker import NoWorkerError

_STANDARD_ERROR = 2
_MOST_IDLE = 3
"""Of the programs that we have started. Keeping one spares the next match its start."""
_POLL_SECONDS, _EXIT_SECONDS = 0.02, 2.0


@dataclass(eq=False)
class SimulatorTicket:
    """What a ticket serves: a remote env, or the one use for which a program was started."""

    id: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    copies: int = 0
    """How many its program was asked for."""
    program: tuple[subprocess.Popen[bytes], Reaper] | None = None
    secret: str = field(default_factory=lambda: secrets.token_hex(16))
    has_called: bool = False
    fault: ArenaError | None = None
    """Why the latest simulator with it was refused or dropped."""


class SimulatorPool:
    listen: Callable[[], Awaitable[str]]
    """Gives the address at which a program on this machine reaches the server."""
    is_reachable = False
    """Whether remote simulators can connect yet."""

    def __init__(self, limits: Limits, factories: Mapping[str, str]) -> None:
        self._limits, self._factories = limits, factories
        self.remote = {id: SimulatorTicket(id) for id in factories if factories[id] == REMOTE}
        self._tickets = {ticket_digest(ticket.secret): ticket for ticket in self.remote.values()}
        self._connected: dict[Simulator, SimulatorTicket] = {}
        self._idle: list[Simulator] = []
        self._ending: set[asyncio.Task[None]] = set()

    def serves(self, id: str) -> bool:
        return id in self.remote or self._command(id) is not None

    def holder(self, secret: str) -> SimulatorTicket | None:
        return self._tickets.get(ticket_digest(secret))

    def has_idle(self, id: str) -> bool:
        return any(self._connected[simulator].id == id for simulator in self._idle)

    def listing(self, id: str) -> tuple[Api, str]:
        """An env's api, if one of its simulators is there to say, and what it needs."""
        found = [simulator for simulator, ticket in self._connected.items() if ticket.id == id]
        needs = "a simulator to connect" if id in self.remote and not found else ""
        return "aec" if found and found[0].env.turn_based else "parallel", needs

    def connect(self, ticket: SimulatorTicket, first: pb.SimulateRequest) -> Simulator:
        """Take in a simulator by its first message."""
        try:
            simulator = self._declared(ticket, first)
        except ArenaError as error:
            ticket.fault = error
            raise
        self._connected[simulator] = ticket
        self._idle.append(simulator)
        logs.event("simulator connected", env=ticket.id, copies=simulator.copies)
        return simulator

    async def describe(self, config: EnvConfig, copies: int) -> EnvDescription:
        if not (found := self._all_for(config)):
            self.release(await self.acquire(config, copies))
            found = self._all_for(config)
        env = describe_batched(found[0].env, config, found[0].env.masked)
        if config.id in self.remote:
            return replace(env, max_copies=sum(simulator.copies for simulator in found))
        return env

    async def acquire(self, config: EnvConfig, copies: int) -> Simulator:
        """One for up to so many copies. It may have more, or fewer."""
        candidates = self._all_for(config)
        if ticket := self.remote.get(config.id):
            return await self._wait_for_remote(ticket, copies)
        for simulator in filter(self._idle.__contains__, candidates):
            if copies in (simulator.copies, self._connected[simulator].copies):
                self._idle.remove(simulator)
                return simulator
        return await self._start(config, copies)

    def release(self, simulator: Simulator) -> None:
        """Take back one that holds no copies."""
        if simulator.idle:
            self._idle.append(simulator)
        else:
            simulator.kill()
        started = [each for each in self._idle if self._connected[each].program]
        for spare in started[:-_MOST_IDLE]:
            spare.kill()

    async def close(self) -> None:
        for simulator in list(self._connected):
            simulator.kill()
        for ticket in list(self._tickets.values()):
            self._end_program(ticket)
        await asyncio.gather(*self._ending)

    def _command(self, id: str) -> list[str] | None:
        if source := self._factories.get(id):
            return shlex.split(source.removeprefix(COMMAND)) if is_simulator(source) else None
        python = (family := family_of(id)) and family.own_python
        return [str(python), "-P", "-m", "marl_client.simulator", id] if python else None

    def _all_for(self, config: EnvConfig) -> list[Simulator]:
        if config.id not in self.remote:
            kwargs = admit(config.id, config.kwargs, {})
        elif kwargs := {k: v for k, v in config.kwargs.items() if k != "render_mode"}:
            raise InputError(
                f"env {config.id!r} takes no arguments: its simulators are started elsewhere"
            )
        wanted = config.id, json.dumps(kwargs)
        return [s for s, t in self._connected.items() if (t.id, json.dumps(t.kwargs)) == wanted]

    def _declared(self, ticket: SimulatorTicket, first: pb.SimulateRequest) -> Simulator:
        if first.HasField("failure"):
            raise InputError(f"the simulator of env {ticket.id!r} failed:\n{first.failure}")
        if not first.HasField("declaration"):
            raise InputError("a simulator's first message must be its `declaration`")
        if ticket.program and ticket in self._connected.values():
            raise OutOfOrderError("a program that the server has started can be one simulator")
        self._limits.require("workers", len(self._connected) + 1, "one more simulator is")
        config = EnvConfig(ticket.id, ticket.kwargs)
        try:
            simulator = Simulator(first.declaration, self._limits, self._forget)
            describe_batched(simulator.env, config, simulator.env.masked)
        except (ApiViolation, InputError) as error:
            kind = LimitError if isinstance(error, LimitError) else InputError
            raise kind(f"env {ticket.id!r}, in its simulator's declaration: {error}") from None
        for other in self._all_for(config)[:1]:
            simulator.env.require_like(other.env, ticket.id)
        return simulator

    def _forget(self, simulator: Simulator) -> None:
        ticket = self._connected.pop(simulator)
        if simulator in self._idle:
            self._idle.remove(simulator)
        if simulator.fault:
            ticket.fault = simulator.fault
            logs.event("simulator dropped", env=ticket.id, reason=str(simulator.fault))
        self._end_program(ticket)

    def _take_idle(self, ticket: SimulatorTicket) -> Simulator | None:
        if found := next((each for each in self._idle if self._connected[each] is ticket), None):
            self._idle.remove(found)
        return found

    async def _wait_for_remote(self, ticket: SimulatorTicket, copies: int) -> Simulator:
        if not self.is_reachable:
            raise OutOfOrderError(f"the simulators of env {ticket.id!r} have yet to connect")
        deadline = time.monotonic() + self._limits.startup_seconds
        while not (simulator := self._take_idle(ticket)):
            if time.monotonic() > deadline:
                busy = sum(s.copies for s, own in self._connected.items() if own is ticket)
                found = f"needs a simulator for {copies:,} more copies than the {busy:,} in use"
                last = f" The last was dropped: {ticket.fault}" if ticket.fault else ""
                raise (NoWorkerError if busy else LimitError)(
                    f"env {ticket.id!r} {found if busy else 'has no simulator'}, and the wait for "
                    f"one to connect is {self._limits.beyond('startup_seconds')}{last}"
                )
            await asyncio.sleep(_POLL_SECONDS)
        return simulator

    async def _start(self, config: EnvConfig, copies: int) -> Simulator:
        command, limits = self._command(config.id), self._limits
        assert command
        ticket = SimulatorTicket(config.id, dict(config.kwargs), copies)
        variables = {"MARL_SERVER": await self.listen(), "MARL_TICKET": ticket.secret}
        variables |= {"MARL_COPIES": str(copies), "MARL_KWARGS": json.dumps(ticket.kwargs)}
        try:
            process = subprocess.Popen(
                command,
                env=environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"env {config.id!r}: cannot start it: {error.strerror}") from None
        ticket.program = process, Reaper(process)
        self._tickets[ticket_digest(ticket.secret)] = ticket
        try:
            began = time.monotonic()
            while not (simulator := self._take_idle(ticket)):
                if fault := ticket.fault or self._why_not_declared(ticket, process, began):
                    raise fault
                await asyncio.sleep(_POLL_SECONDS)
            needed = -(-copies // simulator.copies)
            limits.require("workers", needed, f"{needed:,} simulators, for {copies:,} copies, are")
        except BaseException:
            self._end_program(ticket)
            raise
        return simulator

    def _why_not_declared(
        self, ticket: SimulatorTicket, process: subprocess.Popen[bytes], began: float
    ) -> ArenaError | None:
        """None while it still may be. Once it has called, it has time to build and compile."""
        who, limit = f"the simulator of env {ticket.id!r}", "startup_seconds"
        if (code := process.poll()) is not None:
            how = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            return InputError(f"{who} {how} before it had declared its agents")
        waiting = "has not connected"
        if ticket.has_called:
            waiting, limit = "has not declared its agents", "step_seconds"
        if time.monotonic() - began > getattr(self._limits, limit):
            return LimitError(f"{who} {waiting}, and the wait is {self._limits.beyond(limit)}")
        return None

    def _end_program(self, ticket: SimulatorTicket) -> None:
        """It gets a moment to close its env, once its stream has ended."""

        async def end(process: subprocess.Popen[bytes], reaper: Reaper) -> None:
            until = time.monotonic() + _EXIT_SECONDS * ticket.has_called
            while process.poll() is None and time.monotonic() < until:
                await asyncio.sleep(_POLL_SECONDS)
            reaper.kill()

        if ticket.program and self._tickets.pop(ticket_digest(ticket.secret), None):
            self._ending.add(task := asyncio.create_task(end(*ticket.program)))
            task.add_done_callback(self._ending.discard)
