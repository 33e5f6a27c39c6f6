"""A match's players: the seats that each holds, its open turn, and the checks on its answer."""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from marl.actions import ActionError
from marl.agent import Decision
from marl.batch import Array
from marl.description import EnvDescription, Names, Seat, select_seats
from marl.errors import InputError, OutOfOrderError, TakenError
from marl.replay.buffer import check_priorities
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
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
    ready: pb.Ready | None = None
    about: dict[str, str] = field(default_factory=dict)
    """From its last `Ready`."""
    state: dict[str, bytes] = field(default_factory=dict)
    """From its last `Saved`."""
    updates: int = 0
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The row shapes of the extras that its team stores."""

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
        self.state = dict(sorted(saved.state.items()))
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
        return Answer(decisions, act.progress, priorities, shared)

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
    """A match's players and teams."""

    def __init__(self, env: EnvDescription, teams: Iterable[Iterable[str]]) -> None:
        self._env = env
        self._teams = _complete(env, [select_seats(globs, list(env.seats)) for globs in teams])
        self.players: list[Player] = []
        """In order of their first seats, so that nothing depends on who came first."""

    def admit(self, globs: Sequence[str], *, reserved: bool) -> Player:
        """A new player for the seats that match or, given no globs, for all that are free."""
        taken = {seat for player in self.players for seat in player.seats}
        free = [seat for seat in self._env.seats if seat not in taken]
        names = select_seats(globs, list(self._env.seats)) if globs else free or self._env.seats
        if clash := [name for name in names if name in taken]:
            others = f"Free: {', '.join(free)}." if free else "No seat is free."
            raise TakenError(f"seat {clash[0]} is taken. {others}")
        player = Player({name: self._env.seats[name] for name in names}, reserved)
        self.players.append(player)
        self.players.sort(key=lambda player: player.seats[player.name].index)
        return player

    def vacate(self, player: Player) -> None:
        """Free a player's seats for another client. Only before the first tick."""
        player.send = player.ready = None
        if not player.reserved:
            self.players.remove(player)

    @property
    def all_ready(self) -> bool:
        ready = sum(len(player.seats) for player in self.players if player.ready is not None)
        return ready == len(self._env.seats)

    def team_of(self, player: Player) -> Names:
        return next(team for team in self.teams() if player.name in team)

    def teams(self) -> list[Names]:
        """The match's teams, with those merged that have a player in common."""
        teams = [set(team) for team in self._teams]
        for player in self.players:
            touched = [team for team in teams if not team.isdisjoint(player.seats)]
            teams = [team for team in teams if team not in touched] + [set().union(*touched)]
        ordered = [tuple(seat for seat in self._env.seats if seat in team) for team in teams]
        return sorted(ordered, key=lambda team: self._env.seats[team[0]].index)


def _complete(env: EnvDescription, named: list[Names]) -> list[Names]:
    """The teams that were named and, of the other seats, those of each role on each side."""
    placed: set[str] = set()
    for team in named:
        if twice := placed.intersection(team):
            raise InputError(f"seat {min(twice)} is in two teams")
        placed.update(team)
    rest = [
        tuple(seat for seat in role if seat in side and seat not in placed)
        for role in env.roles
        for side in env.sides
    ]
    return [team for team in named + rest if team]
