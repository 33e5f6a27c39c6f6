"""A tournament's results as files: tables for spreadsheets, JSON for scripts, a page for people."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, fields
from pathlib import Path

from marl.files import replacing
from marl.ratings.games import Game
from marl.ratings.outcomes import Sides
from marl.ratings.sequential import Verdict
from marl.ratings.standings import Assessment, Standing
from marl_arena.runs.files import as_cell, write_json
from marl_arena.tournaments import page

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
    _write_text(folder / "report.html", page.render(env, sides, assessment, games, steps, verdict))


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
