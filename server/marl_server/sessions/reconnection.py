"""Reconnection: a client may replace a broken stream without its match noticing.

The client's side of this logic is `ReconnectingStream`, in `marl_client.stream`.
"""

from marl.errors import ArenaError
from marl.v1 import play_pb2 as pb
from marl_server.sessions.session import DROPPED, Outbox, Participant
from marl_server.sessions.timers import Timer

_REPLACED = "a newer stream has joined with this ticket"


class ReconnectingSession:
    """An `Outbox` that outlives its streams, and sends a new one what it has missed."""

    def __init__(
        self, participant: Participant, sessions: dict[str, "ReconnectingSession"]
    ) -> None:
        self.participant = participant
        self.outbox: Outbox | None = None
        self._sessions, self._ticket = sessions, ""
        self._start: pb.Start | None = None
        self._saved: pb.Saved | None = None
        self._asked: pb.PlayResponse | None = None  # The latest Turn or Save.
        self._answered = False
        self._end: pb.PlayResponse | None = None
        self._awaits_ready = self._left = False
        self._timer: Timer | None = None

    @property
    def has_pending(self) -> bool:
        """Whether a new stream would be sent anything."""
        return bool(self._start or self._end)

    def register(self, ticket: str) -> None:
        self._sessions[ticket], self._ticket = self, ticket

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
        if self.outbox:
            self.outbox.send(response)

    def refuse(self, error: ArenaError) -> None:
        if self.outbox:
            self.outbox.refuse(error)
        else:
            self.leave(f"was refused: {error}", at_fault=True)

    def receive(self, request: pb.PlayRequest) -> None:
        if request.HasField("act") and self._asked and request.act.tick == self._asked.turn.tick:
            self._answered = True
        elif request.HasField("saved"):
            self._saved, self._answered = request.saved, True
        self.participant.receive(request)
        if self._awaits_ready and request.HasField("ready"):
            self._awaits_ready = False
            if self.outbox and self._asked and not self._answered:
                self.outbox.send(self._asked)

    def attach(self, outbox: Outbox) -> None:
        """Continue on a new stream, which replaces any older one."""
        older, self.outbox = self.outbox, outbox
        if older:
            older.refuse(ArenaError(_REPLACED))
        if self._timer:
            self._timer.cancel()
        self.participant.set_away(False)
        if self._end:
            outbox.send(self._end)
        elif self._start:
            self._awaits_ready, again = True, pb.PlayResponse(start=self._start)
            if self._saved:
                again.start.state.clear()
                again.start.state.update(self._saved.state)
            outbox.send(again)

    def drop(self) -> None:
        """Wait for the client to reconnect. After the End, only so that it can be sent again."""
        self.outbox = None
        if not (grace := self.participant.grace()):
            self.leave(DROPPED, at_fault=False)
            return
        if self._end:
            self._leave_once(DROPPED, at_fault=False)
        self.participant.set_away(True)
        self._timer = Timer(grace, lambda: self.leave(DROPPED, at_fault=False))

    def leave(self, how: str, *, at_fault: bool) -> None:
        self.outbox = None
        if self._sessions.get(self._ticket) is self:
            del self._sessions[self._ticket]
        self._leave_once(how, at_fault=at_fault)

    def holds(self, participant: Participant) -> bool:
        """Whether this session is for that participant. A restored match reuses old tickets."""
        return self.participant.key() is participant.key()

    def _leave_once(self, how: str, *, at_fault: bool) -> None:
        if not self._left:
            self._left = True
            self.participant.leave(how, at_fault=at_fault)


class Reconnector:
    """The `SessionHost` of one stream. It joins the ticket's existing session, or starts one."""

    def __init__(
        self, participant: Participant, ticket: str, sessions: dict[str, ReconnectingSession]
    ) -> None:
        self._session = ReconnectingSession(participant, sessions)
        self._ticket, self._sessions = ticket, sessions

    def join(self, join: pb.Join, outbox: Outbox) -> None:
        self._session.participant.check_join(join)
        self._outbox, earlier = outbox, self._sessions.get(self._ticket)
        if earlier and earlier.holds(self._session.participant):
            if earlier.has_pending:
                self._session = earlier
                earlier.attach(outbox)
                return
            earlier.refuse(ArenaError(_REPLACED))  # There is no match to resume, so replace it.
        self._session.outbox = outbox
        self._session.participant.join(join, self._session)
        if self._ticket:
            self._session.register(self._ticket)

    def receive(self, request: pb.PlayRequest) -> None:
        self._session.receive(request)

    def leave(self, how: str, *, at_fault: bool) -> None:
        if self._session.outbox is not self._outbox:
            return  # A newer stream has replaced this one.
        if how == DROPPED:
            self._session.drop()
        else:
            self._session.leave(how, at_fault=at_fault)
