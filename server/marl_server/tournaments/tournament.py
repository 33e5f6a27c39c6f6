"""A running tournament, which starts a match whenever its entrants are free."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Iterable
from functools import partial

from marl.errors import ArenaError
from marl.ratings.games import Forfeit, Game
from marl.ratings.sprt import SequentialTest
from marl.system.processes import cores
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End, Start
from marl.wire.envs import encode_description, encode_groups
from marl_server import logs
from marl_server.sessions.timers import LONG_STALL_SECONDS, RECOVERY_SECONDS, Stopwatch
from marl_server.tournaments.database import StoreError
from marl_server.tournaments.entrant import Entrant
from marl_server.tournaments.formats import TournamentFormat
from marl_server.tournaments.match import MatchContext, Results, TournamentMatch, unplayed
from marl_server.tournaments.plan import Plan, require_known
from marl_server.tournaments.scheduler import TRIES
from marl_server.tournaments.store import TournamentStore
from marl_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)
_HOPELESS_VOIDS = 5 * TRIES
_WAKE_SECONDS = 0.25
_CAUSE_LENGTH = 1000


class Tournament:
    def __init__(
        self,
        plan: Plan,
        store: TournamentStore,
        pool: WorkerPool,
        on_end: Callable[[], None],
        *,
        operator_seen: bool = True,
    ) -> None:
        """Begin to play the games of the plan, unless it says that the tournament has ended.

        Until `operator_seen`, nobody forfeits for being absent.
        """
        self.plan, self.store, self._on_end = plan, store, on_end
        self._contents = contents = plan.contents
        self._scheduler = plan.scheduler
        self.settings, self.games, self.end = contents.settings, contents.games, contents.ending
        self._operator_seen, self._epoch = operator_seen, secrets.randbits(32)
        self.exits_are_reported = False
        """Whether the operator has promised to call `exited` for each entrant that drops."""
        self.listeners: list[Callable[[list[Game]], None]] = []
        """Each is called with the games that have just been kept."""
        self._changed = asyncio.Event()
        # When the server wakes, its own pings may have timed out too.
        long_stall = min(LONG_STALL_SECONDS, pool.limits.silence_seconds / 2)
        self._stopwatch = Stopwatch(_WAKE_SECONDS, long_stall)
        self.entrants = {name: self._new_entrant(name) for name in contents.entrants}
        settings, env = self.settings, plan.env
        start = Start(match=settings.name, env=encode_description(env))
        self.sides = sides = TournamentFormat.of(env, settings.format).sides
        self._context = MatchContext(settings, env, sides, plan.config, start, pool, self._keep)
        self._test: SequentialTest | None = None
        if settings.sprt:
            self._test = SequentialTest(sides, next(iter(self.entrants)), *settings.sprt)
            self._test.add(self.games)
        self._matches: dict[asyncio.Task[None], TournamentMatch] = {}
        self._busy: set[str] = set()
        self._concurrency = settings.concurrency or cores()
        self._voids_in_a_row = 0
        self._warnings: dict[str, str] = {}
        self._task = asyncio.create_task(self._run())
        if self.end:
            self._dismiss(self.end)

    @property
    def awaits_operator(self) -> bool:
        """Whether it has played on by itself since the server came back, and lost no entrant."""
        all_seen = all(entrant.accounted_for.is_set() for entrant in self.entrants.values())
        return all_seen and not (self._operator_seen or self.end)

    @property
    def matches(self) -> list[TournamentMatch]:
        """The running matches, oldest first."""
        return [match for task, match in self._matches.items() if not task.done()]

    def games_left_of(self, name: str) -> int:
        own = (match for match in self._matches.values() if name in match.players)
        return self._scheduler.left_of(name) + sum(len(match.unplayed) for match in own)

    def withdraw(self, name: str, reason: str) -> None:
        require_known(name, self.entrants)
        self.entrants[name].withdrawn = Forfeit("crashed", reason)
        self.exited(name, "")
        self._update(name)

    def exited(self, name: str, cause: str) -> None:
        """Note that the operator has seen an entrant's process end."""
        require_known(name, self.entrants)
        self.entrants[name].exited(cause[:_CAUSE_LENGTH])
        self.mark_operator_alive()

    def mark_operator_alive(self) -> None:
        """Note that the operator is alive, so that entrants' absences are their own fault."""
        for entrant in self.entrants.values():
            if not self.exits_are_reported:
                entrant.accounted_for.set()
            if not self._operator_seen:
                entrant.absent_since = self._stopwatch.time()
                self._changed.set()
        self._operator_seen = True

    async def stop(self, why: str) -> None:
        self._finish(End.REASON_DELETED, why)
        await self.suspend()

    def supersede(self) -> None:
        """End without a word to the store, which another has taken over."""
        if not self.end:
            self._end_with(End(reason=End.REASON_DELETED, detail="the tournament is being resumed"))

    async def suspend(self) -> None:
        """Drop the running games without ending: the tournament resumes with the server."""
        for task in (tasks := [self._task, *self._matches]):
            task.cancel()
        await asyncio.wait(tasks)

    def status(self) -> pb.Tournament:
        under_way = self._matches.values()
        needed = set() if self.end else self._needed()
        left = len(self._scheduler) + sum(len(match.unplayed) for match in under_way)
        self._gather_warnings(under_way)
        return pb.Tournament(
            settings=self.settings,
            sides=encode_groups(self.sides),
            entrants=[
                pb.Tournament.Presence(
                    entrant=entrant.entry,
                    ticket=entrant.ticket,
                    connected=entrant.present,
                    joins=entrant.joins,
                    idle_since=entrant.idle_since,
                    needed=name in needed and not entrant.withdrawn,
                )
                for name, entrant in self.entrants.items()
            ],
            games=len(self.games),
            games_left=0 if self.end and self.end.reason == End.REASON_FINISHED else left,
            voided=self._contents.voided,
            void_reason=self._contents.void_reason,
            end=self.end,
            epoch=self._epoch,
            warnings=self._warnings,
        )

    def _new_entrant(self, name: str) -> Entrant:
        entry, ticket = self._contents.entrants[name], self._contents.tickets[name]
        copies = max(1, self.settings.copies)
        return Entrant(entry, ticket, copies, self._stopwatch, partial(self._update, name))

    def _needed(self) -> set[str]:
        return self._scheduler.entrants() | self._busy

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
            if self._stopwatch.since_stall() < RECOVERY_SECONDS:
                self._operator_seen = False  # As after a restart, it may have given the server up.
            if not self._advance():
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAKE_SECONDS):
                    await self._changed.wait()

    def _advance(self) -> bool:
        """Start what can be started. False once nothing is left to play."""
        if not self._matches and self._test and self._test.verdict().decision:
            self._scheduler.take_all_of(self.entrants.keys())
        self._start_matches()
        # A supervised entrant will soon join or be withdrawn, and may have games to play.
        expected = (self.entrants[name] for name in self._scheduler.entrants())
        starting = (e.entry.supervised and not (e.present or e.withdrawn) for e in expected)
        if not (self._matches or any(starting)):
            self._forfeit_the_absent()
        return bool(self._matches or self._scheduler)

    def _update(self, name: str) -> None:
        """Tell the scheduler whether the entrant is free."""
        entrant = self.entrants[name]
        willing = entrant.present and not entrant.withdrawn
        self._scheduler.set_free(name, willing and name not in self._busy)
        self._changed.set()

    def _start_matches(self) -> None:
        while len(self._matches) < self._concurrency:
            if not (scheduled := self._scheduler.next_match()):
                return
            self._busy |= scheduled.series.entrants
            match = TournamentMatch(self._context, scheduled, self.entrants)
            self._matches[task := asyncio.create_task(match.play())] = match
            task.add_done_callback(lambda _: self._changed.set())

    def _gather_warnings(self, matches: Iterable[TournamentMatch]) -> None:
        for match in matches:
            self._warnings = match.ticks.warnings | self._warnings

    def _after_match(self, match: TournamentMatch) -> None:
        self._gather_warnings([match])
        series = match.scheduled.series
        self._scheduler.put_back(series, match.unplayed, match.voided)
        self._busy -= series.entrants
        for name in series.entrants:
            self._update(name)
        if match.voided:
            self.store.add_voids(series.pairing, match.voided, match.void_reason)
            self._contents.voided += len(match.voided)
            self._contents.void_reason = match.void_reason
            self._voids_in_a_row += 1
            if self._is_hopeless():
                raise ArenaError(f"the env fails in every game: {match.void_reason}")

    def _is_hopeless(self) -> bool:
        """Call it after a game was voided."""
        nothing_else = not (self.games or self._matches or self._scheduler)
        return self._voids_in_a_row >= _HOPELESS_VOIDS or nothing_else

    def _keep(self, results: Results) -> None:
        if results:
            self.games += (games := self.store.add(results))
            self._voids_in_a_row = 0
            self._learn(games)
            for listener in self.listeners:
                listener(games)

    def _learn(self, games: list[Game]) -> None:
        if self._test:
            self._test.add(games)

    def _forfeit_the_absent(self) -> None:
        if not self._operator_seen:
            return  # Entrants may have given up on the server, through no fault of theirs.
        wait, now = self.settings.wait_seconds, self._stopwatch.time()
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
            self._keep([(game, None) for game in unplayed(scheduled, faults)])

    def _finish(self, reason: End.Reason.ValueType, detail: str) -> None:
        if self.end:
            return
        end = End(reason=reason, detail=detail)
        # At worst it goes on after a restart, and the error that matters is the one in `end`.
        with contextlib.suppress(StoreError):
            self.store.end(end)
        self.store.close()
        self._end_with(end)
        self._on_end()

    def _end_with(self, end: End) -> None:
        self.end = end
        logs.ended("tournament", self.settings.name, end)
        self._dismiss(end)

    def _dismiss(self, end: End) -> None:
        for task in (self._task, *self._matches):
            task.cancel()
        # The details of a failure are for the operator.
        told = (
            End(reason=end.reason, detail="it failed") if end.reason == End.REASON_FAILED else end
        )
        for entrant in self.entrants.values():
            entrant.dismiss(told)
