"""Follows a tournament to its end: shows the standings meanwhile, and then writes the report."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from marl.errors import ArenaError
from marl.ratings.standings import Assessment
from marl.system.processes import deferred_interrupt
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl_arena import console
from marl_arena.tournaments import report
from marl_arena.tournaments.folder import TournamentFile
from marl_arena.tournaments.game_list import draw_replays
from marl_arena.tournaments.monitor import Monitor
from marl_arena.tournaments.roster import Roster
from marl_arena.tournaments.summary import Tournament, summarise
from marl_client.connection import ConnectionLostError

_REDRAW_SECONDS = 1.0
_LINE_SECONDS = 10.0
_NAMED = 5
_SHARE_OF_TIME = 0.05
"""The most that is spent on live ratings, since they slow a private server down."""


def follow(
    monitor: Monitor,
    roster: Roster,
    folder: Path,
    warnings: console.Warnings,
    *,
    resume: str,
    replays: int | None,
    progress: bool,
) -> Tournament:
    """However it ends, the report of its games is written. `resume` is the command to go on."""
    watch = TournamentFile.read(folder).watch_command(monitor.connection.address)

    def write_report(replays: int | None) -> Tournament:
        status, games, undrawn = monitor.tournament.status(), monitor.games(), None
        roster.settle(status, may_write=not (monitor.sandbox and monitor.sandbox.isolated))
        result = summarise(status, games, folder, warnings)
        try:
            undrawn = draw_replays(monitor, result, replays, interrupted.is_set, warnings.note)
        finally:
            report.write(result, status, games, watch=watch, undrawn=undrawn)
        return result

    with deferred_interrupt() as interrupted:
        try:
            with monitor, Scoreboard(progress) as scoreboard:
                while not ((status := monitor.poll()).HasField("end") or interrupted.is_set()):
                    warnings.update(status.warnings)
                    scoreboard.show(status, lambda: monitor.assess(intervals=False))
                    time.sleep(monitor.pause)
        except ConnectionLostError as error:
            raise ArenaError(f"{error}\nOnce it is back: {resume}") from None
        if status.end.reason != End.REASON_FINISHED and not interrupted.is_set():
            with suppress(ArenaError):  # A full disk fails the report too.
                write_report(replays=0)
            raise ArenaError(f"{status.end.detail}\nOnce that is mended: {resume}")
        result = write_report(replays)
        if interrupted.is_set():
            console.say(f"to go on: {resume}")
    return result


class Scoreboard:
    """The live standings, on standard error. Without a terminal, a line now and then."""

    def __init__(self, shown: bool) -> None:
        screen = console.console()
        drawn = shown and (screen.is_terminal or screen.is_jupyter)
        self._live = Live(console=screen, auto_refresh=False, transient=True) if drawn else None
        self._shown, self._due = shown, time.monotonic() + (0 if drawn else _LINE_SECONDS)

    def show(self, status: pb.Tournament, assess: Callable[[], Assessment]) -> None:
        if not self._shown or (now := time.monotonic()) < self._due:
            return
        line = f"{status.games:,} of {status.games + status.games_left:,} games"
        if away := [p.entrant.name for p in status.entrants if p.needed and not p.connected]:
            line += f"; waiting for {', '.join(away[:_NAMED])}{', ...' * (len(away) > _NAMED)}"
        if self._live:
            self._live.update(Group(Text(line), _table(assess())), refresh=True)
            self._due = now + max(_REDRAW_SECONDS, (time.monotonic() - now) / _SHARE_OF_TIME)
        else:
            console.say(line)
            self._due = now + _LINE_SECONDS

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()


def standings(assessment: Assessment, *, intervals: bool) -> list[dict[str, str]]:
    """Each standing's cells by their headings, for a terminal."""
    coop = assessment.format == "coop"

    def number(value: float | None) -> str:
        return "-" if value is None else console.significant(value) if coop else f"{value:+z.0f}"

    rows = []
    for one in assessment.standings:
        row = {"rank": str(one.rank or "-"), "entrant": one.name}
        if assessment.format == "roles":
            row["side"] = one.role or "-"
        row |= {"return": number(one.mean_return)} if coop else {"Elo": number(one.rating)}
        if intervals:
            row |= {"95% from": number(one.low), "to": number(one.high)}
        record = {} if coop else {"won": one.wins, "drawn": one.draws, "lost": one.losses}
        counts = {"games": one.games, **record, "forfeits": one.forfeits}
        rows.append(row | {heading: f"{count:,}" for heading, count in counts.items()})
    return rows


def _table(assessment: Assessment) -> Table:
    rows = standings(assessment, intervals=False)
    words = ("entrant", "side")
    table = Table(
        *(Column(h, justify="left" if h in words else "right") for h in rows[0]), box=None
    )
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return table
