"""The server's tournaments, by name and by ticket."""

import asyncio
import hmac
import logging
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from marl.description import EnvDescription
from marl.errors import ArenaError, InputError, LimitError, NotFoundError, TakenError, suggestion
from marl.v1 import tournament_pb2 as pb
from marl_server.envs.interface import EnvConfig
from marl_server.matches.player import NAME, NAME_RULE
from marl_server.tournaments.entrant import Entrant
from marl_server.tournaments.formats import Pairing, TournamentFormat
from marl_server.tournaments.store import TournamentStore
from marl_server.tournaments.tournament import Tournament
from marl_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)
MAX_GAMES = 2_000_000


class TournamentRegistry:
    def __init__(self, pool: WorkerPool, factories: Mapping[str, str], data: Path | None) -> None:
        """Each is stored in `data` as NAME.sqlite or, without a folder, in memory."""
        self._pool, self._factories, self._data = pool, factories, data
        self._tournaments: dict[str, Tournament] = {}
        self._opening: set[str] = set()
        self._loading, self._closed = asyncio.Lock(), False

    def __iter__(self) -> Iterator[Tournament]:
        return iter(list(self._tournaments.values()))

    async def revive(self) -> None:
        """Resume the tournaments that were running when the last server on the folder stopped."""
        for name in self._stored_names():
            try:
                if (store := self._stored(name)) and not store.ending():
                    await self._load(name, store)
                elif store:
                    store.close()
            except ArenaError as error:
                log.error("tournament %r was not loaded: %s", name, error)
            except Exception:  # SQLite has no checksums, so a damaged file can hold anything.
                log.exception("tournament %r was not loaded", name)

    async def get(self, name: str) -> Tournament:
        """One that ended under an earlier server is loaded when it is first asked for."""
        if name not in self._tournaments:
            async with self._loading:
                if name not in self._tournaments and (store := self._stored(name)):
                    await self._load(name, store)
        if name not in self._tournaments:
            known = sorted({*self._tournaments, *self._stored_names()} - {name})
            raise NotFoundError(f"no tournament {name!r}.{suggestion(name, known)}")
        return self._tournaments[name]

    def holder(self, ticket: str) -> Entrant | None:
        for tournament in self._tournaments.values():
            for entrant in tournament.entrants.values():
                if hmac.compare_digest(entrant.ticket.encode(), ticket.encode()):
                    return entrant
        return None

    async def create(
        self, settings: pb.TournamentSettings, entrants: Sequence[pb.Entrant]
    ) -> Tournament:
        if self._stored(settings.name):
            raise TakenError(f"a tournament {settings.name!r} exists already. Resume it.")
        settings.copies = settings.copies or 1
        if not settings.HasField("seed"):
            settings.seed = secrets.randbits(63)
        return await self._open(settings, entrants, None)

    async def resume(self, name: str, entrants: Sequence[pb.Entrant], blocks: int) -> Tournament:
        store = self._stored(name)
        if not (store and (settings := store.settings())):
            raise NotFoundError(f"no tournament {name!r} is stored on this server")
        revived = self._tournaments.get(name)
        if revived and not (revived.operator_seen or revived.end or entrants or blocks):
            # Opening it anew would dismiss the entrants that have come back.
            revived.mark_operator_alive()
            return revived
        settings.name, settings.blocks = name, blocks or settings.blocks  # A file can be renamed.
        return await self._open(settings, entrants, store)

    async def close(self) -> None:
        """Stop all tournaments. Those in a data folder are only suspended."""
        self._closed = True
        await asyncio.gather(
            *(
                tournament.suspend() if self._data else tournament.stop("the server was stopped")
                for tournament in self._tournaments.values()
            )
        )
        for tournament in self._tournaments.values():
            tournament.store.close()

    def _stored_names(self) -> list[str]:
        return sorted(path.stem for path in self._data.glob("*.sqlite")) if self._data else []

    def _path(self, name: str) -> Path | None:
        if not NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a tournament: {NAME_RULE}")
        return self._data / f"{name}.sqlite" if self._data else None

    def _stored(self, name: str) -> TournamentStore | None:
        if name in self._tournaments:
            return self._tournaments[name].store
        if not ((path := self._path(name)) and path.exists()):
            return None
        return store if (store := TournamentStore(path)).settings() else None

    async def _open(
        self,
        settings: pb.TournamentSettings,
        new: Sequence[pb.Entrant],
        store: TournamentStore | None,
    ) -> Tournament:
        """Nothing is stored or stopped until all has been checked."""
        with self._opening_of(name := settings.name):
            self._pool.limits.require("copies", settings.copies, f"{settings.copies} copies are")
            config, env = await self._describe(settings)
            _check_names([entrant.name for entrant in new])
            old = [entrant for entrant, _ in store.entrants()] if store else []
            pairings = _plan(settings, env, {entrant.name: entrant for entrant in (*old, *new)})
            if name in self._tournaments:
                await self._tournaments[name].stop("the tournament is being resumed")
            store = store or TournamentStore(self._path(name))
            store.enter(settings, [(entrant, secrets.token_hex(16)) for entrant in new])
            self._tournaments[name] = Tournament(settings, env, config, pairings, store, self._pool)
            return self._tournaments[name]

    async def _load(self, name: str, store: TournamentStore) -> None:
        settings = store.settings()
        assert settings
        with self._opening_of(name):
            config, env = await self._describe(settings)
            pairings = _plan(settings, env, {e.name: e for e, _ in store.entrants()})
            self._tournaments[name] = Tournament(
                settings, env, config, pairings, store, self._pool, operator_seen=False
            )

    async def _describe(self, settings: pb.TournamentSettings) -> tuple[EnvConfig, EnvDescription]:
        config = EnvConfig.of(settings.env, self._factories, fast=not settings.no_fast)
        env = await self._pool.describe(config)
        if self._closed:
            raise ArenaError("the server is stopping")
        return config, env

    @contextmanager
    def _opening_of(self, name: str) -> Iterator[None]:
        if name in self._opening:
            raise TakenError(f"the tournament {name!r} is being opened by another call")
        self._opening.add(name)
        try:
            yield
        finally:
            self._opening.remove(name)


def check_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise InputError(f"{name!r} cannot name an entrant: use 1 to 100 printable characters")


def _check_names(names: Sequence[str]) -> None:
    for position, name in enumerate(names):
        check_name(name)
        if name in names[:position]:
            raise InputError(f"two entrants are named {name!r}")


def _plan(
    settings: pb.TournamentSettings, env: EnvDescription, entrants: Mapping[str, pb.Entrant]
) -> list[Pairing]:
    """Check the settings, fill in the format, and return who meets."""
    if len(entrants) < 2:
        raise InputError(f"a tournament needs at least two entrants, and has {len(entrants)}")
    format = TournamentFormat.of(env, settings.format)
    settings.format = format.format
    _check_numbers(settings)
    for entrant in entrants.values():
        format.entered(entrant.only)
    if (gauntlet := settings.gauntlet) and gauntlet not in entrants:
        raise NotFoundError(
            f"no entrant {gauntlet!r} for the gauntlet.{suggestion(gauntlet, entrants)}"
        )
    if settings.sprt and (len(entrants) != 2 or settings.format != "duel"):
        raise InputError("a sequential test needs a duel between exactly two entrants")

    pairings, games = [], 0
    for pairing in format.pairings({name: e.only for name, e in entrants.items()}):
        if gauntlet in ("", *pairing.names):
            pairings.append(pairing)
            games += len(pairing.seatings) * settings.blocks
        if games > MAX_GAMES:
            raise LimitError(f"a tournament has at most {MAX_GAMES:,} games. Play fewer blocks.")
    return pairings


def _check_numbers(settings: pb.TournamentSettings) -> None:
    clock = settings.clock
    times = {
        "move time": clock.move_seconds,
        "reserve": clock.reserve_seconds,
        "start-up time": settings.startup_seconds,
        "wait": settings.wait_seconds,
    }
    for name, seconds in times.items():
        if not 0 <= seconds < 1e9:
            raise InputError(f"the {name} must be 0 seconds or more, not {seconds:g}")
    if not settings.blocks:
        raise InputError("a tournament needs at least one block")
    if settings.copies > 1 and settings.HasField("clock"):
        raise InputError("a match on the clock has one copy. For --copies, give --move-time 0.")
    elos = list(settings.sprt)
    if elos and not (len(elos) == 2 and all(map(math.isfinite, elos)) and elos[0] < elos[1]):
        raise InputError(f"a sequential test needs ELO0,ELO1 with ELO0 below ELO1, not {elos}")
