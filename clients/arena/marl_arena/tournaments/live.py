"""The standings in a terminal, and on standard error while a tournament is played."""

import time
from collections.abc import Callable
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from marl.ratings.standings import Assessment
from marl.v1 import tournament_pb2 as pb
from marl_arena import display

_REDRAW_SECONDS = 1.0
_LINE_SECONDS = 10.0
_NAMED = 5
_SHARE_OF_TIME = 0.05
"""For rating the games, which holds up a private server."""


class Scoreboard:
    """Without a terminal it prints a line now and then."""

    def __init__(self, shown: bool) -> None:
        screen = display.console()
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
            display.say(line)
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
        return "-" if value is None else format(value, "z.2f" if coop else "+z.0f")

    rows = []
    for one in assessment.standings:
        row = {"entrant": one.name}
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
