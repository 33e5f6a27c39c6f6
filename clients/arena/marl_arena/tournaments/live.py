"""The standings while a tournament is played, on standard error."""

import time
from collections.abc import Callable
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from marl.ratings.standings import Assessment
from marl.v1 import tournament_pb2 as pb
from marl_arena import display

_REDRAW_SECONDS = 1.0
_LINE_SECONDS = 10.0
_NAMED = 5


class Scoreboard:
    """Without a terminal it prints a line now and then."""

    def __init__(self, shown: bool) -> None:
        screen = display.console()
        self._shown, self._drawn = shown, time.monotonic()
        drawn = shown and (screen.is_terminal or screen.is_jupyter)
        self._live = Live(console=screen, auto_refresh=False, transient=True) if drawn else None

    def show(self, status: pb.Tournament, assess: Callable[[], Assessment]) -> None:
        interval = _REDRAW_SECONDS if self._live else _LINE_SECONDS
        if not self._shown or time.monotonic() < self._drawn + interval:
            return
        line = f"{status.games:,} of {status.games + status.games_left:,} games"
        if away := [p.entrant.name for p in status.entrants if p.needed and not p.connected]:
            line += f"; waiting for {', '.join(away[:_NAMED])}{', ...' * (len(away) > _NAMED)}"
        if self._live:
            self._live.update(Group(Text(line), _table(assess())), refresh=True)
        else:
            display.say(line)
        self._drawn = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()


def _table(assessment: Assessment) -> Table:
    table = Table("entrant", "rating", "won", "drawn", "lost", "forfeits", "return", box=None)
    for one in assessment.standings:
        name = one.name if one.role is None else f"{one.name} as {one.role}"
        rating = "-" if one.rating is None else f"{one.rating:+.0f}"
        earned = "-" if one.mean_return is None else f"{one.mean_return:.2f}"
        cells = (name, rating, one.wins, one.draws, one.losses, one.forfeits, earned)
        table.add_row(*(Text(str(cell)) for cell in cells))
    return table
