"""A match's life: it waits for its players, plays until its budget, and ends."""

import asyncio
import logging
import time
from collections.abc import Callable

from marl.description import EnvDescription, Names
from marl.errors import AccessError, ArenaError, InputError, LimitError, OutOfOrderError, TakenError
from marl.experience.table import Admit, Table
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import decode_groups, encode_description, encode_seat
from marl.wire.spaces import encode_leaves, encode_space
from marl_server import logs
from marl_server.envs.copies import Outcome, Schedule
from marl_server.limits import Limits
from marl_server.matches.handover import Handover
from marl_server.matches.player import Player, derive_seed
from marl_server.matches.results import Results
from marl_server.matches.roster import Roster
from marl_server.matches.snapshot import SavedPlayer, Snapshot
from marl_server.matches.team import Team
from marl_server.matches.ticks import Ticks
from marl_server.tables import Tables
from marl_server.workers.crew import Crew

log = logging.getLogger(__name__)
STOPPED = "the server was stopped"
_ABOUT_LENGTH = 16_384


class Match:
    def __init__(
        self,
        settings: match_pb2.MatchSettings,
        env: EnvDescription,
        schedule: Schedule,
        crew: Crew,
        tables: Tables,
        limits: Limits,
    ) -> None:
        self.settings, self.env = settings, env
        self.roster = Roster(env, decode_groups(settings.teams))
        self.reserved = [self.roster.admit(p.names, reserved=True) for p in settings.players]
        self.ticks = Ticks(settings, env, schedule, crew, Results(limits))
        self.end: pb.End | None = None
        self.ended = asyncio.Event()
        self.used_at = time.monotonic()
        self.watchers = 0
        self._crew, self._tables, self._limits = crew, tables, limits
        self._draining = self._played_out = False
        self._teams: list[Team] = []
        self._first = Outcome({})
        self._restored: Snapshot | None = None
        self._restored_tables: dict[int, Table] = {}
        self._task: asyncio.Task[None] | None = None
        self._began_at = self._ended_at = 0.0
        self._handover = Handover(settings.snapshot_every if settings.training else (), 0)

    @property
    def started(self) -> bool:
        return self._task is not None

    def open(self, first: Outcome, snapshot: Snapshot | None) -> None:
        """Take the copies' first rows, and the state to go on from."""
        if snapshot:
            self._restored = snapshot
            self._handover = Handover(self.settings.snapshot_every, snapshot.steps)
            room = self._tables.room()
            self._restored_tables = {
                team: Table.from_bytes(data, room) for team, data in snapshot.tables.items()
            }
            self.ticks.tick, self.ticks.steps = snapshot.tick, snapshot.steps
            self.ticks.episodes, self.ticks.voided = snapshot.episodes, snapshot.voided
            for player, saved in zip(self.reserved, snapshot.players, strict=True):
                player.ticket, player.state = saved.ticket, saved.state
                player.updates = saved.updates
        self._first = self.ticks.count(first)
        self._lend_tables(self._restored_tables)

    def join(
        self, who: Player | list[str], send: Callable[[pb.PlayResponse], None], *, whole: bool
    ) -> Player:
        """Connect a client, as the player that its ticket names or to the seats that it wants."""
        if self.end:
            raise OutOfOrderError(f"match {self.settings.name!r} has ended: {self.end.detail}")
        if whole and self.env.api == "aec" and any(p.whole for p in self.roster.players if p.send):
            raise InputError("a turn-based match can have only one player that joins `whole`")
        player = who if isinstance(who, Player) else self.roster.admit(who, reserved=False)
        if player not in self.roster.players:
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
        if player.ready is not None:
            if player.joins > 1:  # It may be a new process.
                player.ready.about.clear()
                player.ready.about.update(ready.about)
            return
        if not self.settings.training:
            ready.ClearField("lessons")
        player.ready = ready
        self._form_team(self.roster.team_of(player), self._tables.room(self.settings.name))
        if self.roster.all_ready:
            self._begin()

    def leave(self, player: Player, how: str) -> None:
        self.used_at = time.monotonic()
        if self._task or self.end:
            player.send = None
            self.stop(pb.End.REASON_LEFT, f"{', '.join(player.seats)} {how}")
        else:
            self.roster.vacate(player)

    def stop(self, reason: pb.End.Reason.ValueType, detail: str) -> None:
        if self.end:
            return
        detail = detail.encode(errors="replace").decode()  # An env's error may not be UTF-8.
        self.end, self._ended_at = pb.End(reason=reason, detail=detail), time.monotonic()
        if self._task and not self._played_out:
            self._task.cancel()
            self.ticks.abandon()
        for player in self.roster.players:
            player.tell(pb.PlayResponse(end=self.end))
        self._crew.close()
        self._handover.answer(None)
        self.ended.set()
        why = pb.End.Reason.Name(reason).removeprefix("REASON_").lower()
        logs.event("match ended", match=self.settings.name, reason=why, detail=detail)

    def drain(self) -> None:
        """End after this tick, and keep a snapshot as a match that reaches its budget does."""
        self._draining = True

    def table_of(self, player: Player) -> str:
        return f"{self.settings.name}/{self.roster.team_of(player)[0]}"

    def release_tables(self) -> None:
        self._lend_tables({})

    async def snapshot(self) -> Snapshot:
        name = self.settings.name
        if not self.settings.training:
            raise OutOfOrderError(f"match {name!r} is not training, so it has no snapshots")
        if not self._task:
            raise OutOfOrderError(f"match {name!r} has not begun, so it has no snapshot")
        if snapshot := self._handover.collect():
            return snapshot
        if not self.end and (snapshot := await self._handover.request()):
            return snapshot
        assert self.end
        if not self._played_out:
            raise OutOfOrderError(f"match {name!r} ended without a snapshot: {self.end.detail}")
        return self._capture()

    def status(self) -> match_pb2.Match:
        rows = {team.seats: len(team.table) for team in self._teams if team.table is not None}
        teams, held = self.roster.teams(), self._handover.held
        saved = self._restored.players if self._restored else []
        about = {player.seats[0]: player.about for player in saved}
        tables = self._restored_tables
        rows |= {seats: len(tables[n]) for n, seats in enumerate(teams) if n in tables}
        now = self._ended_at if self.end else time.monotonic()
        return match_pb2.Match(
            settings=self.settings,
            seats=self.env.seats,
            players=[
                match_pb2.Match.Player(
                    seats=player.seats,
                    connected=player.connected,
                    ready=player.ready is not None,
                    about=player.ready.about if player.ready else about.get(player.name),
                    updates=player.updates,
                    asked=player.asked,
                    joins=player.joins,
                )
                for player in self.roster.players
            ],
            teams=[match_pb2.Match.Team(seats=s, rows=rows.get(s, 0)) for s in teams],
            started=self.started,
            end=self.end,
            steps=self.ticks.steps,
            episodes=self.ticks.episodes,
            voided=self.ticks.voided,
            void_reason=self.ticks.void_reason,
            seconds=now - self._began_at if self._task else 0.0,
            held_snapshot=held.steps if held else 0,
        )

    def _start(self, player: Player) -> pb.Start:
        team = self.roster.team_of(player)
        state_space = self.ticks.state_space
        return pb.Start(
            match=self.settings.name,
            env=encode_description(self.env),
            seats=map(encode_seat, player.seats.values()),
            teammates=[encode_seat(self.env.seats[s]) for s in team if s not in player.seats],
            state_space=None if state_space is None else encode_space(state_space),
            state_leaves=None if state_space is None else encode_leaves(state_space),
            copies=self.settings.copies,
            training=self.settings.training,
            seed=derive_seed(self.settings.seed, f"player {player.name}"),
            ticket=player.ticket,
            state=player.state,
            steps=self.settings.steps,
            grace_seconds=self.settings.grace_seconds,
        )

    def _form_team(self, seats: Names, room: Admit) -> Team:
        """The team of these seats, with the members that are ready so far."""
        players = [player for player in self.roster.players if player.name in seats]
        team = Team(self.env, seats, players, self.settings, self._limits, room)
        if (saved := self._restored_tables.get(self.roster.teams().index(seats))) is not None:
            team.restore(saved)
        return team

    def _begin(self) -> None:
        room = self._tables.room(self.settings.name)
        self._teams = [self._form_team(seats, room) for seats in self.roster.teams()]
        members = {p: (team, m) for team in self._teams for p, m in team.members.items()}
        for player, (team, _) in members.items():
            player.extras = team.extras
        if self._restored:
            for player, saved in zip(self.reserved, self._restored.players, strict=True):
                team, member = members[player]
                member.credit, member.rng.bit_generator.state = saved.credit, saved.generator
                if saved.shared:
                    team.share(player, saved.shared)
            self._restored, self._restored_tables = None, {}
        self.ticks.seat(self.roster.players, self._teams)
        self._began_at, self._task = time.monotonic(), asyncio.create_task(self._run())
        self._lend_tables({n: t.table for n, t in enumerate(self._teams) if t.table is not None})

    def _lend_tables(self, tables: dict[int, Table]) -> None:
        """Each is given by its team's position, and named after the team's first seat."""
        named = {seats[0]: tables[n] for n, seats in enumerate(self.roster.teams()) if n in tables}
        self._tables.lend(self.settings.name, named)

    async def _run(self) -> None:
        try:
            await self._play()
        except ArenaError as error:
            self.stop(pb.End.REASON_FAILED, str(error))
        except Exception as error:
            log.exception("match %r failed", self.settings.name)
            self.stop(pb.End.REASON_FAILED, f"the server failed: {error!r}. Its log has more.")
        else:
            self._played_out = True
            if self._draining:
                self.stop(pb.End.REASON_DELETED, STOPPED)
            else:
                self.stop(pb.End.REASON_FINISHED, "it reached its budget")

    async def _play(self) -> None:
        ticks, budget = self.ticks, self.settings.steps or float("inf")
        actions = await ticks.ask(self._first)
        while actions and ticks.steps < budget and not self._draining:
            if self._handover.wanted(ticks.steps):
                await self._handover.room()
                await ticks.save()
                self._handover.give(self._capture())
            actions = await ticks.ask(await ticks.step(actions))
        if ticks.voided and not (actions or ticks.episodes):
            raise ArenaError(f"every episode was voided. The last: {ticks.void_reason}")
        await ticks.void()
        if self.settings.training:
            await ticks.save()

    def _capture(self) -> Snapshot:
        members = {p: member for team in self._teams for p, member in team.members.items()}
        players = [
            SavedPlayer(
                seats=list(player.seats),
                ticket=player.ticket,
                about=dict(sorted(player.ready.about.items())) if player.ready else {},
                updates=player.updates,
                credit=members[player].credit,
                generator=members[player].rng.bit_generator.state,
                state=player.state,
                shared=members[player].shared,
            )
            for player in self.roster.players
        ]
        ticks = self.ticks
        tables = {n: t.table.to_bytes() for n, t in enumerate(self._teams) if t.table is not None}
        counts = ticks.tick, ticks.steps, ticks.episodes, ticks.voided
        return Snapshot(self.settings, *counts, ticks.ledger.current.copy(), players, tables)
