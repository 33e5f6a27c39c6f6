"""The operator's calls on matches, in the protocol's own messages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from marl.errors import InputError, NotFoundError, UnsupportedError
from marl.v1 import match_pb2 as pb
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl.wire.files import to_chunks
from marl_client.connection import Connection, ConnectionLostError


def match_settings(**fields: Any) -> pb.MatchSettings:
    """`MatchSettings`, with a number that it cannot hold named. None leaves a field unset."""
    least = {"copies": 1, "workers": 1, "steps": 1, "episodes": 1, "seed": 0}
    for name, low in least.items():
        if (value := fields.get(name)) is not None:
            require_whole(name, value, low, 2**31 if name in ("copies", "workers") else 2**63)
    return pb.MatchSettings(**fields)


def require_whole(name: str, value: Any, low: int, beyond: int) -> None:
    if not (hasattr(value, "__index__") and low <= value < beyond):
        raise InputError(f"{name} must be a whole number from {low} up, not {value!r}")


class Matches:
    """Calls that wait for envs or players have no deadline; keepalive notices a lost server."""

    def __init__(self, connection: Connection) -> None:
        self._stub = MatchServiceStub(connection.channel)
        self._errors, self._timeout = connection.errors, connection.timeout
        self._ask = connection.ask

    def create(self, settings: pb.MatchSettings) -> pb.CreateMatchResponse:
        with self._errors():
            return self._stub.CreateMatch(pb.CreateMatchRequest(settings=settings))

    def get(self, name: str) -> pb.Match:
        return self._ask(self._stub.GetMatch, pb.GetMatchRequest(name=name)).match

    def all(self) -> list[pb.Match]:
        return list(self._ask(self._stub.ListMatches, pb.ListMatchesRequest()).matches)

    def delete(self, name: str) -> None:
        with self._errors():
            self._stub.DeleteMatch(pb.DeleteMatchRequest(name=name), timeout=self._timeout)

    def discard(self, name: str) -> None:
        """Delete it, if it is there. Unlike `delete`, this can be tried again."""
        with suppress(NotFoundError):
            self._ask(self._stub.DeleteMatch, pb.DeleteMatchRequest(name=name))

    def watch(self, name: str) -> Iterator[pb.Match]:
        """Reports until the match has ended, through any breaks of the connection."""
        while True:
            call = self._stub.Watch(pb.WatchRequest(name=name))
            try:
                with suppress(ConnectionLostError), self._errors():
                    yield from (response.match for response in call)
                    return
            finally:
                call.cancel()
            self.get(name)  # Waits for the server.

    def results(self, name: str, cursor: int) -> Iterator[pb.ReadResultsResponse]:
        """The pages from `cursor` up to now. There is at least one."""
        while True:
            request = pb.ReadResultsRequest(name=name, cursor=cursor)
            yield (page := self._ask(self._stub.ReadResults, request))
            if not page.more:
                return
            cursor = page.cursor

    def snapshot(self, name: str) -> Iterator[pb.FileChunk]:
        """A periodic snapshot stays held until `release_snapshot`, so this can be retried."""
        call = self._stub.SnapshotMatch(pb.SnapshotMatchRequest(name=name, keep=True))
        try:
            with self._errors():
                yield from (response.chunk for response in call)
        finally:
            call.cancel()

    def release_snapshot(self, name: str, steps: int) -> None:
        with suppress(UnsupportedError):  # An older server released it as it was sent.
            self._ask(self._stub.ReleaseSnapshot, pb.ReleaseSnapshotRequest(name=name, steps=steps))

    def restore(
        self,
        files: Mapping[str, bytes],
        name: str,
        steps: int = 0,
        snapshot_every: Sequence[int] = (),
        workers: int = 0,
    ) -> pb.RestoreMatchResponse:
        requests = (
            pb.RestoreMatchRequest(
                chunk=chunk, name=name, steps=steps, snapshot_every=snapshot_every, workers=workers
            )
            for chunk in to_chunks(files)
        )
        with self._errors():
            return self._stub.RestoreMatch(requests)
