"""The report's list of games: which are listed, on which page, and which have a replay."""

import io
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from marl.errors import ArenaError
from marl.ratings.games import Forfeit, Format, Game, Referee, Sides, winner
from marl.system.files import replacing
from marl_arena.tournaments import replays
from marl_arena.tournaments.folder import PAGES
from marl_arena.tournaments.monitor import Monitor
from marl_arena.tournaments.summary import Tournament, by_entrant, rules_of

MOST_LISTED, PAGE_GAMES = 20_000, 500
DRAWING_SECONDS = 3.0


@dataclass(frozen=True)
class Row:
    id: int
    sides: list[list[str]]
    """Each side's entrants."""
    totals: list[float | None]
    """Each side's return. Empty after a forfeit."""
    winner: str | None
    forfeits: dict[str, Forfeit]
    """By entrant."""
    replay: str | None
    """The GIF, from the tournament's folder."""
    played: bool


@dataclass(frozen=True)
class Page:
    file: str
    """From the tournament's folder."""
    rows: list[Row]
    first: tuple[str, ...]
    last: tuple[str, ...]
    """With `first`, the range of its pairings."""


class GameList:
    """A tournament's games, by pairing. Of very many, each pairing has an equal share listed."""

    def __init__(self, folder: Path, format: Format, sides: Sides, games: Sequence[Game]) -> None:
        self._format, self._sides, self._referee = format, sides, Referee(format, sides, [])
        files = {path.name for path in (folder / PAGES).glob("*.gif")}
        drawn = [game for game in games if _replay_name(game) in files]
        self._replays = {game.digest: f"{PAGES}/{_replay_name(game)}" for game in drawn}
        self.with_replays = [self._row(game) for game in drawn[:PAGE_GAMES]]
        # A forfeit is what somebody will come to look for.
        ordered = sorted(games, key=lambda game: (not game.forfeits, game.block, game.id))
        listed = _in_turns(ordered, lambda game: game.pairing)[:MOST_LISTED]
        listed.sort(key=lambda game: (game.pairing, game.id))
        self.listed, self.pages = len(listed), list[Page]()
        self.places: dict[int | tuple[str, str], str] = {}
        """The address of a game by its id, and of the first in which two entrants met."""
        for number, start in enumerate(range(0, len(listed), PAGE_GAMES), 1):
            some = listed[start : start + PAGE_GAMES]
            file = f"{PAGES}/games-{number}.html" if len(listed) > PAGE_GAMES else ""
            self.pages.append(
                Page(file, [*map(self._row, some)], some[0].pairing, some[-1].pairing)
            )
            for game in some:
                self.places[game.id] = place = f"{file}#game-{game.id}"
                for a, b in itertools.permutations(game.pairing, 2):
                    self.places.setdefault((a, b), place)

    def _row(self, game: Game) -> Row:
        names = ([game.seats[seat] for seat in side] for side in self._sides)
        totals = {} if game.forfeits else {o.side: o.total for o in self._referee.outcomes(game)}
        return Row(
            id=game.id,
            sides=[[name for name, _ in itertools.groupby(side)] for side in names],
            totals=list(totals.values()),
            winner=winner(self._format, self._sides, game),
            forfeits=by_entrant(game.seats, game.forfeits),
            replay=self._replays.get(game.digest),
            played=bool(game.returns),
        )


def draw_replays(
    monitor: Monitor,
    result: Tournament,
    count: int | None,
    interrupted: Callable[[], bool],
    say: Callable[[str], None],
) -> str | None:
    """Draw the first `count` that `GameList` will link to, or those that a few seconds allow.

    Returns why the env's games cannot be drawn, if they cannot.
    """
    deadline, (format, sides) = time.monotonic() + DRAWING_SECONDS, rules_of(monitor.status)
    chosen = itertools.islice(_worth_watching(result, format, sides, monitor.games()), count)
    paths = ((game, Path(result.folder, PAGES, _replay_name(game))) for game in chosen)
    for number, (game, path) in enumerate(each for each in paths if not each[1].exists()):
        if interrupted() or (count is None and time.monotonic() >= deadline):
            break
        if not number:
            say("drawing the report's replays; --replays 0 skips that")
        try:
            line = replays.record_of(monitor.tournament, game.id)
            episode = replays.Episode.of_game(line, format, sides, game)
            replay = replays.write_gif(monitor.connection, episode, picture := io.BytesIO())
        except ArenaError as error:
            return str(error).splitlines()[-1]
        if replay.warning:
            return f"the env does not repeat game {game.id} from its seed and actions."
        with replacing(path) as file:
            file.write(picture.getvalue())
    return None


def _worth_watching(
    result: Tournament, format: Format, sides: Sides, games: Sequence[Game]
) -> Iterator[Game]:
    """Each way in which each pairing's games ended, the leaders' first, and then round again."""
    place = {standing.name: number for number, standing in enumerate(result.standings)}
    distinct = {game.digest: game for game in reversed(games) if game.returns}.values()
    ordered = sorted(distinct, key=lambda g: (sum(place.get(n, 0) for n in g.pairing), g.id))
    yield from _in_turns(ordered, lambda g: (g.pairing, winner(format, sides, g), bool(g.forfeits)))


def _in_turns(games: Iterable[Game], kind: Callable[[Game], object]) -> list[Game]:
    """The first of each kind, then the second of each, and so on."""
    seen, turns = Counter[object](), defaultdict[int, list[Game]](list)
    for game in games:
        seen[key := kind(game)] += 1
        turns[seen[key]].append(game)
    return [game for turn in turns.values() for game in turn]


def _replay_name(game: Game) -> str:
    """An id alone could be another game's, after a power cut or a new start in the folder."""
    return f"game-{game.id}-{game.digest[:8]}.gif"
