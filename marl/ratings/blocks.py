"""Games gathered into their pairings' blocks, the units of evidence."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from marl.ratings.games import Game


@dataclass(frozen=True)
class Series:
    """The games of one pairing."""

    pairing: tuple[str, ...]
    blocks: Mapping[int, list[Game]]
    """By number, in order."""

    @cached_property
    def repeats(self) -> bool:
        """Whether there are several blocks, and all are one block again, or the start of it.

        Forfeiting every game is not repetition: it would shrink many losses to one block's.
        """
        first = self.blocks[self._fullest]
        if len(self.blocks) == 1 or all(game.forfeits for game in first):
            return False
        digests = {game.digest for game in first}
        return all(game.digest in digests for games in self.blocks.values() for game in games)

    @property
    def evidence(self) -> Mapping[int, list[Game]]:
        """All blocks, even those that happen to be equal, unless there is only one to be had."""
        return {self._fullest: self.blocks[self._fullest]} if self.repeats else self.blocks

    @property
    def _fullest(self) -> int:
        return max(self.blocks, key=lambda number: len(self.blocks[number]))


def gather(games: Iterable[Game]) -> list[Series]:
    """In an order that does not depend on that of `games`."""
    found: dict[tuple[str, ...], dict[int, list[Game]]] = defaultdict(dict)
    for game in games:
        found[game.pairing].setdefault(game.block, []).append(game)
    return [Series(pairing, dict(sorted(found[pairing].items()))) for pairing in sorted(found)]
