"""A client's place in a match."""

from marl.errors import ForbiddenError, InputError
from marl.v1 import play_pb2 as pb
from marl_server import logs
from marl_server.matches.match import Match
from marl_server.matches.player import Player
from marl_server.matches.registry import Matches
from marl_server.matches.session import Line


class Seating:
    """Implements `Place`."""

    _match: Match
    _player: Player

    def __init__(self, matches: Matches, holder: tuple[Match, Player] | None) -> None:
        """`holder` is whom the client's ticket names; None for the operator."""
        self._matches, self._holder = matches, holder

    def vet(self, join: pb.Join) -> None:
        if self._holder:
            match, player = self._holder
            if join.match not in ("", match.settings.name) or set(join.seats) - set(player.seats):
                raise ForbiddenError("a ticket opens only its own seats: send an empty Join")

    def join(self, join: pb.Join, line: Line) -> None:
        who: Player | list[str]
        if self._holder:
            match, who = self._holder
        elif join.match:
            match, who = self._matches.get(join.match), list(join.seats)
        else:
            raise InputError("a Join needs a match's name, or a ticket in the call's metadata")
        self._match, self._player = match, match.join(who, line.send, whole=join.whole)

    def receive(self, request: pb.PlayRequest) -> None:
        if self._match.end:
            return  # It crossed with the End.
        if request.HasField("act"):
            self._player.act(request.act)
        elif request.HasField("ready"):
            self._match.ready(self._player, request.ready)
        else:
            self._player.saved(request.saved)

    def leave(self, how: str, *, at_fault: bool) -> None:
        self._match.leave(self._player, how)

    def set_away(self, away: bool) -> None:
        self._player.away = away
        self._player.joins += not away
        name, what = self._match.settings.name, "player dropped" if away else "player rejoined"
        if not self._match.end:
            logs.event(what, match=name, seats=list(self._player.seats))

    def table(self) -> str | None:
        """The name of the table that the ticket opens."""
        return self._holder[0].teams.table_of(self._holder[1]) if self._holder else None

    def key(self) -> object:
        return self._holder[1] if self._holder else self._player

    def grace(self) -> float:
        """None before the first tick, so that another client can take the seats at once."""
        return self._match.settings.grace_seconds if self._match.started else 0.0
