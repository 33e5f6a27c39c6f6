"""The data of the operator's page. It is computed only while a page is open."""

import re
import time
from collections.abc import AsyncGenerator, Callable
from pathlib import PurePath
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from marl.errors import NotFoundError
from marl.v1.page_pb2 import AnnotateRequest
from marl_server.matches.match import STOPPED, Match
from marl_server.matches.player import Player
from marl_server.state import ServerState
from marl_server.tournaments.tournament import Tournament
from marl_server.web.curves import Curves
from marl_server.web.frames import FrameStream, Playing, WorkerRenderer
from marl_server.web.metrics import state_of
from marl_server.web.streaming import Json, Notifier, Viewer
from marl_server.web.tournaments import LiveStandings, StoredTournaments, some_of

Subject: TypeAlias = Match | Tournament
"""A page names one as match/NAME or tournament/NAME."""
_REPORT_SECONDS = 1.0
_MOST_DELETED = 20
_TEXT_LENGTH = 8000
_OUTCOMES = {
    AnnotateRequest.OUTCOME_FINISHED: "finished",
    AnnotateRequest.OUTCOME_INTERRUPTED: "interrupted",
    AnnotateRequest.OUTCOME_FAILED: "failed",
}


class Overview:
    def __init__(self, state: ServerState, new_renderer: Callable[[], WorkerRenderer]) -> None:
        self._state, self._new_renderer = state, new_renderer
        self._notifier, self._closing = Notifier(), False
        self._curves = WeakKeyDictionary[Match, Curves]()
        self._standings = WeakKeyDictionary[Tournament, LiveStandings]()
        self._annotations = WeakKeyDictionary[Subject, Json]()
        self._deleted: dict[str, tuple[Json, Json]] = {}  # Each one's summary and details.
        self._stored = StoredTournaments(state.tournaments)
        self._frame_streams = WeakValueDictionary[str, FrameStream]()
        state.on_annotation, state.matches.on_delete = self._annotate, self._keep

    async def reports(self, chosen: str, viewer: Viewer) -> AsyncGenerator[Json, None]:
        """A summary of every match, tournament and table, with the chosen one in detail.

        A hidden page gets one only when more than the counts has changed.
        """
        told = None
        async for _ in self._notifier.changes(at_least_every=_REPORT_SECONDS):
            closing, summaries = self._closing, await self._summaries()
            news = closing, [{**each, "done": 0, "total": 0} for each in summaries]
            if news != told or not viewer.hidden:
                yield {
                    "subjects": summaries,
                    "details": await self._details(chosen),
                    "tables": [
                        {"name": name, "rows": len(table), "capacity": table.capacity}
                        for name, table in self._state.tables.list().items()
                    ],
                    "last": closing,
                }
            told = news

    def frames(self, chosen: str) -> AsyncGenerator[Json, None]:
        if chosen not in self._subjects():
            raise NotFoundError(f"no {chosen[:200]!r} is on this server")
        stream = FrameStream(lambda: _playing(self._subjects().get(chosen)), self._new_renderer())
        return self._frame_streams.setdefault(chosen, stream).frames()

    def close(self) -> None:
        """Send every page a last report."""
        self._closing = True
        self._notifier.notify(last=True)
        for stream in self._frame_streams.values():
            stream.end()

    def _subjects(self) -> dict[str, Subject]:
        matches = {f"match/{match.settings.name}": match for match in self._state.matches}
        return matches | {f"tournament/{t.settings.name}": t for t in self._state.tournaments}

    def _annotate(self, request: AnnotateRequest) -> None:
        id = f"match/{request.match}" if request.match else f"tournament/{request.tournament}"
        annotation: Json = {"folder": _cut(request.folder), "running": not request.outcome}
        if outcome := _OUTCOMES.get(request.outcome):
            annotation |= {"state": outcome, "ending": _cut(request.detail)}
        if subject := self._subjects().get(id):
            self._annotations[subject] = annotation
            if request.earlier and isinstance(subject, Match):
                self._curves_of(subject).add_earlier(request.earlier)
        elif id in self._deleted:
            self._deleted[id][0].update(annotation)
        self._notifier.notify()

    def _keep(self, match: Match) -> None:
        """A command deletes its match as soon as it ends, and only then knows the outcome."""
        self._deleted.pop(id := f"match/{match.settings.name}", None)
        if match in self._annotations or match in self._curves:
            self._deleted[id] = self._summary(match), self._match(match)
            self._deleted = dict(list(self._deleted.items())[-_MOST_DELETED:])

    async def _summaries(self) -> list[Json]:
        stored = {f"tournament/{each['name']}": each for each in await self._stored.summaries()}
        deleted = {id: summary for id, (summary, _) in self._deleted.items()}
        loaded = {id: self._summary(subject) for id, subject in self._subjects().items()}
        return [
            {**summary, "id": id, "title": _title(summary)}
            for id, summary in (stored | deleted | loaded).items()
        ]

    def _summary(self, subject: Subject) -> Json:
        summary: Json = {"name": subject.settings.name, "env": subject.settings.env.id}
        summary |= _progress(subject)
        summary["ending"] = _cut(subject.end.detail) if subject.end else ""
        if self._closing and not subject.end:
            summary |= {"state": "stopped", "ending": STOPPED}
        return summary | self._annotations.get(subject, {})

    async def _details(self, id: str) -> Json | None:
        if id.startswith("tournament/"):
            await self._stored.load(id.removeprefix("tournament/"))
        match self._subjects().get(id):
            case Match() as match:
                return self._match(match)
            case Tournament() as tournament:
                return await self._tournament(tournament)
        return self._deleted[id][1] if id in self._deleted else None

    def _curves_of(self, match: Match) -> Curves:
        if match not in self._curves:
            self._curves[match] = Curves(match.env, match.ticks.results)
        return self._curves[match]

    def _match(self, match: Match) -> Json:
        status, seconds = match.status(), match.seconds_since_opened
        holders = {seat: player for player in match.roster.players for seat in player.seats}
        return {
            "copies": match.settings.copies,
            "steps": status.steps,
            "resumed": match.opened_at_step,
            "speed": (status.steps - match.opened_at_step) / seconds if seconds else None,
            "episodes": status.episodes,
            "voided": status.voided,
            "seconds": status.seconds,
            "seats": [{"name": seat, **_holder(holders.get(seat))} for seat in match.env.seats],
            "charts": self._curves_of(match).charts(time.monotonic()),
        }

    async def _tournament(self, tournament: Tournament) -> Json:
        standings = await self._standings.setdefault(tournament, LiveStandings()).of(tournament)
        status = tournament.status()
        return {
            "format": tournament.settings.format,
            "away": [p.entrant.name for p in status.entrants if p.needed and not p.connected],
            "playing": [dict(match.scheduled.series.seats) for match in tournament.matches],
            "voided": status.voided,
            **standings,
        }


def _progress(subject: Subject) -> Json:
    """`done` of `total`, which is 0 if there is no budget."""
    if isinstance(subject, Tournament):
        status = subject.status()
        return {
            "kind": "tournament",
            "entrants": some_of(list(subject.entrants)),
            "state": state_of(subject.end),
            "done": status.games,
            "total": status.games + status.games_left,
            "unit": "games",
        }
    settings, ticks = subject.settings, subject.ticks
    done, total, unit = ticks.steps, settings.steps, "steps"
    if settings.episodes:
        done, total, unit = ticks.episodes + ticks.voided, settings.episodes, "episodes"
    kind = "training" if settings.training else "match"
    state = state_of(subject.end, subject.started)
    return {"kind": kind, "state": state, "done": done, "total": total, "unit": unit}


def _title(summary: Json) -> str:
    """Its folder's name, or else its own without the digits that a command makes it unique by."""
    return PurePath(summary.get("folder", "")).name or re.sub(
        r"\b-[0-9a-f]{8}$", "", summary["name"]
    )


def _cut(text: str) -> str:
    half = _TEXT_LENGTH // 2
    return text if len(text) <= _TEXT_LENGTH else f"{text[:half]}\n...\n{text[-half:]}"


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
