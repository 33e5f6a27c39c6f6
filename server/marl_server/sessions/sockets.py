"""Sockets that carry the `Play` messages of the agents that a private server's command starts.

A message through Python's gRPC wakes two or three threads on each side, which is most of what a
small tick costs. So such an agent inherits one end of a socket pair, and names it in its `Play`
call. The call stays open without messages: it admits the client, notices a frozen one, and carries
the status. Whichever of the two ends first takes the other with it.
"""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from google.protobuf.message import DecodeError

from marl.errors import InputError, NotFoundError
from marl.v1.play_pb2 import PlayRequest
from marl.wire.parts import LENGTH, PART_BYTES

_MOST_BYTES = 2 * PART_BYTES


class LocalSocket:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def requests(self) -> AsyncIterator[PlayRequest]:
        try:
            while True:
                (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                if size > _MOST_BYTES:
                    raise InputError(f"a message of {size:,} bytes must come in parts")
                yield PlayRequest.FromString(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        except DecodeError as error:
            raise InputError(f"the bytes sent to Play are not its request: {error}") from None

    async def write(self, data: bytes) -> None:
        """If the client has gone, `requests` tells of it."""
        if not self._writer.is_closing():
            self._writer.writelines((LENGTH.pack(len(data)), data))
            with suppress(ConnectionError):
                await self._writer.drain()

    def close(self) -> None:
        self._writer.close()


class LocalSockets:
    """The server's ends of the pairs that no call has named yet."""

    def __init__(self) -> None:
        self._waiting: dict[str, socket.socket] = {}

    @contextmanager
    def pair(self) -> Iterator[tuple[str, socket.socket]]:
        """A key, and the agent's end. Any thread may call this."""
        key, ends = secrets.token_hex(16), socket.socketpair()
        for end in ends:
            with suppress(OSError):  # So that most turns are one write. The system may allow less.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MOST_BYTES)
        self._waiting[key], theirs = ends
        theirs.setblocking(True)  # Whatever `setdefaulttimeout` has been given.
        try:
            with theirs:
                yield key, theirs
        finally:
            if unclaimed := self._waiting.pop(key, None):
                unclaimed.close()

    async def claim(self, key: str) -> LocalSocket:
        if not (ours := self._waiting.pop(key, None)):
            raise NotFoundError("the call names a socket that this server has not given out")
        return LocalSocket(*await asyncio.open_connection(sock=ours, limit=_MOST_BYTES))
