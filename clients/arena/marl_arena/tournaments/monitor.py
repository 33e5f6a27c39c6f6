"""Follows a tournament: keeps its entrants running, shows the standings, and writes the report."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Self, cast

from rich.console import Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from marl.errors import ArenaError
from marl.ratings.games import Format, Game
from marl.ratings.sprt import Verdict, sequential_test
from marl.ratings.standings import Assessment, assess
from marl.system.processes import deferred_interrupt
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl.wire.envs import decode_groups
from marl.wire.games import decode_game
from marl_arena import console
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.process import AgentProcess, AgentThread, log_of
from marl_arena.launch.server import OperatorConnection
from marl_arena.launch.supervisor import Child, EntrantRestarts, Supervisor
from marl_arena.tournaments import report
from marl_arena.tournaments.entrants import Program
from marl_client.connection import ConnectionLostError
from marl_client.services import TournamentClient

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 2.0
_ENTRANTS_A_SECOND = 200
"""A poll looks at every entrant, so polls are rarer where there are many and all is well."""
_EXIT_SECONDS = 2.0
_REDRAW_SECONDS = 1.0
_LINE_SECONDS = 10.0
_NAMED = 5
_SHARE_OF_TIME = 0.05
"""The most that is spent on live ratings, since they slow a private server down."""


@dataclass(frozen=True, kw_only=True)
class Tournament(Assessment):
    """The result of `tournament`: the standings, and the folder that holds the reports."""

    folder: str
    sprt: Verdict | None


def follow(
    tournament: TournamentClient,
    connection: OperatorConnection,
    programs: Mapping[str, Program],
    folder: Path,
    progress: bool,
    *,
    shared: bool,
) -> Tournament:
    """Wait for the tournament to end. However it ends, the report of its games is written."""
    policy, games = EntrantRestarts(tournament), list[Game]()
    supervisor, warnings = Supervisor(policy), console.Warnings(progress)
    supervisor.children += _children(programs, connection, folder / "logs")
    resume = f"marl tournament --resume {folder}"
    if shared:
        resume += f" --server {connection.address}"

    def fetch_games() -> list[Game]:
        games.extend(map(decode_game, tournament.games(after=games[-1].id if games else 0)))
        return games

    with deferred_interrupt() as interrupted:
        try:
            with Scoreboard(progress) as scoreboard:
                supervisor.poll()
                while not ((status := policy.status).HasField("end") or interrupted.is_set()):
                    warnings.update(status.warnings)
                    scoreboard.show(status, lambda: _assess(status, fetch_games(), intervals=False))
                    time.sleep(_pause(policy))
                    supervisor.poll()
        except ConnectionLostError as error:
            raise ArenaError(f"{error}\nOnce it is back: {resume}") from None
        finally:
            stop(tournament)  # First, or the entrants would forfeit when they are killed.
            try:
                supervisor.wait(_EXIT_SECONDS)
                for process in supervisor.processes:
                    process.trim_log()
            finally:
                supervisor.kill()
        if status.end.reason != End.REASON_FINISHED and not interrupted.is_set():
            with contextlib.suppress(ArenaError):  # A full disk fails the report too.
                _report(tournament.status(), fetch_games(), folder, warnings)
            raise ArenaError(f"{status.end.detail}\nOnce that is mended: {resume}")
        result = _report(tournament.status(), fetch_games(), folder, warnings)
        if interrupted.is_set():
            console.say(f"to go on: {resume}")
    return result


def _pause(policy: EntrantRestarts) -> float:
    seconds = len(policy.status.entrants) / _ENTRANTS_A_SECOND if policy.is_settled else 0.0
    return min(max(seconds, _POLL_SECONDS), _LONGEST_POLL_SECONDS)


def _children(
    programs: Mapping[str, Program], server: OperatorConnection, logs: Path
) -> Iterator[Child]:
    start = partial(
        AgentProcess, logs=logs, threads=1, tls_ca=server.tls_ca, sockets=server.sockets
    )
    for name, program in programs.items():
        if isinstance(program, AgentSpec):
            yield Child(name, partial(start, program, server.address, name=name))
        else:
            yield Child(name, partial(AgentThread, program, server, log=log_of(logs, name)))


def stop(tournament: TournamentClient) -> None:
    """Stop it, if the server is there and has it."""
    with contextlib.suppress(ArenaError):
        tournament.stop()


def _assess(status: pb.Tournament, games: list[Game], *, intervals: bool) -> Assessment:
    names = [presence.entrant.name for presence in status.entrants]
    format, sides = cast(Format, status.settings.format), decode_groups(status.sides)
    return assess(format, sides, names, games, voided=status.voided, intervals=intervals)


def _report(
    status: pb.Tournament, games: list[Game], folder: Path, warnings: console.Warnings
) -> Tournament:
    assessment, sides = _assess(status, games, intervals=True), decode_groups(status.sides)
    warnings.update(status.warnings)
    for text in assessment.warnings:
        warnings.add(text)
    if status.voided:
        cause = status.void_reason.splitlines()[-1]
        warnings.add(f"The env spoilt a game {status.voided} times, last with: {cause}")
    assessment.warnings[:] = warnings.texts
    verdict = None
    if status.settings.sprt:
        first, (elo0, elo1) = status.entrants[0].entrant.name, status.settings.sprt
        verdict = sequential_test(games, sides, first, elo0, elo1)
    steps = {
        entrant.name: (found[1], int(found[2]))
        for entrant in (presence.entrant for presence in status.entrants)
        if (found := re.fullmatch(r"(.*)@(\d+)", entrant.name))
        and entrant.agent.endswith(f"@{found[2]}")
    }
    env = status.settings.env.id
    report.write(folder, env, sides, assessment, games, steps=steps, verdict=verdict)
    assessed = {field.name: getattr(assessment, field.name) for field in fields(assessment)}
    return Tournament(**assessed, folder=str(folder), sprt=verdict)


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
