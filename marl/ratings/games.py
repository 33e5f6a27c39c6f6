"""A tournament's games: their records, their outcomes after forfeits, and their blocks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

Format: TypeAlias = Literal["duel", "roles", "free-for-all", "coop"]
Fault: TypeAlias = Literal["late", "illegal", "crashed", "absent", "resigned"]
Sides: TypeAlias = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Forfeit:
    fault: Fault
    detail: str


@dataclass(frozen=True, kw_only=True)
class Game:
    """One episode. The games of one pairing that have the same `block` number are a block."""

    id: int
    pairing: tuple[str, ...]
    """Who meets. In `roles` it is each side's entrant, in order; otherwise the names are sorted."""
    block: int
    block_size: int
    """How many games the block has when it is complete."""
    seats: Mapping[str, str]
    """Each seat's entrant, in the env's order."""
    returns: Mapping[str, float]
    """By seat, as the env paid them, after a forfeit too. Empty if the game was never begun."""
    forfeits: Mapping[str, Forfeit]
    """By seat. An entrant's fault is charged to all the seats that it holds on that side."""
    digest: str
    """Equal for games in which the same entrants took the same actions for the same returns."""
    rounding: float = 0.0
    """A bound on the rounding error in the returns. Two sides draw if theirs differ by no more."""


class GameOutcome(NamedTuple):
    """One entrant's part in one game, on one side."""

    name: str
    side: int
    total: float | None
    """The side's summed return, as it counts in a mean. None if the game says nothing about it."""
    forfeited: bool
    rounding: float = 0.0
    paid: float | None = None
    """What the env paid the side. After a forfeit it only orders those who played on."""


def score(own: GameOutcome, other: GameOutcome) -> float | None:
    """1, ½ or 0. Two who both forfeit have no result: a draw would pay the weaker."""
    if own.forfeited or other.forfeited:
        return None if own.forfeited and other.forfeited else float(other.forfeited)
    if own.paid is None or other.paid is None:
        return None
    # Without a bound, as in a game from an earlier version, allow for the last two bits.
    rounding = own.rounding or min(4 * math.ulp(own.paid), 0.5)
    return 0.5 if abs(own.paid - other.paid) <= rounding else float(own.paid > other.paid)


def winner(format: Format, sides: Sides, game: Game) -> str | None:
    """The entrant that beat every other side, by return or by forfeit. None in a draw or `coop`."""
    outcomes = Referee(format, sides, []).outcomes(game)
    for own in outcomes:
        # In `roles` an entrant can play itself. Otherwise its sides do not compete.
        rivals = (o for o in outcomes if format == "roles" or o.name != own.name)
        if {score(own, other) for other in rivals if other.side != own.side} == {1}:
            return own.name
    return None


class Referee:
    """Scores games. It sees them all first, since a forfeit gets its seat's lowest return."""

    def __init__(self, format: Format, sides: Sides, games: Iterable[Game]) -> None:
        self._format, self._sides = format, sides
        self._lowest = _lowest_returns(format, sides, games)

    def returns(self, game: Game) -> dict[str, float]:
        """By seat, as they count. After a forfeit a stand-in plays, so the others have none."""
        if game.forfeits:
            return {seat: self._lowest[seat] for seat in game.forfeits if seat in self._lowest}
        return _finite(game.returns)

    def outcomes(self, game: Game) -> list[GameOutcome]:
        """One for each entrant on each side, in the sides' order."""
        returns = _finite(game.returns)
        outcomes = []
        for number, side in enumerate(self._sides):
            paid = _sum(returns, side) if game.forfeits.keys().isdisjoint(side) else None
            for name in dict.fromkeys([game.seats[seat] for seat in side]):
                forfeited, total = False, paid
                if game.forfeits:
                    forfeited = self._charged(game, name, side)
                    total = _sum(self._lowest, side) if forfeited else None
                outcomes.append(GameOutcome(name, number, total, forfeited, game.rounding, paid))
        return outcomes

    def _charged(self, game: Game, name: str, side: Sequence[str]) -> bool:
        # A rival with several sides could otherwise give one up to help another.
        seats = side if self._format == "roles" else game.seats
        return any(game.seats[seat] == name and seat in seats for seat in game.forfeits)


def _lowest_returns(format: Format, sides: Sides, games: Iterable[Game]) -> dict[str, float]:
    """By seat, what a forfeit is scored: the least that it, or its like on a rival side, was paid.

    A stand-in's play can lower that, so that giving up never pays, but is never all the evidence.
    """
    lowest: dict[str, float] = {}
    played_out = False
    for game in games:
        played_out = played_out or not game.forfeits
        for seat, paid in game.returns.items():
            if -math.inf < paid < lowest.get(seat, math.inf):
                lowest[seat] = paid
    for alike in zip(*sides, strict=True) if format in ("duel", "free-for-all") else ():
        if seen := [lowest[seat] for seat in alike if seat in lowest]:
            lowest |= dict.fromkeys(alike, min(seen))
    return lowest if played_out else {}


def _finite(returns: Mapping[str, float]) -> dict[str, float]:
    return {seat: paid for seat, paid in returns.items() if math.isfinite(paid)}


def _sum(returns: Mapping[str, float], seats: Sequence[str]) -> float | None:
    try:
        return math.fsum([returns[seat] for seat in seats])
    except KeyError:
        return None


def side_names(sides: Sides) -> list[str]:
    """Each side's seats without their numbers, or with them if that is all that tells two apart."""
    short = [
        "+".join(dict.fromkeys(seat.rstrip("0123456789").rstrip("_-") or seat for seat in side))
        for side in sides
    ]
    return [
        name if short.count(name) == 1 else "+".join(side)
        for name, side in zip(short, sides, strict=True)
    ]


@dataclass(frozen=True)
class Series:
    """The games of one pairing."""

    pairing: tuple[str, ...]
    blocks: Mapping[int, list[Game]]
    """By number, in order."""

    @cached_property
    def repeats(self) -> bool:
        """Whether there are several blocks, and all repeat the same one, or its start.

        Forfeiting every game is not repetition: it would shrink many losses to one block's.
        """
        first = self.blocks[self._fullest]
        if len(self.blocks) == 1 or all(game.forfeits for game in first):
            return False
        digests = {game.digest for game in first}
        return all(game.digest in digests for games in self.blocks.values() for game in games)

    @property
    def evidence(self) -> Mapping[int, list[Game]]:
        """The blocks that count: all of them, or just one if the pairing only `repeats` it."""
        return {self._fullest: self.blocks[self._fullest]} if self.repeats else self.blocks

    @property
    def _fullest(self) -> int:
        return max(self.blocks, key=lambda number: len(self.blocks[number]))


def gather(games: Iterable[Game]) -> list[Series]:
    """Group games by pairing and block, in an order that does not depend on theirs."""
    found: dict[tuple[str, ...], dict[int, list[Game]]] = defaultdict(dict)
    for game in games:
        found[game.pairing].setdefault(game.block, []).append(game)
    return [Series(pairing, dict(sorted(found[pairing].items()))) for pairing in sorted(found)]
