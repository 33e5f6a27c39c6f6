"""Letting a client replace its stream. Matches and tournaments go on as if it had not."""

import asyncio

from marl.errors import ArenaError
from marl.v1 import play_pb2 as pb
from marl_server.matches.session import DROPPED, Line, Place

_REPLACED = "a newer stream has joined with this ticket"


class Tether:
    """Stands for one client towards its place, and keeps what a new stream must be sent again."""

    def __init__(self, place: Place, tethers: dict[str, "Tether"]) -> None:
        self.place = place
        self.line: Line | None = None
        self._tethers, self._ticket = tethers, ""
        self._start: pb.Start | None = None
        self._saved: pb.Saved | None = None
        self._asked: pb.PlayResponse | None = None  # The latest Turn or Save.
        self._answered = False
        self._end: pb.PlayResponse | None = None
        self._awaits_ready = self._left = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_news(self) -> bool:
        """Whether a new stream would be sent anything."""
        return bool(self._start or self._end)

    def register(self, ticket: str) -> None:
        self._tethers[ticket], self._ticket = self, ticket

    def send(self, response: pb.PlayResponse) -> None:
        match response.WhichOneof("message"):
            case "turn" | "save":
                self._asked, self._answered = response, False
                if self._awaits_ready:
                    return
            case "rejected":
                self._answered = False
            case "start":
                self._start = response.start
                self.register(response.start.ticket)
            case "end":
                self._start = self._saved = self._asked = None
                self._awaits_ready = False
                self._end = None if response.end.more else response
        if self.line:
            self.line.send(response)

    def refuse(self, error: ArenaError) -> None:
        if self.line:
            self.line.refuse(error)
        else:
            self.leave(f"was refused: {error}", at_fault=True)

    def receive(self, request: pb.PlayRequest) -> None:
        if request.HasField("act") and self._asked and request.act.tick == self._asked.turn.tick:
            self._answered = True
        elif request.HasField("saved"):
            self._saved, self._answered = request.saved, True
        self.place.receive(request)
        if self._awaits_ready and request.HasField("ready"):
            self._awaits_ready = False
            if self.line and self._asked and not self._answered:
                self.line.send(self._asked)

    def attach(self, line: Line) -> None:
        """Go on with a new stream."""
        older, self.line = self.line, line
        if older:
            older.refuse(ArenaError(_REPLACED))
        if self._timer:
            self._timer.cancel()
        self.place.set_away(False)
        if self._end:
            line.send(self._end)
        elif self._start:
            self._awaits_ready, again = True, pb.PlayResponse(start=self._start)
            if self._saved:
                again.start.state.clear()
                again.start.state.update(self._saved.state)
            line.send(again)

    def drop(self) -> None:
        """Wait for a new stream. After the End, only so that it can be sent again."""
        self.line = None
        if not (grace := self.place.grace()):
            self.leave(DROPPED, at_fault=False)
            return
        if self._end:
            self._leave_place(DROPPED, at_fault=False)
        self.place.set_away(True)
        self._timer = asyncio.get_running_loop().call_later(
            grace, lambda: self.leave(DROPPED, at_fault=False)
        )

    def leave(self, how: str, *, at_fault: bool) -> None:
        self.line = None
        if self._tethers.get(self._ticket) is self:
            del self._tethers[self._ticket]
        self._leave_place(how, at_fault=at_fault)

    def holds(self, place: Place) -> bool:
        """Whether it is this tether's place. A restored match is another, with the old tickets."""
        return self.place.key() is place.key()

    def _leave_place(self, how: str, *, at_fault: bool) -> None:
        if not self._left:
            self._left = True
            self.place.leave(how, at_fault=at_fault)


class Rejoinable:
    """One stream's way to a place: by the tether that its ticket has, or else by a new one."""

    def __init__(self, place: Place, ticket: str, tethers: dict[str, Tether]) -> None:
        self._tether, self._ticket, self._tethers = Tether(place, tethers), ticket, tethers

    def join(self, join: pb.Join, line: Line) -> None:
        self._tether.place.vet(join)
        self._line, earlier = line, self._tethers.get(self._ticket)
        if earlier and earlier.holds(self._tether.place):
            if earlier.has_news:
                self._tether = earlier
                earlier.attach(line)
                return
            earlier.refuse(ArenaError(_REPLACED))  # Between matches there is nothing to go on with.
        self._tether.line = line
        self._tether.place.join(join, self._tether)
        if self._ticket:
            self._tether.register(self._ticket)

    def receive(self, request: pb.PlayRequest) -> None:
        self._tether.receive(request)

    def leave(self, how: str, *, at_fault: bool) -> None:
        if self._tether.line is not self._line:
            return  # A newer stream has replaced this one.
        if how == DROPPED:
            self._tether.drop()
        else:
            self._tether.leave(how, at_fault=at_fault)
