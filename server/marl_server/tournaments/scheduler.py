"""Schedules the games that a tournament has yet to play, and derives their seeds."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from marl.description import Names
from marl.ratings.games import Game
from marl_server.matches.player import derive_seed
from marl_server.tournaments.formats import Pairing

TRIES = 3


@dataclass(eq=False)
class ScheduledPairing:
    """The games of one pairing in one seating: one for each block."""

    pairing: Names
    seating: int
    block_size: int
    seats: Mapping[str, str]
    blocks: list[int]
    """The blocks that are neither played nor under way, in order."""

    @cached_property
    def entrants(self) -> set[str]:
        return set(self.seats.values())


@dataclass(frozen=True)
class ScheduledMatch:
    """The games of one `ScheduledPairing` that one match plays."""

    series: ScheduledPairing
    blocks: Sequence[int]
    voids: int = 0
    """How often they have been voided before."""

    def seeds(self, secret: int, purpose: str, *, by_block: bool) -> list[int]:
        """A seed per block, or else per attempt at a game. Other pairings do not affect them."""
        game = None if by_block else (self.series.seating, self.voids)
        keys = (json.dumps([purpose, self.series.pairing, block, game]) for block in self.blocks)
        return [derive_seed(secret, key) for key in keys]


class Scheduler:
    def __init__(
        self, pairings: Iterable[Pairing], blocks: int, per_match: int, played: Iterable[Game]
    ) -> None:
        done = Counter((game.pairing, game.block, *game.seats.values()) for game in played)
        self._per_match = per_match
        self._series: list[ScheduledPairing] = []
        self._voids: Counter[tuple[ScheduledPairing, int]] = Counter()
        for pairing in pairings:
            for number, seats in enumerate(pairing.seatings):
                series = ScheduledPairing(pairing.names, number, len(pairing.seatings), seats, [])
                for block in range(blocks):
                    if done[key := (pairing.names, block, *seats.values())]:
                        done[key] -= 1
                    else:
                        series.blocks.append(block)
                self._series.append(series)

    def __len__(self) -> int:
        return sum(len(series.blocks) for series in self._series)

    def entrants(self) -> set[str]:
        """The entrants that have games left."""
        return {name for series in self._series if series.blocks for name in series.seats.values()}

    def next_match(self, free: Set[str]) -> ScheduledMatch | None:
        """The earliest games among these entrants, so that all pairings advance together."""
        possible = [s for s in self._series if s.blocks and s.entrants <= free]
        if not possible:
            return None
        series = min(possible, key=lambda series: series.blocks[0] // self._per_match)
        first = series.blocks[0]
        stop = self._end_of_round(first)
        # A game that has been voided is played alone, so that it spoils no others.
        fresh = takewhile(lambda b: b < stop and not self._voids[series, b], series.blocks)
        chosen = list(fresh) or [first]
        del series.blocks[: len(chosen)]
        return ScheduledMatch(series, chosen, self._voids[series, first])

    def take_all_of(
        self, entrants: Set[str], unless_with: Set[str] = frozenset()
    ) -> list[ScheduledMatch]:
        """Remove, and return, the games that any of these entrants has left."""
        taken = []
        for series in self._series:
            if series.blocks and series.entrants & entrants and not series.entrants & unless_with:
                taken.append(ScheduledMatch(series, series.blocks))
                series.blocks = []
        return taken

    def put_back(
        self, series: ScheduledPairing, blocks: Iterable[int], voided: Iterable[int]
    ) -> None:
        """Reschedule unplayed games, except those that have been voided `TRIES` times."""
        self._voids.update((series, block) for block in voided)
        again = [block for block in blocks if self._voids[series, block] < TRIES]
        series.blocks = sorted(series.blocks + again)

    def _end_of_round(self, block: int) -> int:
        return (block // self._per_match + 1) * self._per_match
