"""The client's `Play` stream, and its reconnection logic.

The server's side of reconnection is in `marl_server.sessions.reconnection`.
"""

import math
import os
import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import grpc

from marl.errors import AccessError, ArenaError
from marl.v1 import play_pb2 as pb
from marl.wire.parts import LENGTH, SOCKET_KEY, Joiner, serialise
from marl_client.connection import Connection, ConnectionLostError, bearer

_PLAY = "/marl.v1.MatchService/Play"
_CLOSE_SECONDS = 2.0
_GRACE_SECONDS = 30.0  # Until a Start says otherwise.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class PlayStream:
    """One gRPC stream, as whole messages in and out.

    They go by the connection's `local` socket if it has one: see `marl_server.sessions.sockets`.
    """

    def __init__(self, connection: Connection, ticket: str | None) -> None:
        self._connection, self._joiner = connection, Joiner[pb.PlayResponse]()
        local, connection.local = connection.local, None
        self._socket = local[1] if local else None
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        metadata = (bearer(ticket) if ticket else ()) + (((SOCKET_KEY, local[0]),) if local else ())
        play = connection.channel.stream_stream(_PLAY, bytes, bytes)
        self._call = play(iter(self._requests.get, None), metadata=metadata or None)
        self._responses: Iterator[bytes] = self._call
        self._ended = threading.Event()
        if self._socket:
            self._file = self._socket.makefile("rb")
            self._responses = self._read()
            os.register_at_fork(after_in_child=partial(_disown, self._socket))
        if not self._call.add_callback(self._end):
            self._end()

    def send(self, request: pb.PlayRequest) -> None:
        for data in serialise(request):
            if self._socket:
                with suppress(OSError):  # `receive` will say why.
                    self._socket.sendall(LENGTH.pack(len(data)) + data)
            else:
                self._requests.put(data)

    def receive(self) -> pb.PlayResponse:
        try:
            for data in self._responses:
                if whole := self._joiner.add(pb.PlayResponse.FromString(data)):
                    return whole
        except grpc.RpcError as error:
            raise self._connection.translate(error) from None
        raise ConnectionLostError(f"the server at {self._connection.address} closed the stream")

    def close(self) -> None:
        """Wait a moment for the server to close its side, since only then has it read ours."""
        self._requests.put(None)
        self._shut(socket.SHUT_WR)
        # Not by reading on: after Ctrl-C a read is still pending, and gRPC allows only one.
        self._ended.wait(_CLOSE_SECONDS)
        self._call.cancel()
        if self._socket:
            self._end()  # Or another thread's read would hold the file.
            self._file.close()
            self._socket.close()

    def _read(self) -> Iterator[bytes]:
        with suppress(OSError):
            while len(header := self._file.read(LENGTH.size)) == LENGTH.size:
                (size,) = LENGTH.unpack(header)
                if len(data := self._file.read(size)) == size:
                    yield data
        yield from self._call  # It has only its status to give.

    def _end(self) -> None:
        self._shut(socket.SHUT_RDWR)
        self._ended.set()

    def _shut(self, how: int) -> None:
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(how)


def _disown(inherited: socket.socket) -> None:
    """Close a forked child's copy, or its exit would send a Leave and shut the parent's socket."""
    with suppress(OSError):
        os.close(inherited.detach())  # `close` would wait for the socket's file to be closed.


class ReconnectingStream:
    """Reconnects after a break, and resends what was lost. Its reader sees each message once."""

    def __init__(self, connection: Connection, ticket: str | None) -> None:
        self._connection, self._given_ticket, self._ticket = connection, ticket, ticket
        self._stream = PlayStream(connection, ticket)
        self._grace = _GRACE_SECONDS
        self._join = self._ready = pb.PlayRequest()
        self._match: str | None = None
        self._asked: tuple[str, int] | None = None  # The kind and tick of the latest Turn or Save.
        self._answers: dict[tuple[str, int], pb.PlayRequest] = {}
        self._next: pb.PlayResponse | None = None
        self._left = threading.Event()  # Another thread may be waiting for a message.

    def send(self, request: pb.PlayRequest) -> None:
        match request.WhichOneof("message"):
            case "act" | "saved" if self._asked:
                self._answers = {self._asked: request}
            case "join":
                self._join = request
            case "ready":
                self._ready = request
            case "leave":
                self._left.set()
        self._stream.send(request)

    def receive(self) -> pb.PlayResponse:
        while True:
            response, self._next = self._next or self._receive_or_reconnect(), None
            match kind := response.WhichOneof("message"):
                case "turn" | "save":
                    self._asked = kind, getattr(response, kind).tick
                    if again := self._answers.get(self._asked):
                        self._stream.send(again)
                        continue
                case "start" if response.start.match == self._match:
                    self._ticket = response.start.ticket
                    self._stream.send(self._ready)
                    continue
                case "start" if self._match is not None:  # The End between the two was lost.
                    self._next, self._match = response, None
                    return pb.PlayResponse(end=pb.End(reason=pb.End.REASON_FINISHED, more=True))
                case "start":
                    start, self._answers = response.start, {}
                    self._match, self._ticket = start.match, start.ticket
                    # A tournament survives a server's restart, so retry beyond its short grace.
                    patience = self._connection.patience
                    least = patience if start.HasField("clock") or patience == math.inf else 0.0
                    self._grace = max(start.grace_seconds, least)
                case "end":
                    self._match = None
            return response

    def close(self) -> None:
        self._left.set()
        self._stream.close()

    def _receive_or_reconnect(self) -> pb.PlayResponse:
        deadline, pause = None, _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                if deadline is not None:
                    self._reopen()
                return self._stream.receive()
            except ConnectionLostError:
                now = time.monotonic()
                # No messages come between matches, so a long-lived stream resets the deadline.
                if deadline is None or (self._match is None and now - began > self._grace):
                    deadline = now + self._grace
                if now >= deadline and not self._left.is_set():
                    raise
            except AccessError:
                if deadline is None or self._asked or self._ticket == self._given_ticket:
                    raise
                self._ticket = self._given_ticket  # The match had not begun, so the seats are free.
            except ValueError:  # What gRPC raises for a closed channel.
                raise ConnectionLostError("the client of this player has been closed") from None
            self._stream.close()
            if self._left.wait(pause):
                raise ArenaError("this player has left its match")
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _reopen(self) -> None:
        self._stream = PlayStream(self._connection, self._ticket)
        first = self._ticket == self._given_ticket
        self._stream.send(
            self._join if first else pb.PlayRequest(join=pb.Join(whole=self._join.join.whole))
        )
