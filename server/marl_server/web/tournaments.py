"""Tournaments on the live page: their standings, and those that are only in the data folder."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import asdict
from typing import cast

from marl.errors import ArenaError
from marl.ratings.games import Format
from marl.ratings.standings import assess
from marl.wire.envs import decode_groups
from marl_server.tournaments.registry import TournamentRegistry
from marl_server.tournaments.store import TournamentStore
from marl_server.tournaments.tournament import Tournament
from marl_server.web.metrics import state_of
from marl_server.web.streaming import Json

_SHARE_OF_TIME = 0.04
_PATIENCE_SECONDS = 1.0
_NAMED = 3


class LiveStandings:
    """A tournament's standings, recomputed in a small share of the server's time."""

    def __init__(self) -> None:
        self._latest: Json = {"standings": [], "counted": 0, "intervals": False}
        self._of: tuple[int, int, bool] | None = None
        self._due = 0.0
        self._task: asyncio.Task[None] | None = None

    async def of(self, tournament: Tournament) -> Json:
        """If they are slow to compute, the earlier ones: a page's last report must not wait."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._settled()
                ended = tournament.end is not None
                state = len(tournament.games), len(tournament.entrants), ended
                if state != self._of and (ended or time.monotonic() >= self._due):
                    self._of, self._task = state, asyncio.create_task(self._assess(tournament))
                await self._settled()
        return self._latest

    async def _settled(self) -> None:
        if self._task:
            await asyncio.shield(self._task)

    async def _assess(self, tournament: Tournament) -> None:
        """Intervals are slow to compute, so they come only once the tournament has ended."""
        began, ended, status = time.monotonic(), tournament.end is not None, tournament.status()
        assessment = await asyncio.to_thread(  # Entrants' clocks run meanwhile.
            assess,
            cast(Format, status.settings.format),
            decode_groups(status.sides),
            list(tournament.entrants),
            tournament.games[:],
            intervals=ended,
            retired={each.entrant.name for each in status.entrants if each.entrant.retired},
        )
        rows = [_finite(asdict(standing)) for standing in assessment.standings]
        self._latest = {"standings": rows, "counted": assessment.games, "intervals": ended}
        self._due = began + (time.monotonic() - began) / _SHARE_OF_TIME


def _finite(row: Json) -> Json:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


class StoredTournaments:
    """Those that have ended and left the server's memory, as after a restart."""

    def __init__(self, registry: TournamentRegistry) -> None:
        self._registry = registry
        self._summaries: dict[tuple[int, str], Json] = {}  # By the file's time and name.
        self._reading = asyncio.Lock()

    async def summaries(self) -> list[Json]:
        """The oldest first. A file is read only when it has changed."""
        async with self._reading:
            keys = sorted(self._changed_at(name) for name in self._unloaded())
            self._summaries = {key: self._summaries[key] for key in keys if key in self._summaries}
            for key in keys:
                if key not in self._summaries:
                    self._summaries[key] = await asyncio.to_thread(self._read, key[1])
            return [self._summaries[key] for key in keys]

    async def load(self, name: str) -> None:
        """Bring one into memory, for its standings. If that fails, its summary says why."""
        for summary in list(self._summaries.values()):
            if summary["name"] == name and summary.get("loadable"):
                try:
                    await self._registry.get(name)
                except ArenaError as error:
                    summary.update(loadable=False, ending=f"its standings cannot be shown: {error}")

    def _unloaded(self) -> set[str]:
        return {*self._registry.stored_names()} - {each.settings.name for each in self._registry}

    def _changed_at(self, name: str) -> tuple[int, str]:
        with suppress(ArenaError, OSError):
            if path := self._registry.path(name):
                return path.stat().st_mtime_ns, name
        return 0, name

    def _read(self, name: str) -> Json:
        summary = {"name": name, "kind": "tournament", "env": "", "state": "failed"}
        try:
            contents = TournamentStore(self._registry.path(name)).load()
        except ArenaError as error:
            return {**summary, "ending": str(error)}
        if not (contents and contents.ending):  # Loading would start it.
            return {**summary, "ending": "it was not loaded: the server's log says why"}
        return {
            **summary,
            "env": contents.settings.env.id,
            "entrants": some_of(list(contents.entrants)),
            "state": state_of(contents.ending),
            "ending": contents.ending.detail,
            "loadable": True,
        }


def some_of(names: list[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + f" and {more:,} more" * (more > 0)
