"""A ladder's matchmaking: which pairing's next block would teach it most.

It keeps totals, and never looks at a game twice, so a choice costs no more as games pile up.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from marl.batch import Array
from marl.description import Names
from marl.ratings.comparisons import head_to_head, overlap
from marl.ratings.elo import fit, information, log_chances
from marl.ratings.games import Game, Referee
from marl_server.tournaments.formats import TournamentFormat

_REPEATS = 3
"""A pairing whose first blocks are this many times the same is taken to be deterministic."""
_HOPELESS_FORFEITS = 12
_LEAST_GAIN = 0.002
"""A game is not worth playing if it would narrow the variance of its gap by a smaller share."""
_HALVING_BLOCKS = 10
"""Two who have played so many blocks are worth half as much as two who have not met."""
_REFIT_GAIN = 0.5
"""The strengths are fitted again once the games since have gained this much in all."""


@dataclass
class _History:
    """Of one pairing."""

    blocks: int = 0
    """Those that have been booked."""
    games: int = 0
    digests: dict[Names, str] = field(default_factory=dict)
    """Of the first game in each seating."""
    varied: bool = False


class Matchmaker:
    def __init__(self, format: TournamentFormat, most_blocks: int) -> None:
        """At first it has no entrants. No pairing gets over `most_blocks`."""
        self._most_blocks = most_blocks
        self._histories = defaultdict[Names, _History](_History)
        self._closed: set[Names] = set()
        self._forfeits = Counter[str]()
        self._working: set[str] = set()
        rivals = format.format in ("duel", "free-for-all")
        self._policy = (_MostInformative if rivals else _FewestBlocks)(format, self._closed)

    def set_entrants(self, entrants: Mapping[str, Sequence[str]]) -> None:
        """Those who may play from now on, in order of entry, each with its `only`."""
        self._policy.set_entrants(entrants)

    def has_played(self, name: str) -> bool:
        """Whether the entrant has ever finished a game without forfeiting it."""
        return name in self._working

    def add(self, game: Game) -> None:
        history = self._histories[game.pairing]
        while history.blocks <= game.block:  # It was booked before a restart.
            self._book(game.pairing)
        first = history.digests.setdefault(tuple(game.seats.values()), game.digest)
        history.games, history.varied = history.games + 1, history.varied or first != game.digest
        if history.games >= _REPEATS * game.block_size and not history.varied:
            self.close(game.pairing)
        forfeited = {game.seats[seat] for seat in game.forfeits}
        self._forfeits.update(forfeited)
        if game.returns:
            self._working |= {*game.pairing} - forfeited
        self._policy.add(game)

    def choose(self, available: Set[str]) -> tuple[Names, int] | None:
        """Book a pairing of these entrants, and return it with its block's number."""
        tried = (name for name in available if self._forfeits[name] >= _HOPELESS_FORFEITS)
        pairing = self._policy.best(available - ({*tried} - self._working))
        return (pairing, self._book(pairing)) if pairing else None

    def close(self, pairing: Names) -> None:
        """Book it no more."""
        self._closed.add(pairing)

    def _book(self, pairing: Names) -> int:
        history = self._histories[pairing]
        history.blocks += 1
        if history.blocks >= self._most_blocks:
            self.close(pairing)
        self._policy.booked(pairing)
        return history.blocks - 1


class _MostInformative:
    """For rivals: the game that is expected to take most uncertainty out of the ranking.

    That is a close game between entrants whose ratings are uncertain, as a newcomer's is.
    """

    def __init__(self, format: TournamentFormat, closed: Set[Names]) -> None:
        self._format, self._closed = format, closed
        self._referee = Referee(format.format, format.sides, [])
        self._points = defaultdict[tuple[str, str], float](float)
        self._blocks = Counter[tuple[str, str]]()
        self.set_entrants({})

    def set_entrants(self, entrants: Mapping[str, Sequence[str]]) -> None:
        self._names = list(entrants)
        self._index = {name: i for i, name in enumerate(entrants)}
        # Everybody has drawn once with one more entrant, which keeps all strengths finite.
        self._scored = np.pad(self._table(self._points), (0, 1), constant_values=0.5)
        self._scored[-1, -1] = 0
        self._met = self._table(self._blocks)
        self._strength = np.zeros(len(self._scored))
        self._gain, self._value = np.zeros((2, *self._met.shape))
        self._gained = np.inf

    def add(self, game: Game) -> None:
        for a, b, score in head_to_head(self._referee.outcomes(game)):
            self._points[a, b] += (points := score / overlap(len({*game.pairing})))
            if a in self._index and b in self._index:
                self._scored[cell := (self._index[a], self._index[b])] += points
                self._gained += points * self._gain[cell]

    def booked(self, pairing: Names) -> None:
        for a, b in combinations(dict.fromkeys(pairing), 2):
            self._blocks.update([(a, b), (b, a)])
            if a in self._index and b in self._index:
                i, j = self._index[a], self._index[b]
                self._met[[i, j], [j, i]] += 1

    def best(self, available: Set[str]) -> Names | None:
        if self._gained >= _REFIT_GAIN:
            self._strength, self._gained = fit(self._scored, self._strength), 0.0
            self._gain, self._value = (t[:-1, :-1] for t in _worth(self._scored, self._strength))
        free = np.array([name in available for name in self._names], bool)
        # A new opponent also shows whether results run in a circle, and is never a repeat.
        value = self._value / (1 + self._met / _HALVING_BLOCKS)
        untried = value * (np.outer(free, free) & (self._gain > _LEAST_GAIN))
        while (untried > 0).any():
            i, j = divmod(int(untried.argmax()), len(untried))
            for group in self._groups([i, j], value, free):
                if group not in self._closed:
                    return group
            untried[[i, j], [j, i]] = 0
            if len(self._format.sides) == 2:
                self._met[[i, j], [j, i]] = np.inf  # So that it is never tried again.
        return None

    def _groups(self, chosen: list[int], value: Array, free: Array) -> Iterator[Names]:
        """The pairings that fill the other sides around these entrants, the best first."""
        size = len(self._format.sides)
        if len(self._names) < size:
            everyone = self._format.pairings(dict.fromkeys(self._names, ())) if free.all() else ()
            yield from (pairing.names for pairing in everyone)
        elif len(chosen) == size:
            yield tuple(sorted(self._names[i] for i in chosen))
        else:
            order = np.argsort(-value[chosen].sum(axis=0), kind="stable").tolist()
            others = [i for i in order if free[i] and i not in chosen]
            for rest in combinations(others, size - len(chosen)):
                yield from self._groups([*chosen, *rest], value, free)

    def _table(self, cells: Mapping[tuple[str, str], float]) -> Array:
        table = np.zeros((len(self._names), len(self._names)))
        for (a, b), cell in cells.items():
            if a in self._index and b in self._index:
                table[self._index[a], self._index[b]] = cell
        return table


def _worth(points: Array, strength: Array) -> tuple[Array, Array]:
    """Two tables, [n, n], of what one more game between i and j would teach.

    The first is its information, relative to what is known of their gap. The second is how much it
    would lower the summed variances of all ranks, up to a factor.
    """
    covariance = np.linalg.inv(information(points + points.T, strength) + 1 / len(points))
    gap_variance = _gap_variances(covariance)
    logarithms = log_chances(strength)
    game = np.exp(logarithms + logarithms.T)
    # [n, n]: how fast i's rank changes with its gap to j, which is that gap's density at 0.
    width = gap_variance + np.eye(len(points))
    slopes = np.exp(-((strength - strength[:, None]) ** 2) / (2 * width)) / np.sqrt(width)
    slopes[-1] = slopes[:, -1] = 0  # The last is no entrant.
    with_ranks = covariance @ (np.diag(slopes.sum(axis=1)) - slopes)
    lowered = _gap_variances(with_ranks @ with_ranks.T)
    return game * gap_variance, game * lowered / (1 + game * gap_variance)


def _gap_variances(covariance: Array) -> Array:
    """[n, n]: the variance of i − j."""
    variances = np.diag(covariance)
    return np.asarray(variances + variances[:, None] - 2 * covariance)


class _FewestBlocks:
    """For `roles` and `coop`, which compare entrants by their returns in the same company.

    The entrant with the fewest blocks goes first, in the company that it has had least. All try
    the others in the same order, so that even their first games can be compared.
    """

    def __init__(self, format: TournamentFormat, closed: Set[Names]) -> None:
        self._format, self._closed = format, closed
        self._fields: list[list[str]] = []
        """The entrants of each side."""
        self._blocks = Counter[Names]()
        self._blocks_on_side = Counter[tuple[int, str]]()

    def set_entrants(self, entrants: Mapping[str, Sequence[str]]) -> None:
        self._fields = self._format.fields(entrants)

    def add(self, game: Game) -> None:
        """Results change nothing."""

    def booked(self, pairing: Names) -> None:
        self._blocks[pairing] += 1
        coop = self._format.format == "coop"
        self._blocks_on_side.update((0 if coop else n, name) for n, name in enumerate(pairing))

    def best(self, available: Set[str]) -> Names | None:
        places = [(n, name) for n, names in enumerate(self._fields) for name in names]
        for side, name in sorted(places, key=self._blocks_on_side.__getitem__):
            theirs = self._pairings(side, name) if name in available else ()
            if possible := [p for p in theirs if p not in self._closed and available >= {*p}]:
                return min(possible, key=self._blocks.__getitem__)
        return None

    def _pairings(self, side: int, name: str) -> Iterator[Names]:
        if self._format.format == "coop":
            partners = self._fields[0] if len(self._format.seats) > 1 else []
            yield from (tuple(sorted({name, partner})) for partner in [name, *partners])
        elif all(self._fields):
            # With three sides or more, all combinations of opponents would be too many.
            for turn in range(max(map(len, self._fields))):
                opponents = [names[turn % len(names)] for names in self._fields]
                yield (*opponents[:side], name, *opponents[side + 1 :])
