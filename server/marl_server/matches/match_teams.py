"""All of a match's teams: how they are checked, formed, saved and restored."""

import asyncio
from collections.abc import Mapping

from marl.description import EnvDescription
from marl.replay.buffer import Admit, ReplayBuffer
from marl.replay.storage import BufferSnapshot, Content
from marl.v1 import match_pb2
from marl.v1.match_pb2 import MatchSettings
from marl_server.limits import Limits
from marl_server.matches.player import Player, Roster
from marl_server.matches.snapshots import SavedPlayer, Snapshot
from marl_server.matches.teams import Member, TeamReplay, check_member
from marl_server.tables.budgets import Reservation
from marl_server.tables.registry import TableRegistry
from marl_server.tables.table import Table


class Teams:
    def __init__(
        self,
        settings: MatchSettings,
        env: EnvDescription,
        roster: Roster,
        tables: TableRegistry,
        limits: Limits,
    ) -> None:
        self._settings, self._env, self._roster = settings, env, roster
        self._server_tables, self._limits = tables, limits
        self._tables: Mapping[int, Table] = {}  # By the team's position.
        self._team_of: dict[Player, TeamReplay] = {}
        self._restored: dict[Player, SavedPlayer] = {}
        self._checked: dict[tuple[object, ...], Table | None] = {}
        self._released_rows: dict[int, int] = {}  # For a watcher's last report.
        self._transit = Reservation(tables.transit, "this match's lessons")

    async def restore(self, snapshot: Snapshot, players: list[Player]) -> None:
        """`players` are in the snapshot's order."""
        budget = self._budget()
        buffers = {
            position: await asyncio.to_thread(ReplayBuffer.from_bytes, data, budget)
            for position, data in snapshot.tables.items()
        }
        budget = self._budget()  # Again, since other tables may have grown meanwhile.
        for buffer in buffers.values():
            budget(buffer.capacity, buffer.full_bytes // buffer.capacity)
        self._restored = dict(zip(players, snapshot.players, strict=True))
        for player, saved in self._restored.items():
            player.ticket, player.state, player.updates = saved.ticket, saved.state, saved.updates
            player.about = saved.about
        self._publish({position: Table(buffer) for position, buffer in buffers.items()})

    def check_request(self, player: Player) -> None:
        """Raises if its team cannot have the table that the members who are ready ask for.

        That is work for every member, so it is not repeated for one that asks as another has.
        """
        assert player.ready is not None
        position, seats = self._roster.position(player), self._roster.team_of(player)
        asks = player.ready.HasField("lessons")
        key = seats[0], len(seats), asks, player.ready.lessons.table.SerializeToString()
        # A restored table's columns are compared when the team's last member is ready.
        if key not in self._checked or (position in self._tables and self._roster.are_ready(seats)):
            self._checked[key] = self._team(position, self._budget()).table
        elif table := self._checked[key]:
            check_member(player, table.buffer, self._env.api, self._settings.copies, self._limits)

    def forget_requests(self) -> None:
        """Call it when a player leaves before the first tick."""
        self._checked.clear()

    def form(self) -> list[TeamReplay]:
        """Build the teams, once all the players are ready."""
        budget = self._budget()
        teams = [self._team(position, budget) for position in range(len(self._roster.teams))]
        self._transit.resize(sum(team.transit_bytes for team in teams))
        self._team_of = {player: team for team in teams for player in team.members}
        for player, team in self._team_of.items():
            player.extras = team.extras
        for player, saved in self._restored.items():
            team = self._team_of[player]
            member = team.members[player]
            member.credit, member.rng.bit_generator.state = saved.credit, saved.generator
            if saved.shared:
                team.share(player, saved.shared)
        self._restored, self._checked = {}, {}
        self._publish({position: team.table for position, team in enumerate(teams) if team.table})
        return teams

    def resend_shared(self, player: Player) -> None:
        if team := self._team_of.get(player):
            team.resend_shared(player)

    def table_of(self, player: Player) -> str:
        return f"{self._settings.name}/{self._roster.team_of(player)[0]}"

    def end_lessons(self) -> None:
        self._transit.resize(0)

    def release_tables(self) -> None:
        self._released_rows = self._rows()
        for team in self._team_of.values():
            team.table = None
        self._checked.clear()
        self._publish({})

    def status(self) -> list[match_pb2.Match.Team]:
        rows = self._rows() or self._released_rows
        return [
            match_pb2.Match.Team(seats=seats, rows=rows.get(position, 0))
            for position, seats in enumerate(self._roster.teams)
        ]

    async def save(self) -> tuple[list[SavedPlayer], dict[int, Content]]:
        """Call it between ticks, or before the first. Clients may go on writing to the tables."""
        players = [self._saved(player) for player in self._roster.players]
        return players, {n: await table.save(self._spooled) for n, table in self._tables.items()}

    def _rows(self) -> dict[int, int]:
        return {position: len(table.buffer) for position, table in self._tables.items()}

    def _spooled(self, snapshot: BufferSnapshot) -> Content:
        spool = self._server_tables.spool()
        with spool.writing() as file:
            snapshot.write(file)
        return spool

    def _saved(self, player: Player) -> SavedPlayer:
        if saved := self._restored.get(player):
            return saved
        team = self._team_of.get(player)
        member = team.members[player] if team else Member.new(player, self._settings.seed)
        return SavedPlayer(
            seats=list(player.seats),
            ticket=player.ticket,
            about=player.about,
            updates=player.updates,
            credit=member.credit,
            generator=member.rng.bit_generator.state,
            state=player.state,
            shared=member.shared,
        )

    def _team(self, position: int, budget: Admit) -> TeamReplay:
        """A team, with the members that are ready so far."""
        seats = self._roster.teams[position]
        players = self._roster.members(seats)
        team = TeamReplay(self._env, seats, players, self._settings, self._limits, budget)
        if restored := self._tables.get(position):
            team.restore(restored)
        return team

    def _budget(self) -> Admit:
        return self._server_tables.budget(self._settings.name)

    def _publish(self, tables: Mapping[int, Table]) -> None:
        """Open the tables to clients, each named after its team's first seat."""
        self._tables = tables
        named = {seats[0]: tables[n] for n, seats in enumerate(self._roster.teams) if n in tables}
        self._server_tables.publish(self._settings.name, named)
