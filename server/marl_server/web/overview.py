"""What the operator's page shows. Nothing here runs, or is kept up to date, unless a page looks."""

import time
from collections.abc import AsyncGenerator, Callable
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from marl.errors import NotFoundError
from marl_server.matches.match import Match
from marl_server.matches.player import Player
from marl_server.tournaments.tournament import Tournament
from marl_server.web.camera import Camera
from marl_server.web.curves import Curves
from marl_server.web.holdings import Holdings
from marl_server.web.metrics import state_of
from marl_server.web.news import Bell, Json
from marl_server.web.screening import Playing, Screening
from marl_server.web.standings import Standings

Subject: TypeAlias = Match | Tournament
"""A page names one as match/NAME or tournament/NAME."""

_REPORT_SECONDS = 1.0


class Overview:
    def __init__(self, holdings: Holdings, new_camera: Callable[[], Camera]) -> None:
        self._holdings, self._new_camera = holdings, new_camera
        self._bell = Bell()
        self._curves = WeakKeyDictionary[Match, Curves]()
        self._standings = WeakKeyDictionary[Tournament, Standings]()
        self._screenings = WeakValueDictionary[str, Screening]()

    async def reports(self, chosen: str) -> AsyncGenerator[Json, None]:
        """All that the server holds, in brief, and the chosen subject in full."""
        async for _ in self._bell.rings(at_least_every=_REPORT_SECONDS):
            yield await self._report(chosen)

    def frames(self, chosen: str) -> AsyncGenerator[Json, None]:
        if chosen not in self._subjects():
            raise NotFoundError(f"no {chosen[:200]!r} is on this server")
        screening = Screening(lambda: _playing(self._subjects().get(chosen)), self._new_camera())
        return self._screenings.setdefault(chosen, screening).frames()

    def close(self) -> None:
        """Send every page a last report."""
        self._bell.ring(last=True)
        for screening in self._screenings.values():
            screening.end()

    def _subjects(self) -> dict[str, Subject]:
        matches = {f"match/{match.settings.name}": match for match in self._holdings.matches}
        return matches | {f"tournament/{t.settings.name}": t for t in self._holdings.tournaments}

    async def _report(self, chosen: str) -> Json:
        subjects = self._subjects()
        report: Json = {
            "subjects": [{"id": id, **_brief(subject)} for id, subject in subjects.items()],
            "tables": [
                {"name": name, "rows": len(table), "capacity": table.capacity}
                for name, table in self._holdings.tables.list().items()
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
        standings = self._standings.setdefault(tournament, Standings())
        return {
            "format": tournament.settings.format,
            "away": [name for name, entrant in tournament.entrants.items() if not entrant.present],
            "playing": [dict(bout.booking.series.seats) for bout in tournament.bouts],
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
        return Playing(subject.ticks.tap, {})
    return next((Playing(b.ticks.tap, dict(b.booking.series.seats)) for b in subject.bouts), None)
