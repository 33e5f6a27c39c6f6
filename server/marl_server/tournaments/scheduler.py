"""Schedules the games that a tournament has yet to play, and derives their seeds."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from heapq import heappop, heappush
from itertools import count, takewhile

from marl.description import Names
from marl.ratings.games import Game
from marl_server.matches.player import derive_seed
from marl_server.tournaments.formats import Pairing, TournamentFormat
from marl_server.tournaments.matchmaking import Matchmaker

TRIES = 3
_ONE_ROUND = 2**32
"""More blocks than a pairing can have, so that games are played in the order of their booking."""


@dataclass(eq=False)
class ScheduledPairing:
    """The games of one pairing in one seating: one for each block."""

    pairing: Names
    seating: int
    block_size: int
    seats: Mapping[str, str]
    blocks: list[int]
    """The blocks that are neither played nor under way, in order."""
    number: int
    """Its place in the schedule."""

    @cached_property
    def entrants(self) -> set[str]:
        return set(self.seats.values())


_Queued = tuple[int, int, ScheduledPairing]
"""Ordered by the round of its next game, and then by its place among the pairings."""
_Slot = tuple[Names, int, Names]
"""A game's pairing, block and seating."""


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
        done = _slots(played)
        self._per_match = per_match
        self._numbers = count()
        self._series_of = defaultdict[str, set[ScheduledPairing]](set)
        self._voids: Counter[tuple[ScheduledPairing, int]] = Counter()
        self._left, self._left_of = 0, Counter[str]()
        self._free: set[str] = set()
        self._candidates: list[_Queued] = []
        """A heap. For each free entrant, it has one at least as early as any that waits for it."""
        self._waiting = defaultdict[str, list[_Queued]](list)
        """A heap for each entrant."""
        for pairing in pairings:
            self._schedule(pairing, range(blocks), done)

    def __len__(self) -> int:
        return self._left

    def entrants(self) -> set[str]:
        """The entrants that have games left."""
        return {name for name, games in self._left_of.items() if games}

    def left_of(self, name: str) -> int:
        return self._left_of[name]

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
        for series in sorted(theirs, key=lambda series: series.number):
            if series.blocks and series.entrants.isdisjoint(unless_with):
                taken.append(ScheduledMatch(series, series.blocks))
                self._count(series, -len(series.blocks))
                series.blocks = []
                self._enqueue(series)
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

    def _schedule(self, pairing: Pairing, blocks: Sequence[int], done: Counter[_Slot]) -> None:
        """Add the games of these blocks, but for those in `done`, which is used up."""
        size = len(pairing.seatings)
        for seating, seats in enumerate(pairing.seatings):
            series = ScheduledPairing(pairing.names, seating, size, seats, [], next(self._numbers))
            for block in blocks:
                if done[key := (pairing.names, block, tuple(seats.values()))]:
                    done[key] -= 1
                else:
                    series.blocks.append(block)
            for name in series.entrants:
                self._series_of[name].add(series)
            self._count(series, len(series.blocks))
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
            heappush(heap, (self._end_of_round(series.blocks[0]), series.number, series))
        else:
            for name in series.entrants:
                self._series_of[name].discard(series)

    def _wake(self, name: str) -> None:
        if self._waiting[name]:
            heappush(self._candidates, heappop(self._waiting[name]))

    def _count(self, series: ScheduledPairing, games: int) -> None:
        self._left += games
        for name in series.entrants:
            self._left_of[name] += games

    def _end_of_round(self, block: int) -> int:
        return (block // self._per_match + 1) * self._per_match


class LadderScheduler(Scheduler):
    """A schedule that is never complete: its matchmaker books one block at a time."""

    def __init__(self, format: TournamentFormat, most_blocks: int, played: Sequence[Game]) -> None:
        """At first it has no entrants. A block that was left unfinished is scheduled again."""
        super().__init__([], 0, _ONE_ROUND, [])
        self.matchmaker, self._format = Matchmaker(format, most_blocks), format
        self._rested_with: Set[str] | None = None
        self.add(played)
        sizes = Counter((game.pairing, game.block) for game in played)
        begun = [game for game in played if sizes[game.pairing, game.block] < game.block_size]
        done = _slots(begun)
        for names, block in dict.fromkeys((game.pairing, game.block) for game in begun):
            self._schedule(format.pairing(names), [block], done)

    def set_entrants(self, entrants: Mapping[str, Sequence[str]]) -> None:
        """Those who may play from now on, each with its `only`. The others' games are dropped."""
        self.matchmaker.set_entrants(entrants)
        self.take_all_of(self.entrants() - entrants.keys())
        self._rested_with = None

    def add(self, games: Iterable[Game]) -> None:
        for game in games:
            self.matchmaker.add(game)
        self._rested_with = None

    def book(self, available: Set[str]) -> bool:
        """Schedule the best block among these entrants. False if none is worth playing."""
        if available == self._rested_with or not (chosen := self.matchmaker.choose(available)):
            self._rested_with = available
            return False
        names, block = chosen
        self._schedule(self._format.pairing(names), [block], Counter())
        return True

    def put_back(
        self, series: ScheduledPairing, blocks: Iterable[int], voided: Iterable[int]
    ) -> None:
        """A pairing whose game is given up is closed: it would always look worth another try."""
        super().put_back(series, blocks, voided := list(voided))
        if any(self._voids[series, block] >= TRIES for block in voided):
            self.matchmaker.close(series.pairing)


def _slots(games: Iterable[Game]) -> Counter[_Slot]:
    return Counter((game.pairing, game.block, tuple(game.seats.values())) for game in games)
