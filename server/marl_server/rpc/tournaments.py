"""`TournamentService`: see tournament.proto."""

from bisect import bisect_right

from marl.v1 import tournament_pb2 as pb
from marl.v1.tournament_pb2_grpc import TournamentServiceServicer
from marl.wire.games import encode_game
from marl.wire.parts import PART_BYTES
from marl_server.rpc.interceptor import Context
from marl_server.tournaments.registry import TournamentRegistry

_PAGE_GAMES = 1000


class TournamentService(TournamentServiceServicer):
    def __init__(self, tournaments: TournamentRegistry) -> None:
        self._tournaments = tournaments

    async def CreateTournament(
        self, request: pb.CreateTournamentRequest, context: Context
    ) -> pb.CreateTournamentResponse:
        tournament = await self._tournaments.create(request.settings, request.entrants)
        return pb.CreateTournamentResponse(tournament=tournament.status())

    async def ResumeTournament(
        self, request: pb.ResumeTournamentRequest, context: Context
    ) -> pb.ResumeTournamentResponse:
        tournament = await self._tournaments.resume(request.name, request.entrants, request.blocks)
        return pb.ResumeTournamentResponse(tournament=tournament.status())

    async def GetTournament(
        self, request: pb.GetTournamentRequest, context: Context
    ) -> pb.GetTournamentResponse:
        tournament = await self._tournaments.get(request.name)
        tournament.mark_operator_alive()
        return pb.GetTournamentResponse(tournament=tournament.status())

    async def ReadGames(
        self, request: pb.ReadGamesRequest, context: Context
    ) -> pb.ReadGamesResponse:
        tournament = await self._tournaments.get(request.name)
        page, size = pb.ReadGamesResponse(), 0
        first = bisect_right(tournament.games, request.after, key=lambda game: game.id)
        for game in tournament.games[first : first + _PAGE_GAMES]:
            record = tournament.store.record(game.id) if request.with_records else ""
            page.games.append(message := encode_game(game, record))
            if (size := size + message.ByteSize()) > PART_BYTES:
                break
        return page

    async def WithdrawEntrant(
        self, request: pb.WithdrawEntrantRequest, context: Context
    ) -> pb.WithdrawEntrantResponse:
        tournament = await self._tournaments.get(request.name)
        tournament.withdraw(request.entrant, request.reason)
        return pb.WithdrawEntrantResponse()

    async def StopTournament(
        self, request: pb.StopTournamentRequest, context: Context
    ) -> pb.StopTournamentResponse:
        tournament = await self._tournaments.get(request.name)
        await tournament.stop("the operator stopped the tournament")
        return pb.StopTournamentResponse()
