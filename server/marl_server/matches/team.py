"""Players that share a table: all their experience goes in, and each draws lessons of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from marl.batch import Array
from marl.description import EnvDescription, Names
from marl.errors import InputError
from marl.experience.feed import Feed, Layout
from marl.experience.table import Admit, Table
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2 import MatchSettings
from marl.wire.lessons import write_lessons
from marl.wire.tensors import write_tensors
from marl_server.limits import Limits
from marl_server.matches.agreement import agree
from marl_server.matches.player import Answer, Player, derive_seed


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


class Team:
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
        self.table: Table | None = None
        self.extras: Mapping[str, tuple[int, ...]] = {}
        requests = {
            player.name: player.ready.lessons
            for player in players
            if player.ready is not None and player.ready.HasField("lessons")
        }
        if requests:
            described = [env.seats[name] for name in seats]
            agreement = agree(requests, described, env.api)
            self.extras, self._warmup = agreement.layout.extras, agreement.warmup
            self.table = Table(agreement.capacity, agreement.priority_exponent, admit)
            self.table.add(Feed(agreement.layout, described, copies=0).no_rows())
            self._check_lesson_bytes(self.table.row_bytes, copies, limits)
            self._check_open_bytes(self.table.row_bytes, copies, agreement.layout, limits)
            self._feed = Feed(agreement.layout, described, copies)

    def restore(self, table: Table) -> None:
        """Go on with a snapshot's table, which must be the one that the members have asked for."""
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
            table.add(self._feed.no_rows())  # Raises if they differ.
        self.table = table

    def observe(self, rows: Mapping[str, Rows]) -> None:
        """Add the transitions that a tick's rows complete, in seat order."""
        if self.table is None or not (completed := self._feed.observe(rows)):
            return
        before = self.table.inserted
        for columns in self._feed.columns(completed):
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
            self._feed.acted(seat, decision.actions, decision.extras)
        if answer.priorities:
            self.table.update_priorities(*answer.priorities)

    def share(self, player: Player, tensors: dict[str, Array]) -> None:
        self.members[player].shared = tensors
        for teammate, member in self.members.items():
            if teammate is not player:
                member.unseen.add(player)

    def remind(self, player: Player) -> None:
        """Send it again what its teammates have shared: a new process has none of that."""
        sharing = (mate for mate, its in self.members.items() if its.shared and mate is not player)
        self.members[player].unseen.update(sharing)

    def _check_open_bytes(self, row: int, copies: int, layout: Layout, limits: Limits) -> None:
        """However small the table, each seat has up to `n_step` rows in the making in each copy."""
        size = row * layout.n_step * copies * (1 if layout.joint else len(self.seats))
        what = f"at n_step={layout.n_step}, the rows on their way into {self.seats[0]}'s table are"
        limits.require("table_bytes", size, f"{what} {size / 2**20:,.0f} MiB,")

    def _check_lesson_bytes(self, row: int, copies: int, limits: Limits) -> None:
        for player, member in self.members.items():
            lessons = max(1.0, member.request.rate * copies * len(player.seats))
            size = lessons * member.request.batch_size * row
            what = f"at its batch_size and rate, {player.name}'s lessons in one turn are"
            limits.require("lesson_bytes", size, f"{what} {size / 2**20:,.0f} MiB,")
