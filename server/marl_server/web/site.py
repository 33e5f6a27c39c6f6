"""The routes of the live page and the metrics."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from importlib.resources import files

from aiohttp import web
from prometheus_client import generate_latest
from pydantic import BaseModel, StrictInt, ValidationError

from marl.errors import InputError
from marl_server.state import ServerState
from marl_server.web import metrics, streaming
from marl_server.web.access import Access
from marl_server.web.frames import WorkerRenderer
from marl_server.web.http_server import HttpServer, constant, page_routes
from marl_server.web.human import HumanPlayers
from marl_server.web.overview import Overview
from marl_server.web.streaming import Json, Viewer


class _HumanMove(BaseModel):
    scene: StrictInt
    action: StrictInt | None = None


class WebServer:
    """Start it and stop it on the server's event loop."""

    def __init__(self, address: str, state: ServerState) -> None:
        options = state.options
        self._http = HttpServer(address, options.tls())
        self._access = Access(state)
        self._metrics = metrics.registry(state)
        new_renderer = partial(WorkerRenderer, state.pool, options.factories)
        self._overview = Overview(state, new_renderer)
        self._humans = HumanPlayers(state, new_renderer)
        self._limits, self._streams = options.limits, 0
        self.key = self._access.key

    async def start(self) -> str:
        """Returns the URL, with the port that was chosen."""
        return await self._http.start(
            [
                *page_routes(files("marl_server.web").joinpath("page").iterdir()),
                constant("/health", b"ok\n", "text/plain"),
                web.get("/metrics", self._scrape),
                # The rest are the page's own, and may change with it.
                web.get("/api/role", self._role),
                web.get("/api/reports", partial(self._stream, self._reports)),
                web.get("/api/frames", partial(self._stream, self._frames)),
                web.get("/api/seat", partial(self._stream, self._seat)),
                web.post("/api/answer", self._answer),
            ]
        )

    async def stop(self) -> None:
        """Call it before the workers are closed: pages are first sent how things ended."""
        self._overview.close()
        self._humans.close()
        await self._http.stop()

    async def _scrape(self, request: web.Request) -> web.Response:
        self._access.require_operator(request)
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._metrics), headers=kind)

    async def _role(self, request: web.Request) -> web.Response:
        return web.json_response("player" if self._access.holder(request) else "operator")

    def _reports(self, viewer: Viewer) -> AsyncGenerator[Json, None]:
        self._access.require_operator(viewer.request)
        return self._overview.reports(viewer.request.query.get("of", ""), viewer)

    def _frames(self, viewer: Viewer) -> AsyncGenerator[Json, None]:
        self._access.require_operator(viewer.request)
        return self._overview.frames(viewer.request.query.get("of", ""))

    def _seat(self, viewer: Viewer) -> AsyncGenerator[Json, None]:
        return self._humans.views(self._access.participant(viewer.request), viewer)

    async def _answer(self, request: web.Request) -> web.Response:
        participant = self._access.participant(request)
        try:
            answer = _HumanMove.model_validate_json(await request.read())
        except ValidationError:
            raise InputError('an answer is {"scene": NUMBER, "action": NUMBER}') from None
        self._humans.at(participant).answer(answer.scene, answer.action)
        return web.Response(status=204)

    async def _stream(
        self, subscribe: Callable[[Viewer], AsyncGenerator[Json, None]], request: web.Request
    ) -> web.StreamResponse:
        async def counted(viewer: Viewer) -> AsyncGenerator[Json, None]:
            async with aclosing(subscribe(viewer)) as items:
                self._limits.require("streams", self._streams + 1, "one more open page is")
                self._streams += 1
                try:
                    async for item in items:
                        yield item
                finally:
                    self._streams -= 1

        return await streaming.stream(request, counted)
