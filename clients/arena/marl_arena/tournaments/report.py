"""Writes a tournament's results: CSV for spreadsheets, JSON for scripts, and a page for people."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from importlib.resources import files
from itertools import groupby
from pathlib import Path

from marl.ratings.games import Fault, Game, Referee, Sides, side_names
from marl.ratings.sprt import Verdict
from marl.ratings.standings import Assessment, Standing
from marl.system.files import replacing
from marl_arena.runs.files import as_cell, write_json
from marl_arena.tournaments import charts
from marl_arena.tournaments.charts import CrossTable, returns, scores

_VERSION = 1


def write(
    folder: Path,
    env: str,
    sides: Sides,
    assessment: Assessment,
    games: Sequence[Game],
    *,
    steps: Mapping[str, tuple[str, int]],
    verdict: Verdict | None,
) -> None:
    """`steps` gives the run and the step of each entrant that is a checkpoint."""
    games = sorted(games, key=lambda game: game.id)
    columns = [column.name for column in fields(Standing)]
    _write_csv(folder / "standings.csv", [columns, *map(astuple, assessment.standings)])
    _write_csv(folder / "games.csv", _game_rows(games, [seat for side in sides for seat in side]))
    results = {"env": env, **asdict(assessment), "sprt": asdict(verdict) if verdict else None}
    write_json(folder / "results.json", _VERSION, results)
    _write_text(folder / "report.html", render(env, sides, assessment, games, steps, verdict))


def _game_rows(games: Iterable[Game], seats: Sequence[str]) -> Iterator[Sequence[object]]:
    each = ("entrant", "return", "fault", "detail")
    yield ["game", "block", *(f"{seat}.{column}" for seat in seats for column in each)]
    for game in games:
        row: list[object] = [game.id, game.block]
        for seat in seats:
            forfeit = game.forfeits.get(seat)
            row += [game.seats[seat], game.returns.get(seat)]
            row += [forfeit.fault, forfeit.detail] if forfeit else [None, None]
        yield row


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
    reasons: list[tuple[str, list[int]]]
    """Each with its games, the commonest first."""


def render(
    env: str,
    sides: Sides,
    assessment: Assessment,
    games: Sequence[Game],
    steps: Mapping[str, tuple[str, int]],
    verdict: Verdict | None,
) -> str:
    """The text of report.html: one file, with no scripts and nothing to fetch."""
    import jinja2  # Slow to import, and needed only at the end.

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(elo=_elo, amount=_amount, brief=_brief)
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        env=env,
        assessment=assessment,
        coop=assessment.format == "coop",
        rivals=assessment.format in ("duel", "free-for-all"),
        sections=list(_sections(sides, assessment, games, steps)),
        faults=list(_faults(games)),
        verdict=verdict,
    )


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


def _faults(games: Sequence[Game]) -> Iterator[_Faults]:
    found: dict[tuple[str, Fault], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for game in games:
        charged = {(game.seats[seat], f.fault): f.detail for seat, f in game.forfeits.items()}
        for key, detail in charged.items():
            found[key][detail].append(game.id)
    for (name, fault), reasons in sorted(found.items()):
        commonest = sorted(reasons.items(), key=lambda reason: -len(reason[1]))
        yield _Faults(name, fault, sum(map(len, reasons.values())), commonest)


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
