"""A tournament's result: its standings, forfeits and warnings, from its status and its games."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from marl.ratings.games import Fault, Forfeit, Format, Game, Sides, winner
from marl.ratings.sprt import Verdict, sequential_test
from marl.ratings.standings import Assessment, assess
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl.wire.envs import decode_groups
from marl_arena import console

_CAUSE_LETTERS, _NAME_LETTERS = 200, 24


@dataclass(frozen=True)
class Forfeits:
    """The games that one entrant forfeited for one cause."""

    name: str
    fault: Fault
    """`late`, `illegal`, `crashed`, `absent` or `resigned`."""
    detail: str
    games: list[int]
    """Their ids."""
    winners: dict[str, int]
    """How many of them each other entrant won."""


@dataclass(frozen=True, kw_only=True)
class Tournament(Assessment):
    """The result of `tournament`: the standings, and the folder that holds the reports."""

    folder: str
    sprt: Verdict | None
    finished: bool = True
    """False in the files of a tournament that was interrupted, or failed."""
    forfeits: list[Forfeits] = field(default_factory=list)
    """By entrant, the commonest cause first."""
    sha256: dict[str, str] = field(default_factory=dict)
    """The hash of each entrant's files, if it has any."""


def rules_of(status: pb.Tournament) -> tuple[Format, Sides]:
    return cast(Format, status.settings.format), decode_groups(status.sides)


def assessment(status: pb.Tournament, games: Sequence[Game], *, intervals: bool) -> Assessment:
    entrants = [presence.entrant for presence in status.entrants]
    return assess(
        *rules_of(status),
        [entrant.name for entrant in entrants],
        games,
        voided=status.voided,
        intervals=intervals,
        retired={entrant.name for entrant in entrants if entrant.retired},
    )


def summarise(
    status: pb.Tournament, games: Sequence[Game], folder: Path, warnings: console.Warnings
) -> Tournament:
    """Adds the result's own warnings to `warnings`, and holds them all."""
    assessed, (format, sides) = assessment(status, games, intervals=True), rules_of(status)
    finished = status.settings.ladder or status.end.reason == End.REASON_FINISHED
    if not finished:
        how = "failed" if status.end.reason == End.REASON_FAILED else "was interrupted"
        warnings.add(
            f"The tournament is unfinished: it {how} after {len(games):,} of "
            f"{len(games) + status.games_left:,} games. These standings may change."
        )
    warnings.update(status.warnings)
    for text in assessed.warnings:
        warnings.add(text)
    if status.voided:
        cause = status.void_reason.splitlines()[-1]
        warnings.add(f"The env spoilt a game {status.voided} times, last with: {cause}")
    verdict = None
    if status.settings.sprt:
        first, (elo0, elo1) = status.entrants[0].entrant.name, status.settings.sprt
        verdict = sequential_test(games, sides, first, elo0, elo1)
        if finished and not verdict.decision:
            warnings.add(
                f"The sequential test reached its cap of {status.settings.blocks:,} blocks "
                f"undecided. To go on, add --blocks {2 * status.settings.blocks} to --resume."
            )
    assessed.warnings[:] = warnings.texts
    return Tournament(
        **vars(assessed),
        folder=str(folder),
        sprt=verdict,
        finished=finished,
        forfeits=_forfeits(format, sides, games),
        sha256={p.entrant.name: p.entrant.sha256 for p in status.entrants if p.entrant.sha256},
    )


def _forfeits(format: Format, sides: Sides, games: Iterable[Game]) -> list[Forfeits]:
    found = defaultdict[tuple[str, Forfeit], dict[int, str | None]](dict)
    for game in games:
        for charge in by_entrant(game.seats, game.forfeits).items():
            found[charge][game.id] = winner(format, sides, game)
    listed = (
        Forfeits(name, why.fault, why.detail, sorted(won), _tally(won.values()))
        for (name, why), won in found.items()
    )
    return sorted(listed, key=lambda each: (each.name, -len(each.games), each.games))


def _tally(winners: Iterable[str | None]) -> dict[str, int]:
    return dict(Counter(filter(None, winners)).most_common())


def by_entrant(seats: Mapping[str, str], forfeits: Mapping[str, Forfeit]) -> dict[str, Forfeit]:
    return {seats[seat]: why for seat, why in forfeits.items()}


def cause_of(why: Forfeit | Forfeits) -> str:
    """The fault and the gist of its detail, on one line that is safe to print."""
    last = next(reversed(why.detail.strip().splitlines()), "").strip()
    gist = "".join(c if c.isprintable() else " " for c in last[:_CAUSE_LETTERS])
    return f"{why.fault}: {gist}{'...' * (len(last) > _CAUSE_LETTERS)}" if gist else why.fault


def result_of(seats: Mapping[str, str], forfeits: Mapping[str, Forfeit], won: str | None) -> str:
    """Who won a game, and who forfeited it and why. Empty if nobody did either."""
    charged = by_entrant(seats, forfeits).items()
    parts = [f"{won} won"] if won else []
    return "; ".join(parts + [f"{name} forfeited ({cause_of(why)})" for name, why in charged])


def shortened(name: str) -> str:
    """Without its middle, if it is long: names in a class often differ only at one end."""
    half = _NAME_LETTERS // 2
    return name if len(name) <= _NAME_LETTERS else f"{name[:half]}…{name[-half:]}"


def commonest(forfeits: Iterable[Forfeits]) -> dict[str, Forfeits]:
    """Each entrant's commonest cause, from `Tournament.forfeits`."""
    found: dict[str, Forfeits] = {}
    for each in forfeits:
        found.setdefault(each.name, each)
    return found
