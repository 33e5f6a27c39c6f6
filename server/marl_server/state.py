"""Everything that one server holds. The gRPC services and the web server both serve it."""

import asyncio
import hmac
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import NamedTuple

from marl.errors import AccessError, ForbiddenError
from marl.system.files import locked, make_folder, writing
from marl.v1.page_pb2 import AnnotateRequest
from marl_server.matches.registry import MatchParticipant, MatchRegistry
from marl_server.options import Options
from marl_server.sessions.session import Participant
from marl_server.sessions.sockets import LocalSockets
from marl_server.tables.registry import TableRegistry
from marl_server.tournaments.registry import TournamentRegistry
from marl_server.workers.local import LocalWorker
from marl_server.workers.pool import WorkerPool
from marl_server.workers.ray_worker import RayWorker


class TicketHolder(NamedTuple):
    participant: Participant
    ticket: str


class ServerState:
    """Use it from one event loop."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.limits = limits = options.limits
        start = RayWorker.start if options.ray else LocalWorker.start
        self.pool = WorkerPool(limits, start, options.factories)
        self.tables = TableRegistry(limits, options.data)
        self.matches = MatchRegistry(self.pool, self.tables, options.factories)
        self.tournaments = TournamentRegistry(self.pool, options.factories, options.data)
        self.sockets = LocalSockets()
        self.streams = 0
        """The open gRPC streams."""
        self.calls = Counter[tuple[str, str]]()
        """The gRPC calls that have ended, by method and status."""
        self.on_annotation: Callable[[AnnotateRequest], None] = lambda _: None
        """The live page's, if there is one."""

    async def open(self) -> None:
        """Lock and load the data folder: NAME.sqlite per tournament, tables/ and matches/.

        Once this has returned, `stop_play` and `close` must be called.
        """
        async with AsyncExitStack() as stack:
            if folder := self.options.data:
                with writing(folder):
                    make_folder(folder)
                stack.enter_context(locked(folder))
                await self.tables.open(folder / "tables")
                stack.push_async_callback(self.tables.close)
                await self.matches.open(folder / "matches")
                await self.tournaments.revive()
            self._data = stack.pop_all()
        self._reclaiming = asyncio.create_task(self.matches.reclaim())

    async def stop_play(self) -> None:
        """End the tournaments and matches, while clients can still be told."""
        self._reclaiming.cancel()
        await self.tournaments.close()
        await self.matches.close()
        await self.pool.simulators.close()

    async def close(self) -> None:
        await self.pool.close()
        await self._data.aclose()  # Last, to save every row that was acknowledged. It may raise.

    def authenticate(self, authorization: str) -> TicketHolder | None:
        """Who sent this Authorization header: the holder of a ticket, or None for the operator."""
        token, (scheme, _, secret) = self.options.token, authorization.partition(" ")
        if not authorization and token is None:
            return None
        if scheme.lower() != "bearer":
            raise AccessError("this server needs its token, or a ticket, as a Bearer authorization")
        if token and hmac.compare_digest(secret.encode(), token.encode()):
            return None
        if self.pool.simulators.holder(secret):
            raise ForbiddenError("a simulator's ticket opens nothing but its env's Simulate")
        if entrant := self.tournaments.holder(secret):
            return TicketHolder(entrant, secret)
        return TicketHolder(MatchParticipant(self.matches, self.matches.holder(secret)), secret)
