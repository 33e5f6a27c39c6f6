"""A tournament under way: it books a match whenever its entrants are free."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterable

from marl import children
from marl.description import EnvDescription
from marl.errors import ArenaError, NotFoundError, suggestion
from marl.ratings.games import Forfeit
from marl.ratings.sequential import sequential_test
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End, Start
from marl.wire.envs import encode_description, encode_groups
from marl_server import logs
from marl_server.envs.copies import Recipe
from marl_server.tournaments.bout import Bout, Results, Venue, unplayed
from marl_server.tournaments.entrant import Entrant
from marl_server.tournaments.fixtures import TRIES, Fixtures
from marl_server.tournaments.formats import Arrangement, Pairing
from marl_server.tournaments.store import Store, StoreError
from marl_server.workers.pool import Pool

log = logging.getLogger(__name__)
_GAMES_PER_COPY = 20
"""In one match. More spare its start-up, and fewer keep all pairings abreast."""
_HOPELESS_VOIDS = 5 * TRIES


class Tournament:
    def __init__(
        self,
        settings: pb.TournamentSettings,
        env: EnvDescription,
        recipe: Recipe,
        pairings: Iterable[Pairing],
        store: Store,
        pool: Pool,
        *,
        attended: bool = True,
    ) -> None:
        """Begin to play the games that the store lacks, unless it says that the tournament ended.

        Until it is `attended`, nobody forfeits for being absent.
        """
        self.settings, self.store = settings, store
        self.games = store.games()
        self.end, self.attended = store.ending(), attended
        self._epoch, self._voids = secrets.randbits(32), store.voids()
        self._changed = asyncio.Event()
        self.entrants = {
            entry.name: Entrant(entry, ticket, self._changed.set)
            for entry, ticket in store.entrants()
        }
        start = Start(match=settings.name, env=encode_description(env))
        if settings.HasField("clock"):
            start.clock.CopyFrom(settings.clock)
        sides = Arrangement.of(env, settings.format).sides
        self._venue = Venue(settings, env, sides, recipe, start, pool, self._keep)
        per_match = _GAMES_PER_COPY * settings.copies
        self._fixtures = Fixtures(pairings, settings.blocks, per_match, self.games)
        self._bouts: dict[asyncio.Task[None], Bout] = {}
        self._voids_in_a_row = 0
        self._task = asyncio.create_task(self._run())
        if self.end:
            self._dismiss(self.end)

    @property
    def bouts(self) -> list[Bout]:
        """Those under way, oldest first."""
        return [bout for task, bout in self._bouts.items() if not task.done()]

    def withdraw(self, name: str, reason: str) -> None:
        if name not in self.entrants:
            raise NotFoundError(f"no entrant {name!r}.{suggestion(name, self.entrants)}")
        self.entrants[name].withdrawn = Forfeit("crashed", reason)
        self.attend()
        self._changed.set()

    def attend(self) -> None:
        """Note that the operator is alive, and so has not taken its entrants down with it."""
        for entrant in self.entrants.values():
            entrant.accounted_for.set()
            if not self.attended:
                entrant.absent_since = time.monotonic()
                self._changed.set()
        self.attended = True

    async def stop(self, why: str) -> None:
        self._finish(End.REASON_DELETED, why)
        await self.suspend()

    async def suspend(self) -> None:
        """Drop the games under way, and tell nobody: it goes on when the server is back."""
        for task in (tasks := [self._task, *self._bouts]):
            task.cancel()
        await asyncio.wait(tasks)

    def status(self) -> pb.Tournament:
        under_way = self._bouts.values()
        needed = set() if self.end else self._fixtures.entrants() | self._busy()
        left = len(self._fixtures) + sum(len(bout.unplayed) for bout in under_way)
        voided, void_reason = self._voids
        return pb.Tournament(
            settings=self.settings,
            sides=encode_groups(self._venue.sides),
            entrants=[
                pb.Tournament.Presence(
                    entrant=entrant.entry,
                    ticket=entrant.ticket,
                    connected=entrant.present,
                    joins=entrant.joins,
                    needed=name in needed and not entrant.withdrawn,
                )
                for name, entrant in self.entrants.items()
            ],
            games=len(self.games),
            games_left=0 if self.end and self.end.reason == End.REASON_FINISHED else left,
            voided=voided,
            void_reason=void_reason,
            end=self.end,
            epoch=self._epoch,
        )

    async def _run(self) -> None:
        try:
            await self._play()
        except ArenaError as error:
            self._finish(End.REASON_FAILED, str(error))
        except Exception as error:
            log.exception("tournament %r failed", self.settings.name)
            self._finish(End.REASON_FAILED, f"the server failed: {error!r}. Its log has more.")
        else:
            self._finish(End.REASON_FINISHED, "the tournament is over")

    async def _play(self) -> None:
        while True:
            self._changed.clear()
            for task in [task for task in self._bouts if task.done()]:
                task.result()
                self._settle(self._bouts.pop(task))
            if not self._bouts and self._is_decided():
                self._fixtures.take_all_of(self.entrants.keys())
            self._book()
            patience = None if self._bouts else self._forfeit_the_absent()
            if not (self._bouts or self._fixtures):
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), patience)

    def _book(self) -> None:
        willing = {name for name, e in self.entrants.items() if e.present and not e.withdrawn}
        while len(self._bouts) < (self.settings.concurrency or children.cores()):
            if not (booking := self._fixtures.book(willing - self._busy())):
                return
            bout = Bout(self._venue, booking, self.entrants)
            self._bouts[task := asyncio.create_task(bout.play())] = bout
            task.add_done_callback(lambda _: self._changed.set())

    def _busy(self) -> set[str]:
        return {name for bout in self._bouts.values() for name in bout.booking.series.entrants}

    def _settle(self, bout: Bout) -> None:
        series = bout.booking.series
        self._fixtures.put_back(series, bout.unplayed, bout.voided)
        if bout.voided:
            self.store.add_voids(series.pairing, bout.voided, bout.void_reason)
            self._voids = self.store.voids()
            self._voids_in_a_row += 1
            nothing_else = not (self.games or self._bouts or self._fixtures)
            if self._voids_in_a_row >= _HOPELESS_VOIDS or nothing_else:
                raise ArenaError(f"the env fails in every game: {bout.void_reason}")

    def _keep(self, results: Results) -> None:
        self.games += self.store.add(results)
        self._voids_in_a_row = 0

    def _forfeit_the_absent(self) -> float | None:
        """For when nobody can play. Returns the seconds until the next entrant's time is up."""
        if not self.attended:
            return None  # They may have given up on the server, through no fault of theirs.
        expected = (self.entrants[name] for name in self._fixtures.entrants())
        if any(e.entry.supervised and not (e.present or e.withdrawn) for e in expected):
            return None  # It will soon join or be withdrawn, and may have games to play.
        wait, now = self.settings.wait_seconds, time.monotonic()
        left = {
            name: entrant.absent_since + wait - now
            for name, entrant in self.entrants.items()
            if not (entrant.present or entrant.entry.supervised)
        }
        absent = Forfeit("absent", f"it was away for over {wait:g} s")
        faults = {name: absent for name, seconds in left.items() if seconds <= 0}
        faults |= {name: e.withdrawn for name, e in self.entrants.items() if e.withdrawn}
        awaited = left.keys() - faults.keys()  # They win nothing before they have come.
        for booking in self._fixtures.take_all_of(faults.keys(), unless_with=awaited):
            self._keep(unplayed(booking, faults))
        return min((left[name] for name in awaited), default=None)

    def _is_decided(self) -> bool:
        if not self.settings.sprt:
            return False
        first, (elo0, elo1) = next(iter(self.entrants)), self.settings.sprt
        return bool(sequential_test(self.games, self._venue.sides, first, elo0, elo1).decision)

    def _finish(self, reason: End.Reason.ValueType, detail: str) -> None:
        if self.end:
            return
        self.end = End(reason=reason, detail=detail)
        logs.ended("tournament", self.settings.name, self.end)
        # At worst it goes on after a restart, and the error that matters is the one in `end`.
        with contextlib.suppress(StoreError):
            self.store.end(self.end)
        self._dismiss(self.end)

    def _dismiss(self, end: End) -> None:
        for task in (self._task, *self._bouts):
            task.cancel()
        # The details of a failure are for the operator.
        told = (
            End(reason=end.reason, detail="it failed") if end.reason == End.REASON_FAILED else end
        )
        for entrant in self.entrants.values():
            entrant.dismiss(told)
