"""The ladder's page and its routes, which are the page's own and may change with it."""

import asyncio
import hmac
import re
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from marl.errors import AccessError, ArenaError, InputError, LimitError, NotFoundError
from marl_arena import console
from marl_arena.agents.submissions import MOST_BYTES, MOST_FILES
from marl_arena.ladder.folder import LadderFolder
from marl_arena.ladder.intake import Intake
from marl_arena.ladder.views import Leaderboard, OwnGames
from marl_server.web.http_server import HttpServer, page_routes

T = TypeVar("T")

_SHARED_FILES = ("dom.js", "icon.svg", "page.css", "server.js")
_SILENCE_SECONDS = 30.0
_JOBS = ("rating", "unpacking", "drawing")


class LadderSite:
    def __init__(
        self,
        folder: LadderFolder,
        intake: Intake,
        leaderboard: Leaderboard,
        games: OwnGames,
        rules: Mapping[str, str],
    ) -> None:
        """`rules` are shown to everyone."""
        self._folder, self._intake, self._rules = folder, intake, rules
        self._leaderboard, self._games = leaderboard, games
        # A thread for each, so that a crowd can neither take every core nor hold up another job.
        self._threads = {job: ThreadPoolExecutor(1, f"marl-{job}") for job in _JOBS}
        self._busy: set[tuple[str, str]] = set()

    @contextmanager
    def serving(self, address: str, tls: ssl.SSLContext | None) -> Iterator[str]:
        """Yields the URL. It has its own event loop, and so never delays a move."""
        shared = files("marl_server.web").joinpath("page")
        page = [
            *files(__package__).joinpath("page").iterdir(),
            *map(shared.joinpath, _SHARED_FILES),
        ]
        routes = [
            *page_routes(page),
            web.get("/api/leaderboard", self._public),
            web.get("/api/own", self._own),
            web.get("/api/submissions", self._may_upload),
            web.post("/api/submissions", self._upload),
            web.get("/api/log", self._log),
            web.get("/api/replay", self._replay),
        ]
        server, loop = HttpServer(address, tls), asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="marl-page", daemon=True)
        with ExitStack() as stack:
            stack.callback(loop.close)
            for executor in self._threads.values():
                stack.callback(executor.shutdown, cancel_futures=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            url = asyncio.run_coroutine_threadsafe(server.start(routes), loop).result()
            stack.callback(lambda: asyncio.run_coroutine_threadsafe(server.stop(), loop).result())
            yield url

    async def _public(self, _: web.Request) -> web.Response:
        board = await self._run("rating", self._leaderboard.current)
        return web.json_response(board | {"rules": self._rules})

    async def _own(self, request: web.Request) -> web.Response:
        if "Authorization" not in request.headers:
            return web.json_response(None)
        name = self._participant(request)
        own = {
            "name": name,
            "submissions": [*map(vars, self._intake.of(name))],
            "playing": name in self._intake.playing,
            "uploads_left": self._intake.uploads_left(name),
            "limits": {"bytes": MOST_BYTES, "files": MOST_FILES, "uploads": self._intake.per_day},
        }
        return web.json_response(own | self._games.page(name, _number(request, "page", "0")))

    async def _may_upload(self, request: web.Request) -> web.Response:
        self._intake.check(self._participant(request), _number(request, "bytes"))
        return web.json_response(None)

    async def _upload(self, request: web.Request) -> web.Response:
        name = self._participant(request)
        if request.content_length is None or "Content-Encoding" in request.headers:
            raise InputError("an upload is the file as it is, with a Content-Length")
        self._intake.check(name, request.content_length)
        # Once the file is here it is taken in, even if its sender has gone.
        receiving = asyncio.create_task(self._receive(name, request))
        receiving.add_done_callback(asyncio.Task.exception)  # Or asyncio would log a refusal.
        return await asyncio.shield(receiving)

    async def _receive(self, name: str, request: web.Request) -> web.Response:
        plain = re.sub(r"[^\w .()+-]", "_", request.query.get("file", ""))[-60:].lstrip(". ")
        try:
            with (
                self._one_at_a_time(name, "upload"),
                self._intake.scratch() as scratch,
            ):
                self._intake.check(name, 0)
                with (path := Path(scratch, plain or "upload")).open("wb") as file:
                    while chunk := await _next_chunk(request):
                        file.write(chunk)
                upload = await self._run("unpacking", lambda: self._intake.add(name, path))
        except InputError:
            raise
        except (ArenaError, OSError) as error:
            console.say(f"warning: an upload of {name} could not be kept: {error}")
            raise ArenaError("the ladder could not keep it. Tell the host.") from None
        return web.json_response({"number": upload.number, "unchanged": bool(upload.accepted)})

    async def _log(self, request: web.Request) -> web.Response:
        uploads = self._intake.of(self._participant(request))
        if not 0 < (number := _number(request, "submission")) <= len(uploads):
            raise NotFoundError(f"you have no submission {number}")
        trial = request.query.get("of") == "trial"
        return web.Response(text=self._games.log(uploads[number - 1], trial=trial))

    async def _replay(self, request: web.Request) -> web.Response:
        name, game = self._participant(request), _number(request, "game")
        self._games.require_played(name, game)
        with self._one_at_a_time(name, "replay"):
            gif = await self._run("drawing", lambda: self._games.replay(game))
        return web.Response(body=gif, content_type="image/gif")

    def _participant(self, request: web.Request) -> str:
        """The secrets are read each time, since people are invited while the ladder runs."""
        given = request.headers.get("Authorization", "")
        try:
            secrets = self._folder.secrets()
        except InputError:  # It is edited by hand, and the error names the host's files.
            raise ArenaError("the ladder's list of links is damaged. Tell the host.") from None
        for name, secret in secrets.items() if given.isascii() else ():
            if hmac.compare_digest(given, f"Bearer {secret}"):
                return name
        raise AccessError("this ladder does not know that link. Copy all of it, or ask the host.")

    @contextmanager
    def _one_at_a_time(self, name: str, what: str) -> Iterator[None]:
        if (name, what) in self._busy:
            raise LimitError(f"your last {what} is still under way. Wait for it.")
        self._busy.add((name, what))
        try:
            yield
        finally:
            self._busy.remove((name, what))

    async def _run(self, job: str, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads[job].submit(work))


async def _next_chunk(request: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(request.content.readany(), _SILENCE_SECONDS)
    except (ConnectionError, TimeoutError):
        raise InputError("the upload broke off. Try again.") from None


def _number(request: web.Request, key: str, default: str = "") -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := request.query.get(key, default)):
        raise InputError(f"{key} must be a whole number")
    return int(text)
