"""The HTTP server: what is at each path, and its start and stop."""

import logging
import socket

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import generate_latest

from marl import addresses
from marl.errors import TakenError
from marl_server.options import Options
from marl_server.web import metrics
from marl_server.web.access import Access, add_headers
from marl_server.web.holdings import Holdings

log = logging.getLogger(__name__)
_DRAIN_SECONDS = 5.0
_REQUEST_BYTES = 1 << 12


class Site:
    """Start it and stop it on the server's event loop."""

    def __init__(self, address: str, options: Options, holdings: Holdings) -> None:
        self._address, self._tls = address, options.tls()
        self._access = Access(address, holdings.gate)
        self._metrics = metrics.registry(holdings)
        self.key = self._access.key
        log.addFilter(_is_our_fault)

    async def start(self) -> str:
        """Returns the URL, with the port that was chosen."""
        app = web.Application(middlewares=[self._access.guard], client_max_size=_REQUEST_BYTES)
        app.on_response_prepare.append(add_headers)
        app.add_routes([web.get("/health", _health), web.get("/metrics", self._scrape)])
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
        name = socket.gethostname() if host in ("0.0.0.0", "[::]") else host
        return f"http{'s' if self._tls else ''}://{name}:{self._runner.addresses[0][1]}/"

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _scrape(self, request: web.Request) -> web.Response:
        self._access.require_operator(request)
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._metrics), headers=kind)


async def _health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """The error of a malformed request quotes its headers, and so perhaps a secret."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
