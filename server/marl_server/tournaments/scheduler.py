"""Schedules the games that a tournament has yet to play, and derives their seeds."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from heapq import heappop, heappush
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


_Queued = tuple[int, int, ScheduledPairing]
"""Ordered by the round of its next game, and then by its place among the pairings."""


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
    """Picks the earliest games among the free entrants, so that all pairings advance together.

    A pairing that cannot be played waits for one of its entrants that is not free, and is not
    looked at until that one is. So a pick costs the same however many pairings there are.
    """

    def __init__(
        self, pairings: Iterable[Pairing], blocks: int, per_match: int, played: Iterable[Game]
    ) -> None:
        """At first nobody is free."""
        done = Counter((game.pairing, game.block, *game.seats.values()) for game in played)
        self._per_match = per_match
        self._numbers: dict[ScheduledPairing, int] = {}
        self._series_of = defaultdict[str, list[ScheduledPairing]](list)
        self._voids: Counter[tuple[ScheduledPairing, int]] = Counter()
        self._left, self._left_of = 0, Counter[str]()
        self._free: set[str] = set()
        self._candidates: list[_Queued] = []
        """A heap. For each free entrant, it has one at least as early as any that waits for it."""
        self._waiting = defaultdict[str, list[_Queued]](list)
        """A heap for each entrant."""
        for pairing in pairings:
            for number, seats in enumerate(pairing.seatings):
                series = ScheduledPairing(pairing.names, number, len(pairing.seatings), seats, [])
                for block in range(blocks):
                    if done[key := (pairing.names, block, *seats.values())]:
                        done[key] -= 1
                    else:
                        series.blocks.append(block)
                self._numbers[series] = len(self._numbers)
                for name in series.entrants:
                    self._series_of[name].append(series)
                self._count(series, len(series.blocks))
                self._enqueue(series)

    def __len__(self) -> int:
        return self._left

    def entrants(self) -> set[str]:
        """The entrants that have games left."""
        return {name for name, games in self._left_of.items() if games}

    def set_free(self, name: str, free: bool) -> None:
        if not free:
            self._free.discard(name)
        elif name not in self._free:
            self._free.add(name)
            self._wake(name)

    def next_match(self) -> ScheduledMatch | None:
        """Its entrants are then no longer free. Call `put_back` when it has ended."""
        while self._candidates:
            *_, series = heappop(self._candidates)
            if series.blocks and series.entrants <= self._free:
                self._free -= series.entrants
                return self._take_earliest(series)
            self._enqueue(series)
            for name in series.entrants & self._free:
                self._wake(name)
        return None

    def take_all_of(
        self, entrants: Set[str], unless_with: Set[str] = frozenset()
    ) -> list[ScheduledMatch]:
        """Remove, and return, the games that any of these entrants has left."""
        theirs = {s for name in entrants if self._left_of[name] for s in self._series_of[name]}
        taken = []
        for series in sorted(theirs, key=self._numbers.__getitem__):
            if series.blocks and series.entrants.isdisjoint(unless_with):
                taken.append(ScheduledMatch(series, series.blocks))
                self._count(series, -len(series.blocks))
                series.blocks = []
        return taken

    def put_back(
        self, series: ScheduledPairing, blocks: Iterable[int], voided: Iterable[int]
    ) -> None:
        """Reschedule unplayed games, except those that have been voided `TRIES` times."""
        self._voids.update((series, block) for block in voided)
        again = [block for block in blocks if self._voids[series, block] < TRIES]
        series.blocks[:0] = sorted(again)
        self._count(series, len(again))
        self._enqueue(series)

    def _take_earliest(self, series: ScheduledPairing) -> ScheduledMatch:
        first = series.blocks[0]
        stop = self._end_of_round(first)
        # A game that has been voided is played alone, so that it spoils no others.
        fresh = takewhile(lambda b: b < stop and not self._voids[series, b], series.blocks)
        chosen = list(fresh) or [first]
        del series.blocks[: len(chosen)]
        self._count(series, -len(chosen))
        return ScheduledMatch(series, chosen, self._voids[series, first])

    def _enqueue(self, series: ScheduledPairing) -> None:
        if series.blocks:
            awaited = series.entrants - self._free
            heap = self._waiting[min(awaited)] if awaited else self._candidates
            heappush(heap, (self._end_of_round(series.blocks[0]), self._numbers[series], series))

    def _wake(self, name: str) -> None:
        if self._waiting[name]:
            heappush(self._candidates, heappop(self._waiting[name]))

    def _count(self, series: ScheduledPairing, games: int) -> None:
        self._left += games
        for name in series.entrants:
            self._left_of[name] += games

    def _end_of_round(self, block: int) -> int:
        return (block // self._per_match + 1) * self._per_match
