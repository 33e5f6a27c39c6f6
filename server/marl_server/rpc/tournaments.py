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
        tournament = await self._tournaments.resume(
            request.name, request.entrants, request.blocks, request.remove
        )
        return pb.ResumeTournamentResponse(tournament=tournament.status())

    async def PreviewResume(
        self, request: pb.PreviewResumeRequest, context: Context
    ) -> pb.PreviewResumeResponse:
        resume = request.resume
        plan = await self._tournaments.preview(
            resume.name, resume.entrants, resume.blocks, resume.remove
        )
        needed = plan.scheduler.entrants()
        return pb.PreviewResumeResponse(
            entrants=[
                pb.Tournament.Presence(entrant=entrant, needed=name in needed)
                for name, entrant in plan.contents.entrants.items()
            ]
        )

    async def UpdateLadder(
        self, request: pb.UpdateLadderRequest, context: Context
    ) -> pb.UpdateLadderResponse:
        ladder = await self._tournaments.update_ladder(request.name, request.add, request.retire)
        return pb.UpdateLadderResponse(tournament=ladder.status())

    async def GetTournament(
        self, request: pb.GetTournamentRequest, context: Context
    ) -> pb.GetTournamentResponse:
        tournament = await self._tournaments.get(request.name)
        tournament.exits_are_reported |= request.reports_exits
        tournament.mark_operator_alive()
        return pb.GetTournamentResponse(tournament=tournament.status())

    async def ReadGames(
        self, request: pb.ReadGamesRequest, context: Context
    ) -> pb.ReadGamesResponse:
        tournament = await self._tournaments.get(request.name)
        page, size = pb.ReadGamesResponse(), 0
        first = bisect_right(tournament.games, request.after, key=lambda game: game.id)
        games = tournament.games[first : first + _PAGE_GAMES]
        records = [""] * len(games)
        if request.with_records:
            records = tournament.store.records((game.id for game in games), PART_BYTES)
        for game, record in zip(games, records, strict=False):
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

    async def ReportExit(
        self, request: pb.ReportExitRequest, context: Context
    ) -> pb.ReportExitResponse:
        tournament = await self._tournaments.get(request.name)
        tournament.exited(request.entrant, request.cause)
        return pb.ReportExitResponse()

    async def StopTournament(
        self, request: pb.StopTournamentRequest, context: Context
    ) -> pb.StopTournamentResponse:
        tournament = await self._tournaments.get(request.name)
        await tournament.stop("the operator stopped the tournament")
        return pb.StopTournamentResponse()
