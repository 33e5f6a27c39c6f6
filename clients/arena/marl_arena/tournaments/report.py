"""Writes a tournament's results: CSV for spreadsheets, JSON for scripts, and a page for people."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from functools import cache, partial
from itertools import groupby
from os.path import relpath
from pathlib import Path
from urllib.parse import quote

from marl.ratings.games import Fault, Format, Game, Referee, Sides, side_names, winner
from marl.ratings.standings import Assessment, Standing
from marl.system.files import replacing
from marl.v1 import tournament_pb2 as pb
from marl_arena.launch.process import log_of
from marl_arena.runs.files import as_cell, write_json
from marl_arena.tournaments import charts
from marl_arena.tournaments.charts import CrossTable, returns, scores
from marl_arena.tournaments.folder import LOGS, PAGES
from marl_arena.tournaments.game_list import GameList
from marl_arena.tournaments.summary import (
    Forfeits,
    Tournament,
    cause_of,
    commonest,
    rules_of,
    shortened,
)

_VERSION = 1


def write(
    result: Tournament,
    status: pb.Tournament,
    games: Sequence[Game],
    *,
    log: Callable[[str], Path] | None = None,
    watch: str = "marl watch .",
    undrawn: str | None = None,
) -> None:
    """Write them all into `result.folder`.

    `log` gives an entrant's log, if that is not in logs/. `watch` is the command that draws a game,
    but for its `--game`. `undrawn` says why no more can be drawn.
    """
    folder, games = Path(result.folder), sorted(games, key=lambda game: game.id)
    _write_csv(folder / "standings.csv", _standing_rows(result))
    _write_csv(folder / "games.csv", _game_rows(*rules_of(status), games))
    results = {"env": status.settings.env.id, **asdict(result)}
    del results["folder"]
    write_json(folder / "results.json", _VERSION, results)
    listing = GameList(result, rules_of(status)[1], games)
    log = log or partial(log_of, folder / LOGS)
    pages = dict(_pages(result, status, games, listing, log, watch, undrawn))
    for file, text in pages.items():
        _write_text(folder / file, text)
    current = {folder / file for file in (*pages, *listing.replays.values())}
    for pattern in ("games-*.html", "game-*-*.gif"):
        for stale in set((folder / PAGES).glob(pattern)) - current:
            stale.unlink()


def _standing_rows(result: Tournament) -> Iterator[Sequence[object]]:
    causes = {name: cause_of(each) for name, each in commonest(result.forfeits).items()}
    yield [*(column.name for column in fields(Standing)), "forfeit_cause", "sha256"]
    for one in result.standings:
        cause = causes.get(one.name) if one.forfeits else None
        yield [*astuple(one), cause, result.sha256.get(one.name)]


def _game_rows(format: Format, sides: Sides, games: Sequence[Game]) -> Iterator[Sequence[object]]:
    seats, referee = [seat for side in sides for seat in side], Referee(format, sides, games)
    each = ("entrant", "return", "fault", "detail")
    yield ["game", "block", *(f"{seat}.{column}" for seat in seats for column in each), "winner"]
    for game in games:
        row: list[object] = [game.id, game.block]
        counted = referee.returns(game) if game.forfeits and game.returns else game.returns
        for seat in seats:
            forfeit = game.forfeits.get(seat)
            row += [game.seats[seat], counted.get(seat)]
            row += [forfeit.fault, forfeit.detail] if forfeit else [None, None]
        yield [*row, winner(format, sides, game)]


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(
        [as_cell(value) if isinstance(value, str) else value for value in row] for row in rows
    )
    _write_text(path, text.getvalue())


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        # A name from the command line can hold bytes that are not UTF-8.
        file.write(text.encode(errors="replace"))


@dataclass(frozen=True)
class _Ranking:
    """Standings that can be compared, on one axis."""

    standings: list[Standing]
    axis: charts.Axis
    marks: dict[str, charts.Mark]
    progress: charts.StrengthCurves | None


@dataclass(frozen=True)
class _Section:
    role: str | None
    ladders: list[_Ranking]
    cross: CrossTable


@dataclass(frozen=True)
class _Faults:
    """One entrant's forfeits of one kind."""

    name: str
    fault: Fault
    games: int
    winners: list[tuple[str, int]]
    reasons: list[Forfeits]


def _pages(
    result: Tournament,
    status: pb.Tournament,
    games: Sequence[Game],
    listing: GameList,
    log: Callable[[str], Path],
    watch: str,
    undrawn: str | None,
) -> Iterator[tuple[str, str]]:
    """Each page's file and text. They have no scripts, and nothing to fetch."""
    import jinja2  # Slow to import, and needed only at the end.

    folder, (format, sides) = Path(result.folder), rules_of(status)

    @cache
    def log_link(name: str) -> str | None:
        return quote(relpath(log(name), folder)) if log(name).is_file() else None

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        elo=_elo, amount=_amount, brief=_brief, cause=cause_of, short=shortened
    )
    environment.globals.update(
        env=status.settings.env.id,
        result=result,
        coop=format == "coop",
        rivals=format in ("duel", "free-for-all"),
        sides=side_names(sides),
        listing=listing,
        log_link=log_link,
        watch=watch,
        undrawn=undrawn,
    )
    template = environment.get_template("games.html.jinja")
    for number, page in enumerate(listing.pages):
        if page.file:
            yield page.file, template.render(number=number)
    report = environment.get_template("report.html.jinja").render(
        sections=list(_sections(sides, result, games, _checkpoints(status))),
        faults=list(_faults(result.forfeits)),
    )
    yield "report.html", report


def _checkpoints(status: pb.Tournament) -> dict[str, tuple[str, int]]:
    """The run and the step of each entrant that is a checkpoint."""
    return {
        entrant.name: (found[1], int(found[2]))
        for entrant in (presence.entrant for presence in status.entrants)
        if (found := re.fullmatch(r"(.*)@(\d+)", entrant.name))
        and entrant.agent.endswith(f"@{found[2]}")
    }


def _sections(
    sides: Sides,
    assessment: Assessment,
    games: Sequence[Game],
    steps: Mapping[str, tuple[str, int]],
) -> Iterator[_Section]:
    format = assessment.format
    referee = Referee(format, sides, games)
    outcomes = [referee.outcomes(game) for game in games]
    for role, members in groupby(assessment.standings, key=lambda standing: standing.role):
        standings = list(members)
        names = [standing.name for standing in standings]
        if role is not None:
            others = {s.name: None for s in assessment.standings if s.role not in (role, None)}
            side = side_names(sides).index(role)
            cross = returns(format, side, names, list(others), outcomes)
        elif format == "coop":
            cross = returns(format, 0, names, names, outcomes)
        else:
            cross = scores(names, [] if format == "roles" else outcomes)
        groups = groupby(standings, key=lambda standing: standing.group)
        yield _Section(role, [_ranking(list(group), steps) for _, group in groups], cross)


def _ranking(standings: list[Standing], steps: Mapping[str, tuple[str, int]]) -> _Ranking:
    axis, marks = charts.marks(standings)
    return _Ranking(standings, axis, marks, charts.progress(marks, steps))


def _faults(forfeits: Iterable[Forfeits]) -> Iterator[_Faults]:
    found: dict[tuple[str, Fault], list[Forfeits]] = {}
    for each in forfeits:
        found.setdefault((each.name, each.fault), []).append(each)
    for (name, fault), reasons in found.items():
        winners = Counter[str]()
        for reason in reasons:
            winners.update(reason.winners)
        games = sum(len(reason.games) for reason in reasons)
        yield _Faults(name, fault, games, winners.most_common(), reasons)


def _elo(value: float) -> str:
    return f"{round(value):+}".replace("-", "−") if round(value) else "0"


def _amount(value: float) -> str:
    """A return, to about three figures."""
    size = abs(value)
    text = f"{value:,.{0 if size >= 100 else 1 if size >= 10 else 2}f}"
    return (f"{value:.2g}" if 1e-9 < size < 0.01 else text).replace("-", "−")


def _brief(value: float) -> str:
    """A round number on an axis."""
    unit, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e4 else (1, "")
    return f"{value / unit:g}{suffix}".replace("-", "−")
