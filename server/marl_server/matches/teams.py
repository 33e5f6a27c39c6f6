"""All of a match's teams: forming them, lending their tables, and saving and restoring both."""

import asyncio
from collections.abc import Mapping

from marl.description import EnvDescription, Names
from marl.experience.table import Admit, Table
from marl.v1 import match_pb2 as pb
from marl_server.limits import Limits
from marl_server.matches.player import Player
from marl_server.matches.roster import Roster
from marl_server.matches.snapshot import SavedPlayer, Snapshot
from marl_server.matches.team import Team
from marl_server.tables import Tables


class Teams:
    """A table may fill half the machine, so it is saved and restored off the event loop."""

    def __init__(
        self,
        settings: pb.MatchSettings,
        env: EnvDescription,
        roster: Roster,
        tables: Tables,
        limits: Limits,
    ) -> None:
        self._settings, self._env, self._roster = settings, env, roster
        self._server_tables, self._limits = tables, limits
        self._tables: Mapping[int, Table] = {}  # By the team's position.
        self._team_of: dict[Player, Team] = {}
        self._restored: dict[Player, SavedPlayer] = {}
        self._saving = asyncio.Lock()

    async def restore(self, snapshot: Snapshot, players: list[Player]) -> None:
        """`players` are in the snapshot's order."""
        tables = {
            position: await asyncio.to_thread(Table.from_bytes, data)
            for position, data in snapshot.tables.items()
        }
        room = self._room()  # Only now, since others may have taken some meanwhile.
        for table in tables.values():
            room(table.capacity, table.full_bytes // table.capacity)
        self._restored = dict(zip(players, snapshot.players, strict=True))
        for player, saved in self._restored.items():
            player.ticket, player.state, player.updates = saved.ticket, saved.state, saved.updates
            player.about = saved.about
        self._lend(tables)

    def vet(self, player: Player) -> None:
        """Raises if its team cannot have the table that the members who are ready ask for."""
        self._team(self._roster.team_of(player), self._room())

    def form(self) -> list[Team]:
        """Once all the players are ready."""
        room = self._room()
        teams = [self._team(seats, room) for seats in self._roster.teams()]
        self._team_of = {player: team for team in teams for player in team.members}
        for player, team in self._team_of.items():
            player.extras = team.extras
        for player, saved in self._restored.items():
            team = self._team_of[player]
            member = team.members[player]
            member.credit, member.rng.bit_generator.state = saved.credit, saved.generator
            if saved.shared:
                team.share(player, saved.shared)
        self._restored = {}
        self._lend({n: team.table for n, team in enumerate(teams) if team.table is not None})
        return teams

    def remind(self, player: Player) -> None:
        if team := self._team_of.get(player):
            team.remind(player)

    def table_of(self, player: Player) -> str:
        return f"{self._settings.name}/{self._roster.team_of(player)[0]}"

    def release_tables(self) -> None:
        self._server_tables.lend(self._settings.name, {})

    def status(self) -> list[pb.Match.Team]:
        return [
            pb.Match.Team(seats=seats, rows=len(self._tables.get(position, ())))
            for position, seats in enumerate(self._roster.teams())
        ]

    async def save(self) -> tuple[list[SavedPlayer], dict[int, bytes]]:
        """Between ticks. Clients may go on writing to the tables."""
        players, tables = [self._saved(player) for player in self._roster.players], {}
        async with self._saving:
            for position, table in self._tables.items():
                with table.saving() as saving:
                    tables[position] = await asyncio.to_thread(saving.to_bytes)
        return players, tables

    def _saved(self, player: Player) -> SavedPlayer:
        member = self._team_of[player].members[player]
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

    def _team(self, seats: Names, room: Admit) -> Team:
        """That of these seats, with the members that are ready so far."""
        players = [player for player in self._roster.players if player.name in seats]
        team = Team(self._env, seats, players, self._settings, self._limits, room)
        if (restored := self._tables.get(self._roster.teams().index(seats))) is not None:
            team.restore(restored)
        return team

    def _room(self) -> Admit:
        return self._server_tables.room(self._settings.name)

    def _lend(self, tables: Mapping[int, Table]) -> None:
        """Each is named after its team's first seat."""
        self._tables, teams = tables, self._roster.teams()
        named = {seats[0]: tables[n] for n, seats in enumerate(teams) if n in tables}
        self._server_tables.lend(self._settings.name, named)
