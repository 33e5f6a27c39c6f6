"""An HTTP server that checks host and origin, sets strict headers, and serves a page's files."""

import ipaddress
import logging
import socket
import ssl
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.resources.abc import Traversable
from pathlib import PurePath

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from marl.errors import (
    AccessError,
    ArenaError,
    ForbiddenError,
    InputError,
    LimitError,
    NotFoundError,
    TakenError,
)
from marl.system import addresses

log = logging.getLogger(__name__)
_DRAIN_SECONDS = 2.0  # A page that does not read holds up the stop for twice this.
_REQUEST_BYTES = 1 << 12
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_STATUSES = (
    (ForbiddenError, 403),
    (AccessError, 401),
    (NotFoundError, 404),
    (LimitError, 429),
    (InputError, 400),
    (ArenaError, 500),
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class HttpServer:
    """Start it and stop it on one event loop."""

    def __init__(self, address: str, tls: ssl.SSLContext | None) -> None:
        self._address, self._tls = address, tls
        self._local = addresses.is_loopback(address)
        self._names = {"localhost", addresses.split(address)[0].lower()}
        if not self._local:
            self._names.add(socket.gethostname().lower())
        log.addFilter(_is_our_fault)

    async def start(self, routes: Iterable[web.RouteDef]) -> str:
        """Returns the URL, with the port that was chosen."""
        app = web.Application(middlewares=[self._guard], client_max_size=_REQUEST_BYTES)
        app.on_response_prepare.append(_add_headers)
        app.add_routes(routes)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            logger=log,
            handler_cancellation=True,
            shutdown_timeout=_DRAIN_SECONDS,
        )
        await self._runner.setup()
        host, port = addresses.split(self._address)
        try:
            await web.TCPSite(self._runner, host.strip("[]"), port, ssl_context=self._tls).start()
        except (OSError, UnicodeError):
            await self._runner.cleanup()
            raise TakenError(
                f"cannot serve the page on {self._address}: it is in use, or not an address of "
                "this machine. Port 0 picks a free one."
            ) from None
        address = addresses.public(f"{host}:{self._runner.addresses[0][1]}")
        return f"http{'s' if self._tls else ''}://{address}/"

    async def stop(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses other sites' pages, and turns our errors into statuses."""
        try:
            self._check_host(request)
            _check_origin(request)
            return await handler(request)
        except ArenaError as error:
            status = status_of(error)
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            text = f"{error}\n".encode(errors="replace").decode()
            return web.Response(status=status, text=text, headers=headers)

    def _check_host(self, request: web.Request) -> None:
        """Guards against DNS rebinding, by which another site could become our origin."""
        host = request.headers.get("Host", "").lower()
        name = host if host.endswith("]") or ":" not in host else host.rpartition(":")[0]
        try:
            known = ipaddress.ip_address(name.strip("[]")).is_loopback or not self._local
        except ValueError:
            known = name in self._names
        if not known:
            raise ForbiddenError("this server does not go by that name. Use the one in --web.")


def status_of(error: ArenaError) -> int:
    return next(status for kind, status in _STATUSES if isinstance(error, kind))


def page_routes(files: Iterable[Traversable], under: str = "/") -> Iterator[web.RouteDef]:
    """A route for each of a page's files, and those in its folders. index.html is at the root."""
    for file in files:
        if file.is_dir():
            yield from page_routes(file.iterdir(), f"{under}{file.name}/")
        elif kind := _TYPES.get(PurePath(file.name).suffix):
            yield constant(under + file.name.removesuffix("index.html"), file.read_bytes(), kind)


def constant(path: str, body: bytes, kind: str) -> web.RouteDef:
    return web.get(path, partial(_fixed, body, kind))


async def _fixed(body: bytes, kind: str, _: web.Request) -> web.Response:
    return web.Response(body=body, content_type=kind, charset="utf-8")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _check_origin(request: web.Request) -> None:
    own = f"{request.scheme}://{request.host}"
    asker = request.headers.get("Sec-Fetch-Site", "none")
    by_link = request.path == "/"  # The page itself holds no data.
    if request.headers.get("Origin", own) != own or not (
        by_link or asker in ("none", "same-origin")
    ):
        raise ForbiddenError("a page of another origin may not use this server")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """The error of a malformed request quotes its headers, and so perhaps a secret."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
