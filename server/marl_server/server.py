"""`serve`: runs a server on a background thread of an ordinary program."""

import asyncio
import atexit
import functools
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from marl.system import memory, processes
from marl_server import logs
from marl_server.limits import Limits
from marl_server.options import File, Options, as_path, env_source
from marl_server.rpc.grpc_server import GrpcServer
from marl_server.state import ServerState
from marl_server.workers import ray_cluster
from marl_server.workers.pool import WorkerPool

if TYPE_CHECKING:
    from marl_server.web.site import WebServer

T = TypeVar("T")

_EXIT_SECONDS = 2.0


class Server:
    """A running server. Use it in a `with` block, or call `close`."""

    address: str
    """HOST:PORT, with the port that was chosen."""
    web_url: str | None = None
    """The URL of the live page, if there is one."""
    tickets: dict[str, str]
    """For each `remote` env, the ticket with which its simulators connect."""
    _web: "WebServer | None" = None

    def __init__(self, options: Options, *, private: bool = False) -> None:
        """A `private` server also listens on loopback without TLS, for its own process."""

        async def start() -> None:
            self._state = ServerState(options)
            self._grpc = grpc = GrpcServer(self._state)
            remote = self._state.pool.simulators.remote
            self.tickets = {id: ticket.secret for id, ticket in remote.items()}
            await self._state.open()
            try:
                self.address = self._plain_address = grpc.bind(options.listen)
                if private and options.tls_cert:
                    self._plain_address = grpc.bind("127.0.0.1:0", plain=True)
                await grpc.start()
            except Exception:
                await grpc.stop()
                raise

        processes.require_posix("a server")
        processes.allow_many_files()
        if options.ray:
            ray_cluster.join(options.ray)
        memory.keep_freed_memory()
        _run(start())
        logs.event("server started", address=self.address, tls=bool(options.tls_cert))
        try:
            if options.web:
                self._open_web(options.web)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End all matches and workers, save what is to be kept, and stop listening."""
        logs.event("server stopping")
        if self._web:
            _run(self._web.stop())
        _run(self._grpc.stop())
        logs.event("server stopped")

    def _open_web(self, address: str) -> "WebServer":
        """The web server, which is started at this address if it is not yet running."""
        from marl_server.web.site import WebServer  # aiohttp is slow to import.

        if not self._web:
            web = WebServer(address, self._state)
            self._web, self.web_url = web, _run(web.start())
            logs.event("live page opened", url=self.web_url)
        return self._web

    def _with_pool(self, work: Callable[[WorkerPool], Coroutine[Any, Any, T]]) -> T:
        """Use the workers directly, on the server's event loop."""
        return _run(work(self._state.pool))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    listen: str = "127.0.0.1:0",
    *,
    envs: Mapping[str, str] | None = None,
    data: File | None = None,
    token: str | None = None,
    insecure: bool = False,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    web: str | None = None,
    ray: str | None = None,
    limits: Mapping[str, object] | None = None,
) -> Server:
    """Start a server on a background thread. Port 0 picks a free one.

    `envs` adds to the catalogue: for each new id a `MODULE:FACTORY` or `file.py:FACTORY`, or else
    a simulator, as `cmd:COMMAND` or `remote`.
    Tables and tournaments are kept in the folder `data`, or else only in memory.
    With a `token`, only its holders and those with tickets are served. An address beyond loopback
    needs one, unless `insecure` says that anyone who can reach it may do anything.
    `web` is a HOST:PORT for the live page and the metrics, and `ray` a cluster for the workers.
    `tls_cert` and `tls_key` are PEM files. `limits` overrides the defaults and MARL_LIMITS.
    """
    options = Options(
        listen=listen,
        factories={id: env_source(factory) for id, factory in (envs or {}).items()},
        data=as_path(data),
        token=token,
        insecure=insecure,
        tls_cert=as_path(tls_cert),
        tls_key=as_path(tls_key),
        web=web,
        ray=ray,
        limits=Limits.of(limits or {}),
    )
    return Server(options)


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all the servers of a process, because grpc.aio has one poller for them all."""
    import uvloop  # Windows has none, and `marl agent` imports this file.

    loop = uvloop.new_event_loop()
    atexit.register(lambda _: None, _LoopThread(loop))
    return loop


class _LoopThread:
    """Runs a loop until atexit lets go of it, which is after every exit handler has run.

    Any of those may still use a server. Later, a timer or a socket that woke uvloop would crash
    the process.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._thread = threading.Thread(target=loop.run_forever, name="marl-server", daemon=True)
        self._thread.start()

    def __del__(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_EXIT_SECONDS)
