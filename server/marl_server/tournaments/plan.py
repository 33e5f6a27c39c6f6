"""Checks a tournament's settings and entrants, and works out the games that it has yet to play."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from marl.description import EnvDescription
from marl.errors import InputError, LimitError, NotFoundError, suggestion
from marl.v1 import tournament_pb2 as pb
from marl_server.envs.interface import EnvConfig
from marl_server.tournaments.formats import Pairing, TournamentFormat
from marl_server.tournaments.scheduler import LadderScheduler, Scheduler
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
        format = _check(settings, env, contents.entrants)
        if settings.ladder:
            ladder = LadderScheduler(format, settings.blocks, contents.games)
            ladder.set_entrants(active(contents.entrants))
            return cls(contents, config, env, ladder)
        pairings = _pairings(format, settings, contents.entrants)
        per_match = _GAMES_PER_COPY * settings.copies
        scheduler = Scheduler(pairings, settings.blocks, per_match, contents.games)
        return cls(contents, config, env, scheduler)

    def amended(self, entrants: Sequence[pb.Entrant], blocks: int, remove: Sequence[str]) -> "Plan":
        return Plan.of(amended(self.contents, entrants, blocks, remove), self.config, self.env)


def amended(
    contents: Contents, entrants: Sequence[pb.Entrant], blocks: int = 0, remove: Sequence[str] = ()
) -> Contents:
    """A copy that is under way, with entrants added, replaced or removed.

    One that is replaced keeps its ticket.
    """
    new, settings = by_name(entrants), deepcopy(contents.settings)
    settings.blocks = blocks or settings.blocks
    for name in remove:
        require_known(name, contents.entrants)
        if name in new:
            raise InputError(f"{name!r} cannot be both entered and removed")
    kept = {name: entrant for name, entrant in contents.entrants.items() if name not in remove}
    changed = {*new, *remove}
    return replace(
        contents,
        settings=settings,
        ending=None,
        entrants=kept | new,
        tickets={name: contents.tickets.get(name) or new_ticket() for name in kept | new},
        games=[game for game in contents.games if changed.isdisjoint(game.pairing)],
    )


def active(entrants: Mapping[str, pb.Entrant]) -> dict[str, Sequence[str]]:
    """The `only` of each entrant that has not retired."""
    return {name: entrant.only for name, entrant in entrants.items() if not entrant.retired}


def new_ticket() -> str:
    return secrets.token_hex(16)


def by_name(entrants: Sequence[pb.Entrant]) -> dict[str, pb.Entrant]:
    for name, count in Counter(entrant.name for entrant in entrants).items():
        check_name(name)
        if count > 1:
            raise InputError(f"two entrants are named {name!r}")
    return {entrant.name: entrant for entrant in entrants}


def require_known(name: str, entrants: Collection[str]) -> None:
    if name not in entrants:
        raise NotFoundError(f"no entrant {name!r}.{suggestion(name, entrants)}")


def check_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise InputError(f"{name!r} cannot name an entrant: use 1 to 100 printable characters")


def _check(
    settings: pb.TournamentSettings, env: EnvDescription, entrants: Mapping[str, pb.Entrant]
) -> TournamentFormat:
    """Check the settings, and fill in the format."""
    if settings.ladder:
        if settings.gauntlet or settings.sprt:
            raise InputError(
                "a ladder chooses its own pairings: give no gauntlet or sequential test"
            )
    elif retired := [name for name, entrant in entrants.items() if entrant.retired]:
        raise InputError(f"only a ladder has retired entrants. Leave {retired[0]!r} out.")
    elif len(entrants) < 2:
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
    return format


def _pairings(
    format: TournamentFormat, settings: pb.TournamentSettings, entrants: Mapping[str, pb.Entrant]
) -> list[Pairing]:
    pairings, games = [], 0
    for pairing in format.pairings(active(entrants)):
        if settings.gauntlet in ("", *pairing.names):
            pairings.append(pairing)
            games += len(pairing.seatings) * settings.blocks
        if games > MAX_GAMES:
            raise LimitError(f"a tournament has at most {MAX_GAMES:,} games. Play fewer blocks.")
    return pairings


def _check_numbers(settings: pb.TournamentSettings) -> None:
    clock = settings.clock
    times = {
        "move time": clock.move_seconds,
        "move time of a person": settings.human_move_seconds,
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
