"""A match's life cycle: it waits for its players, plays until its budget, and ends."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import cached_property

from marl.description import EnvDescription, select_seats
from marl.errors import AccessError, ArenaError, InputError, LimitError, OutOfOrderError, TakenError
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.v1.env_pb2 import EnvDescription as EncodedEnv
from marl.v1.env_pb2 import Seat as EncodedSeat
from marl.wire import handles
from marl.wire.envs import decode_groups, encode_description
from marl.wire.spaces import encode_leaves, encode_space
from marl_server import logs
from marl_server.envs.interface import EpisodeSchedule, StepResult
from marl_server.limits import Limits
from marl_server.matches.match_teams import Teams
from marl_server.matches.player import Player, Roster, derive_seed
from marl_server.matches.results import EpisodeResults
from marl_server.matches.snapshots import Snapshot, SnapshotRequests
from marl_server.matches.store import MatchFile, StoredMatch
from marl_server.matches.tick_loop import TickLoop
from marl_server.tables.registry import TableRegistry
from marl_server.workers.runners import EnvRunner

log = logging.getLogger(__name__)
STOPPED = "the server was stopped"
_ABOUT_LENGTH = 16_384


class Match:
    def __init__(
        self,
        settings: match_pb2.MatchSettings,
        env: EnvDescription,
        schedule: EpisodeSchedule,
        runner: EnvRunner,
        tables: TableRegistry,
        limits: Limits,
    ) -> None:
        self.settings, self.env = settings, env
        self.roster = Roster(env, decode_groups(settings.teams))
        self.reserved = [self.roster.admit(p.names, reserved=True) for p in settings.players]
        self.teams = Teams(settings, env, self.roster, tables, limits)
        results = EpisodeResults(limits, followed=settings.followed)
        self.ticks = TickLoop(settings, env, schedule, runner, results)
        self.end: pb.End | None = None
        self.began, self.ended = asyncio.Event(), asyncio.Event()
        self.used_at = time.monotonic()
        self.watchers = 0
        self.file: MatchFile | None = None
        """Where it is kept, if the server has a data folder."""
        self.opened_at_step = 0
        """Above 0 if it was restored."""
        self._runner = runner
        self._draining = self._played_out = False
        self._first = StepResult({})
        self._task: asyncio.Task[None] | None = None
        self._storing_end: asyncio.Task[None] | None = None
        self._began_at = self._ended_at = self._earlier_seconds = 0.0
        self._snapshots = SnapshotRequests(settings.snapshot_every if settings.training else (), 0)

    @property
    def started(self) -> bool:
        return self._task is not None

    @property
    def seconds_since_opened(self) -> float:
        """From the first tick after `opened_at_step` until now, or until the end."""
        now = self._ended_at if self.end else time.monotonic()
        return now - self._began_at if self._task else 0.0

    async def open(self, first: StepResult, snapshot: Snapshot | None) -> None:
        """Take the copies' first rows, and restore the snapshot if there is one."""
        if snapshot:
            await self.teams.restore(snapshot, self.reserved)
            self._snapshots = SnapshotRequests(self.settings.snapshot_every, snapshot.steps)
            self.ticks.tick, self.ticks.steps = snapshot.tick, snapshot.steps
            self.ticks.episodes, self.ticks.voided = snapshot.episodes, snapshot.voided
        self.opened_at_step = self.ticks.steps
        self._first = self.ticks.count(first)

    def recover(self, stored: StoredMatch) -> None:
        """Take up what a snapshot does not hold, after the server's restart."""
        ticks, status = self.ticks, stored.status
        ticks.results.recover(stored.results, ticks.steps)
        ticks.void_reason, ticks.warnings = status.void_reason, dict(status.warnings)
        ticks.idle, ticks.unrewarded = list(status.idle_seats), list(status.unrewarded_seats)
        ticks.warnings.pop("not saved", None)
        self._earlier_seconds = status.seconds
        if status.HasField("end"):
            self._played_out = status.end.reason == pb.End.REASON_FINISHED
            self.stop(status.end.reason, status.end.detail)

    async def store(self, snapshot: Snapshot | None = None, end: pb.End | None = None) -> None:
        """Write it to its `file`, if it has one. If that fails, it plays on with a warning."""

        async def capture() -> StoredMatch:
            status, results = self.status(), self.ticks.results.save()
            if end:
                status.end.CopyFrom(end)
            has_played = self.ticks.steps > self.opened_at_step
            return StoredMatch(snapshot or await self._capture(), status, results, has_played)

        try:
            if self.file:
                await self.file.write(capture)
                self.ticks.warnings.pop("not saved", None)
        except ArenaError as error:
            log.error("match %r was not saved: %s", self.settings.name, error)
            self.ticks.warnings["not saved"] = f"a restart of the server would lose work: {error}"

    async def settled(self) -> None:
        """Wait until it has ended, and that has been stored."""
        await self.ended.wait()
        if self._storing_end:
            await self._storing_end

    def join(
        self, who: Player | list[str], send: Callable[[pb.PlayResponse], None], *, whole: bool
    ) -> Player:
        """Connect a client, as the player that its ticket names or to the seats that it wants."""
        if (
            self.end and self._is_recovered and isinstance(who, Player)
        ):  # It may have missed its End.
            send(pb.PlayResponse(end=self.end))
            return who
        if self.end:
            raise OutOfOrderError(f"match {self.settings.name!r} has ended: {self.end.detail}")
        if whole and self.env.api == "aec" and any(p.whole for p in self.roster.players if p.send):
            raise InputError("a turn-based match can have only one player that joins `whole`")
        player = who if isinstance(who, Player) else self._player_for(who)
        if player not in self.roster:
            raise AccessError("the ticket is no longer valid: its player has left")
        if player.send:
            raise TakenError(f"seat {player.name} is taken: a client has joined with its ticket")
        player.send, player.whole = send, whole
        player.joins += 1
        logs.event("player joined", match=self.settings.name, seats=list(player.seats))
        player.tell(pb.PlayResponse(start=self._start(player)))
        return player

    def ready(self, player: Player, ready: pb.Ready) -> None:
        """Raises if the player's team cannot have the table that its members now ask for."""
        if sum(len(key) + len(text) for key, text in ready.about.items()) > _ABOUT_LENGTH:
            raise LimitError(f"a Ready's `about` has at most {_ABOUT_LENGTH:,} characters")
        about = dict(sorted(ready.about.items()))
        if player.ready is not None:
            if player.joins > 1:  # The player may be a new process.
                player.about = about
                self.teams.resend_shared(player)
            return
        if not self.settings.training:
            ready.ClearField("lessons")
        self.roster.set_ready(player, ready)
        self.teams.check_request(player)
        player.about = about
        if self.roster.all_ready:
            self.ticks.seat(self.roster.players, self.teams.form())
            self._began_at, self._task = time.monotonic(), asyncio.create_task(self._run())
            self.began.set()

    def leave(self, player: Player, how: str) -> None:
        self.used_at = time.monotonic()
        if self._task or self.end:
            player.send, player.held = None, []
            self.stop(pb.End.REASON_LEFT, f"{', '.join(player.seats)} {how}")
        else:
            self.roster.vacate(player)
            self.teams.forget_requests()

    def stop(self, reason: pb.End.Reason.ValueType, detail: str) -> None:
        if self.end:
            return
        detail = detail.encode(errors="replace").decode()  # An env's error may not be UTF-8.
        self.end, self._ended_at = pb.End(reason=reason, detail=detail), time.monotonic()
        if self._task and not self._played_out:
            self._task.cancel()
            self.ticks.abandon()
            self._storing_end = asyncio.create_task(self.store())
        for player in self.roster.players:
            player.tell(pb.PlayResponse(end=self.end))
        self._runner.close()
        self.teams.end_lessons()
        self._snapshots.answer(None)
        self.ended.set()
        logs.ended("match", self.settings.name, self.end)

    def release(self) -> None:
        """Free what is large, once it is deleted. Its clients' sessions keep the rest a while."""
        self.teams.release_tables()
        self._snapshots.held, self._played_out = None, False
        for player in self.roster.players:
            if not player.send:  # Or a Start that is still to be sent may need it.
                player.state = {}

    def drain(self) -> None:
        """End after this tick, and keep a snapshot as a match that reaches its budget does."""
        self._draining = True
        self.ticks.results.changed.set()

    async def snapshot(self, *, keep: bool = False) -> Snapshot:
        """The periodic snapshot that is held, or else a new one. With `keep`, it stays held."""
        name = self.settings.name
        if not self.settings.training:
            raise OutOfOrderError(f"match {name!r} is not training, so it has no snapshots")
        if not (self._task or self._is_recovered):
            raise OutOfOrderError(f"match {name!r} has not begun, so it has no snapshot")
        if not (self._task or self.end):
            return await self._capture()
        if snapshot := self._snapshots.held:
            if not keep:
                self.release_snapshot(snapshot.steps)
            return snapshot
        self.ticks.results.changed.set()  # The match may be waiting for this very caller to read.
        if not self.end and (snapshot := await self._snapshots.request()):
            return snapshot
        assert self.end
        if not self._played_out:
            raise OutOfOrderError(f"match {name!r} ended without a snapshot: {self.end.detail}")
        return await self._capture()

    def release_snapshot(self, steps: int) -> None:
        self._snapshots.release(steps)

    def status(self) -> match_pb2.Match:
        held = self._snapshots.held
        return match_pb2.Match(
            settings=self.settings,
            seats=self.env.seats,
            players=[
                match_pb2.Match.Player(
                    seats=player.seats,
                    connected=player.connected,
                    ready=player.ready is not None,
                    about=player.about,
                    updates=player.updates,
                    asked=player.asked,
                    joins=player.joins,
                )
                for player in self.roster.players
            ],
            teams=self.teams.status(),
            started=self.started,
            end=self.end,
            steps=self.ticks.steps,
            episodes=self.ticks.episodes,
            voided=self.ticks.voided,
            void_reason=self.ticks.void_reason,
            warnings=self.ticks.warnings | self.ticks.results.warnings,
            idle_seats=self.ticks.idle,
            unrewarded_seats=self.ticks.unrewarded,
            seconds=self._earlier_seconds + self.seconds_since_opened,
            held_snapshot=held.steps if held else 0,
        )

    @property
    def _is_recovered(self) -> bool:
        return bool(self.ticks.results.epoch)

    def _player_for(self, globs: list[str]) -> Player:
        """After a restart, a client that has no ticket may take up a player by naming its seats."""
        if self._is_recovered and not self.started:
            absent = {tuple(p.seats): p for p in self.roster.players if not p.send}
            seats = select_seats(globs, list(self.env.seats)) if globs else sum(absent, ())
            if seats in absent:
                return absent[seats]
        return self.roster.admit(globs, reserved=False)

    @cached_property
    def _encoded_env(self) -> EncodedEnv:
        return encode_description(self.env)

    @cached_property
    def _encoded_seats(self) -> dict[str, EncodedSeat]:
        return {seat.name: seat for seat in self._encoded_env.seats}

    def _start(self, player: Player) -> pb.Start:
        team, seats = self.roster.team_of(player), self._encoded_seats
        state_space = self.ticks.state_space
        return pb.Start(
            match=self.settings.name + f"/{self.ticks.results.epoch}" * self._is_recovered,
            env=self._encoded_env,
            seats=[seats[name] for name in player.seats],
            teammates=[seats[name] for name in team if name not in player.seats],
            state_space=None if state_space is None else encode_space(state_space),
            state_leaves=None if state_space is None else encode_leaves(state_space),
            copies=self.settings.copies,
            training=self.settings.training,
            seed=derive_seed(self.settings.seed, f"player {player.name}"),
            ticket=player.ticket,
            state={name: handles.refer(data) for name, data in player.state.items()},
            steps=self.settings.steps,
            grace_seconds=self.settings.grace_seconds,
            pipeline=self.settings.pipeline,
        )

    async def _run(self) -> None:
        try:
            await self._play()
            finished = pb.End(reason=pb.End.REASON_FINISHED, detail="it reached its budget")
            end = None if self._draining else finished
            await self.store(end=end)  # Before the players are told, since they then exit.
        except ArenaError as error:
            self.stop(pb.End.REASON_FAILED, str(error))
        except Exception as error:
            log.exception("match %r failed", self.settings.name)
            self.stop(pb.End.REASON_FAILED, f"the server failed: {error!r}. Its log has more.")
        else:
            self._played_out = True
            self.stop(*((end.reason, end.detail) if end else (pb.End.REASON_DELETED, STOPPED)))

    async def _play(self) -> None:
        ticks, budget = self.ticks, self.settings.steps or float("inf")
        if not all(player.reserved for player in self.roster.players):
            await self.store()  # With the tickets that were given out as they joined.
        actions = await ticks.ask(self._first)
        while (actions or ticks.is_stepping) and ticks.steps < budget and not self._draining:
            if self._snapshots.wanted(ticks.steps):
                await self._take_snapshot()
            elif self.file and self.file.is_due:
                await ticks.save()
                await self.store()
            if not ticks.results.full:
                actions = await ticks.ask(await ticks.step(actions))
            elif not (self._snapshots.requested or self._draining):
                ticks.results.changed.clear()
                await ticks.results.changed.wait()
        if ticks.voided and not (actions or ticks.is_stepping or ticks.episodes):
            raise ArenaError(f"every episode was voided. The last: {ticks.void_reason}")
        await ticks.void()
        if self.settings.training:
            await ticks.save()

    async def _take_snapshot(self) -> None:
        await self._snapshots.wait_for_release()
        await self.ticks.save()
        try:
            snapshot = await self._capture()
        except ArenaError as error:
            self._snapshots.fail(self.ticks.steps, error)
        else:
            await self.store(snapshot)  # First, so that no restart goes back past a checkpoint.
            self._snapshots.give(snapshot)

    async def _capture(self) -> Snapshot:
        ticks = self.ticks
        counts = ticks.tick, ticks.steps, ticks.episodes, ticks.voided
        players, tables = await self.teams.save()
        return Snapshot(self.settings, *counts, ticks.tracker.current.copy(), players, tables)
