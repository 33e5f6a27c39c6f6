"""Teams, whose players share one replay buffer: its settings, its filling, and its lessons."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from marl import spaces
from marl.batch import Array
from marl.description import Api, EnvDescription, Names, Seat, alike
from marl.errors import InputError
from marl.replay.adder import TableLayout, TransitionAdder, no_rows
from marl.replay.buffer import Admit, ReplayBuffer
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2 import MatchSettings
from marl.wire.parts import PART_BYTES
from marl.wire.play import decode_layout, write_lessons
from marl.wire.tensors import write_tensors
from marl_server.limits import Limits
from marl_server.matches.player import Answer, Player, derive_seed
from marl_server.tables.table import Table

_EXTRA_DIMENSIONS, _EXTRA_VALUES = 16, 2**24
_SEQUENCE_STEPS = 10_000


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
    if layout.state and not layout.joint:
        raise InputError(f"{member} asks for the state, which only a joint table stores")
    _check_sequences(member, layout)
    return TeamSettings(table.capacity, table.warmup, table.priority_exponent, layout)


def _check_sequences(member: str, layout: TableLayout) -> None:
    if layout.burn_in and not layout.window:
        raise InputError(f"{member} asks for burn_in={layout.burn_in} without a sequence_length")
    if layout.window and layout.n_step > 1:
        raise InputError(
            f"{member} asks for sequences, which need n_step=1, not {layout.n_step}. "
            "A learner can add up n steps' rewards within a sequence."
        )
    if layout.window and layout.window.steps > _SEQUENCE_STEPS:
        raise InputError(
            f"{member} asks for sequences of {layout.window.steps:,} steps, but burn_in and "
            f"sequence_length together are at most {_SEQUENCE_STEPS:,}"
        )


def _require_state(member: str, env: EnvDescription, settings: MatchSettings) -> None:
    if env.state_space is None:
        raise InputError(
            f"{member} asks for the global state in its lessons, and {env.id} has none"
        )
    if not settings.grant_state:
        raise InputError(
            f"{member} asks for the global state in its lessons, and the match does not grant it. "
            "Add --grant-state."
        )


def check_member(
    player: Player, table: ReplayBuffer, api: Api, copies: int, limits: Limits
) -> None:
    """Raise if the player's own batch size and rate are not possible with its team's table."""
    assert player.ready is not None
    if player.ready.HasField("lessons"):
        request = player.ready.lessons
        window = _requested(player.name, request, api).layout.window
        lesson = table.drawn_bytes(request.batch_size, window)
        size = _most_lessons(player, request, copies) * lesson
        wishes = "batch_size, sequence_length and rate" if window else "batch_size and rate"
        what = f"at its {wishes}, {player.name}'s lessons in one turn are"
        limits.require("lesson_bytes", size, f"{what} {size / 2**20:,.0f} MiB,")


def _most_lessons(player: Player, request: pb.LessonRequest, transitions: int) -> float:
    """That a player can earn in a tick in which each of its seats adds so many transitions."""
    return max(1.0, float(np.ceil(request.rate * transitions * len(player.seats))))


@dataclass
class Member:
    """What a team keeps for one of its players."""

    request: pb.LessonRequest
    rng: np.random.Generator
    credit: float = 0.0
    """Lessons earned and not yet drawn."""
    most_lessons: int = 0
    """That `lesson_bytes` allows in a turn. The end of n-step trajectories can earn more."""
    shared: dict[str, Array] = field(default_factory=dict)
    """The tensors that it last gave for its teammates."""
    unseen: set[Player] = field(default_factory=set)
    """The teammates that have shared since its last turn."""

    @classmethod
    def new(cls, player: Player, match_seed: int) -> Self:
        rng = np.random.default_rng(derive_seed(match_seed, f"lessons {player.name}"))
        return cls((player.ready or pb.Ready()).lessons, rng)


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
        self.members = {p: Member.new(p, seed) for p in players if p.ready is not None}
        self.table: Table | None = None
        self.extras: Mapping[str, tuple[int, ...]] = {}
        self.transit_bytes = 0
        """The most that its unfinished rows, and its members' lessons, can take at once."""
        requests = {
            player.name: player.ready.lessons
            for player in players
            if player.ready is not None and player.ready.HasField("lessons")
        }
        if requests:
            described = [env.seats[name] for name in seats]
            agreed = agree(requests, described, env.api)
            layout = agreed.layout
            if layout.state:
                _require_state(next(iter(requests)), env, settings)
            self.extras, self._warmup, self._window = layout.extras, agreed.warmup, layout.window
            self._no_rows = no_rows(layout, described, env.state_space)
            self._packing = TransitionAdder(layout, described, 0, env.state_space).packing
            buffer = ReplayBuffer(agreed.capacity, agreed.priority_exponent, admit, self._packing)
            buffer.prepare(self._no_rows)
            for player in self.members:
                check_member(player, buffer, env.api, copies, limits)
            self._count_bytes(buffer, described, copies, layout, limits)
            self.table = Table(buffer)
            self._adder = TransitionAdder(layout, described, copies, env.state_space)

    def restore(self, table: Table) -> None:
        """Use a snapshot's table, which must have the settings that the members ask for."""
        if self.table is None:
            return
        for name in ("capacity", "priority_exponent"):
            if (saved := getattr(table.buffer, name)) != (own := getattr(self.table.buffer, name)):
                raise InputError(
                    f"the saved table of {', '.join(self.seats)} has {name}={saved}, "
                    f"but {name}={own} is asked for"
                )
        # Each member adds extras, so the columns are known only when the last one is ready.
        if sum(len(player.seats) for player in self.members) == len(self.seats):
            table.buffer.prepare(self._no_rows)  # Raises if they differ.
        packing = table.buffer.packing
        if packing.linked != self._packing.linked or packing.pools not in ((), self._packing.pools):
            raise InputError(
                f"the saved table of {', '.join(self.seats)} is for "
                f"{'sequences' if packing.linked else 'single steps'}, with the frames and the "
                "state that were asked for then. Ask for the same."
            )
        self.table = table

    async def observe(self, rows: Mapping[str, Rows]) -> None:
        """Add the transitions that a tick's rows complete, in seat order."""
        if table := self.table:
            if table.buffer.packing != self._packing:  # It is from a file of version 1.
                await table.pool(self._packing.pools)
            await table.add(partial(self._add, table.buffer, rows), *self._tick_size)

    async def write_turn(self, turn: pb.Turn, player: Player) -> None:
        """Add the lessons that a player has earned, and what its teammates have shared."""
        member = self.members[player]
        if member.unseen:
            for teammate in filter(member.unseen.__contains__, self.members):
                shared = self.members[teammate].shared
                held = _held(player, sum(tensor.nbytes for tensor in shared.values()))
                write_tensors(turn.shared.add(seat=teammate.name).tensors, shared, held)
            member.unseen.clear()
        # The margin lets ten times 0.1 earn a whole lesson.
        if self.table and (count := min(int(member.credit + 1e-9), member.most_lessons)):
            member.credit -= count
            draws = count * member.request.batch_size
            held = _held(player, self.table.buffer.drawn_bytes(draws, self._window))
            sample = await self.table.sample(draws, member.rng, self._window)
            write_lessons(turn.lessons, sample, count, held)

    async def accept(self, player: Player, answer: Answer) -> None:
        if answer.shared:
            self.share(player, answer.shared)
        if self.table is None:
            return
        for seat, decision in answer.decisions.items():
            self._adder.acted(seat, decision.actions, decision.extras)
        if answer.priorities:
            await self.table.update_priorities(*answer.priorities)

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

    def _add(self, buffer: ReplayBuffer, rows: Mapping[str, Rows]) -> None:
        before = buffer.inserted
        if not (completed := self._adder.add(buffer, rows)):
            return
        if (past_warmup := buffer.inserted - self._warmup) > 0:
            # The tick that ends the warm-up counts in part, and equally for all members.
            share = min(1.0, past_warmup / (buffer.inserted - before))
            for player, member in self.members.items():
                own = sum(completed.get(seat, 0) for seat in player.seats)
                member.credit += member.request.rate * own * share

    def _count_bytes(
        self,
        buffer: ReplayBuffer,
        seats: Sequence[Seat],
        copies: int,
        layout: TableLayout,
        limits: Limits,
    ) -> None:
        rows = copies * (1 if layout.joint else len(seats))
        # An observation that a view shrinks is work at its own size.
        leaves = (leaf for seat in seats for leaf in spaces.leaves(seat.observation_space))
        observed = sum(leaf.dtype.itemsize * math.prod(leaf.shape) for leaf in leaves)
        self._tick_size = rows, rows * buffer.row_bytes + copies * observed
        # Each seat has up to `n_step` unfinished rows in each copy, however small the table.
        self.transit_bytes = size = rows * layout.n_step * buffer.row_bytes
        what = f"at n_step={layout.n_step}, the rows on their way into {self.seats[0]}'s table are"
        limits.require("transit_bytes", size, f"{what} {size / 2**20:,.0f} MiB,")
        for player, member in self.members.items():
            if lesson := buffer.drawn_bytes(member.request.batch_size, layout.window):
                member.most_lessons = limits.lesson_bytes // lesson
                earned = _most_lessons(player, member.request, copies * layout.n_step)
                self.transit_bytes += int(min(earned, member.most_lessons)) * lesson


def _held(player: Player, size: int) -> list[memoryview] | None:
    """Where to keep tensors of this size for a turn; None if copying them in is quicker."""
    return player.held if size > PART_BYTES else None
