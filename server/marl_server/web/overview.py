"""The data of the operator's page. It is computed only while a page is open."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import asdict
from typing import TypeAlias, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

from marl.errors import NotFoundError
from marl.ratings.games import Format
from marl.ratings.standings import assess
from marl.wire.envs import decode_groups
from marl_server.matches.match import Match
from marl_server.matches.player import Player
from marl_server.state import ServerState
from marl_server.tournaments.tournament import Tournament
from marl_server.web.curves import Curves
from marl_server.web.frames import FrameStream, Playing, WorkerRenderer
from marl_server.web.metrics import state_of
from marl_server.web.streaming import Json, Notifier

Subject: TypeAlias = Match | Tournament
"""A page names one as match/NAME or tournament/NAME."""
_REPORT_SECONDS = 1.0
_SHARE_OF_TIME = 0.04


class Overview:
    def __init__(self, state: ServerState, new_renderer: Callable[[], WorkerRenderer]) -> None:
        self._state, self._new_renderer = state, new_renderer
        self._notifier = Notifier()
        self._curves = WeakKeyDictionary[Match, Curves]()
        self._standings = WeakKeyDictionary[Tournament, LiveStandings]()
        self._frame_streams = WeakValueDictionary[str, FrameStream]()

    async def reports(self, chosen: str) -> AsyncGenerator[Json, None]:
        """A summary of every match, tournament and table, with the chosen one in detail."""
        async for _ in self._notifier.changes(at_least_every=_REPORT_SECONDS):
            yield await self._report(chosen)

    def frames(self, chosen: str) -> AsyncGenerator[Json, None]:
        if chosen not in self._subjects():
            raise NotFoundError(f"no {chosen[:200]!r} is on this server")
        stream = FrameStream(lambda: _playing(self._subjects().get(chosen)), self._new_renderer())
        return self._frame_streams.setdefault(chosen, stream).frames()

    def close(self) -> None:
        """Send every page a last report."""
        self._notifier.notify(last=True)
        for stream in self._frame_streams.values():
            stream.end()

    def _subjects(self) -> dict[str, Subject]:
        matches = {f"match/{match.settings.name}": match for match in self._state.matches}
        return matches | {f"tournament/{t.settings.name}": t for t in self._state.tournaments}

    async def _report(self, chosen: str) -> Json:
        subjects = self._subjects()
        report: Json = {
            "subjects": [{"id": id, **_brief(subject)} for id, subject in subjects.items()],
            "tables": [
                {"name": name, "rows": len(table), "capacity": table.capacity}
                for name, table in self._state.tables.list().items()
            ],
        }
        if subject := subjects.get(chosen):
            more = (
                self._match(subject)
                if isinstance(subject, Match)
                else await self._tournament(subject)
            )
            ending = subject.end.detail if subject.end else ""
            report["chosen"] = {**_brief(subject), "ending": ending, **more}
        return report

    def _match(self, match: Match) -> Json:
        if match not in self._curves:
            self._curves[match] = Curves(match.env, match.ticks.results)
        status = match.status()
        holders = {seat: player for player in match.roster.players for seat in player.seats}
        return {
            "copies": match.settings.copies,
            "steps": status.steps,
            "episodes": status.episodes,
            "voided": status.voided,
            "seconds": status.seconds,
            "seats": [{"name": seat, **_holder(holders.get(seat))} for seat in match.env.seats],
            "charts": self._curves[match].charts(time.monotonic()),
        }

    async def _tournament(self, tournament: Tournament) -> Json:
        standings = self._standings.setdefault(tournament, LiveStandings())
        return {
            "format": tournament.settings.format,
            "away": [name for name, entrant in tournament.entrants.items() if not entrant.present],
            "playing": [dict(match.scheduled.series.seats) for match in tournament.matches],
            "voided": tournament.status().voided,
            "standings": await standings.of(tournament),
        }


def _brief(subject: Subject) -> Json:
    """`done` of `total`, which is 0 if there is no budget."""
    if isinstance(subject, Tournament):
        status = subject.status()
        state, kind = state_of(subject.end), "tournament"
        done, total, unit = status.games, status.games + status.games_left, "games"
    else:
        settings, ticks = subject.settings, subject.ticks
        state = state_of(subject.end, subject.started)
        kind = "training" if settings.training else "match"
        done, total, unit = ticks.steps, settings.steps, "steps"
        if settings.episodes:
            done, total, unit = ticks.episodes + ticks.voided, settings.episodes, "episodes"
    names = {"name": subject.settings.name, "env": subject.settings.env.id, "kind": kind}
    return {**names, "state": state, "done": done, "total": total, "unit": unit}


def _holder(player: Player | None) -> Json:
    if not player:
        return {"state": "free"}
    about = dict(player.about)
    present = "ready" if player.ready is not None else "loading"
    return {
        "state": present if player.connected else "away" if player.away else "awaited",
        "agent": about.get("agent", ""),
        "device": about.get("device", ""),
        "updates": player.updates,
    }


def _playing(subject: Subject | None) -> Playing | None:
    if not subject or subject.end:
        return None
    if isinstance(subject, Match):
        return Playing(subject.ticks.action_log, {})
    return next(
        (Playing(m.ticks.action_log, dict(m.scheduled.series.seats)) for m in subject.matches), None
    )


class LiveStandings:
    """A tournament's standings, recomputed in a small share of the server's time."""

    def __init__(self) -> None:
        self._rows: list[Json] = []
        self._games, self._due = -1, 0.0
        self._working = asyncio.Lock()

    async def of(self, tournament: Tournament) -> list[Json]:
        """Intervals are slow to compute, so they come only once the tournament has ended."""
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
