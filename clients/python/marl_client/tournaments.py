"""The operator's calls on one tournament, in the protocol's own messages."""

from collections.abc import Iterator, Sequence
from functools import partial

from marl.v1 import tournament_pb2 as pb
from marl.v1.tournament_pb2_grpc import TournamentServiceStub
from marl_client.connection import Connection

_STOP_SECONDS = 2.0
"""Whoever stops a tournament is leaving, and will not wait long for a server that is away."""


class Tournament:
    def __init__(self, connection: Connection, name: str) -> None:
        self._stub, self._name = TournamentServiceStub(connection.channel), name
        self._errors, self._retry, self._ask = connection.errors, connection.retry, connection.ask

    def create(
        self, settings: pb.TournamentSettings, entrants: Sequence[pb.Entrant]
    ) -> pb.Tournament:
        request = pb.CreateTournamentRequest(settings=settings, entrants=entrants)
        request.settings.name = self._name
        with self._errors():  # Not retried: a second call would find the name taken.
            return self._stub.CreateTournament(request).tournament

    def resume(self, entrants: Sequence[pb.Entrant], blocks: int = 0) -> pb.Tournament:
        request = pb.ResumeTournamentRequest(name=self._name, entrants=entrants, blocks=blocks)
        return self._retry(partial(self._stub.ResumeTournament, request)).tournament

    def status(self) -> pb.Tournament:
        request = pb.GetTournamentRequest(name=self._name)
        return self._ask(self._stub.GetTournament, request).tournament

    def games(self, after: int = 0, *, with_records: bool = False) -> Iterator[pb.Game]:
        """Those that have ended since the one with the id `after`."""
        while True:
            request = pb.ReadGamesRequest(name=self._name, after=after, with_records=with_records)
            page = self._ask(self._stub.ReadGames, request).games
            if not page:
                return
            yield from page
            after = page[-1].id

    def withdraw(self, entrant: str, reason: str) -> None:
        request = pb.WithdrawEntrantRequest(name=self._name, entrant=entrant, reason=reason)
        self._ask(self._stub.WithdrawEntrant, request)

    def stop(self) -> None:
        request = pb.StopTournamentRequest(name=self._name)
        self._ask(self._stub.StopTournament, request, _STOP_SECONDS)
