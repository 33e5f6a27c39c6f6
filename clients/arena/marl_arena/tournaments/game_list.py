"""The report's list of games: which are listed, on which page, and which have a replay."""

import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from marl.errors import ArenaError
from marl.ratings.games import Forfeit, Game, Referee, Sides, score, winner
from marl.ratings.standings import Assessment
from marl.system.files import replacing
from marl_arena.tournaments import replays
from marl_arena.tournaments.folder import PAGES
from marl_arena.tournaments.monitor import Monitor
from marl_arena.tournaments.summary import Tournament, by_entrant, rules_of

T = TypeVar("T")

MOST_LISTED, PAGE_GAMES = 20_000, 500
REPLAYS_EACH = 1
"""For each entrant, unless their number is given."""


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


class _Part(NamedTuple):
    """How a game went for one entrant. The worse sorts first."""

    points: float
    forfeit: bool
    rivals_strength: int
    total: float
    game: Game


class GameList:
    """A tournament's games, by pairing. Of very many, each pairing has an equal share listed."""

    def __init__(self, result: Tournament, sides: Sides, games: Sequence[Game]) -> None:
        self._format, self._sides = result.format, sides
        self._referee = Referee(result.format, sides, [])
        files = {path.name for path in Path(result.folder, PAGES).glob("game-*.gif")}
        drawn = [game for game in games if replay_name(game) in files]
        self.replays = {game.id: f"{PAGES}/{replay_name(game)}" for game in drawn}
        self.worst = {
            name: self.replays[own[0].id] for name, own in worst_first(result, sides, drawn).items()
        }
        """The replay of each entrant's worst game that has one."""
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
            replay=self.replays.get(game.id),
            played=bool(game.returns),
        )


def draw_replays(
    monitor: Monitor,
    result: Tournament,
    count: int | None,
    interrupted: Callable[[], bool],
    say: Callable[[str], None],
) -> str | None:
    """Draw those of the `worth_watching` that have no replay yet.

    Returns why the env's games cannot be drawn, if they cannot.
    """
    (format, sides), folder = rules_of(monitor.status), Path(result.folder, PAGES)
    chosen = worth_watching(result, sides, monitor.games(), count)
    if missing := [game for game in chosen if not (folder / replay_name(game)).exists()]:
        say(f"drawing {len(missing):,} of the games for the report; --replays 0 skips that")
    for game in itertools.takewhile(lambda _: not interrupted(), missing):
        try:
            line = replays.record_of(monitor.tournament, game.id)
            episode = replays.Episode.of_game(line, format, sides, game)
            replay = replays.write_gif(monitor.connection, episode, picture := io.BytesIO())
        except ArenaError as error:
            return str(error).splitlines()[-1]
        if replay.warning:
            return f"the env does not repeat game {game.id} from its seed and actions."
        with replacing(folder / replay_name(game)) as file:
            file.write(picture.getvalue())
    return None


def worth_watching(
    result: Assessment, sides: Sides, games: Sequence[Game], count: int | None
) -> list[Game]:
    """Each entrant's worst game; for a `count` of games, then each one's next, and so on."""
    each = REPLAYS_EACH if count is None else count
    lists = (own[:each] for own in worst_first(result, sides, games if each else []).values())
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return list({game.id: game for game in in_turns if game}.values())[:count]


def worst_first(result: Assessment, sides: Sides, games: Sequence[Game]) -> dict[str, list[Game]]:
    """Each entrant's games that were played, by what it can learn from them. The leader is first.

    Losses lead, to the weakest opponent first. A log explains a forfeit, so that comes after them.
    Then come the other ways in which its games ended, before any is shown twice.
    """
    referee = Referee(result.format, sides, [])
    places = {standing.name: place for place, standing in enumerate(result.standings)}
    are_rivals = result.format in ("duel", "free-for-all")
    parts: dict[str, list[_Part]] = {name: [] for name in places}
    # Ids depend on which match ended first, and so on the machine.
    for game in sorted(games, key=lambda game: (game.block, *game.seats.values())):
        for own in (outcomes := referee.outcomes(game) if game.returns else []):
            rivals = [other for other in outcomes if are_rivals and other.name != own.name]
            points = min((score(own, rival) or 0 for rival in rivals), default=0)
            strength = -sum(places[rival.name] for rival in rivals)
            parts[own.name].append(
                _Part(points, bool(game.forfeits), strength, own.total or 0, game)
            )
    worst = {name: sorted(own, key=lambda part: part[:-1]) for name, own in parts.items() if own}
    return {
        name: [
            part.game for part in _in_turns(own, lambda p: (p.game.pairing, p.points, p.forfeit))
        ]
        for name, own in worst.items()
    }


def _in_turns(items: Iterable[T], kind: Callable[[T], object]) -> list[T]:
    """The first of each kind, then the second of each, and so on."""
    seen, turns = Counter[object](), defaultdict[int, list[T]](list)
    for item in items:
        seen[key := kind(item)] += 1
        turns[seen[key]].append(item)
    return [item for turn in turns.values() for item in turn]


def replay_name(game: Game) -> str:
    """An id alone could be another game's, after a power cut or a new start in the folder."""
    return f"game-{game.id}-{game.digest[:8]}.gif"
