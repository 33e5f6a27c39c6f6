"""Runs one match from start to end: creates it, starts its players, follows it and deletes it."""

import contextlib
import csv
import io
import secrets
import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from marl.errors import ArenaError, NotFoundError
from marl.replay.storage import Content
from marl.system.files import replacing
from marl.system.processes import cores
from marl.v1 import match_pb2 as pb
from marl.v1.play_pb2 import End
from marl.wire.envs import encode_groups
from marl_arena import console
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.process import AgentProcess
from marl_arena.launch.ray_process import RayProcess, gpu_shares, server_address
from marl_arena.launch.server import OperatorConnection
from marl_arena.launch.supervisor import Child, PlayerRestarts, Supervisor
from marl_arena.runs.files import as_cell
from marl_client.connection import ConnectionLostError
from marl_client.services import MatchClient
from marl_server.workers import ray_cluster

_RESTARTS = 3
"""For each player of a training match."""
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 3.0
_MOST_THREADS = 4


def unique_name(purpose: str) -> str:
    """A name that will not clash with others on a shared server."""
    return f"{purpose}-{secrets.token_hex(4)}"


class HostedMatch:
    """A match and its players' processes. The end of its `with` block deletes and ends them."""

    def __init__(
        self,
        connection: OperatorConnection,
        settings: pb.MatchSettings,
        specs: Sequence[AgentSpec],
        warnings: console.Warnings,
        snapshot: Mapping[str, Content] | None = None,
    ) -> None:
        """Given the files of a `snapshot`, the match goes on from there."""
        self.name, settings.followed = settings.name, True
        settings.players.extend(encode_groups(spec.seats for spec in specs))
        self._connection, self._specs, self._warnings = connection, specs, warnings
        for warning in filter(None, (spec.warning for spec in specs)):
            warnings.add(warning)
        self._matches = MatchClient(connection)
        restarts = _RESTARTS if settings.training else 0
        self._policy = PlayerRestarts(self._matches, self.name, restarts)
        self._supervisor = Supervisor(self._policy)
        self._cursor = 0
        self._untold = {n for n, spec in enumerate(specs) if spec.agent.kind == "learner"}
        """The players whose choice of a device has yet to be shown."""
        self.status, self._tickets = connection.retry(lambda: self._create(settings, snapshot))

    @property
    def stopped(self) -> bool:
        """Whether the match was ended from outside, as by a server that is stopping."""
        return self.status.end.reason == End.REASON_DELETED

    def start_players(self, folder: Path) -> None:
        """Their logs, and the tickets of those that are remote, go in `folder`."""
        players = list(zip(self._specs, self._tickets, strict=True))
        for child in children(self._connection, players, folder / "logs"):
            self._supervisor.children.append(child)
            child.start()
        # On a thread, because the server's grace runs out even while our caller is busy.
        threading.Thread(target=self._supervise, daemon=True).start()
        remote = {" ".join(s.seats): ticket for s, ticket in players if s.agent.kind == "remote"}
        if remote:
            invite(remote, "seats", self._connection.agent_flags, folder / "tickets.csv")
        for spec, ticket in players:
            if spec.agent.kind == "human":
                invite_person(" ".join(spec.seats), ticket, self._connection)

    def follow(self) -> Iterator[list[pb.ReadResultsResponse]]:
        """The new results, a few times a second. Raises if the match does not reach its budget."""
        voided, warned = self.status.voided, False
        for status in self._matches.watch(self.name):
            self.status = status
            self._warnings.update(status.warnings)
            self._tell_devices()
            if status.voided > voided and not (warned or status.end.reason == End.REASON_FAILED):
                console.say(f"an episode is void, and the match goes on: {status.void_reason}")
                warned = True
            try:
                pages = self.results()
            except NotFoundError:  # It has been deleted, and its last status says why.
                continue
            yield pages
            # The server would wait for one that has died to rejoin, but we know that it will not.
            if self._policy.error and not self.refresh().HasField("end"):
                raise self._policy.error
        if self.status.end.reason == End.REASON_LEFT:
            self._supervisor.wait(_EXIT_SECONDS)
            failures = (process.failure() for process in self._supervisor.processes)
            raise next(filter(None, failures), ArenaError(self.status.end.detail))
        if self.status.end.reason != End.REASON_FINISHED:
            raise ArenaError(self.status.end.detail)

    def refresh(self) -> pb.Match:
        """Bring `status` up to date: `follow` lags while its caller is busy."""
        self.status = self._matches.get(self.name)
        self._warnings.update(self.status.warnings)
        return self.status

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
            self._supervisor.stop()
            with contextlib.suppress(ArenaError):
                if not isinstance(error, ConnectionLostError):  # Do not retry a lost server.
                    self._matches.discard(self.name)
            if self.status.end.reason == End.REASON_FINISHED:
                self._supervisor.wait(_EXIT_SECONDS)  # Agents may have files to close.
        finally:
            self._supervisor.kill()

    def _tell_devices(self) -> None:
        for number in sorted(self._untold):
            if choice := device_choice(self.status.players[number].about):
                self._untold.remove(number)
                self._warnings.note(f"{self._specs[number].label} {choice}")

    def _supervise(self) -> None:
        # A lost server is for our caller to report. Its channel, once closed, raises ValueError.
        with contextlib.suppress(ArenaError, ValueError):
            while not (self._policy.is_over or self._supervisor.stopped.wait(_POLL_SECONDS)):
                self._supervisor.poll()

    def _create(
        self, settings: pb.MatchSettings, snapshot: Mapping[str, Content] | None
    ) -> tuple[pb.Match, Sequence[str]]:
        try:
            created = (
                self._matches.restore(
                    snapshot,
                    self.name,
                    settings.steps,
                    settings.snapshot_every,
                    settings.workers,
                    settings.followed,
                )
                if snapshot
                else self._matches.create(settings)
            )
        except ConnectionLostError:  # The match may exist, but its tickets are lost.
            self._matches.discard(self.name)
            raise
        return created.match, created.tickets


def children(
    connection: OperatorConnection, players: Sequence[tuple[AgentSpec, str]], logs: Path
) -> Iterator[Child]:
    """How to start each player, given with its ticket, unless it joins by itself."""
    if on_ray := [(spec, ticket) for spec, ticket in players if spec.on_ray]:
        address, tls_ca = server_address(connection), connection.public_ca
        shares = gpu_shares([spec for spec, _ in on_ray], ray_cluster.gpus(free=True))
        # Large shares first, as `gpus_needed` packs them.
        for (spec, ticket), gpus in sorted(zip(on_ray, shares, strict=True), key=lambda p: -p[1]):
            on_node = partial(RayProcess, spec, address, logs=logs, gpus=gpus, tls_ca=tls_ca)
            yield Child(spec.seats[0], on_node, ticket)

    local = [p for p in players if not (p[0].on_ray or p[0].agent.joins_by_itself)]
    # A GPU that is named is reserved when its player starts, so those start first.
    local.sort(key=lambda player: player[0].device == "auto")
    threads = threads_each(sum(spec.agent.kind != "random" for spec, _ in local))
    start = partial(
        AgentProcess,
        logs=logs,
        threads=threads,
        tls_ca=connection.tls_ca,
        sockets=connection.sockets,
    )
    for spec, ticket in local:
        yield Child(spec.seats[0], partial(start, spec, connection.address), ticket)


def device_choice(about: Mapping[str, str]) -> str | None:
    """What `--device auto` chose for a player and why, where there was a GPU to choose."""
    reason = about.get("device_reason")
    return f"runs on {about['device']}: {reason}" if reason else None


def threads_each(busy: int) -> int:
    """For so many agents. Threads change a learner's rounding, so the workers must not matter."""
    return min(max(1, (cores() - 1) // max(1, busy)), _MOST_THREADS)


def invite_person(who: str, ticket: str, connection: OperatorConnection) -> None:
    console.say(f"{who} waits for a person at {connection.link(ticket)}")


def invite(tickets: Mapping[str, str], heading: str, flags: Sequence[str], path: Path) -> None:
    """Show, and keep in a file, how each remote player joins."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((heading, "ticket", "command"))
    for who, ticket in tickets.items():
        line = shlex.join(["marl", "agent", "AGENT", *flags, "--ticket", ticket])
        writer.writerow((as_cell(who), ticket, line))
        console.say(f"{who} waits for: {line}")
    with replacing(path, secret=True) as file:
        file.write(text.getvalue().encode())
