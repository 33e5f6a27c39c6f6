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
    """The side's summed return. None if the game says nothing about it."""
    forfeited: bool
    rounding: float = 0.0


def score(own: GameOutcome, other: GameOutcome) -> float | None:
    """1, ½ or 0. Two who both forfeit have no result: a draw would pay the weaker."""
    if own.forfeited or other.forfeited:
        return None if own.forfeited and other.forfeited else float(other.forfeited)
    if own.total is None or other.total is None:
        return None
    # Without a bound, as in a game from an earlier version, allow for the last two bits.
    rounding = own.rounding or min(4 * math.ulp(own.total), 0.5)
    return 0.5 if abs(own.total - other.total) <= rounding else float(own.total > other.total)


class Referee:
    """Scores games. It sees them all first, since a forfeit gets its seat's lowest return."""

    def __init__(self, format: Format, sides: Sides, games: Iterable[Game]) -> None:
        self._format, self._sides = format, sides
        self._lowest: dict[str, float] = {}
        for game in games:
            for seat, paid in game.returns.items():
                if -math.inf < paid < self._lowest.get(seat, math.inf):
                    self._lowest[seat] = paid

    def returns(self, game: Game) -> dict[str, float]:
        """By seat, as they count. A seat whose partner forfeited has none."""
        counted = {seat: paid for seat, paid in game.returns.items() if math.isfinite(paid)}
        for side in self._sides:
            if game.forfeits and not game.forfeits.keys().isdisjoint(side):
                for seat in side:
                    counted.pop(seat, None)
                    if seat in game.forfeits and seat in self._lowest:
                        counted[seat] = self._lowest[seat]
        return counted

    def outcomes(self, game: Game) -> list[GameOutcome]:
        """One for each entrant on each side, in the sides' order."""
        counted = self.returns(game)
        outcomes = []
        for number, side in enumerate(self._sides):
            for name in dict.fromkeys([game.seats[seat] for seat in side]):
                forfeited = bool(game.forfeits) and self._charged(game, name, side)
                returns = self._lowest if forfeited else counted
                try:
                    total = math.fsum([returns[seat] for seat in side])
                except KeyError:
                    total = None
                outcomes.append(GameOutcome(name, number, total, forfeited, game.rounding))
        return outcomes

    def _charged(self, game: Game, name: str, side: Sequence[str]) -> bool:
        # A rival with several sides could otherwise give one up to help another.
        seats = side if self._format == "roles" else game.seats
        return any(game.seats[seat] == name and seat in seats for seat in game.forfeits)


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
