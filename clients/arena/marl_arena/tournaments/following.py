"""Seeing a tournament through once the server has it, and reporting on it."""

import contextlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import cast

from marl.errors import ArenaError
from marl.ratings.games import Format, Game
from marl.ratings.sequential import Verdict, sequential_test
from marl.ratings.standings import Assessment, assess
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl.wire.envs import decode_groups
from marl.wire.games import decode_game
from marl_arena import display
from marl_arena.interrupts import deferred_interrupt
from marl_arena.tournaments import report
from marl_arena.tournaments.keeping import Keeper, Recipe
from marl_arena.tournaments.live import Scoreboard
from marl_client import tournaments
from marl_client.connection import Connection, ConnectionLostError

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Tournament(Assessment):
    """The result of `marl_arena.tournament`."""

    folder: str
    sprt: Verdict | None


def follow(
    tournament: tournaments.Tournament,
    connection: Connection,
    recipes: Mapping[str, Recipe],
    folder: Path,
    progress: bool,
    *,
    shared: bool,
) -> Tournament:
    """The report is written however the tournament ends, for the games that there are."""
    keeper, games = Keeper(tournament, connection, recipes, folder / "logs"), list[Game]()
    resume = f"marl tournament --resume {folder}"
    if shared:
        resume += f" --server {connection.address}"

    def catch_up() -> list[Game]:
        games.extend(map(decode_game, tournament.games(after=games[-1].id if games else 0)))
        return games

    with deferred_interrupt() as interrupted:
        try:
            with Scoreboard(progress) as board:
                while not ((status := keeper.tend()).HasField("end") or interrupted.is_set()):
                    board.show(status, lambda: _assess(status, catch_up(), intervals=False))
                    time.sleep(_POLL_SECONDS)
        except ConnectionLostError as error:
            raise ArenaError(f"{error}\nOnce it is back: {resume}") from None
        finally:
            halt(tournament)  # First, or the entrants would forfeit for being ended.
            keeper.close(_EXIT_SECONDS)
        if status.end.reason != End.REASON_FINISHED and not interrupted.is_set():
            with contextlib.suppress(ArenaError):  # A full disk fails the report too.
                _report(tournament.status(), catch_up(), folder)
            raise ArenaError(f"{status.end.detail}\nOnce that is mended: {resume}")
        result = _report(tournament.status(), catch_up(), folder)
        if interrupted.is_set():
            display.say(f"to go on: {resume}")
    return result


def halt(tournament: tournaments.Tournament) -> None:
    """Stop it, if the server is there and has it."""
    with contextlib.suppress(ArenaError):
        tournament.stop()


def _assess(status: pb.Tournament, games: list[Game], *, intervals: bool) -> Assessment:
    names = [presence.entrant.name for presence in status.entrants]
    format, sides = cast(Format, status.settings.format), decode_groups(status.sides)
    return assess(format, sides, names, games, voided=status.voided, intervals=intervals)


def _report(status: pb.Tournament, games: list[Game], folder: Path) -> Tournament:
    assessment, sides = _assess(status, games, intervals=True), decode_groups(status.sides)
    if status.voided:
        cause = status.void_reason.splitlines()[-1]
        assessment.warnings.append(
            f"The env spoilt a game {status.voided} times, last with: {cause}"
        )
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
