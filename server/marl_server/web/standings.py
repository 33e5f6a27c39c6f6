"""A tournament's standings, worked out now and then while somebody looks."""

import asyncio
import math
import time
from dataclasses import asdict
from typing import cast

from marl.ratings.games import Format
from marl.ratings.standings import assess
from marl.wire.envs import decode_groups
from marl_server.tournaments.tournament import Tournament
from marl_server.web.news import Json

_SHARE_OF_TIME = 0.04


class Standings:
    def __init__(self) -> None:
        self._rows: list[Json] = []
        self._games, self._due = -1, 0.0
        self._working = asyncio.Lock()

    async def of(self, tournament: Tournament) -> list[Json]:
        """They have intervals once it has ended, since those take far longer."""
        async with self._working:
            began, ended = time.monotonic(), tournament.end is not None
            state = len(tournament.games) + ended
            if state != self._games and (ended or began >= self._due):
                status = tournament.status()
                assessment = await asyncio.to_thread(  # Entrants' clocks run meanwhile.
                    assess,
                    cast(Format, status.settings.format),
                    decode_groups(status.sides),
                    list(tournament.entrants),
                    tournament.games[:],
                    intervals=ended,
                )
                self._rows = [_finite(asdict(standing)) for standing in assessment.standings]
                self._games = state
                self._due = began + (time.monotonic() - began) / _SHARE_OF_TIME
            return self._rows


def _finite(row: Json) -> Json:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
