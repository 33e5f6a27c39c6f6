"""The HTTP server and its routes."""

import logging
from collections.abc import AsyncGenerator
from functools import partial
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import generate_latest
from pydantic import BaseModel, StrictInt, ValidationError

from marl.errors import InputError, TakenError
from marl.system import addresses
from marl_server.state import ServerState
from marl_server.web import metrics, streaming
from marl_server.web.access import Access, add_headers
from marl_server.web.frames import WorkerRenderer
from marl_server.web.human import HumanPlayers
from marl_server.web.overview import Overview

log = logging.getLogger(__name__)
_DRAIN_SECONDS = 2.0  # A page that does not read holds up the stop for twice this.
_REQUEST_BYTES = 1 << 12
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class _HumanMove(BaseModel):
    scene: StrictInt
    action: StrictInt | None = None


class WebServer:
    """Start it and stop it on the server's event loop."""

    def __init__(self, address: str, state: ServerState) -> None:
        options = state.options
        self._address, self._tls = address, options.tls()
        self._access = Access(address, state)
        self._metrics = metrics.registry(state)
        new_renderer = partial(WorkerRenderer, state.pool, options.factories)
        self._overview = Overview(state, new_renderer)
        self._humans = HumanPlayers(state, new_renderer)
        self._limits, self._streams = options.limits, 0
        self.key = self._access.key
        log.addFilter(_is_our_fault)

    async def start(self) -> str:
        """Returns the URL, with the port that was chosen."""
        app = web.Application(middlewares=[self._access.guard], client_max_size=_REQUEST_BYTES)
        app.on_response_prepare.append(add_headers)
        app.add_routes(
            [
                *_page(),
                web.get("/health", partial(_fixed, b"ok\n", "text/plain")),
                web.get("/metrics", self._scrape),
                # The rest are the page's own, and may change with it.
                web.get("/api/role", self._role),
                web.get("/api/reports", self._reports, allow_head=False),
                web.get("/api/frames", self._frames, allow_head=False),
                web.post("/api/seat", self._seat),
                web.post("/api/answer", self._answer),
            ]
        )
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
        """Call it before the workers are closed: pages are first sent how things ended."""
        self._overview.close()
        self._humans.close()
        await self._runner.cleanup()

    async def _scrape(self, request: web.Request) -> web.Response:
        self._access.require_operator(request)
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._metrics), headers=kind)

    async def _role(self, request: web.Request) -> web.Response:
        return web.json_response("player" if self._access.holder(request) else "operator")

    async def _reports(self, request: web.Request) -> web.StreamResponse:
        self._access.require_operator(request)
        return await self._stream(request, self._overview.reports(request.query.get("of", "")))

    async def _frames(self, request: web.Request) -> web.StreamResponse:
        self._access.require_operator(request)
        return await self._stream(request, self._overview.frames(request.query.get("of", "")))

    async def _seat(self, request: web.Request) -> web.StreamResponse:
        return await self._stream(request, self._humans.views(self._access.participant(request)))

    async def _answer(self, request: web.Request) -> web.Response:
        participant = self._access.participant(request)
        try:
            answer = _HumanMove.model_validate_json(await request.read())
        except ValidationError:
            raise InputError('an answer is {"scene": NUMBER, "action": NUMBER}') from None
        self._humans.at(participant).answer(answer.scene, answer.action)
        return web.Response(status=204)

    async def _stream(
        self, request: web.Request, items: AsyncGenerator[streaming.Json, None]
    ) -> web.StreamResponse:
        self._limits.require("streams", self._streams + 1, "one more open page is")
        self._streams += 1
        try:
            return await streaming.stream(request, items)
        finally:
            self._streams -= 1


def _page() -> list[web.RouteDef]:
    return [
        web.get(
            f"/{file.name}".removesuffix("index.html"), partial(_fixed, file.read_bytes(), kind)
        )
        for file in files("marl_server.web").joinpath("page").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    ]


async def _fixed(body: bytes, kind: str, _: web.Request) -> web.Response:
    return web.Response(body=body, content_type=kind, charset="utf-8")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """The error of a malformed request quotes its headers, and so perhaps a secret."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
