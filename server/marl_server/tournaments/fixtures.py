"""The games that a tournament has yet to play, and their seeds."""

import json
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from marl.description import Names
from marl.ratings.games import Game
from marl_server.matches.player import derive_seed
from marl_server.tournaments.formats import Pairing

TRIES = 3


@dataclass(eq=False)
class Series:
    """The games of one pairing in one seating: one for each block."""

    pairing: Names
    seating: int
    block_size: int
    seats: Mapping[str, str]
    blocks: list[int]
    """Those that are neither played nor under way, in order."""

    @cached_property
    def entrants(self) -> set[str]:
        return set(self.seats.values())


@dataclass(frozen=True)
class Booking:
    """Games of one series, for one match."""

    series: Series
    blocks: Sequence[int]

    def seeds(self, secret: int, purpose: str, *, by_seating: bool) -> list[int]:
        """They depend on who meets, and not on who else has entered or what has been played."""
        seating = self.series.seating if by_seating else None
        keys = (json.dumps([purpose, self.series.pairing, block, seating]) for block in self.blocks)
        return [derive_seed(secret, key) for key in keys]


class Fixtures:
    def __init__(
        self, pairings: Iterable[Pairing], blocks: int, per_match: int, played: Iterable[Game]
    ) -> None:
        done = Counter((game.pairing, game.block, *game.seats.values()) for game in played)
        self._per_match = per_match
        self._series: list[Series] = []
        self._voids: Counter[tuple[Series, int]] = Counter()
        for pairing in pairings:
            for number, seats in enumerate(pairing.seatings):
                series = Series(pairing.names, number, len(pairing.seatings), seats, [])
                for block in range(blocks):
                    if done[key := (pairing.names, block, *seats.values())]:
                        done[key] -= 1
                    else:
                        series.blocks.append(block)
                self._series.append(series)

    def __len__(self) -> int:
        return sum(len(series.blocks) for series in self._series)

    def entrants(self) -> set[str]:
        """Those who have games left."""
        return {name for series in self._series if series.blocks for name in series.seats.values()}

    def book(self, free: Set[str]) -> Booking | None:
        """The earliest games among these entrants, so that all pairings advance together."""
        possible = [s for s in self._series if s.blocks and s.entrants <= free]
        if not possible:
            return None
        series = min(possible, key=lambda series: series.blocks[0] // self._per_match)
        first = series.blocks[0]
        # A game that has been voided is played alone, so that it spoils no others.
        stop = first + 1 if self._voids[series, first] else self._end_of_round(first)
        booked = [block for block in series.blocks[: self._per_match] if block < stop]
        del series.blocks[: len(booked)]
        return Booking(series, booked)

    def take_all_of(self, entrants: Container[str]) -> list[Booking]:
        """Remove, and return, all the games that any of these entrants has left."""
        taken = []
        for series in self._series:
            if series.blocks and any(name in entrants for name in series.seats.values()):
                taken.append(Booking(series, series.blocks))
                series.blocks = []
        return taken

    def put_back(self, series: Series, blocks: Iterable[int], voided: Iterable[int]) -> None:
        """Return games that were not played, but for those that have had all their tries."""
        self._voids.update((series, block) for block in voided)
        again = [block for block in blocks if self._voids[series, block] < TRIES]
        series.blocks = sorted(series.blocks + again)

    def _end_of_round(self, block: int) -> int:
        return (block // self._per_match + 1) * self._per_match
