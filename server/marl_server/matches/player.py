"""A match's players: the seats that each holds, its open turn, and the checks on its answer."""

import asyncio
import bisect
import hashlib
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from marl.actions import ActionError
from marl.agent import Decision
from marl.batch import Array
from marl.description import EnvDescription, Names, Seat, select_seats
from marl.errors import InputError, OutOfOrderError, TakenError
from marl.replay.buffer import check_priorities
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire import handles
from marl.wire.play import decode_decision
from marl.wire.tensors import decode_tensor, decode_tensors

NAME = re.compile(r"(?!\.)[\w.-]{1,100}", re.ASCII)
"""A name that is safe as a file's."""
NAME_RULE = "use at most 100 letters, digits, '_', '-' and '.', and do not begin with '.'"


def derive_seed(match_seed: int, purpose: str) -> int:
    """A seed below 2³¹ that is independent of those for other purposes."""
    digest = hashlib.sha256(f"{purpose} {match_seed}".encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1


@dataclass(slots=True)
class Answer:
    """An `Act` that has passed every check."""

    decisions: dict[str, Decision]
    progress: pb.Progress
    priorities: tuple[Array, Array] | None
    shared: dict[str, Array]
    holds: bool = False
    """Whether the rows that do not resign are to be asked again."""


@dataclass(slots=True)
class _OpenTurn:
    tick: int
    acting: Mapping[str, Rows]
    answer: asyncio.Future[Answer]


@dataclass(eq=False)
class Player:
    """One client's seats in a match, and the turn that it has been asked to answer."""

    seats: dict[str, Seat]
    reserved: bool
    """Whether the seats stay this player's while nobody is connected."""
    ticket: str = field(default_factory=lambda: secrets.token_hex(16))
    send: Callable[[pb.PlayResponse], None] | None = None
    """Set while a client is connected."""
    joins: int = 0
    away: bool = False
    """Whether its client has dropped, and may yet rejoin."""
    whole: bool = False
    """Whether it needs a row of every copy in each turn."""
    may_hold: bool = False
    ready: pb.Ready | None = None
    about: dict[str, str] = field(default_factory=dict)
    """From its last `Ready`."""
    state: dict[str, handles.Buffer] = field(default_factory=dict)
    """From its last `Saved`."""
    updates: int = 0
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The row shapes of the extras that its team stores."""
    held: list[memoryview] = field(default_factory=list)
    """What the handles in its open turn stand for. A client that rejoins is sent it again."""

    _turn: _OpenTurn | None = None
    _answered: int | None = None
    _saving: asyncio.Future[pb.Progress] | None = None

    @property
    def name(self) -> str:
        return next(iter(self.seats))

    @property
    def connected(self) -> bool:
        return self.send is not None and not self.away

    @property
    def asked(self) -> bool:
        return self._turn is not None

    def tell(self, response: pb.PlayResponse) -> None:
        if self.send:
            self.send(response)

    def ask(self, response: pb.PlayResponse, acting: Mapping[str, Rows]) -> asyncio.Future[Answer]:
        """Send a turn, of which these rows need actions."""
        answer = asyncio.get_running_loop().create_future()
        self._turn = _OpenTurn(response.turn.tick, acting, answer)
        self.tell(response)
        return answer

    def act(self, act: pb.Act) -> None:
        if act.tick == self._answered:
            return  # The first accepted Act stands.
        if self._turn is None:
            raise OutOfOrderError(f"an Act came for tick {act.tick}, but no turn is open")
        try:
            answer = self._check(act, self._turn)
        except InputError as error:
            self.tell(pb.PlayResponse(rejected=pb.Rejected(tick=act.tick, reason=str(error))))
            return
        self._turn.answer.set_result(answer)
        self._turn, self._answered = None, act.tick
        self.held.clear()

    def save(self, tick: int) -> asyncio.Future[pb.Progress]:
        self._saving = saving = asyncio.get_running_loop().create_future()
        self.tell(pb.PlayResponse(save=pb.Save(tick=tick)))
        return saving

    def saved(self, saved: pb.Saved) -> None:
        if self._saving is None:
            raise OutOfOrderError("a Saved came, but no Save is open")
        for name in saved.state:
            if not NAME.fullmatch(name):
                raise InputError(f"{name!r} cannot name saved state: {NAME_RULE}")
        self.state = {name: handles.resolve(saved.state[name]) for name in sorted(saved.state)}
        self._saving.set_result(saved.progress)
        self._saving = None

    def _check(self, act: pb.Act, turn: _OpenTurn) -> Answer:
        if act.tick != turn.tick:
            raise InputError(f"the Act is for tick {act.tick}, but the open turn is {turn.tick}")
        given = {actions.seat: actions for actions in act.actions}
        if given.keys() != turn.acting.keys() or len(act.actions) > len(given):
            raise ActionError(
                f"the Act has actions for {[actions.seat for actions in act.actions]}, "
                f"but the seats with acting rows are {list(turn.acting)}"
            )
        decisions = {
            seat: self._decision(given[seat], self.seats[seat], rows)
            for seat, rows in turn.acting.items()
        }
        priorities = None
        if act.HasField("priorities"):
            priorities = decode_tensor(act.priorities.ids), decode_tensor(act.priorities.values)
            check_priorities(*priorities)
        shared = decode_tensors(act.shared) if act.shared else {}
        holds = any(actions.hold for actions in act.actions)
        if holds and not (self.may_hold and len(act.actions) == 1 and act.actions[0].resign):
            raise ActionError(
                "some copies can be reset while others wait only by a match's one `whole` player, "
                "in one seat, and in a team that has no table"
            )
        return Answer(decisions, act.progress, priorities, shared, holds)

    def _decision(self, actions: pb.Actions, seat: Seat, rows: Rows) -> Decision:
        decision = decode_decision(actions, seat, rows)
        for name, shape in self.extras.items():
            if name in decision.extras and (got := decision.extras[name].shape[1:]) != shape:
                raise ActionError(
                    f"seat {seat.name}: a row of the extra {name!r} has the shape {got}, "
                    f"but the team's table stores {shape}"
                )
        return decision


class Roster:
    """A match's players and teams. Admitting a player costs no more among many than among few."""

    def __init__(self, env: EnvDescription, teams: Iterable[Iterable[str]]) -> None:
        self._env = env
        self._named = _complete(env, [self._select(globs) for globs in teams])
        self.players: list[Player] = []
        """In order of their first seats, so that nothing depends on who came first."""
        self._holders: dict[str, Player] = {}
        self._ready: set[str] = set()
        self._merge()

    def __contains__(self, player: Player) -> bool:
        return self._holders.get(player.name) is player

    def admit(self, globs: Sequence[str], *, reserved: bool) -> Player:
        """A new player for the seats that match or, given no globs, for all that are free."""
        names = self._select(globs) if globs else self._free() or self._env.seats
        if clash := [name for name in names if name in self._holders]:
            others = f"Free: {', '.join(free)}." if (free := self._free()) else "No seat is free."
            raise TakenError(f"seat {clash[0]} is taken. {others}")
        player = Player({name: self._env.seats[name] for name in names}, reserved)
        bisect.insort(self.players, player, key=lambda player: player.seats[player.name].index)
        self._holders |= dict.fromkeys(names, player)
        if len({self._positions[name] for name in names}) > 1:
            self._merge()
        return player

    def set_ready(self, player: Player, ready: pb.Ready) -> None:
        player.ready = ready
        self._ready.update(player.seats)

    def vacate(self, player: Player) -> None:
        """Free a player's seats for another client. Only before the first tick."""
        self._ready.difference_update(player.seats)
        player.send = player.ready = None
        if not player.reserved:
            self.players.remove(player)
            for name in player.seats:
                del self._holders[name]
            if len(player.seats) > 1:
                self._merge()

    @property
    def all_ready(self) -> bool:
        return len(self._ready) == len(self._env.seats)

    def are_ready(self, seats: Names) -> bool:
        return len(self._ready) >= len(seats) and self._ready.issuperset(seats)

    def position(self, player: Player) -> int:
        """Its team's place among `teams`."""
        return self._positions[player.name]

    def team_of(self, player: Player) -> Names:
        return self.teams[self.position(player)]

    def members(self, team: Names) -> list[Player]:
        return [*dict.fromkeys(self._holders[seat] for seat in team if seat in self._holders)]

    def _merge(self) -> None:
        """Work out `teams`: the match's own, with those merged that have a player in common."""
        team_of = {seat: team for team in map(set, self._named) for seat in team}
        for player in self.players:
            own = team_of[player.name]
            for other in (team_of[seat] for seat in player.seats if seat not in own):
                own |= other
                team_of |= dict.fromkeys(other, own)
        self.teams = _grouped(self._env.seats, lambda seat: id(team_of[seat]))
        self._positions = _positions(self.teams)

    def _select(self, globs: Iterable[str]) -> Names:
        seats, wanted = self._env.seats, list(globs)
        if all(name in seats for name in wanted):
            return tuple(sorted(set(wanted), key=lambda name: seats[name].index))
        return select_seats(wanted, list(seats))

    def _free(self) -> list[str]:
        return [seat for seat in self._env.seats if seat not in self._holders]


def _complete(env: EnvDescription, named: list[Names]) -> list[Names]:
    """The teams that were named and, of the other seats, those of each role on each side."""
    placed: set[str] = set()
    for team in named:
        if twice := placed.intersection(team):
            raise InputError(f"seat {min(twice)} is in two teams")
        placed.update(team)
    role, side = _positions(env.roles), _positions(env.sides)
    rest = (seat for seat in env.seats if seat not in placed)
    return named + _grouped(rest, lambda seat: (role[seat], side[seat]))


def _grouped(seats: Iterable[str], key: Callable[[str], Hashable]) -> list[Names]:
    """In order of each group's first seat."""
    groups = defaultdict[Hashable, list[str]](list)
    for seat in seats:
        groups[key(seat)].append(seat)
    return [tuple(group) for group in groups.values()]


def _positions(groups: Iterable[Names]) -> dict[str, int]:
    return {seat: position for position, group in enumerate(groups) for seat in group}
