"""`MatchService`: see match.proto."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from marl.errors import ArenaError
from marl.v1 import match_pb2 as pb
from marl.v1.match_pb2_grpc import MatchServiceServicer
from marl.v1.play_pb2 import PlayRequest
from marl.wire.parts import SOCKET_KEY, Joiner, serialise, to_chunks
from marl_server.matches.registry import MatchParticipant
from marl_server.matches.snapshots import Snapshot
from marl_server.rpc.interceptor import AccessInterceptor, Context, metadata
from marl_server.sessions.reconnection import ReconnectingSession, Reconnector
from marl_server.sessions.session import DROPPED, Participant, Session
from marl_server.state import ServerState
from marl_server.tables.spool import Spool
from marl_server.tournaments.entrant import Entrant

log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.25
_LINGER_SECONDS = 60.0


class MatchService(MatchServiceServicer):
    def __init__(self, state: ServerState, access: AccessInterceptor) -> None:
        self._matches, self._access, self._limits = state.matches, access, state.limits
        self._tables, self._sockets = state.tables, state.sockets
        self._sessions: dict[str, ReconnectingSession] = {}

    async def CreateMatch(
        self, request: pb.CreateMatchRequest, context: Context
    ) -> pb.CreateMatchResponse:
        match = await self._matches.create(request.settings)
        tickets = [player.ticket for player in match.reserved]
        return pb.CreateMatchResponse(match=match.status(), tickets=tickets)

    async def GetMatch(self, request: pb.GetMatchRequest, context: Context) -> pb.GetMatchResponse:
        return pb.GetMatchResponse(match=self._matches.get(request.name).status())

    async def ListMatches(
        self, request: pb.ListMatchesRequest, context: Context
    ) -> pb.ListMatchesResponse:
        return pb.ListMatchesResponse(matches=[match.status() for match in self._matches])

    async def DeleteMatch(
        self, request: pb.DeleteMatchRequest, context: Context
    ) -> pb.DeleteMatchResponse:
        self._matches.delete(request.name)
        return pb.DeleteMatchResponse()

    async def Play(
        self, request_iterator: AsyncIterator[PlayRequest], context: Context
    ) -> AsyncIterator[Any]:
        participant, ticket = self._access.identify(context) or (
            MatchParticipant(self._matches, None),
            "",
        )
        session = Session(Reconnector(participant, ticket, self._sessions))
        key = metadata(context, SOCKET_KEY)
        local = await self._sockets.claim(key) if key else None
        requests = local.requests() if local else request_iterator
        reader = asyncio.create_task(_read(requests, session, partial(self._admit, participant)))
        try:
            async for response in session.responses():
                for data in serialise(response):
                    if local:
                        await local.write(data)
                    else:
                        yield data
            # Closing first could fail a write that the client has under way, and lose it the End.
            await asyncio.wait([reader], timeout=_LINGER_SECONDS)
        finally:
            reader.cancel()
            session.close(DROPPED)
            if local:
                local.close()

    def _admit(self, sender: Participant, size: int) -> None:
        self._limits.require_message(size)
        if isinstance(sender, Entrant):
            self._limits.require("entrant_bytes", size / sender.copies, "an entrant's message is")

    async def Watch(
        self, request: pb.WatchRequest, context: Context
    ) -> AsyncIterator[pb.WatchResponse]:
        match = self._matches.get(request.name)
        match.watchers += 1
        try:
            while not match.end:
                yield pb.WatchResponse(match=match.status())
                self._matches.touch(request.name)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(match.ended.wait(), _WATCH_SECONDS)
        finally:
            match.watchers -= 1
        yield pb.WatchResponse(match=match.status())

    async def ReadResults(
        self, request: pb.ReadResultsRequest, context: Context
    ) -> pb.ReadResultsResponse:
        return self._matches.get(request.name).ticks.results.page(request.cursor)

    async def SnapshotMatch(
        self, request: pb.SnapshotMatchRequest, context: Context
    ) -> AsyncIterator[pb.SnapshotMatchResponse]:
        snapshot = await self._matches.get(request.name).snapshot(keep=request.keep)
        chunks = to_chunks(await asyncio.to_thread(snapshot.to_files))
        while chunk := await asyncio.to_thread(lambda: next(chunks, None)):
            yield pb.SnapshotMatchResponse(chunk=chunk)

    async def ReleaseSnapshot(
        self, request: pb.ReleaseSnapshotRequest, context: Context
    ) -> pb.ReleaseSnapshotResponse:
        self._matches.get(request.name).release_snapshot(request.steps)
        return pb.ReleaseSnapshotResponse()

    async def RestoreMatch(
        self, request_iterator: AsyncIterator[pb.RestoreMatchRequest], context: Context
    ) -> pb.RestoreMatchResponse:
        first, size = None, 0
        files: dict[str, Spool] = defaultdict(self._tables.spool)
        async for request in request_iterator:
            first, path, data = first or request, request.chunk.path, request.chunk.data
            size += len(data) + len(path)
            # Its tables have a limit of their own.
            beyond_tables = size - self._limits.table_bytes
            self._limits.require("message_bytes", beyond_tables, "a snapshot's files are")
            await asyncio.to_thread(files[path].append, data)
        snapshot = await asyncio.to_thread(Snapshot.from_files, dict(files))
        assert first
        snapshot.settings.snapshot_every[:] = first.snapshot_every
        snapshot.settings.workers, snapshot.settings.followed = first.workers, first.followed
        match = await self._matches.restore(snapshot, first.name, first.steps)
        tickets = [player.ticket for player in match.roster.players]
        return pb.RestoreMatchResponse(match=match.status(), tickets=tickets)


async def _read(
    requests: AsyncIterator[PlayRequest], session: Session, admit: Callable[[int], None]
) -> None:
    joiner = Joiner[PlayRequest](admit)
    try:
        async for request in requests:
            held: list[memoryview] = []
            if whole := joiner.add(request, held):
                session.receive(whole)
            else:
                await asyncio.sleep(0)  # A local socket's buffer may hold a great many parts.
            held.clear()
            if session.closed:
                return
    except ArenaError as error:
        session.refuse(error)
    except Exception as error:
        log.exception("a Play stream failed")
        session.close("sent a message that cannot be read", ArenaError(f"Play failed: {error!r}"))
    finally:
        session.close(DROPPED)  # A killed client can look like one that finished.
