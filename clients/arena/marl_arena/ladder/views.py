"""What the page is told. Everything that reaches the public or a participant is chosen here.

Of another's bot that is its name, its results and the kind of its faults. A forfeit's detail, a
warning or an env's error can quote a bot or a hidden card, and no seed or record is sent at all.
"""

import io
import time
from collections import defaultdict
from dataclasses import asdict, replace
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeAlias

from marl.errors import ArenaError, NotFoundError
from marl.ratings.games import Forfeit, Format, Game, GameOutcome, Referee, score, winner
from marl.ratings.standings import Standing
from marl_arena import console
from marl_arena.ladder.folder import LadderFolder, Upload, number_of, owner_of
from marl_arena.ladder.ranking import renamed, shown_names
from marl_arena.ladder.runner import LadderRunner
from marl_arena.launch.process import log_of
from marl_arena.launch.server import OperatorConnection
from marl_arena.tournaments import charts, replays
from marl_arena.tournaments.summary import assessment, by_entrant, rules_of
from marl_client.services import TournamentClient

Json: TypeAlias = dict[str, Any]

_SHARE_OF_TIME = 0.05
"""The most that is spent on ratings, however many pages ask."""
_GAMES_PER_PAGE = 20
_LOG_BYTES = 256 << 10
_KEPT_REPLAYS = 32


class Leaderboard:
    def __init__(self, runner: LadderRunner) -> None:
        self._runner, self._due = runner, 0.0
        self._rated: tuple[int, int, int] | None = None
        self._board: Json = {}

    def current(self) -> Json:
        """Call it from one thread."""
        games, status = self._runner.games[:], self._runner.status
        state, began = (status.epoch, len(status.entrants), len(games)), time.monotonic()
        if state != self._rated and began >= self._due:
            assessed = assessment(status, games, intervals=True)
            standings = [replace(each, name=owner_of(each.name)) for each in assessed.standings]
            groups = groupby(standings, key=lambda each: (each.role, each.group))
            self._board = {
                "env": _title(status.settings.env.id),
                "format": assessed.format,
                "games": assessed.games,
                "rankings": [_ranking(list(members)) for _, members in groups],
            }
            self._rated, self._due = state, began + (time.monotonic() - began) / _SHARE_OF_TIME
        return self._board


def _title(env: str) -> str:
    """An env of the host's own goes by its file's name, without the path."""
    return env.rpartition("/")[2] if ":" in env else env


def _ranking(standings: list[Standing]) -> Json:
    """Standings that can be compared."""
    first, (_, marks) = standings[0], charts.marks(standings)
    apart = "not yet compared with those above" if first.group else None
    places = {name: {"at": m.at, "start": m.start, "end": m.end} for name, m in marks.items()}
    return {
        "title": ", ".join(filter(None, (first.role and f"as {first.role}", apart))),
        "standings": [asdict(each) | {"mark": places.get(each.name)} for each in standings],
    }


class OwnGames:
    """Each participant's finished games, and their logs and replays."""

    def __init__(
        self,
        folder: LadderFolder,
        runner: LadderRunner,
        client: TournamentClient,
        drawing: OperatorConnection,
    ) -> None:
        """Replays are drawn by the envs of the server `drawing`."""
        self._folder, self._runner, self._client, self._drawing = folder, runner, client, drawing
        self._games = defaultdict[str, dict[int, Game]](dict)
        self._indexed = 0
        self.replay = lru_cache(_KEPT_REPLAYS)(self._replay)

    def page(self, participant: str, number: int) -> Json:
        """The newest come first."""
        games = [*reversed(self._of(participant).values())][number * _GAMES_PER_PAGE :]
        names = shown_names(self._runner.status)
        shown = [self._game(participant, game, names) for game in games[:_GAMES_PER_PAGE]]
        return {"games": shown, "more_games": len(games) > len(shown)}

    def log(self, upload: Upload, *, trial: bool) -> str:
        logs = self._folder.trial_logs if trial else self._folder.logs
        return self._folder.log_text(log_of(logs, upload.entrant), _LOG_BYTES)

    def require_played(self, participant: str, game: int) -> None:
        if not ((found := self._of(participant).get(game)) and found.returns):
            raise NotFoundError(f"you have played no game {game}")

    def _replay(self, id: int) -> bytes:
        """A GIF that any of the game's players may see."""
        status = self._runner.status
        game = next(game for game in reversed(self._runner.games) if game.id == id)
        line, game = replays.record_of(self._client, id), renamed(game, shown_names(status))
        episode = replays.Episode.of_game(line, *rules_of(status), game)
        faults = {seat: Forfeit(why.fault, "") for seat, why in episode.forfeits.items()}
        try:
            drawn = replays.write_gif(
                self._drawing, replace(episode, forfeits=faults), file := io.BytesIO()
            )
            failure = drawn.warning
        except ArenaError as error:
            failure = str(error)
        if failure:
            console.say(f"warning: game {id} cannot be replayed: {failure}")
            raise NotFoundError("the env cannot draw this game. The host can see why.")
        return file.getvalue()

    def _of(self, participant: str) -> dict[int, Game]:
        for game in self._runner.games[self._indexed :]:
            self._indexed += 1
            for entrant in game.pairing:
                self._games[owner_of(entrant)][game.id] = game
        return self._games[participant]

    def _game(self, participant: str, game: Game, names: dict[str, str]) -> Json:
        format, sides = rules_of(self._runner.status)
        own = next(name for name in game.pairing if owner_of(name) == participant)
        outcomes = Referee(format, sides, []).outcomes(game)
        players = [
            {
                "name": names.get(each.name, each.name),
                "own": each.name == own,
                "seats": console.listed(
                    [s for s in sides[each.side] if game.seats[s] == each.name]
                ),
                "total": each.total,
            }
            for each in outcomes
        ]
        forfeits = [
            {"name": names.get(name, name), "own": name == own, "fault": why.fault}
            | ({"detail": self._folder.without_paths(why.detail)} if name == own else {})
            for name, why in by_entrant(game.seats, game.forfeits).items()
        ]
        return {
            "id": game.id,
            "submission": number_of(own),
            "result": _result(own, outcomes, format, winner(format, sides, game)),
            "played": bool(game.returns),
            "players": players,
            "forfeits": forfeits,
        }


def _result(own: str, outcomes: list[GameOutcome], format: Format, won: str | None) -> str:
    """An entrant may hold several sides. Only one that nobody has beaten draws."""
    ours = [each for each in outcomes if each.name == own]
    rivals = [each for each in outcomes if each.name != own]
    if any(each.forfeited for each in ours):
        return "forfeited"
    if format == "coop" or not rivals:
        return "played"
    if won:
        return "won" if won == own else "lost"
    unbeaten = any(all(score(each, rival) != 0 for rival in rivals) for each in ours)
    return "drawn" if unbeaten else "lost"
