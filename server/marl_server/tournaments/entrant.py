"""An entrant's connection and status, across all of its matches."""

import asyncio
from collections.abc import Callable

from marl.description import Seat
from marl.errors import ArenaError, OutOfOrderError, TakenError
from marl.ratings.games import Forfeit
from marl.v1 import play_pb2 as pb
from marl.v1 import tournament_pb2
from marl_server.matches.registry import GRACE_SECONDS
from marl_server.sessions.session import Outbox
from marl_server.sessions.timers import RECOVERY_SECONDS, Stopwatch
from marl_server.tournaments.player import ClockedPlayer

_IDLE_JOINS = 3


def grace_for(clock: pb.Clock | None) -> float:
    """The time to reconnect: less than a move's, so that a crash is not reported as lateness."""
    return min(GRACE_SECONDS, clock.move_seconds / 2) if clock else GRACE_SECONDS


class Entrant:
    """Implements `Participant`. It calls `changed` whenever it may have become free or absent."""

    def __init__(
        self,
        entry: tournament_pb2.Entrant,
        ticket: str,
        copies: int,
        stopwatch: Stopwatch,
        changed: Callable[[], None],
    ) -> None:
        """The stalls that `stopwatch` notes are those long enough to break a connection."""
        self.entry, self.ticket, self._stopwatch, self._changed = entry, ticket, stopwatch, changed
        self.copies = copies
        """The most games that it plays at once."""
        self.joins = self.failed_starts = 0
        self.absent_since = stopwatch.time()
        self.withdrawn: Forfeit | None = None
        self.idle_since: float | None = self.absent_since
        self.accounted_for = asyncio.Event()
        """Cleared when a supervised entrant drops, and set when it or the operator is next seen."""
        self.accounted_for.set()
        self._idle_joins = 0
        self._outbox: Outbox | None = None
        self._player: ClockedPlayer | None = None
        self._overdue, self._grace = False, 0.0
        self._end: pb.End | None = None
        self._released = False

    @property
    def present(self) -> bool:
        """Whether it can be scheduled. After being late, not until it is heard from again."""
        return self._outbox is not None and not (self._overdue or self._released)

    def join_match(self, seats: dict[str, Seat], clock: pb.Clock | None) -> ClockedPlayer:
        assert self._outbox
        self._idle_joins, self.idle_since = 0, None
        self._grace = grace_for(clock)
        self._player = ClockedPlayer(seats, self._outbox.send, clock, self._was_late)
        return self._player

    def leave_match(self, end: pb.End) -> None:
        """Leave its match, which has ended."""
        if self._player:
            self._player.clock.stop()
            self._player.tell(pb.PlayResponse(end=end))
            self._player, self.idle_since = None, self._stopwatch.time()

    def dismiss(self, end: pb.End) -> None:
        """The tournament is over."""
        self._end = end
        if self._outbox:
            self._outbox.send(pb.PlayResponse(end=end))

    def release(self, why: str) -> None:
        """Let its process exit, between matches. It may join again."""
        assert self._outbox
        self._released, self._idle_joins = True, 0
        self._outbox.send(pb.PlayResponse(end=pb.End(reason=pb.End.REASON_FINISHED, detail=why)))
        self._changed()

    def exited(self, cause: str) -> None:
        """The operator has seen its process end."""
        if self._player:
            self._player.cause = self._player.cause or cause
        self.accounted_for.set()

    def heard_from(self) -> None:
        """If it was late, it can be scheduled again."""
        if self._overdue:
            self._overdue = False
            self._changed()

    def check_join(self, join: pb.Join) -> None:
        """A Join's seats are ignored: the scheduler chooses them."""

    def join(self, join: pb.Join, outbox: Outbox) -> None:
        if self._outbox:
            raise TakenError(f"{self.entry.name!r} has joined already, on another stream")
        self._outbox, self._overdue, self._released = outbox, False, False
        self.joins += 1
        self._idle_joins += 1
        self.accounted_for.set()
        if self._end:
            ended = pb.PlayResponse(end=self._end)
            ended.end.before_join = True
            outbox.send(ended)
        self._changed()

    def receive(self, request: pb.PlayRequest) -> None:
        if request.HasField("saved"):
            raise OutOfOrderError("a Saved came, but no Save is open")
        self.heard_from()
        if (player := self._player) and not player.out:
            if request.HasField("ready"):
                player.set_ready()
            else:
                player.act(request.act)

    def leave(self, how: str, *, at_fault: bool) -> None:
        self._outbox, self.absent_since = None, self._stopwatch.time()
        if not at_fault:
            self._excuse_after_stall()
        if self._player:
            self._player.send = None
            self._player.drop(Forfeit("illegal" if at_fault else "crashed", f"it {how}"))
        if self.entry.supervised:
            self.accounted_for.clear()
            if self._idle_joins >= _IDLE_JOINS:  # Two that keep crashing might never meet.
                why = f"before any match, {_IDLE_JOINS} times running, it {how}"
                self.withdrawn = Forfeit("crashed", why)
        self._changed()

    def key(self) -> object:
        return self

    def grace(self) -> float:
        """0 if it is supervised, and so restarted anyway, or if it is between matches."""
        waits = self._player and not self._player.out and not self.entry.supervised
        return self._grace if waits else 0.0

    def set_away(self, away: bool) -> None:
        """A disconnected entrant still counts as present, since its clock runs on."""
        self._excuse_after_stall()

    def _excuse_after_stall(self) -> None:
        if self._stopwatch.since_stall() < RECOVERY_SECONDS:
            self._idle_joins = 0
            if self._player and not self._player.out:
                self._player.excused = True

    def _was_late(self, why: Forfeit) -> None:
        assert self._player
        self._excuse_after_stall()
        self._player.drop(why)
        self._overdue, self.absent_since = True, self._stopwatch.time()
        self._changed()
        if self.entry.supervised and self._outbox:
            self._outbox.refuse(ArenaError("it was late, and is to be restarted"))
