"""What a person is told beside the board: who plays, how each game counts, and the tally.

Of another's forfeit that is only its kind. The detail can hold a traceback, or a legal move.
"""

import asyncio
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import PurePath
from typing import cast

from marl.ratings.games import Format, Game, Sides, side_names
from marl.ratings.standings import Standing, assess
from marl.v1.play_pb2 import End
from marl_server.matches.match import Match
from marl_server.matches.player import Player
from marl_server.matches.tick_loop import TickLoop
from marl_server.tournaments.entrant import Entrant
from marl_server.tournaments.match import TournamentMatch
from marl_server.tournaments.tournament import Tournament
from marl_server.web.streaming import Json

_ZERO_SUM = ("classic/", "openspiel/")
"""Where these have rival sides, the sign of a seat's return says whether it won."""


class MatchScorecard:
    """For seats in a match, where nobody is timed and every return counts as the env paid it."""

    noun = "match"

    def __init__(self, match: Match, player: Player, changed: Callable[[], None]) -> None:
        self.host, self._player = match, player
        env = match.env
        self._sides = env.sides if env.sides_known else [tuple(env.seats)]
        self._has_winners = len(self._sides) > 1 and env.id.startswith(_ZERO_SUM)
        self._returns: list[float] = []
        self._beginning = asyncio.create_task(match.began.wait())  # Then the others have names.
        self._beginning.add_done_callback(lambda _: changed())

    def start(self) -> TickLoop:
        return self.host.ticks

    def game(self, seat: str, episode: int) -> Callable[[], Json]:
        names = {
            held: _label(player)
            for player in self.host.roster.players
            for held in player.seats
            if player is not self._player
        }
        resigned = self.host.ticks.resigned_from(episode)
        forfeits = [{"name": names[s], "fault": "resigned"} for s in resigned if s in names]
        game = {"number": episode + 1, **_company(seat, names, self._sides), "forfeits": forfeits}
        return lambda: game

    def is_decided(self, episode: int) -> bool:
        return False

    def finish(self, earned: float) -> None:
        self._returns.append(earned)

    def show_move(self) -> float | None:
        return None

    def go_on(self) -> None:
        pass

    async def summary(self) -> Json:
        returns = self._returns
        standing = {
            "games": len(returns),
            "wins": sum(earned > 0 for earned in returns),
            "draws": returns.count(0),
            "losses": sum(earned < 0 for earned in returns),
            "mean_return": statistics.fmean(returns) if returns else None,
        }
        total = self.host.settings.episodes or None
        return {"has_winners": self._has_winners, "total": total, "standings": [standing]}

    def close(self) -> None:
        self._beginning.cancel()


class TournamentScorecard:
    """For an entrant. It reads the games that the tournament has kept, as the standings do."""

    noun = "tournament"

    def __init__(self, tournament: Tournament, entrant: Entrant, changed: Callable[[], None]):
        self.host, self._entrant, self._changed = tournament, entrant, changed
        self._name, self._format = entrant.entry.name, cast(Format, tournament.settings.format)
        self._games: list[Game] = []
        self._tally: list[Json] = []
        self._match: TournamentMatch | None = None
        self._games_before = 0
        self._add(tournament.games)
        tournament.listeners.append(self._add)

    def start(self) -> TickLoop | None:
        """Call it at each `Start`. None if the match is already over."""
        self._match = next((m for m in self.host.matches if self._name in m.players), None)
        self._games_before = len(self._games)
        if not self._match:
            return None
        self._match.players[self._name].clock.show_within = self._patience()
        return self._match.ticks

    def game(self, seat: str, episode: int) -> Callable[[], Json]:
        """A game of the current match. What it says changes until the game has been kept."""
        assert self._match
        return partial(self._describe, self._match, self._games_before + episode + 1, seat, episode)

    def is_decided(self, episode: int) -> bool:
        game = self._match.game(episode) if self._match else None
        return game is None or self._is_forfeited(game)

    def finish(self, earned: float) -> None:
        pass

    def show_move(self) -> float | None:
        """Start the clock of the open move, unless it runs. Returns the seconds left."""
        return self._match.players[self._name].clock.show() if self._match else None

    def go_on(self) -> None:
        """The person has dismissed a result."""
        self._entrant.heard_from()

    async def summary(self) -> Json:
        host, settings = self.host, self.host.settings
        is_open_ended = settings.ladder or settings.sprt
        unplayed = Counter(
            (each["name"], each["fault"])
            for game in self._games
            if not game.returns
            for each in self._forfeits(game)
        )
        summary = {
            "has_winners": self._format != "coop",
            "total": None if is_open_ended else len(self._games) + host.games_left_of(self._name),
            "played": len(self._games),
            "opened": settings.opening_moves > 0,
            "patience": self._patience() if settings.HasField("clock") else None,
            "unplayed": [{"name": n, "fault": f, "games": k} for (n, f), k in unplayed.items()],
            "standings": self._tally,
        }
        if host.end and host.end.reason == End.REASON_FINISHED:
            summary["standings"] = await asyncio.to_thread(self._final_standings)
        return summary

    def close(self) -> None:
        self.host.listeners.remove(self._add)

    def _add(self, games: Sequence[Game]) -> None:
        if own := [game for game in games if self._name in game.pairing]:
            self._games += own
            standings = self._standings(self._games)
            self._tally = [_counts(s) for s in standings if s.name == self._name]
            self._changed()

    def _patience(self) -> float:
        """How long a move may wait unseen: behind a result, or while no page is open."""
        settings = self.host.settings
        return max(settings.wait_seconds, settings.clock.move_seconds)

    def _describe(self, match: TournamentMatch, number: int, seat: str, episode: int) -> Json:
        others = {s: n for s, n in match.scheduled.series.seats.items() if n != self._name}
        about = {"number": number, **_company(seat, others, self.host.sides), "forfeits": []}
        is_kept = episode in match.counted
        if not (game := match.game(episode)) or (self.host.end and not is_kept):
            return about | {"counts": False}
        about |= {"forfeits": self._forfeits(game), "forfeited": self._is_forfeited(game)}
        if is_kept or about["forfeited"]:
            about |= {"counts": True, "outcome": self._outcome(game, seat)}
        return about

    def _is_forfeited(self, game: Game) -> bool:
        """Whether forfeits have settled it: the person's own, or those of everybody else."""
        out = {game.seats[seat] for seat in game.forfeits}
        return bool(out) and (self._name in out or out >= {*game.pairing} - {self._name})

    def _forfeits(self, game: Game) -> list[Json]:
        """The person's own comes first, and has no name."""
        faults = {game.seats[seat]: why.fault for seat, why in game.forfeits.items()}
        own = [{"name": None, "fault": faults.pop(self._name)}] if self._name in faults else []
        return own + [{"name": name, "fault": fault} for name, fault in faults.items()]

    def _outcome(self, game: Game, seat: str) -> str | None:
        sides = self.host.sides
        role = next(name for name, s in zip(side_names(sides), sides, strict=True) if seat in s)
        own = next(
            s for s in self._standings([game]) if s.name == self._name and s.role in (None, role)
        )
        return "won" if own.wins else "lost" if own.losses else "drawn" if own.draws else None

    def _final_standings(self) -> list[Json]:
        everyone = self._standings(self.host.games)
        sizes = Counter((s.role, s.group) for s in everyone)
        ties = Counter((s.role, s.group, s.rank) for s in everyone)
        return [
            _counts(s)
            | {"mean_return": s.mean_return, "rank": s.rank, "of": sizes[s.role, s.group]}
            | {"tied": ties[s.role, s.group, s.rank] > 1}
            for s in everyone
            if s.name == self._name
        ]

    def _standings(self, games: Sequence[Game]) -> list[Standing]:
        return assess(self._format, self.host.sides, [], games, intervals=False).standings


def _counts(standing: Standing) -> Json:
    """The part of a standing that the entrant's own games decide."""
    keys = ("role", "games", "wins", "draws", "losses", "forfeits")
    return {key: asdict(standing)[key] for key in keys}


def _company(seat: str, others: Mapping[str, str], sides: Sides) -> Json:
    """The names of those who hold the other seats, on this one's side and against it."""
    side = next(set(side) for side in sides if seat in side)
    return {
        "allies": list(dict.fromkeys(name for held, name in others.items() if held in side)),
        "rivals": list(dict.fromkeys(name for held, name in others.items() if held not in side)),
        "every_seat": not others and sum(map(len, sides)) > 1,
    }


def _label(player: Player) -> str:
    """Its agent, without the folders and the arguments, which are the operator's business."""
    program, *_ = player.about.get("agent", "").split() or [player.name]
    return "a person" if program == "human" else PurePath(program).name[:100] or player.name
