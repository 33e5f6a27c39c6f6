"""The operator's calls to the env, match and tournament services, in the protocol's messages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from marl.description import EnvDescription
from marl.errors import InputError, NotFoundError, UnsupportedError
from marl.replay.storage import Content
from marl.v1 import env_pb2, match_pb2, tournament_pb2
from marl.v1.env_pb2_grpc import EnvServiceStub
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl.v1.tournament_pb2_grpc import TournamentServiceStub
from marl.wire.envs import decode_description, encode_env
from marl.wire.parts import to_chunks
from marl_client.connection import Connection, ConnectionLostError

_STOP_SECONDS = 2.0
"""A caller that stops a tournament is exiting, and should not wait long for a lost server."""


def list_envs(connection: Connection) -> list[env_pb2.ListEnvsResponse.Entry]:
    with connection.errors():
        return list(EnvServiceStub(connection.channel).ListEnvs(env_pb2.ListEnvsRequest()).envs)


def describe(
    connection: Connection,
    env: str,
    kwargs: Mapping[str, Any],
    max_episode_steps: int | None = None,
) -> EnvDescription:
    request = env_pb2.DescribeEnvRequest(env=checked_env(env, kwargs, max_episode_steps))
    with connection.errors():
        response = EnvServiceStub(connection.channel).DescribeEnv(request)
    if response.description.env.max_episode_steps != request.env.max_episode_steps:
        raise UnsupportedError("the server is too old for max_episode_steps. Upgrade it.")
    return decode_description(response.description)


def checked_env(env: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> env_pb2.Env:
    if max_episode_steps is not None:
        require_whole("max_episode_steps", max_episode_steps, 1, 2**31)
    return encode_env(env, kwargs, max_episode_steps)


def match_settings(**fields: Any) -> match_pb2.MatchSettings:
    """Build `MatchSettings`, naming any number that is out of range. None leaves a field unset."""
    least = {"copies": 1, "workers": 1, "steps": 1, "episodes": 1, "seed": 0}
    for name, low in least.items():
        if (value := fields.get(name)) is not None:
            require_whole(name, value, low, 2**31 if name in ("copies", "workers") else 2**63)
    return match_pb2.MatchSettings(**fields)


def require_whole(name: str, value: Any, low: int, beyond: int) -> None:
    if not (hasattr(value, "__index__") and low <= value < beyond):
        upto = f"to {beyond - 1:,}" if isinstance(value, int) and value >= beyond else "up"
        raise InputError(f"{name} must be a whole number from {low} {upto}, not {value!r}")


class MatchClient:
    """Calls that wait for envs or players have no deadline; keepalive notices a lost server."""

    def __init__(self, connection: Connection) -> None:
        self._stub = MatchServiceStub(connection.channel)
        self._errors, self._timeout = connection.errors, connection.timeout
        self._ask = connection.ask

    def create(self, settings: match_pb2.MatchSettings) -> match_pb2.CreateMatchResponse:
        with self._errors():
            return self._stub.CreateMatch(match_pb2.CreateMatchRequest(settings=settings))

    def get(self, name: str) -> match_pb2.Match:
        return self._ask(self._stub.GetMatch, match_pb2.GetMatchRequest(name=name)).match

    def all(self) -> list[match_pb2.Match]:
        return list(self._ask(self._stub.ListMatches, match_pb2.ListMatchesRequest()).matches)

    def delete(self, name: str) -> None:
        with self._errors():
            self._stub.DeleteMatch(match_pb2.DeleteMatchRequest(name=name), timeout=self._timeout)

    def discard(self, name: str) -> None:
        """Delete the match if it exists. Unlike `delete`, this is retried."""
        with suppress(NotFoundError):
            self._ask(self._stub.DeleteMatch, match_pb2.DeleteMatchRequest(name=name))

    def watch(self, name: str) -> Iterator[match_pb2.Match]:
        """Yields the match's status until it has ended, reconnecting as needed."""
        while True:
            call = self._stub.Watch(match_pb2.WatchRequest(name=name))
            try:
                with suppress(ConnectionLostError), self._errors():
                    yield from (response.match for response in call)
                    return
            finally:
                call.cancel()
            self.get(name)  # Waits for the server.

    def results(self, name: str, cursor: int) -> Iterator[match_pb2.ReadResultsResponse]:
        """The pages from `cursor` up to now. There is at least one."""
        while True:
            request = match_pb2.ReadResultsRequest(name=name, cursor=cursor)
            yield (page := self._ask(self._stub.ReadResults, request))
            if not page.more:
                return
            cursor = page.cursor

    def snapshot(self, name: str) -> Iterator[match_pb2.FileChunk]:
        """A periodic snapshot stays held until `release_snapshot`, so this can be retried."""
        call = self._stub.SnapshotMatch(match_pb2.SnapshotMatchRequest(name=name, keep=True))
        try:
            with self._errors():
                yield from (response.chunk for response in call)
        finally:
            call.cancel()

    def release_snapshot(self, name: str, steps: int) -> None:
        with suppress(UnsupportedError):  # An older server released it as it was sent.
            self._ask(
                self._stub.ReleaseSnapshot, match_pb2.ReleaseSnapshotRequest(name=name, steps=steps)
            )

    def restore(
        self,
        files: Mapping[str, Content],
        name: str,
        steps: int = 0,
        snapshot_every: Sequence[int] = (),
        workers: int = 0,
        followed: bool = False,
    ) -> match_pb2.RestoreMatchResponse:
        requests = (
            match_pb2.RestoreMatchRequest(
                chunk=chunk,
                name=name,
                steps=steps,
                snapshot_every=snapshot_every,
                workers=workers,
                followed=followed,
            )
            for chunk in to_chunks(files)
        )
        with self._errors():
            return self._stub.RestoreMatch(requests)


class TournamentClient:
    def __init__(self, connection: Connection, name: str) -> None:
        self._stub, self._name = TournamentServiceStub(connection.channel), name
        self._errors, self._retry, self._ask = connection.errors, connection.retry, connection.ask

    def create(
        self,
        settings: tournament_pb2.TournamentSettings,
        entrants: Sequence[tournament_pb2.Entrant],
    ) -> tournament_pb2.Tournament:
        request = tournament_pb2.CreateTournamentRequest(settings=settings, entrants=entrants)
        request.settings.name = self._name
        with self._errors():  # Not retried: a second call would find the name taken.
            return self._stub.CreateTournament(request).tournament

    def resume(
        self,
        entrants: Sequence[tournament_pb2.Entrant],
        blocks: int = 0,
        *,
        remove: Sequence[str] = (),
    ) -> tournament_pb2.Tournament:
        request = tournament_pb2.ResumeTournamentRequest(
            name=self._name, entrants=entrants, blocks=blocks, remove=remove
        )
        return self._retry(partial(self._stub.ResumeTournament, request)).tournament

    def preview(
        self,
        entrants: Sequence[tournament_pb2.Entrant],
        blocks: int = 0,
        *,
        remove: Sequence[str] = (),
    ) -> Sequence[tournament_pb2.Tournament.Presence]:
        """The entrants as `resume` would leave them. Nothing is changed."""
        resume = tournament_pb2.ResumeTournamentRequest(
            name=self._name, entrants=entrants, blocks=blocks, remove=remove
        )
        request = tournament_pb2.PreviewResumeRequest(resume=resume)
        with suppress(UnsupportedError):  # An older server can tell only by resuming.
            return self._retry(partial(self._stub.PreviewResume, request)).entrants
        if remove:
            raise UnsupportedError("this server is too old to remove an entrant")
        return self.resume(entrants, blocks).entrants

    def update_ladder(
        self, add: Sequence[tournament_pb2.Entrant] = (), retire: Sequence[str] = ()
    ) -> tournament_pb2.Tournament:
        request = tournament_pb2.UpdateLadderRequest(name=self._name, add=add, retire=retire)
        return self._retry(partial(self._stub.UpdateLadder, request)).tournament

    def status(self, *, reports_exits: bool = False) -> tournament_pb2.Tournament:
        """With `reports_exits`, a game from which an entrant drops waits for `report_exit`."""
        request = tournament_pb2.GetTournamentRequest(name=self._name, reports_exits=reports_exits)
        return self._ask(self._stub.GetTournament, request).tournament

    def games(self, after: int = 0, *, with_records: bool = False) -> Iterator[tournament_pb2.Game]:
        """The games that have ended since the one with the id `after`."""
        while True:
            request = tournament_pb2.ReadGamesRequest(
                name=self._name, after=after, with_records=with_records
            )
            page = self._ask(self._stub.ReadGames, request).games
            if not page:
                return
            yield from page
            after = page[-1].id

    def withdraw(self, entrant: str, reason: str) -> None:
        request = tournament_pb2.WithdrawEntrantRequest(
            name=self._name, entrant=entrant, reason=reason
        )
        self._ask(self._stub.WithdrawEntrant, request)

    def report_exit(self, entrant: str, cause: str = "") -> None:
        request = tournament_pb2.ReportExitRequest(name=self._name, entrant=entrant, cause=cause)
        with suppress(UnsupportedError):  # An older server waits for no report.
            self._ask(self._stub.ReportExit, request)

    def stop(self) -> None:
        request = tournament_pb2.StopTournamentRequest(name=self._name)
        self._ask(self._stub.StopTournament, request, _STOP_SECONDS)
