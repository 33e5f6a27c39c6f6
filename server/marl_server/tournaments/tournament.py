"""A running tournament, which starts a match whenever its entrants are free."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterable

from marl.description import EnvDescription
from marl.errors import ArenaError, NotFoundError, suggestion
from marl.ratings.games import Forfeit
from marl.ratings.sprt import sequential_test
from marl.system.processes import cores
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End, Start
from marl.wire.envs import encode_description, encode_groups
from marl_server import logs
from marl_server.envs.interface import EnvConfig
from marl_server.tournaments.entrant import Entrant
from marl_server.tournaments.formats import Pairing, TournamentFormat
from marl_server.tournaments.match import MatchContext, Results, TournamentMatch, unplayed
from marl_server.tournaments.scheduler import TRIES, Scheduler
from marl_server.tournaments.store import StoreError, TournamentStore
from marl_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)
_GAMES_PER_COPY = 20
"""In one match. More save start-up time, and fewer keep the pairings' progress even."""
_HOPELESS_VOIDS = 5 * TRIES


class Tournament:
    def __init__(
        self,
        settings: pb.TournamentSettings,
        env: EnvDescription,
        config: EnvConfig,
        pairings: Iterable[Pairing],
        store: TournamentStore,
        pool: WorkerPool,
        *,
        operator_seen: bool = True,
    ) -> None:
        """Begin to play the games that the store lacks, unless it says that the tournament ended.

        Until `operator_seen`, nobody forfeits for being absent.
        """
        self.settings, self.store = settings, store
        self.games = store.games()
        self.end, self.operator_seen = store.ending(), operator_seen
        self._epoch, self._voids = secrets.randbits(32), store.voids()
        self._changed = asyncio.Event()
        self.entrants = {
            entry.name: Entrant(entry, ticket, self._changed.set)
            for entry, ticket in store.entrants()
        }
        start = Start(match=settings.name, env=encode_description(env))
        if settings.HasField("clock"):
            start.clock.CopyFrom(settings.clock)
        sides = TournamentFormat.of(env, settings.format).sides
        self._context = MatchContext(settings, env, sides, config, start, pool, self._keep)
        per_match = _GAMES_PER_COPY * settings.copies
        self._scheduler = Scheduler(pairings, settings.blocks, per_match, self.games)
        self._matches: dict[asyncio.Task[None], TournamentMatch] = {}
        self._voids_in_a_row = 0
        self._warnings: dict[str, str] = {}
        self._task = asyncio.create_task(self._run())
        if self.end:
            self._dismiss(self.end)

    @property
    def matches(self) -> list[TournamentMatch]:
        """The running matches, oldest first."""
        return [match for task, match in self._matches.items() if not task.done()]

    def withdraw(self, name: str, reason: str) -> None:
        if name not in self.entrants:
            raise NotFoundError(f"no entrant {name!r}.{suggestion(name, self.entrants)}")
        self.entrants[name].withdrawn = Forfeit("crashed", reason)
        self.mark_operator_alive()
        self._changed.set()

    def mark_operator_alive(self) -> None:
        """Note that the operator is alive, so that entrants' absences are their own fault."""
        for entrant in self.entrants.values():
            entrant.accounted_for.set()
            if not self.operator_seen:
                entrant.absent_since = time.monotonic()
                self._changed.set()
        self.operator_seen = True

    async def stop(self, why: str) -> None:
        self._finish(End.REASON_DELETED, why)
        await self.suspend()

    async def suspend(self) -> None:
        """Drop the running games without ending: the tournament resumes with the server."""
        for task in (tasks := [self._task, *self._matches]):
            task.cancel()
        await asyncio.wait(tasks)

    def status(self) -> pb.Tournament:
        under_way = self._matches.values()
        needed = set() if self.end else self._scheduler.entrants() | self._busy()
        left = len(self._scheduler) + sum(len(match.unplayed) for match in under_way)
        voided, void_reason = self._voids
        self._gather_warnings(under_way)
        return pb.Tournament(
            settings=self.settings,
            sides=encode_groups(self._context.sides),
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
            warnings=self._warnings,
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
            for task in [task for task in self._matches if task.done()]:
                task.result()
                self._after_match(self._matches.pop(task))
            if not self._matches and self._is_decided():
                self._scheduler.take_all_of(self.entrants.keys())
            self._start_matches()
            patience = None if self._matches else self._forfeit_the_absent()
            if not (self._matches or self._scheduler):
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), patience)

    def _start_matches(self) -> None:
        willing = {name for name, e in self.entrants.items() if e.present and not e.withdrawn}
        while len(self._matches) < (self.settings.concurrency or cores()):
            if not (scheduled := self._scheduler.next_match(willing - self._busy())):
                return
            match = TournamentMatch(self._context, scheduled, self.entrants)
            self._matches[task := asyncio.create_task(match.play())] = match
            task.add_done_callback(lambda _: self._changed.set())

    def _busy(self) -> set[str]:
        return {
            name for match in self._matches.values() for name in match.scheduled.series.entrants
        }

    def _gather_warnings(self, matches: Iterable[TournamentMatch]) -> None:
        for match in matches:
            self._warnings = match.ticks.warnings | self._warnings

    def _after_match(self, match: TournamentMatch) -> None:
        self._gather_warnings([match])
        series = match.scheduled.series
        self._scheduler.put_back(series, match.unplayed, match.voided)
        if match.voided:
            self.store.add_voids(series.pairing, match.voided, match.void_reason)
            self._voids = self.store.voids()
            self._voids_in_a_row += 1
            nothing_else = not (self.games or self._matches or self._scheduler)
            if self._voids_in_a_row >= _HOPELESS_VOIDS or nothing_else:
                raise ArenaError(f"the env fails in every game: {match.void_reason}")

    def _keep(self, results: Results) -> None:
        self.games += self.store.add(results)
        self._voids_in_a_row = 0

    def _forfeit_the_absent(self) -> float | None:
        """Call it when no match can start. Returns the seconds until the next entrant times out."""
        if not self.operator_seen:
            return None  # Entrants may have given up on the server, through no fault of theirs.
        expected = (self.entrants[name] for name in self._scheduler.entrants())
        if any(e.entry.supervised and not (e.present or e.withdrawn) for e in expected):
            return None  # The entrant will soon join or be withdrawn, and may have games to play.
        wait, now = self.settings.wait_seconds, time.monotonic()
        left = {
            name: entrant.absent_since + wait - now
            for name, entrant in self.entrants.items()
            if not (entrant.present or entrant.entry.supervised)
        }
        absent = Forfeit("absent", f"it was away for over {wait:g} s")
        faults = {name: absent for name, seconds in left.items() if seconds <= 0}
        faults |= {name: e.withdrawn for name, e in self.entrants.items() if e.withdrawn}
        awaited = left.keys() - faults.keys()  # These get no wins by forfeit until they join.
        for scheduled in self._scheduler.take_all_of(faults.keys(), unless_with=awaited):
            self._keep(unplayed(scheduled, faults))
        return min((left[name] for name in awaited), default=None)

    def _is_decided(self) -> bool:
        if not self.settings.sprt:
            return False
        first, (elo0, elo1) = next(iter(self.entrants)), self.settings.sprt
        return bool(sequential_test(self.games, self._context.sides, first, elo0, elo1).decision)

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
        for task in (self._task, *self._matches):
            task.cancel()
        # The details of a failure are for the operator.
        told = (
            End(reason=end.reason, detail="it failed") if end.reason == End.REASON_FAILED else end
        )
        for entrant in self.entrants.values():
            entrant.dismiss(told)
