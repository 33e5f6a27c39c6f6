"""A sandbox's one way out: a Unix socket that the guard joins to the server.

gRPC holds a message of up to 4 MiB for each open call, before the server can ask whose it is. So
the relay carries only a few connections, each with a few calls. It uses only the standard library.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import closing, suppress

_CONNECTIONS, _CALLS = 4, 8
_CHUNK_BYTES = 1 << 16
_PREFACE_BYTES, _HEADER_BYTES = 24, 9
"""In HTTP/2. A frame's header begins with 3 bytes of length, and ends with 4 of its stream's id."""


class SocketRelay:
    """Carries a few connections from a Unix socket to the server, in TLS if that has it."""

    def __init__(self, path: str, server: tuple[str, int], tls_ca: str | None) -> None:
        self._server, self._open, self._tls = server, 0, None
        if tls_ca:
            self._tls = ssl.create_default_context(cafile=tls_ca)
            self._tls.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN  # As gRPC verifies.
            self._tls.set_alpn_protocols(["h2"])
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen()

    async def serve(self) -> None:
        await (await asyncio.start_unix_server(self._carry, sock=self._listener)).serve_forever()

    async def _carry(self, from_bot: asyncio.StreamReader, to_bot: asyncio.StreamWriter) -> None:
        self._open += 1
        with closing(to_bot), suppress(OSError):
            if self._open <= _CONNECTIONS:
                from_server, to_server = await asyncio.open_connection(*self._server, ssl=self._tls)
                await asyncio.gather(
                    _forward(_first_calls(from_bot), to_server),
                    _forward(_chunks(from_server), to_bot),
                )
                await to_bot.wait_closed()  # It counts until the bot has read the rest, or hung up.
        self._open -= 1


async def _first_calls(source: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """What a client sends, until it makes a call too many. Its streams' ids are odd, and rise."""
    yield await source.readexactly(_PREFACE_BYTES)
    while int.from_bytes((header := await source.readexactly(_HEADER_BYTES))[-4:]) < 2 * _CALLS:
        length = int.from_bytes(header[:3])
        for start in range(0, length or 1, _CHUNK_BYTES):
            data = await source.readexactly(min(length - start, _CHUNK_BYTES))
            yield data if start else header + data


async def _chunks(source: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while data := await source.read(_CHUNK_BYTES):
        yield data


async def _forward(source: AsyncIterator[bytes], sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError, asyncio.IncompleteReadError):
        async for data in source:
            sink.write(data)
            await sink.drain()
