"""Checks a tournament's settings and entrants, and works out the games that it has yet to play."""

import math
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from marl.description import EnvDescription
from marl.errors import InputError, LimitError, NotFoundError, suggestion
from marl.v1 import tournament_pb2 as pb
from marl_server.envs.interface import EnvConfig
from marl_server.tournaments.formats import Pairing, TournamentFormat
from marl_server.tournaments.scheduler import Scheduler
from marl_server.tournaments.store import Contents

MAX_GAMES = 2_000_000
_GAMES_PER_COPY = 20
"""In one match. More save start-up time, and fewer keep the pairings' progress even."""


@dataclass(frozen=True)
class Plan:
    """A tournament that has been checked, and can begin. Making one changes nothing."""

    contents: Contents
    config: EnvConfig
    env: EnvDescription
    scheduler: Scheduler

    @classmethod
    def of(cls, contents: Contents, config: EnvConfig, env: EnvDescription) -> "Plan":
        settings = contents.settings
        pairings = _pairings(settings, env, contents.entrants)
        per_match = _GAMES_PER_COPY * settings.copies
        scheduler = Scheduler(pairings, settings.blocks, per_match, contents.games)
        return cls(contents, config, env, scheduler)

    def amended(self, entrants: Sequence[pb.Entrant], blocks: int) -> "Plan":
        return Plan.of(amended(self.contents, entrants, blocks), self.config, self.env)


def amended(contents: Contents, entrants: Sequence[pb.Entrant], blocks: int = 0) -> Contents:
    """A copy that is under way, with entrants added or replaced. A known one keeps its ticket."""
    for name, count in Counter(entrant.name for entrant in entrants).items():
        check_name(name)
        if count > 1:
            raise InputError(f"two entrants are named {name!r}")
    new, settings = {entrant.name: entrant for entrant in entrants}, deepcopy(contents.settings)
    settings.blocks = blocks or settings.blocks
    return replace(
        contents,
        settings=settings,
        ending=None,
        entrants=contents.entrants | new,
        tickets={name: secrets.token_hex(16) for name in new} | contents.tickets,
        games=[game for game in contents.games if new.keys().isdisjoint(game.pairing)],
    )


def check_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise InputError(f"{name!r} cannot name an entrant: use 1 to 100 printable characters")


def _pairings(
    settings: pb.TournamentSettings, env: EnvDescription, entrants: Mapping[str, pb.Entrant]
) -> list[Pairing]:
    """Check the settings, fill in the format, and return who meets."""
    if len(entrants) < 2:
        raise InputError(f"a tournament needs at least two entrants, and has {len(entrants)}")
    format = TournamentFormat.of(env, settings.format)
    settings.format = format.format
    _check_numbers(settings)
    if env.max_copies and settings.copies > env.max_copies:
        raise InputError(f"env {env.id!r} has simulators for only {env.max_copies:,} copies")
    for entrant in entrants.values():
        format.entered(entrant.only)
    if (gauntlet := settings.gauntlet) and gauntlet not in entrants:
        raise NotFoundError(
            f"no entrant {gauntlet!r} for the gauntlet.{suggestion(gauntlet, entrants)}"
        )
    if settings.sprt and (len(entrants) != 2 or settings.format != "duel"):
        raise InputError("a sequential test needs a duel between exactly two entrants")

    pairings, games = [], 0
    for pairing in format.pairings({name: e.only for name, e in entrants.items()}):
        if gauntlet in ("", *pairing.names):
            pairings.append(pairing)
            games += len(pairing.seatings) * settings.blocks
        if games > MAX_GAMES:
            raise LimitError(f"a tournament has at most {MAX_GAMES:,} games. Play fewer blocks.")
    return pairings


def _check_numbers(settings: pb.TournamentSettings) -> None:
    clock = settings.clock
    times = {
        "move time": clock.move_seconds,
        "reserve": clock.reserve_seconds,
        "start-up time": settings.startup_seconds,
        "wait": settings.wait_seconds,
    }
    for name, seconds in times.items():
        if not 0 <= seconds < 1e9:
            raise InputError(f"the {name} must be 0 seconds or more, not {seconds:g}")
    if not settings.blocks:
        raise InputError("a tournament needs at least one block")
    if settings.copies > 1 and settings.HasField("clock"):
        raise InputError("a match on the clock has one copy. For --copies, give --move-time 0.")
    elos = list(settings.sprt)
    if elos and not (len(elos) == 2 and all(map(math.isfinite, elos)) and elos[0] < elos[1]):
        raise InputError(f"a sequential test needs ELO0,ELO1 with ELO0 below ELO1, not {elos}")
