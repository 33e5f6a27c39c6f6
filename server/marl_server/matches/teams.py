"""Teams, whose players share one replay buffer: its settings, its filling, and its lessons."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from marl import spaces
from marl.batch import Array
from marl.description import Api, EnvDescription, Names, Seat, alike
from marl.errors import InputError
from marl.replay.adder import TableLayout, TransitionAdder
from marl.replay.buffer import Admit, ReplayBuffer
from marl.rows import Rows
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2 import MatchSettings
from marl.wire.play import decode_layout, write_lessons
from marl.wire.tensors import write_tensors
from marl_server.limits import Limits
from marl_server.matches.player import Answer, Player, Roster, derive_seed
from marl_server.matches.snapshots import SavedPlayer, Snapshot
from marl_server.tables.registry import TableRegistry

_EXTRA_DIMENSIONS, _EXTRA_VALUES = 16, 2**24


@dataclass(frozen=True)
class TeamSettings:
    """The settings of a team's replay buffer."""

    capacity: int
    warmup: int
    priority_exponent: float
    layout: TableLayout


def agree(
    requests: Mapping[str, pb.LessonRequest], seats: Sequence[Seat], api: Api
) -> TeamSettings:
    """The settings that all members ask for. `requests` are by each member's first seat."""
    requested = {member: _requested(member, request, api) for member, request in requests.items()}
    (first, wanted), *_ = requested.items()
    extras: dict[str, tuple[int, ...]] = {}
    for member, own in requested.items():
        if theirs := _differences(wanted, own):
            raise InputError(
                f"{first} and {member} share a table, but one wants {theirs} and the other "
                f"{_differences(own, wanted)}. Give them the same, or put them in different teams, "
                "as --no-share does."
            )
        for name, shape in own.layout.extras.items():
            if extras.setdefault(name, shape) != shape:
                raise InputError(
                    f"{member} wants the extra {name!r} with the shape {shape}, "
                    f"but a teammate wants {extras[name]}"
                )
    if not wanted.layout.joint:
        require_alike(seats)
    return replace(wanted, layout=replace(wanted.layout, extras=extras))


def require_alike(seats: Sequence[Seat]) -> None:
    for seat in seats[1:]:
        if not alike(seats[0], seat):
            both = ", and ".join(
                f"{one.name} observes {spaces.brief(one.observation_space)} and acts in "
                f"{spaces.brief(one.action_space)}"
                for one in (seats[0], seat)
            )
            raise InputError(
                f"a team with unequal spaces cannot share a table: {both}. "
                "Put them in different teams."
            )


def _differences(own: TeamSettings, other: TeamSettings) -> str:
    """The settings in `own` that differ in `other`."""
    ours, theirs = _shared_settings(own), _shared_settings(other)
    if 1 in (own.layout.n_step, other.layout.n_step):
        del ours["gamma"]  # It matters only when n_step > 1.
    return ", ".join(f"{name}={value}" for name, value in ours.items() if value != theirs[name])


def _shared_settings(own: TeamSettings) -> dict[str, object]:
    """The settings that teammates must agree on."""
    terms = {**vars(own.layout), **vars(own)}
    return {name: value for name, value in terms.items() if name not in ("layout", "extras")}


def _requested(member: str, request: pb.LessonRequest, api: Api) -> TeamSettings:
    if not request.batch_size or not request.table.capacity:
        raise InputError(f"{member} asks for lessons with a batch_size or a capacity of 0")
    if not (math.isfinite(request.rate) and request.rate >= 0):
        raise InputError(f"{member} asks for lessons at the rate {request.rate}; give 0 or more")
    table, layout = request.table, decode_layout(request.table)
    if not 0 <= layout.gamma <= 1:
        raise InputError(f"{member} asks for gamma={layout.gamma}; give from 0 to 1")
    for name, shape in layout.extras.items():
        if len(shape) > _EXTRA_DIMENSIONS or math.prod(filter(None, shape)) > _EXTRA_VALUES:
            raise InputError(
                f"{member} asks to store the extra {name[:100]!r}, but a row of one has at most "
                f"{_EXTRA_DIMENSIONS} dimensions and {_EXTRA_VALUES:,} values"
            )
    if layout.joint and (api == "aec" or layout.n_step > 1):
        raise InputError(
            f"{member} asks for a joint table, which needs n_step=1 and an env whose seats move "
            "at the same time"
        )
    return TeamSettings(table.capacity, table.warmup, table.priority_exponent, layout)


@dataclass
class Member:
    """What a team keeps for one of its players."""

    request: pb.LessonRequest
    rng: np.random.Generator
    credit: float = 0.0
    """Lessons earned and not yet drawn."""
    shared: dict[str, Array] = field(default_factory=dict)
    """The tensors that it last gave for its teammates."""
    unseen: set[Player] = field(default_factory=set)
    """The teammates that have shared since its last turn."""


class TeamReplay:
    """One team's replay buffer. All members' transitions go in, and each samples on its own."""

    def __init__(
        self,
        env: EnvDescription,
        seats: Names,
        players: Sequence[Player],
        settings: MatchSettings,
        limits: Limits,
        admit: Admit | None = None,
    ) -> None:
        """Raises if the players that are ready cannot have the table that they ask for."""
        self.seats, seed, copies = seats, settings.seed, settings.copies
        self.members = {
            player: Member(
                player.ready.lessons,
                np.random.default_rng(derive_seed(seed, f"lessons {player.name}")),
            )
            for player in players
            if player.ready is not None
        }
        self.table: ReplayBuffer | None = None
        self.extras: Mapping[str, tuple[int, ...]] = {}
        requests = {
            player.name: player.ready.lessons
            for player in players
            if player.ready is not None and player.ready.HasField("lessons")
        }
        if requests:
            described = [env.seats[name] for name in seats]
            agreed = agree(requests, described, env.api)
            self.extras, self._warmup = agreed.layout.extras, agreed.warmup
            self.table = ReplayBuffer(agreed.capacity, agreed.priority_exponent, admit)
            self.table.add(TransitionAdder(agreed.layout, described, copies=0).no_rows())
            self._check_lesson_bytes(self.table.row_bytes, copies, limits)
            self._check_open_bytes(self.table.row_bytes, copies, agreed.layout, limits)
            self._adder = TransitionAdder(agreed.layout, described, copies)

    def restore(self, table: ReplayBuffer) -> None:
        """Use a snapshot's table, which must have the settings that the members ask for."""
        if self.table is None:
            return
        for name in ("capacity", "priority_exponent"):
            if (saved := getattr(table, name)) != (wanted := getattr(self.table, name)):
                raise InputError(
                    f"the saved table of {', '.join(self.seats)} has {name}={saved}, "
                    f"but {name}={wanted} is asked for"
                )
        # Each member adds extras, so the columns are known only when the last one is ready.
        if sum(len(player.seats) for player in self.members) == len(self.seats):
            table.add(self._adder.no_rows())  # Raises if they differ.
        self.table = table

    def observe(self, rows: Mapping[str, Rows]) -> None:
        """Add the transitions that a tick's rows complete, in seat order."""
        if self.table is None or not (completed := self._adder.observe(rows)):
            return
        before = self.table.inserted
        for columns in self._adder.columns(completed):
            self.table.add(columns)
        if (past_warmup := self.table.inserted - self._warmup) > 0:
            # The tick that ends the warm-up counts in part, and equally for all members.
            share = min(1.0, past_warmup / (self.table.inserted - before))
            for player, member in self.members.items():
                own = sum(len(completed[seat]) for seat in player.seats if seat in completed)
                member.credit += member.request.rate * own * share

    def write_turn(self, turn: pb.Turn, player: Player) -> None:
        """Add the lessons that a player has earned, and what its teammates have shared."""
        member = self.members[player]
        if member.unseen:
            for teammate in filter(member.unseen.__contains__, self.members):
                tensors = turn.shared.add(seat=teammate.name).tensors
                write_tensors(tensors, self.members[teammate].shared)
            member.unseen.clear()
        # The margin lets ten times 0.1 earn a whole lesson.
        if self.table is not None and (count := int(member.credit + 1e-9)):
            member.credit -= count
            sample = self.table.sample(count * member.request.batch_size, member.rng)
            write_lessons(turn.lessons, sample, count)

    def accept(self, player: Player, answer: Answer) -> None:
        if answer.shared:
            self.share(player, answer.shared)
        if self.table is None:
            return
        for seat, decision in answer.decisions.items():
            self._adder.acted(seat, decision.actions, decision.extras)
        if answer.priorities:
            self.table.update_priorities(*answer.priorities)

    def share(self, player: Player, tensors: dict[str, Array]) -> None:
        self.members[player].shared = tensors
        for teammate, member in self.members.items():
            if teammate is not player:
                member.unseen.add(player)

    def resend_shared(self, player: Player) -> None:
        """Resend what the player's teammates have shared, which a new process does not have."""
        sharing = (
            mate for mate, kept in self.members.items() if kept.shared and mate is not player
        )
        self.members[player].unseen.update(sharing)

    def _check_open_bytes(self, row: int, copies: int, layout: TableLayout, limits: Limits) -> None:
        """Each seat has up to `n_step` unfinished rows in each copy, however small the table."""
        size = row * layout.n_step * copies * (1 if layout.joint else len(self.seats))
        what = f"at n_step={layout.n_step}, the rows on their way into {self.seats[0]}'s table are"
        limits.require("table_bytes", size, f"{what} {size / 2**20:,.0f} MiB,")

    def _check_lesson_bytes(self, row: int, copies: int, limits: Limits) -> None:
        for player, member in self.members.items():
            lessons = max(1.0, member.request.rate * copies * len(player.seats))
            size = lessons * member.request.batch_size * row
            what = f"at its batch_size and rate, {player.name}'s lessons in one turn are"
            limits.require("lesson_bytes", size, f"{what} {size / 2**20:,.0f} MiB,")


class Teams:
    """All of a match's teams. Their tables can be huge, so saving and restoring use a thread."""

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
        self._tables: Mapping[int, ReplayBuffer] = {}  # By the team's position.
        self._team_of: dict[Player, TeamReplay] = {}
        self._restored: dict[Player, SavedPlayer] = {}
        self._saving = asyncio.Lock()

    async def restore(self, snapshot: Snapshot, players: list[Player]) -> None:
        """`players` are in the snapshot's order."""
        tables = {
            position: await asyncio.to_thread(ReplayBuffer.from_bytes, data)
            for position, data in snapshot.tables.items()
        }
        budget = self._budget()  # Read after loading, since other tables may have grown meanwhile.
        for table in tables.values():
            budget(table.capacity, table.full_bytes // table.capacity)
        self._restored = dict(zip(players, snapshot.players, strict=True))
        for player, saved in self._restored.items():
            player.ticket, player.state, player.updates = saved.ticket, saved.state, saved.updates
            player.about = saved.about
        self._publish(tables)

    def check_request(self, player: Player) -> None:
        """Raises if its team cannot have the table that the members who are ready ask for."""
        self._team(self._roster.team_of(player), self._budget())

    def form(self) -> list[TeamReplay]:
        """Build the teams, once all the players are ready."""
        budget = self._budget()
        teams = [self._team(seats, budget) for seats in self._roster.teams()]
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
        self._publish({n: team.table for n, team in enumerate(teams) if team.table is not None})
        return teams

    def resend_shared(self, player: Player) -> None:
        if team := self._team_of.get(player):
            team.resend_shared(player)

    def table_of(self, player: Player) -> str:
        return f"{self._settings.name}/{self._roster.team_of(player)[0]}"

    def release_tables(self) -> None:
        self._server_tables.publish(self._settings.name, {})

    def status(self) -> list[match_pb2.Match.Team]:
        return [
            match_pb2.Match.Team(seats=seats, rows=len(self._tables.get(position, ())))
            for position, seats in enumerate(self._roster.teams())
        ]

    async def save(self) -> tuple[list[SavedPlayer], dict[int, bytes]]:
        """Call it between ticks. Clients may go on writing to the tables."""
        players, tables = [self._saved(player) for player in self._roster.players], {}
        async with self._saving:
            for position, table in self._tables.items():
                with table.snapshot() as snapshot:
                    tables[position] = await asyncio.to_thread(snapshot.to_bytes)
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

    def _team(self, seats: Names, budget: Admit) -> TeamReplay:
        """The team of these seats, with the members that are ready so far."""
        players = [player for player in self._roster.players if player.name in seats]
        team = TeamReplay(self._env, seats, players, self._settings, self._limits, budget)
        if (restored := self._tables.get(self._roster.teams().index(seats))) is not None:
            team.restore(restored)
        return team

    def _budget(self) -> Admit:
        return self._server_tables.budget(self._settings.name)

    def _publish(self, tables: Mapping[int, ReplayBuffer]) -> None:
        """Open the tables to clients, each named after its team's first seat."""
        self._tables, teams = tables, self._roster.teams()
        named = {seats[0]: tables[n] for n, seats in enumerate(teams) if n in tables}
        self._server_tables.publish(self._settings.name, named)
