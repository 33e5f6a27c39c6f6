"""A server that runs in the background of an ordinary program."""

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import uvloop

from marl import addresses, heap, references
from marl.errors import InputError
from marl_server.limits import Limits
from marl_server.rpc.listener import Listener

T = TypeVar("T")


class Server:
    """A running server. Use it in a `with` block, or call `close`."""

    def __init__(self, listener: Listener, address: str) -> None:
        self._listener = listener
        self.address = address
        """HOST:PORT, with the port that was chosen."""

    def close(self) -> None:
        """End all matches and workers, and stop listening."""
        _run(self._listener.stop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    listen: str = "127.0.0.1:0",
    *,
    envs: Mapping[str, str] | None = None,
    data: str | os.PathLike[str] | None = None,
    token: str | None = None,
    insecure: bool = False,
    limits: Mapping[str, object] | None = None,
) -> Server:
    """Start a server on a background thread. Port 0 picks a free one.

    `envs` adds to the catalogue: a `MODULE:FACTORY` or `file.py:FACTORY` for each new id.
    Tables and tournaments are kept in the folder `data`, or else only in memory.
    With a `token`, only its holders and those with tickets are served. An address beyond loopback
    needs one, unless `insecure` says that anyone who can reach it may do anything.
    """
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise InputError("a token must be one line of ASCII, and not empty")
    if not (addresses.is_loopback(listen) or token or insecure):
        raise InputError(
            f"other machines can reach {listen}, so it needs a token (--token-file), or --insecure"
        )
    allowed = Limits.of(limits or {})
    factories = {id: references.absolute(factory) for id, factory in (envs or {}).items()}

    heap.keep_freed_memory()

    async def start() -> Server:
        listener = Listener(token, factories, Path(data).absolute() if data else None, allowed)
        return Server(listener, await listener.start(listen))

    return _run(start())


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all the servers of a process, because grpc.aio has one poller for them all."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="marl-server", daemon=True).start()
    return loop
