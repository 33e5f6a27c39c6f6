"""A session: one client's `Play` stream, as whole messages in and out."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import Protocol

from marl.errors import ArenaError, InputError, OutOfOrderError
from marl.v1 import play_pb2 as pb

_BACKLOG = 16
_REASON_LENGTH = 1000
DROPPED = "lost its connection"
"""The reason for leaving when a stream ends without a Leave."""


class Outbox(Protocol):
    """Where a participant sends its client's messages."""

    def send(self, response: pb.PlayResponse) -> None: ...

    def refuse(self, error: ArenaError) -> None: ...


class SessionHost(Protocol):
    """What a session passes its client's messages to."""

    def join(self, join: pb.Join, outbox: Outbox) -> None: ...

    def receive(self, request: pb.PlayRequest) -> None:
        """Take a Ready, an Act or a Saved. Raises if it breaks the protocol."""

    def leave(self, how: str, *, at_fault: bool) -> None:
        """`how` completes a sentence about the client, which is at fault if it broke a rule."""


class Participant(SessionHost, Protocol):
    """What a ticket opens: seats in a match, or an entry in a tournament."""

    def check_join(self, join: pb.Join) -> None:
        """Raise if it asks for more than the ticket opens. Unlike `join`, also on rejoining."""

    def key(self) -> object:
        """An identity that all streams with this ticket share."""

    def grace(self) -> float:
        """How many seconds a disconnected client has to reconnect."""

    def set_away(self, away: bool) -> None:
        """Called when the client disconnects and is waited for, and when it is back."""


class Session:
    """Checks the order of a client's requests, and queues the responses for it."""

    def __init__(self, host: SessionHost) -> None:
        self._host, self._joined = host, False
        self._queue: asyncio.Queue[pb.PlayResponse | ArenaError | None] = asyncio.Queue()
        self._unanswered = 0  # Tells a client that floods us from one that is merely slow.
        self.closed = False

    async def responses(self) -> AsyncIterator[pb.PlayResponse]:
        """What to send, until the last End or until the session is closed."""
        while response := await self._queue.get():
            if isinstance(response, ArenaError):
                raise response
            self._unanswered = max(self._unanswered, 0) + 1
            yield response
            if response.HasField("end") and not response.end.more:
                return

    def send(self, response: pb.PlayResponse) -> None:
        self._queue.put_nowait(response)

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
            self._queue.put_nowait(error)
            if self._joined:
                self._host.leave(how, at_fault=at_fault)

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
            self._host.join(request.join, self)
            self._joined = True
        elif kind not in ("ready", "act", "saved"):
            raise OutOfOrderError(f"a {kind.title()} came after the Join")
        elif self._unanswered <= 0 and self._queue.qsize() > _BACKLOG:
            raise OutOfOrderError("the client goes on sending, and reads no answers")
        elif self._unanswered + self._queue.qsize() < -_BACKLOG:
            raise OutOfOrderError("the client goes on sending, though it is asked for nothing")
        else:
            self._unanswered -= 1
            self._host.receive(request)


def ticket_digest(ticket: str) -> bytes:
    """Tickets are looked up by this, so that the time which a lookup takes tells nothing of one."""
    return hashlib.sha256(ticket.encode(errors="replace")).digest()
