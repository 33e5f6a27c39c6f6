"""One match of a tournament: some games with the same entrants in the same seats."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import numpy as np

from marl.description import EnvDescription, Names
from marl.errors import ArenaError
from marl.ratings.games import Forfeit, Format, Game, winner
from marl.v1 import match_pb2, tournament_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import encode_seat
from marl_server.envs.interface import EnvConfig, Episodes, EpisodeSchedule, StepResult
from marl_server.matches.results import EpisodeResults as MatchResults
from marl_server.matches.stand_in import RandomOpening
from marl_server.matches.teams import TeamReplay
from marl_server.matches.tick_loop import TickLoop
from marl_server.tournaments.database import StoreError
from marl_server.tournaments.entrant import Entrant, grace_for
from marl_server.tournaments.player import ClockedPlayer
from marl_server.tournaments.scheduler import ScheduledMatch, ScheduledPairing
from marl_server.workers.pool import WorkerPool
from marl_server.workers.runners import start_runner
from marl_server.workers.worker import NoWorkerError

Results = list[tuple[Game, str | None]]
"""Games, each with its record if it was played."""
_Record = dict[str, Any]

_FAILED_STARTS = 3
_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class MatchContext:
    """What all the matches of a tournament have in common."""

    settings: tournament_pb2.TournamentSettings
    env: EnvDescription
    sides: tuple[Names, ...]
    config: EnvConfig
    start: pb.Start
    """What every `Start` says."""
    pool: WorkerPool
    keep: Callable[[Results], None]

    def clock_for(self, entrant: Entrant) -> pb.Clock | None:
        if not self.settings.HasField("clock"):
            return None
        clock, slower = self.settings.clock, self.settings.human_move_seconds
        if slower and entrant.entry.agent == "human":
            return pb.Clock(move_seconds=slower, reserve_seconds=clock.reserve_seconds)
        return clock


class TournamentMatch:
    def __init__(
        self, context: MatchContext, scheduled: ScheduledMatch, entrants: Mapping[str, Entrant]
    ) -> None:
        """The entrants must be present. They are busy until `play` has ended."""
        self.scheduled = scheduled
        self.unplayed = list(scheduled.blocks)
        self.voided: list[int] = []
        self.void_reason = ""
        self.counted: dict[int, Game] = {}
        """The games that have been kept, by episode."""
        self._context, self._cursor, self._ended = context, 0, False
        settings, env, seats = context.settings, context.env, scheduled.series.seats
        self._entrants = {name: entrants[name] for name in dict.fromkeys(seats.values())}
        self.players = {
            name: entrant.join_match(
                {s: env.seats[s] for s in seats if seats[s] == name}, context.clock_for(entrant)
            )
            for name, entrant in self._entrants.items()
        }
        self._copies = copies = min(settings.copies, len(scheduled.blocks))
        # A bot can remember a deal, so games share a seed only if the env hides no information.
        seeds = scheduled.seeds(settings.seed, "env", by_block=not env.hides_information)
        self._schedule = EpisodeSchedule(
            0, copies, np.arange(copies), len(seeds), fixed=np.array(seeds)
        )
        self._runner = start_runner(context.pool, env, copies, workers=0 if env.fast else 1)
        self._match = match_pb2.MatchSettings(copies=copies, record=True)
        results = MatchResults(context.pool.limits)
        self.ticks = TickLoop(
            self._match, env, self._schedule, self._runner, results, self._opening()
        )

    async def play(self) -> None:
        """Afterwards `unplayed` has the blocks to schedule again, and `voided` the failed ones."""
        end = pb.End(reason=pb.End.REASON_FINISHED, detail="the match is over", more=True)
        try:
            if await self._start():
                await self._play()
        except StoreError:
            raise
        except ArenaError as error:
            self.ticks.abandon()
            blocks = self.scheduled.blocks
            self.voided = [blocks[k] for k in self.ticks.tracker.current if k < len(blocks)]
            self.void_reason = str(error).encode(errors="replace").decode()
            # The env's traceback could tell an entrant what the env hides.
            end.reason, end.detail = pb.End.REASON_FAILED, "the env failed, and the game is void"
        finally:
            self._ended = True
            self._runner.close()
            for entrant in self._entrants.values():
                entrant.leave_match(end)

    def game(self, episode: int) -> Game | None:
        """An episode as it stands: while it is under way, without returns. None if it is void."""
        if episode in self.counted:
            return self.counted[episode]
        block = self.scheduled.blocks[episode]
        game = _game(self.scheduled.series, block, {}, self._forfeits(episode), ())
        return None if self._ended or self._is_excused(game) else game

    def _opening(self) -> RandomOpening | None:
        settings = self._context.settings
        if not settings.opening_moves:
            return None
        seeds = self.scheduled.seeds(settings.seed, "opening", by_block=True)
        return RandomOpening(settings.opening_moves, seeds, self._context.env.seats)

    async def _start(self) -> bool:
        """Whether all got ready. One that fails forfeits a game; after three tries, the match."""
        settings = self._context.settings
        first = replace(self.scheduled, blocks=self.scheduled.blocks[:1])
        for name, player in self.players.items():
            entrant = self._entrants[name]
            clock = self._context.clock_for(entrant)
            start = pb.Start(copies=self._copies, ticket=entrant.ticket, clock=clock)
            start.MergeFrom(self._context.start)
            start.match += f"/{secrets.token_hex(4)}"
            start.grace_seconds = grace_for(clock)
            start.seats.extend(map(encode_seat, player.seats.values()))
            (start.seed,) = first.seeds(settings.seed, f"player {name}", by_block=False)
            player.start(start, settings.startup_seconds)
        for player in self.players.values():
            await player.started()

        failed = {name: c.out for name, c in self.players.items() if c.out and not c.ready}
        if any(self.players[name].excused for name in failed):
            return False
        for name, entrant in self._entrants.items():
            entrant.failed_starts = entrant.failed_starts + 1 if name in failed else 0
        if failed:
            given_up = {n: why for n, why in failed.items() if self._keeps_failing(n)}
            lost = self.unplayed[:] if given_up else self.unplayed[:1]
            games = unplayed(replace(self.scheduled, blocks=lost), given_up or failed)
            await self._keep([(game, None) for game in games])
        return not failed

    def _keeps_failing(self, name: str) -> bool:
        return self._entrants[name].failed_starts >= _FAILED_STARTS

    async def _play(self) -> None:
        ticks, players = self.ticks, list(self.players.values())
        first = await self._open()
        env, limits = self._context.env, self._context.pool.limits
        teams = [TeamReplay(env, tuple(p.seats), [p], self._match, limits) for p in players]
        ticks.seat(players, teams)
        actions = await ticks.ask(ticks.count(first))
        while actions:
            if any(map(self._has_forfeited_for_good, players)):
                ticks.wind_down()
            result = await ticks.step(actions)
            if result.finished:
                await self._keep(self._finished(result.finished))
            actions = await ticks.ask(result)

    async def _open(self) -> StepResult:
        """On a full server, wait: that is no fault of the env's, and no clock is running yet."""
        while True:
            try:
                return await self._runner.open(self._context.config, self._schedule)
            except NoWorkerError:
                self._runner.close()
                await asyncio.sleep(_RETRY_SECONDS)

    @staticmethod
    def _has_forfeited_for_good(player: ClockedPlayer) -> bool:
        return player.out is not None and any(
            player.out in by_seat.values() for by_seat in player.forfeits.values()
        )

    async def _keep(self, ended: Sequence[tuple[Game, _Record | None]]) -> None:
        # Entrants die with the command that started them, and that is no fault of theirs.
        for entrant in self._entrants.values():
            await entrant.accounted_for.wait()
        games = [(self._explained(g), record) for g, record in ended if not self._is_excused(g)]
        results = [(game, self._line(game, record) if record else None) for game, record in games]
        self._context.keep(results)
        self.counted |= {record["episode"]: game for game, record in games if record}
        played = {game.block for game, _ in results}
        self.unplayed = [block for block in self.unplayed if block not in played]

    def _is_excused(self, game: Game) -> bool:
        """Whether somebody forfeited it only because the server had stalled."""
        players = {seat: self.players[name] for seat, name in game.seats.items()}
        return any(players[s].excused and why is players[s].out for s, why in game.forfeits.items())

    def _explained(self, game: Game) -> Game:
        """With the operator's cause for each process that ended."""
        players = {seat: self.players[game.seats[seat]] for seat in game.forfeits}
        explained = {
            seat: replace(player.out, detail=player.cause)
            for seat, player in players.items()
            if player.cause and player.out and game.forfeits[seat] is player.out
        }
        return replace(game, forfeits={**game.forfeits, **explained}) if explained else game

    def _line(self, game: Game, record: _Record) -> str:
        """The record, with all that a replay needs to tell an entrant from its stand-in."""
        format = cast(Format, self._context.settings.format)
        outcome = {
            "entrants": game.seats,
            "winner": winner(format, self._context.sides, game),
            "forfeits": {
                seat: asdict(why) | {"step": self._forfeited_step(game.seats[seat], record)}
                for seat, why in game.forfeits.items()
            },
        }
        return json.dumps(record | outcome)

    def _forfeited_step(self, name: str, record: _Record) -> int:
        """The index of the first step that a stand-in played for the entrant."""
        # A player's moves are counted from the end of the opening.
        steps = list(enumerate(record["actions"]))[self._context.settings.opening_moves :]
        moves = self.players[name].forfeited_moves[record["episode"]]
        return min([n for n, step in steps if seat in step][move] for seat, move in moves.items())

    def _finished(self, episodes: Episodes) -> list[tuple[Game, _Record]]:
        rounding = dict(zip(episodes.episode.tolist(), episodes.rounding.tolist(), strict=True))
        records: list[_Record] = []
        more = True
        while more:
            page = self.ticks.results.page(self._cursor)
            self._cursor, more = page.cursor, page.more
            records += map(json.loads, page.records)
        return [(self._game(record, rounding), record) for record in records]

    def _game(self, record: _Record, rounding: Mapping[int, float]) -> Game:
        episode, returns = record["episode"], record["returns"]
        block, forfeits = self.scheduled.blocks[episode], self._forfeits(episode)
        game = _game(self.scheduled.series, block, returns, forfeits, record["actions"])
        return replace(game, rounding=rounding[episode])

    def _forfeits(self, episode: int) -> dict[str, Forfeit]:
        return {
            mate: why
            for player in self.players.values()
            for seat, why in player.forfeits.get(episode, {}).items()
            for side in self._context.sides
            for mate in side
            if seat in side and mate in player.seats
        }


def unplayed(scheduled: ScheduledMatch, faults: Mapping[str, Forfeit]) -> list[Game]:
    """The games, forfeited without a move by the entrants that have `faults`."""
    forfeits = {
        seat: faults[name] for seat, name in scheduled.series.seats.items() if name in faults
    }
    return [_game(scheduled.series, block, {}, forfeits, ()) for block in scheduled.blocks]


def _game(
    series: ScheduledPairing,
    block: int,
    returns: Mapping[str, float],
    forfeits: Mapping[str, Forfeit],
    actions: object,
) -> Game:
    faults = sorted((seat, forfeit.fault) for seat, forfeit in forfeits.items())
    trace = json.dumps([series.seats, actions, returns, faults])
    return Game(
        id=0,
        pairing=series.pairing,
        block=block,
        block_size=series.block_size,
        seats=series.seats,
        returns=returns,
        forfeits=forfeits,
        digest=hashlib.sha256(trace.encode()).hexdigest()[:24],
    )
