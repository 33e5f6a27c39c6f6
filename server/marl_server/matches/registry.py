"""The server's matches, by name and by ticket, and a client's way into one."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from marl.errors import (
    AccessError,
    ArenaError,
    ForbiddenError,
    InputError,
    NotFoundError,
    OutOfOrderError,
    TakenError,
    suggestion,
)
from marl.v1 import match_pb2 as pb
from marl.v1 import play_pb2
from marl.v1.play_pb2 import End
from marl.wire.envs import encode_groups
from marl_server import logs
from marl_server.envs.interface import EnvConfig, EpisodeSchedule
from marl_server.limits import Limits
from marl_server.matches.match import STOPPED, Match
from marl_server.matches.player import NAME, NAME_RULE, Player
from marl_server.matches.snapshots import Snapshot
from marl_server.matches.store import MatchFile, MatchStore
from marl_server.sessions.session import Outbox, ticket_digest
from marl_server.tables.registry import TableRegistry
from marl_server.workers.pool import WorkerPool
from marl_server.workers.runners import start_runner

log = logging.getLogger(__name__)
GRACE_SECONDS = 30.0
_DRAIN_SECONDS = 20.0


class MatchRegistry:
    def __init__(
        self, pool: WorkerPool, tables: TableRegistry, factories: Mapping[str, str]
    ) -> None:
        self._pool, self._tables, self._factories = pool, tables, factories
        self._matches: dict[str, Match] = {}
        self._opening: set[str] = set()
        self._holders: dict[bytes, tuple[Match, Player]] = {}
        self._limits, self._closed = pool.limits, False
        self._store: MatchStore | None = None
        self._unloaded: dict[str, Path] = {}
        self._deleted = asyncio.Event()
        self._past = Counter[str]()  # Deleted matches' counts, less restored ones' starting counts.
        self.on_delete: Callable[[Match], None] = lambda _: None
        """The live page's, if there is one."""

    def __iter__(self) -> Iterator[Match]:
        return iter(list(self._matches.values()))

    async def open(self, folder: Path) -> None:
        """Bring back the training matches in a folder, and from now on keep all of them there."""
        store = MatchStore(folder, self._limits.save_seconds)
        for file in store.files():
            try:
                await self._recover(file)
            except ArenaError as error:
                log.error("the match in %s was not loaded, and is left there: %s", file.path, error)
                self._unloaded[file.name] = file.path
        self._store = store

    def get(self, name: str) -> Match:
        if name not in self._matches:
            raise NotFoundError(f"no match {name!r}.{suggestion(name, self._matches)}")
        self.touch(name)
        return self._matches[name]

    def played(self) -> Counter[str]:
        """The steps, episodes and voided episodes of all matches since the server started."""
        total = self._past.copy()
        for match in self:
            total.update(_counts(match))
        return total

    def touch(self, name: str) -> None:
        """Mark the match as in use, if there is one of that name."""
        if name in self._matches:
            self._matches[name].used_at = time.monotonic()

    def holder(self, ticket: str) -> tuple[Match, Player]:
        if holder := self._holders.get(ticket_digest(ticket)):
            return holder
        raise AccessError("the secret is neither this server's token nor a ticket for its matches")

    def update_ticket(self, match: Match, player: Player) -> None:
        """Make a player's ticket valid or not, as it has joined or given up its seats."""
        if self._matches.get(match.settings.name) is match and player in match.roster:
            self._holders[ticket_digest(player.ticket)] = match, player
        elif self._holders.get(ticket_digest(player.ticket)) == (match, player):
            del self._holders[ticket_digest(player.ticket)]

    async def create(self, settings: pb.MatchSettings, snapshot: Snapshot | None = None) -> Match:
        _check_settings(settings, self._limits)
        name, count = settings.name, len(self._matches) + len(self._opening)
        self._limits.require("matches", count + 1, "delete a match first: one more is")
        if name in self._matches or name in self._opening:
            raise TakenError(f"a match {name!r} exists already. Delete it, or use another name.")
        if (path := self._unloaded.get(name)) and path.exists():
            raise TakenError(
                f"a match {name!r} is in {path}, which was not loaded: the server's log says why. "
                "Move it away to use the name again."
            )
        self._opening.add(name)
        try:
            match = await self._open(settings, snapshot)
            # A remote env's simulators would not be there when the match was loaded.
            if self._store and settings.training and not match.env.max_copies:
                match.file = self._store.new(name)
            self._matches[name] = match
        finally:
            self._opening.remove(name)
        for player in match.reserved:
            self.update_ticket(match, player)
        if snapshot:
            self._past.subtract(_counts(match))
        if self._closed:
            self.delete(name, STOPPED)
            raise OutOfOrderError("the server is stopping")
        logs.event("match created", match=name, env=settings.env.id, copies=settings.copies)
        await match.store()
        return match

    async def restore(self, snapshot: Snapshot, name: str, steps: int) -> Match:
        for player in snapshot.players:
            if holder := self._holders.get(ticket_digest(player.ticket)):
                raise TakenError(f"match {holder[0].settings.name!r} has the snapshot's tickets")
        settings = snapshot.settings
        settings.name, settings.steps = name, steps or settings.steps
        _check_settings(settings, self._limits)
        settings.ClearField("players")
        settings.players.extend(encode_groups(player.seats for player in snapshot.players))
        copies, unfinished = np.arange(settings.copies), snapshot.unfinished
        if not np.array_equal(unfinished % settings.copies, copies) or any(unfinished < 0):
            raise InputError("the snapshot is damaged: it lacks an episode for each copy")
        return await self.create(settings, snapshot)

    def delete(self, name: str, why: str = "the operator deleted the match") -> None:
        if file := self.get(name).file:
            file.remove()
        self._close(name, why)
        logs.event("match deleted", match=name, reason=why)

    def _close(self, name: str, why: str) -> None:
        """Forget a match, but leave its file as it is."""
        match = self._matches[name]
        match.file = None
        match.stop(End.REASON_DELETED, why)
        self.on_delete(match)
        match.release()
        self._past.update(_counts(self._matches.pop(name)))
        for player in match.roster.players:
            self.update_ticket(match, player)
        self._deleted.set()

    async def reclaim(self) -> None:
        """Until cancelled, delete the matches that have had no player and no calls for long."""
        patience = self._limits.abandoned_seconds
        while True:
            due = time.monotonic() + (pause := min(patience / 4, 10))
            await asyncio.sleep(pause)
            for match in self:
                match.used_at += time.monotonic() - due  # Nobody could use it during a stall.
                playing = not match.end and any(player.send for player in match.roster.players)
                if not playing and time.monotonic() - match.used_at > patience:
                    self.delete(match.settings.name, f"nobody used it for {patience:g} s")

    async def close(self) -> None:
        """End all matches. A training match first gets time to be stored, or to be fetched."""
        self._closed = True
        await asyncio.gather(*map(self._drain, self))

    async def _drain(self, match: Match) -> None:
        name = match.settings.name
        is_watched = match.watchers and match.settings.training
        if match.started and (is_watched or match.file):
            match.drain()
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    await asyncio.shield(match.settled())
                    while is_watched and name in self._matches:
                        self._deleted.clear()
                        await self._deleted.wait()
        if name in self._matches:
            self._close(name, STOPPED)

    async def _recover(self, file: MatchFile) -> None:
        stored = await asyncio.to_thread(file.read, self._tables.spool)
        stored.void_open_episodes()
        name = stored.snapshot.settings.name
        match = await self.restore(stored.snapshot, name, steps=0)
        match.recover(stored)
        match.file = file
        logs.event("match recovered", match=name, steps=match.ticks.steps)

    async def _open(self, settings: pb.MatchSettings, snapshot: Snapshot | None) -> Match:
        config = EnvConfig.of(
            settings.env,
            self._factories,
            grant_info=settings.grant_info,
            grant_state=settings.grant_state,
            fast=not settings.no_fast,
            voids=True,
        )
        # A simulator that is started to describe the env goes on to play the first half.
        copies = max(1, settings.copies // 2) if settings.pipeline else settings.copies
        env = await self._pool.describe(config, copies)
        first = snapshot.unfinished if snapshot else np.arange(settings.copies, dtype=np.int64)
        schedule = EpisodeSchedule(settings.seed, settings.copies, first, settings.episodes or None)
        runner = start_runner(
            self._pool, env, settings.copies, settings.workers, pipeline=settings.pipeline
        )
        match = Match(settings, env, schedule, runner, self._tables, self._limits)
        try:
            await match.open(await runner.open(config, schedule), snapshot)
        except BaseException:
            runner.close()
            raise
        return match


def _counts(match: Match) -> dict[str, int]:
    ticks = match.ticks
    return {"steps": ticks.steps, "episodes": ticks.episodes, "voided": ticks.voided}


def _check_settings(settings: pb.MatchSettings, limits: Limits) -> None:
    """Check the settings, and fill in the defaults."""
    if not NAME.fullmatch(settings.name):
        raise InputError(f"{settings.name!r} cannot name a match: {NAME_RULE}")
    limits.require("copies", settings.copies, f"{settings.copies:,} copies are")
    limits.require("workers", settings.workers, f"{settings.workers:,} workers are")
    settings.copies = settings.copies or 1
    if not settings.HasField("grace_seconds"):
        settings.grace_seconds = GRACE_SECONDS
    if not 0 <= settings.grace_seconds < 1e9:
        raise InputError(f"grace must be 0 seconds or more, not {settings.grace_seconds:g}")


class MatchParticipant:
    """Implements `Participant` for seats in a match."""

    _match: Match
    _player: Player

    def __init__(self, matches: MatchRegistry, holder: tuple[Match, Player] | None) -> None:
        """`holder` is whom the client's ticket names; None for the operator."""
        self._matches, self._holder = matches, holder

    def check_join(self, join: play_pb2.Join) -> None:
        if self._holder:
            match, player = self._holder
            if join.match not in ("", match.settings.name) or set(join.seats) - set(player.seats):
                raise ForbiddenError("a ticket opens only its own seats: send an empty Join")

    def join(self, join: play_pb2.Join, outbox: Outbox) -> None:
        who: Player | list[str]
        if self._holder:
            match, who = self._holder
        elif join.match:
            match, who = self._matches.get(join.match), list(join.seats)
        else:
            raise InputError("a Join needs a match's name, or a ticket in the call's metadata")
        self._match, self._player = match, match.join(who, outbox.send, whole=join.whole)
        self._matches.update_ticket(match, self._player)

    def receive(self, request: play_pb2.PlayRequest) -> None:
        if self._match.end:
            return  # The client sent this before it received the End.
        if request.HasField("act"):
            self._player.act(request.act)
        elif request.HasField("ready"):
            self._match.ready(self._player, request.ready)
        else:
            self._player.saved(request.saved)

    def leave(self, how: str, *, at_fault: bool) -> None:
        self._match.leave(self._player, how)
        self._matches.update_ticket(self._match, self._player)

    def set_away(self, away: bool) -> None:
        self._player.away = away
        self._player.joins += not away
        name, what = self._match.settings.name, "player dropped" if away else "player rejoined"
        if not self._match.end:
            logs.event(what, match=name, seats=list(self._player.seats))

    def table(self) -> str | None:
        """The name of the table that the ticket opens."""
        return self._holder[0].teams.table_of(self._holder[1]) if self._holder else None

    def key(self) -> object:
        return self._holder[1] if self._holder else self._player

    def grace(self) -> float:
        """0 before the first tick, so that another client can take the seats at once."""
        return self._match.settings.grace_seconds if self._match.started else 0.0
