"""One match of a tournament: some games with the same entrants in the same seats."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from marl.description import EnvDescription, Names
from marl.errors import ArenaError
from marl.ratings.games import Forfeit, Game
from marl.v1 import match_pb2, tournament_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import encode_seat
from marl_server.envs.copies import Outcome, Recipe, Schedule
from marl_server.matches.opening import Opening
from marl_server.matches.results import Results as MatchResults
from marl_server.matches.team import Team
from marl_server.matches.ticks import Ticks
from marl_server.tournaments.contestant import Contestant
from marl_server.tournaments.entrant import Entrant, grace_for
from marl_server.tournaments.fixtures import Booking, Series
from marl_server.tournaments.store import StoreError
from marl_server.workers.crew import hire
from marl_server.workers.pool import NoWorkerError, Pool

Results = list[tuple[Game, str | None]]
"""Games, each with its record if it was played."""

_FAILED_STARTS = 3
_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Venue:
    """What all the matches of a tournament have in common."""

    settings: tournament_pb2.TournamentSettings
    env: EnvDescription
    sides: tuple[Names, ...]
    recipe: Recipe
    start: pb.Start
    """What every `Start` says."""
    pool: Pool
    keep: Callable[[Results], None]


class Bout:
    def __init__(self, venue: Venue, booking: Booking, entrants: Mapping[str, Entrant]) -> None:
        """The entrants must be present. They are taken until `play` has ended."""
        self.booking = booking
        self.unplayed = list(booking.blocks)
        self.voided: list[int] = []
        self.void_reason = ""
        self._venue, self._cursor = venue, 0
        settings, env, seats = venue.settings, venue.env, booking.series.seats
        self._entrants = {name: entrants[name] for name in dict.fromkeys(seats.values())}
        clock = settings.clock if settings.HasField("clock") else None
        self._contestants = {
            name: entrant.sit({s: env.seats[s] for s in seats if seats[s] == name}, clock)
            for name, entrant in self._entrants.items()
        }
        self._copies = copies = min(settings.copies, len(booking.blocks))
        # A bot can remember a deal, so games share a seed only if there is nothing to remember.
        seeds = booking.seeds(settings.seed, "env", by_block=not env.hides_information)
        self._schedule = Schedule(0, copies, np.arange(copies), len(seeds), fixed=np.array(seeds))
        self._crew = hire(venue.pool, env, copies, workers=0 if env.fast else 1)
        self._match = match_pb2.MatchSettings(copies=copies, record=True)
        results = MatchResults(venue.pool.limits)
        self.ticks = Ticks(self._match, env, self._schedule, self._crew, results, self._opening())

    async def play(self) -> None:
        """Afterwards `unplayed` has the blocks to book again, and `voided` the spoilt ones."""
        end = pb.End(reason=pb.End.REASON_FINISHED, detail="the match is over", more=True)
        try:
            if await self._start():
                await self._play()
        except StoreError:
            raise
        except ArenaError as error:
            self.ticks.abandon()
            blocks = self.booking.blocks
            self.voided = [blocks[k] for k in self.ticks.ledger.current if k < len(blocks)]
            self.void_reason = str(error).encode(errors="replace").decode()
            # The env's traceback could tell an entrant what the env hides.
            end.reason, end.detail = pb.End.REASON_FAILED, "the env failed, and the game is void"
        finally:
            self._crew.close()
            for entrant in self._entrants.values():
                entrant.rise(end)

    def _opening(self) -> Opening | None:
        settings = self._venue.settings
        if not settings.opening_moves:
            return None
        seeds = self.booking.seeds(settings.seed, "opening", by_block=True)
        return Opening(settings.opening_moves, seeds, self._venue.env.seats)

    async def _start(self) -> bool:
        """Whether all are ready. One that is not forfeits a game; one that never is, the match."""
        settings = self._venue.settings
        first = replace(self.booking, blocks=self.booking.blocks[:1])
        for name, contestant in self._contestants.items():
            start = pb.Start(copies=self._copies, ticket=self._entrants[name].ticket)
            start.MergeFrom(self._venue.start)
            start.match += f"/{secrets.token_hex(4)}"
            start.grace_seconds = grace_for(start.clock if start.HasField("clock") else None)
            start.seats.extend(map(encode_seat, contestant.seats.values()))
            (start.seed,) = first.seeds(settings.seed, f"player {name}", by_block=False)
            contestant.start(start, settings.startup_seconds)
        for contestant in self._contestants.values():
            await contestant.started()

        failed = {name: c.out for name, c in self._contestants.items() if c.out and not c.ready}
        for name, entrant in self._entrants.items():
            entrant.failed_starts = entrant.failed_starts + 1 if name in failed else 0
        if failed:
            hopeless = {n: why for n, why in failed.items() if self._is_hopeless(n)}
            lost = self.unplayed[:] if hopeless else self.unplayed[:1]
            await self._keep(unplayed(replace(self.booking, blocks=lost), hopeless or failed))
        return not failed

    def _is_hopeless(self, name: str) -> bool:
        return self._entrants[name].failed_starts >= _FAILED_STARTS

    async def _play(self) -> None:
        ticks, players = self.ticks, list(self._contestants.values())
        first = await self._open()
        env, limits = self._venue.env, self._venue.pool.limits
        teams = [Team(env, tuple(p.seats), [p], self._match, limits) for p in players]
        ticks.seat(players, teams)
        actions = await ticks.ask(ticks.count(first))
        while actions:
            if any(map(self._has_forfeited_for_good, players)):
                ticks.wind_down()
            outcome = await ticks.step(actions)
            if outcome.finished:
                await self._keep(self._finished())
            actions = await ticks.ask(outcome)

    async def _open(self) -> Outcome:
        """On a full server, wait: that is no fault of the env's, and no clock is running yet."""
        while True:
            try:
                return await self._crew.open(self._venue.recipe, self._schedule)
            except NoWorkerError:
                self._crew.close()
                await asyncio.sleep(_RETRY_SECONDS)

    @staticmethod
    def _has_forfeited_for_good(contestant: Contestant) -> bool:
        return contestant.out is not None and any(
            contestant.out in by_seat.values() for by_seat in contestant.forfeits.values()
        )

    async def _keep(self, results: Results) -> None:
        # Entrants die with the command that started them, and that is no fault of theirs.
        for entrant in self._entrants.values():
            await entrant.accounted_for.wait()
        self._venue.keep(results)
        played = {game.block for game, _ in results}
        self.unplayed = [block for block in self.unplayed if block not in played]

    def _finished(self) -> Results:
        results: Results = []
        more = True
        while more:
            page = self.ticks.results.page(self._cursor)
            self._cursor, more = page.cursor, page.more
            results += [(self._game(json.loads(record)), record) for record in page.records]
        return results

    def _game(self, record: Mapping[str, object]) -> Game:
        episode, returns = record["episode"], record["returns"]
        assert isinstance(episode, int) and isinstance(returns, dict)
        forfeits = {
            mate: why
            for contestant in self._contestants.values()
            for seat, why in contestant.forfeits.get(episode, {}).items()
            for side in self._venue.sides
            for mate in side
            if seat in side and mate in contestant.seats
        }
        block = self.booking.blocks[episode]
        return _game(self.booking.series, block, returns, forfeits, record["actions"])


def unplayed(booking: Booking, faults: Mapping[str, Forfeit]) -> Results:
    """The games, forfeited without a move by the entrants that have `faults`."""
    forfeits = {seat: faults[name] for seat, name in booking.series.seats.items() if name in faults}
    return [(_game(booking.series, block, {}, forfeits, ()), None) for block in booking.blocks]


def _game(
    series: Series,
    block: int,
    returns: Mapping[str, float],
    forfeits: Mapping[str, Forfeit],
    actions: object,
) -> Game:
    faults = sorted((seat, forfeit.fault) for seat, forfeit in forfeits.items())
    course = json.dumps([series.seats, actions, returns, faults])
    return Game(
        id=0,
        pairing=series.pairing,
        block=block,
        block_size=series.block_size,
        seats=series.seats,
        returns=returns,
        forfeits=forfeits,
        digest=hashlib.sha256(course.encode()).hexdigest()[:24],
    )
