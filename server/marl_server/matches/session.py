"""One client's `Play` stream, as whole messages in and out."""

import asyncio
from collections.abc import AsyncIterator
from typing import Protocol

from marl.errors import ArenaError, InputError, OutOfOrderError
from marl.v1 import play_pb2 as pb

_BACKLOG = 16
_REASON_LENGTH = 1000
DROPPED = "lost its connection"
"""How a client has left if its stream ended without a Leave."""


class Line(Protocol):
    """The way to a client."""

    def send(self, response: pb.PlayResponse) -> None: ...

    def refuse(self, error: ArenaError) -> None: ...


class Host(Protocol):
    """What a stream is joined to."""

    def join(self, join: pb.Join, line: Line) -> None: ...

    def receive(self, request: pb.PlayRequest) -> None:
        """Take a Ready, an Act or a Saved. Raises if it breaks the protocol."""

    def leave(self, how: str, *, at_fault: bool) -> None:
        """`how` follows the client's name in a sentence. It is at fault if it broke a rule."""


class Place(Host, Protocol):
    """What a ticket opens: seats in a match, or an entry in a tournament."""

    def vet(self, join: pb.Join) -> None:
        """Raise if it asks for more than the ticket opens. Unlike `join`, also on rejoining."""

    def key(self) -> object:
        """The same object for all the streams that have this ticket."""

    def grace(self) -> float:
        """The seconds for which it would now wait for a client that has dropped."""

    def set_away(self, away: bool) -> None:
        """Learn that the client has dropped and is waited for, or that it is back."""


class Session:
    def __init__(self, place: Host) -> None:
        self._place, self._joined = place, False
        self._outbox: asyncio.Queue[pb.PlayResponse | ArenaError | None] = asyncio.Queue()
        self._unanswered = 0  # A client that is merely slow sends only answers.
        self.closed = False

    async def responses(self) -> AsyncIterator[pb.PlayResponse]:
        """What to send, until the last End or until the session is closed."""
        while response := await self._outbox.get():
            if isinstance(response, ArenaError):
                raise response
            self._unanswered += 1
            yield response
            if response.HasField("end") and not response.end.more:
                return

    def send(self, response: pb.PlayResponse) -> None:
        self._outbox.put_nowait(response)

    def receive(self, request: pb.PlayRequest) -> None:
        if not self.closed:
            try:
                self._dispatch(request)
            except ArenaError as error:
                self.refuse(error)

    def refuse(self, error: ArenaError) -> None:
        """End the stream of a client that has broken a rule."""
        self.close(f"was refused: {error}", error, at_fault=True)

    def close(self, how: str, error: ArenaError | None = None, *, at_fault: bool = False) -> None:
        """End the stream. `how` follows the seats' names in what the other players are told."""
        if not self.closed:
            self.closed = True
            self._outbox.put_nowait(error)
            if self._joined:
                self._place.leave(how, at_fault=at_fault)

    def _dispatch(self, request: pb.PlayRequest) -> None:
        kind = request.WhichOneof("message")
        if kind is None:
            raise InputError("a PlayRequest is empty, or of a kind that this server does not know")
        if kind == "leave":
            reason = request.leave.reason[:_REASON_LENGTH]
            self.close(f"left: {reason}" if reason else "left", at_fault=request.leave.wrong_action)
        elif not self._joined:
            if kind != "join":
                raise OutOfOrderError(f"the first message must be Join, not {kind.title()}")
            self._place.join(request.join, self)
            self._joined = True
        elif kind not in ("ready", "act", "saved"):
            raise OutOfOrderError(f"a {kind.title()} came after the Join")
        elif self._unanswered <= 0 and self._outbox.qsize() > _BACKLOG:
            raise OutOfOrderError("the client goes on sending, and reads no answers")
        else:
            self._unanswered -= 1
            self._place.receive(request)
