"""What each entrant got from a game, once forfeits are charged."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from marl.ratings.games import Format, Game

Sides: TypeAlias = Sequence[Sequence[str]]


class Outcome(NamedTuple):
    """One entrant's part in one game, on one side."""

    name: str
    side: int
    total: float | None
    """The side's summed return. None if the game says nothing about it."""
    forfeited: bool


def score(own: Outcome, other: Outcome) -> float | None:
    """1, ½ or 0. Two who both forfeit have no result: a draw would pay the weaker."""
    if own.forfeited or other.forfeited:
        return None if own.forfeited and other.forfeited else float(other.forfeited)
    if own.total is None or other.total is None:
        return None
    return 0.5 if own.total == other.total else float(own.total > other.total)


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

    def outcomes(self, game: Game) -> list[Outcome]:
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
                outcomes.append(Outcome(name, number, total, forfeited))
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
