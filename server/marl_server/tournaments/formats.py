"""The four tournament formats: which suits an env, and which pairings and seatings it has."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import comb
from typing import cast, get_args

import numpy as np

from marl.description import EnvDescription, Names, alike, select_seats
from marl.errors import InputError, suggestion
from marl.ratings.games import Format

_GROUPS_PER_NEWCOMER = 36


@dataclass(frozen=True)
class Pairing:
    names: Names
    seatings: Sequence[Mapping[str, str]]
    """The games of one block: each seat's entrant."""


@dataclass(frozen=True)
class TournamentFormat:
    format: Format
    sides: tuple[Names, ...]
    seats: Names

    @classmethod
    def of(cls, env: EnvDescription, wanted: str = "") -> "TournamentFormat":
        """The format `wanted` or, by default, the one that the env's sides imply."""
        seats, known = tuple(env.seats), get_args(Format)
        if wanted and wanted not in known:
            raise InputError(f"no format {wanted!r}.{suggestion(wanted, known)}")
        if not (wanted or env.sides_known or len(seats) == 1):
            raise InputError(
                f"nothing says which seats of {env.id} win together. Give --format "
                f"({', '.join(known)}), or list its sides in the env's metadata['sides']."
            )
        if wanted == "coop" or (not wanted and len(env.sides) == 1):
            return cls("coop", (seats,), seats)
        sides = env.sides if len(env.sides) > 1 else tuple((seat,) for seat in seats)
        if wanted == "roles" and not env.sides_known and len(env.roles) > 1:
            sides = env.roles
        even = "duel" if len(sides) == 2 else "free-for-all"
        implied = even if _are_alike(env, sides) else "roles"
        if len(sides) == 1 or wanted not in ("", "roles", implied):
            shown, fits = " | ".join(map(" ".join, sides)), implied if len(sides) > 1 else "coop"
            raise InputError(f"the format {wanted} does not suit the sides {shown}. Use {fits}.")
        return cls(cast(Format, wanted or implied), sides, seats)

    def entered(self, only: Sequence[str]) -> tuple[Names, ...]:
        """The sides that an entrant plays, if it enters only those with these seats."""
        if not only:
            return self.sides
        if self.format != "roles":
            raise InputError(f"only in the format roles can one side be entered, not {self.format}")
        chosen = set(select_seats(only, self.seats))
        return tuple(side for side in self.sides if chosen.intersection(side))

    def fields(self, entrants: Mapping[str, Sequence[str]]) -> list[list[str]]:
        """The entrants of each side, given each one's `only`."""
        entered = {name: self.entered(only) for name, only in entrants.items()}
        return [[name for name in entered if side in entered[name]] for side in self.sides]

    def pairings(self, entrants: Mapping[str, Sequence[str]]) -> Iterator[Pairing]:
        """`entrants` has each one's `only`, in order of entry. A newcomer only adds pairings."""
        names = list(entrants)
        if self.format == "roles":
            for side, field in zip(self.sides, fields := self.fields(entrants), strict=True):
                if not field:
                    raise InputError(f"no entrant plays {', '.join(side)}")
            yield from map(self.pairing, product(*fields))
        elif self.format == "coop":
            yield from map(self.pairing, combinations(names, 1))
            if len(self.seats) > 1:
                yield from map(self.pairing, combinations(sorted(names), 2))
        else:
            yield from map(self.pairing, _groups(names, len(self.sides)))

    def pairing(self, names: Names) -> Pairing:
        """The seatings of those who meet, given as in `Game.pairing`."""
        if self.format == "coop":
            return Pairing(names, self._cross_play(*names))
        turns = 1 if self.format == "roles" else len(names)
        return Pairing(names, [self._seating(names[i:] + names[:i]) for i in range(turns)])

    def _cross_play(self, a: str, b: str | None = None) -> list[dict[str, str]]:
        """One entrant in self-play; or each of two in every seat, with the other in the rest."""
        if b is None:
            return [dict.fromkeys(self.seats, a)]
        return [
            dict.fromkeys(self.seats, rest) | {seat: one}
            for one, rest in ((a, b), (b, a))[: len(self.seats) - 1]
            for seat in self.seats
        ]

    def _seating(self, order: Sequence[str]) -> dict[str, str]:
        held = {seat: name for side, name in zip(self.sides, order, strict=True) for seat in side}
        return {seat: held[seat] for seat in self.seats}


def _are_alike(env: EnvDescription, sides: Sequence[Names]) -> bool:
    return all(
        len(side) == len(sides[0])
        and all(alike(env.seats[a], env.seats[b]) for a, b in zip(side, sides[0], strict=True))
        for side in sides
    )


def _groups(names: Sequence[str], size: int) -> Iterator[Names]:
    """Sets of `size` rivals, each sorted. With too few entrants, some hold two sides."""
    if len(names) < size:
        for extra in combinations(names, size % len(names)):
            yield tuple(sorted([*names] * (size // len(names)) + [*extra]))
        return
    for count, newcomer in enumerate(names):
        for rivals in _some_combinations(names[:count], size - 1, newcomer):
            yield tuple(sorted((*rivals, newcomer)))


def _some_combinations(names: Sequence[str], size: int, key: str) -> list[Names]:
    """All of them, for pairs or while they are few; otherwise a sample that `key` decides."""
    if size == 1 or comb(len(names), size) <= _GROUPS_PER_NEWCOMER:
        return list(combinations(names, size))
    rng = np.random.default_rng(list(hashlib.sha256(key.encode()).digest()))
    drawn: dict[Names, None] = {}
    while len(drawn) < _GROUPS_PER_NEWCOMER:
        drawn[tuple(names[i] for i in sorted(rng.choice(len(names), size, replace=False)))] = None
    return list(drawn)
