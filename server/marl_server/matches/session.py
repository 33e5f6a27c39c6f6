"""One client's `Play` stream, as whole messages in and out."""

import asyncio
from collections.abc import AsyncIterator

from marl.errors import ArenaError, ForbiddenError, InputError, OutOfOrderError, UnsupportedError
from marl.v1 import play_pb2 as pb
from marl_server.matches.match import Match
from marl_server.matches.player import Player
from marl_server.matches.registry import Matches

# A client that reads has only a few messages on their way to it.
_BACKLOG = 16
_REASON_LENGTH = 1000


class Session:
    def __init__(self, matches: Matches, holder: tuple[Match, Player] | None) -> None:
        """`holder` is whom the client's ticket names; None for the operator."""
        self._matches, self._holder = matches, holder
        self._joined: tuple[Match, Player] | None = None
        self._outbox: asyncio.Queue[pb.PlayResponse | ArenaError | None] = asyncio.Queue()
        self.closed = False

    async def responses(self) -> AsyncIterator[pb.PlayResponse]:
        """What to send, until the match or the session ends."""
        while response := await self._outbox.get():
            if isinstance(response, ArenaError):
                raise response
            yield response
            if response.HasField("end"):
                return

    def receive(self, request: pb.PlayRequest) -> None:
        if not self.closed:
            try:
                self._dispatch(request)
            except ArenaError as error:
                self.refuse(error)

    def refuse(self, error: ArenaError) -> None:
        """End the stream of a client that has broken the protocol."""
        self.close(f"was refused: {error}", error)

    def close(self, how: str, error: ArenaError | None = None) -> None:
        """End the stream. `how` follows the seats' names in what the other players are told."""
        if not self.closed:
            self.closed = True
            self._outbox.put_nowait(error)
            if self._joined:
                match, player = self._joined
                match.leave(player, how)

    def _dispatch(self, request: pb.PlayRequest) -> None:
        kind = request.WhichOneof("message")
        if kind is None:
            raise InputError("a PlayRequest is empty, or of a kind that this server does not know")
        if kind == "leave":
            reason = request.leave.reason[:_REASON_LENGTH]
            self.close(f"left: {reason}" if reason else "left")
            return
        if self._joined is None:
            if kind != "join":
                raise OutOfOrderError(f"the first message must be Join, not {kind.title()}")
            self._join(request.join)
            return
        match, player = self._joined
        if match.end:
            return  # It crossed with the End.
        if self._outbox.qsize() > _BACKLOG:
            raise OutOfOrderError("the client goes on sending, and reads no answers")
        if kind == "act":
            player.act(request.act)
        elif kind == "ready":
            match.ready(player, request.ready)
        elif kind == "saved":
            player.saved(request.saved)
        else:
            raise OutOfOrderError(f"a {kind.title()} came after the Join")

    def _join(self, join: pb.Join) -> None:
        if join.whole:
            raise UnsupportedError("this server has no `whole` players")
        who: Player | list[str]
        if self._holder:
            match, who = self._holder
            if join.match not in ("", match.settings.name) or set(join.seats) - set(who.seats):
                raise ForbiddenError("a ticket opens only its own seats: send an empty Join")
        elif join.match:
            match, who = self._matches.get(join.match), list(join.seats)
        else:
            raise InputError("a Join needs a match's name, or a ticket in the call's metadata")
        self._joined = match, match.join(who, self._outbox.put_nowait)
