"""The server's tournaments, by name and by ticket."""

import asyncio
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from marl.errors import ArenaError, InputError, NotFoundError, TakenError, suggestion
from marl.v1 import tournament_pb2 as pb
from marl_server import logs
from marl_server.envs.interface import EnvConfig
from marl_server.matches.player import NAME, NAME_RULE
from marl_server.sessions.session import ticket_digest
from marl_server.sessions.timers import Timer
from marl_server.tournaments.entrant import Entrant
from marl_server.tournaments.ladder import Ladder
from marl_server.tournaments.plan import Plan, amended
from marl_server.tournaments.store import Contents, TournamentStore
from marl_server.tournaments.tournament import Tournament
from marl_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)


class TournamentRegistry:
    """It holds a tournament until that has ended, and has not been asked for in a long time."""

    def __init__(self, pool: WorkerPool, factories: Mapping[str, str], data: Path | None) -> None:
        """Each is stored in `data` as NAME.sqlite or, without a folder, in memory."""
        self._pool, self._factories, self._data = pool, factories, data
        self._tournaments: dict[str, Tournament] = {}
        self._entrants: dict[bytes, Entrant] = {}
        """By their tickets' SHA-256, so that a lookup's time tells nothing of any ticket."""
        self._reclaims: dict[str, Timer] = {}
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._closed = False

    def __iter__(self) -> Iterator[Tournament]:
        return iter(list(self._tournaments.values()))

    async def revive(self) -> None:
        """Resume the tournaments that were running when the last server on the folder stopped."""
        for name in self.stored_names():
            try:
                if TournamentStore(self.path(name)).is_under_way():
                    await self.get(name)
            except ArenaError as error:
                log.error("tournament %r was not loaded: %s", name, error)
            except Exception:  # The first format has no checksums, so it can hold anything.
                log.exception("tournament %r was not loaded", name)

    async def get(self, name: str) -> Tournament:
        """One that is only in the data folder is loaded."""
        if name not in self._tournaments:
            async with self._lock(name):
                return await self._get(name)
        return await self._get(name)

    def holder(self, ticket: str) -> Entrant | None:
        return self._entrants.get(ticket_digest(ticket))

    async def create(
        self, settings: pb.TournamentSettings, entrants: Sequence[pb.Entrant]
    ) -> Tournament:
        async with self._lock(name := settings.name):
            if name in self._tournaments or await self._load(name):
                raise TakenError(f"a tournament {name!r} exists already. Resume it.")
            settings.copies = settings.copies or 1
            if not settings.HasField("seed"):
                settings.seed = secrets.randbits(63)
            plan = await self._plan(amended(Contents(settings), entrants))
            store = TournamentStore(path := self.path(name))
            try:
                store.enter(plan.contents.settings, entrants, plan.contents.tickets)
            except ArenaError:
                if path:
                    path.unlink(missing_ok=True)
                raise
            return self._hold(plan, store)

    async def preview(
        self, name: str, entrants: Sequence[pb.Entrant], blocks: int, remove: Sequence[str] = ()
    ) -> Plan:
        """What `resume` would play. It is refused for the same reasons, and changes nothing."""
        return (await self.get(name)).plan.amended(entrants, blocks, remove)

    async def resume(
        self, name: str, entrants: Sequence[pb.Entrant], blocks: int, remove: Sequence[str] = ()
    ) -> Tournament:
        async with self._lock(name):
            if name in self._tournaments and self._tournaments[name].end:
                await self._load(name)  # Nothing is added to a file that was damaged meanwhile.
            old = await self._get(name)
            if old.awaits_operator and not (entrants or blocks or remove):
                # Opening it anew would dismiss the entrants that have come back.
                old.mark_operator_alive()
                return old
            self._require_open()
            # Nothing is awaited until the new one is held, so the old one finishes no more games.
            plan = old.plan.amended(entrants, blocks, remove)
            old.store.enter(plan.contents.settings, entrants, plan.contents.tickets, remove)
            old.supersede()
            self._drop(name)
            tournament = self._hold(plan, old.store)
        await old.suspend()
        return tournament

    async def update_ladder(
        self, name: str, add: Sequence[pb.Entrant], retire: Sequence[str]
    ) -> Ladder:
        async with self._lock(name):
            if not isinstance(ladder := await self._get(name), Ladder):
                raise InputError(f"{name!r} is not a ladder. Resume it to change its entrants.")
            self._require_open()
            ladder.update(add, retire)
            self._admit(ladder)
            return ladder

    async def close(self) -> None:
        """Stop all tournaments. Those in a data folder are only suspended."""
        self._closed = True
        await asyncio.gather(
            *(
                tournament.suspend() if self._data else tournament.stop("the server was stopped")
                for tournament in self
            )
        )
        for tournament in self:
            tournament.store.close()
        for timer in self._reclaims.values():
            timer.cancel()

    async def _get(self, name: str) -> Tournament:
        if name in self._tournaments:
            self._reclaim_later(name)
            return self._tournaments[name]
        if not (contents := await self._load(name)):
            known = sorted({*self._tournaments, *self.stored_names()} - {name})
            raise NotFoundError(f"no tournament {name!r}.{suggestion(name, known)}")
        contents.settings.name = name  # A file can be renamed.
        plan = await self._plan(contents)
        return self._hold(plan, TournamentStore(self.path(name)), operator_seen=False)

    async def _load(self, name: str) -> Contents | None:
        path = self.path(name)
        return (
            await asyncio.to_thread(TournamentStore(path).load) if path and path.exists() else None
        )

    async def _plan(self, contents: Contents) -> Plan:
        settings = contents.settings
        self._pool.limits.require("copies", settings.copies, f"{settings.copies} copies are")
        config = EnvConfig.of(settings.env, self._factories, fast=not settings.no_fast)
        env = await self._pool.describe(config)
        self._require_open()
        return Plan.of(contents, config, env)

    def _hold(
        self, plan: Plan, store: TournamentStore, *, operator_seen: bool = True
    ) -> Tournament:
        name = plan.contents.settings.name
        kind = Ladder if plan.contents.settings.ladder else Tournament
        self._tournaments[name] = tournament = kind(
            plan, store, self._pool, lambda: self._reclaim_later(name), operator_seen=operator_seen
        )
        self._admit(tournament)
        self._reclaim_later(name)
        return tournament

    def _admit(self, tournament: Tournament) -> None:
        """Let its entrants' tickets open it."""
        for entrant in tournament.entrants.values():
            # A copy of a file has the same tickets. They open the one that is under way.
            if not (tournament.end and self.holder(entrant.ticket)):
                self._entrants[ticket_digest(entrant.ticket)] = entrant

    def _drop(self, name: str) -> None:
        for entrant in self._tournaments.pop(name).entrants.values():
            if self.holder(entrant.ticket) is entrant:
                del self._entrants[ticket_digest(entrant.ticket)]
        if timer := self._reclaims.pop(name, None):
            timer.cancel()

    def _reclaim_later(self, name: str) -> None:
        def reclaim() -> None:
            self._drop(name)
            logs.event("tournament reclaimed", tournament=name)

        if self._tournaments[name].end and not self._closed:
            if name in self._reclaims:
                self._reclaims[name].cancel()
            self._reclaims[name] = Timer(self._pool.limits.abandoned_seconds, reclaim)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _require_open(self) -> None:
        if self._closed:
            raise ArenaError("the server is stopping")

    def stored_names(self) -> list[str]:
        return sorted(path.stem for path in self._data.glob("*.sqlite")) if self._data else []

    def path(self, name: str) -> Path | None:
        if not NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a tournament: {NAME_RULE}")
        return self._data / f"{name}.sqlite" if self._data else None
