"""An entrant through all its matches: whether it is there, and where its messages go."""

import asyncio
import time
from collections.abc import Callable

from marl.description import Seat
from marl.errors import ArenaError, OutOfOrderError, TakenError
from marl.ratings.games import Forfeit
from marl.v1 import play_pb2 as pb
from marl.v1 import tournament_pb2
from marl_server.matches.registry import GRACE_SECONDS
from marl_server.matches.session import Line
from marl_server.tournaments.contestant import Contestant

_IDLE_VISITS = 3


def grace_for(clock: pb.Clock | None) -> float:
    """Within a move's time, so that an entrant that has died is not taken for one that is late."""
    return min(GRACE_SECONDS, clock.move_seconds / 2) if clock else GRACE_SECONDS


class Entrant:
    """Implements `Place`. It calls `changed` whenever it may have become free or absent."""

    def __init__(
        self, entry: tournament_pb2.Entrant, ticket: str, changed: Callable[[], None]
    ) -> None:
        self.entry, self.ticket, self._changed = entry, ticket, changed
        self.joins = self.failed_starts = 0
        self.absent_since = time.monotonic()
        self.withdrawn: Forfeit | None = None
        self.accounted_for = asyncio.Event()
        """Clear from when it drops until its supervisor, if it has one, proves to be alive."""
        self.accounted_for.set()
        self._idle_visits = 0
        self._line: Line | None = None
        self._contestant: Contestant | None = None
        self._overdue, self._grace = False, 0.0
        self._end: pb.End | None = None

    @property
    def present(self) -> bool:
        """One that was late is absent until it is heard from, or it would be late again."""
        return self._line is not None and not self._overdue

    def sit(self, seats: dict[str, Seat], clock: pb.Clock | None) -> Contestant:
        assert self._line
        self._idle_visits = 0
        self._grace = grace_for(clock)
        self._contestant = Contestant(seats, self._line.send, clock, self._was_late)
        return self._contestant

    def rise(self, end: pb.End) -> None:
        """Leave its match, which has ended."""
        if self._contestant:
            self._contestant.clock.stop()
            self._contestant.tell(pb.PlayResponse(end=end))
            self._contestant = None

    def dismiss(self, end: pb.End) -> None:
        """The tournament is over."""
        self._end = end
        if self._line:
            self._line.send(pb.PlayResponse(end=end))

    def vet(self, join: pb.Join) -> None:
        """Whatever it asks for, it gets the seats that it is booked into."""

    def join(self, join: pb.Join, line: Line) -> None:
        if self._line:
            raise TakenError(f"{self.entry.name!r} has joined already, on another stream")
        self._line, self._overdue = line, False
        self.joins += 1
        self._idle_visits += 1
        self.accounted_for.set()
        if self._end:
            line.send(pb.PlayResponse(end=self._end))
        self._changed()

    def receive(self, request: pb.PlayRequest) -> None:
        if request.HasField("saved"):
            raise OutOfOrderError("a Saved came, but no Save is open")
        if self._overdue:
            self._overdue = False
            self._changed()
        if (contestant := self._contestant) and not contestant.out:
            if request.HasField("ready"):
                contestant.set_ready()
            else:
                contestant.act(request.act)

    def leave(self, how: str, *, at_fault: bool) -> None:
        self._line, self.absent_since = None, time.monotonic()
        if self._contestant:
            self._contestant.send = None
            self._contestant.drop(Forfeit("illegal" if at_fault else "crashed", f"it {how}"))
        if self.entry.supervised:
            self.accounted_for.clear()
            if self._idle_visits >= _IDLE_VISITS:  # Two such would be restarted for ever.
                why = f"before any match, {_IDLE_VISITS} times running, it {how}"
                self.withdrawn = Forfeit("crashed", why)
        self._changed()

    def key(self) -> object:
        return self

    def grace(self) -> float:
        """One that is restarted starts afresh, and one between matches has nothing to lose."""
        waits = self._contestant and not self._contestant.out and not self.entry.supervised
        return self._grace if waits else 0.0

    def set_away(self, away: bool) -> None:
        """It counts as present, since its clock runs on."""

    def _was_late(self) -> None:
        self._overdue, self.absent_since = True, time.monotonic()
        if self.entry.supervised and self._line:
            self._line.refuse(ArenaError("it was late, and is to be restarted"))
