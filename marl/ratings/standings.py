"""A tournament's standings and warnings, in the shape of `marl tournament --json`."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from statistics import NormalDist, fmean

import numpy as np

from marl.batch import Array
from marl.ratings.comparisons import Outcomes, Scores, between_rivals, within_side
from marl.ratings.elo import reach
from marl.ratings.estimates import Group, Rating, mean_returns, pool, rate
from marl.ratings.games import (
    Format,
    Game,
    GameOutcome,
    Referee,
    Series,
    Sides,
    gather,
    score,
    side_names,
)

_MOST_NAMED = 5


@dataclass(frozen=True)
class Standing:
    """One entrant's rating and results."""

    name: str
    role: str | None
    """The side, in `roles`."""
    rating: float | None
    """Elo. None in `coop`, and for an entrant that has not been compared with any other."""
    low: float | None
    high: float | None
    """With `low`, a 95% interval: of the rating, or in `coop` of the mean return."""
    games: int
    wins: int
    draws: int
    losses: int
    forfeits: int
    mean_return: float | None
    """The mean of its side's summed return. Games that another entrant forfeited are left out."""
    group: int | None = None
    """Standings can be compared only if they have the same role and group. None if unranked."""
    rank: int | None = None
    """From 1, within its role and group. Ties share one, as in 1, 1, 3."""


@dataclass(frozen=True)
class Pairing:
    """The games of one seating: one assignment of a pairing's entrants to seats."""

    seats: dict[str, str]
    games: int
    returns: dict[str, float | None]
    """Each seat's mean."""


@dataclass(frozen=True)
class Assessment:
    format: Format
    """`duel`, `roles`, `free-for-all` or `coop`."""
    games: int
    distinct_games: int
    """The games that are not a repeat of another."""
    voided: int
    """How often a game was abandoned because the env failed."""
    standings: list[Standing]
    """Best first, within each role and group."""
    pairings: list[Pairing]
    warnings: list[str]


def assess(
    format: Format,
    sides: Sides,
    entrants: Iterable[str],
    games: Sequence[Game],
    *,
    voided: int = 0,
    intervals: bool = True,
    retired: Set[str] = frozenset(),
) -> Assessment:
    """Rank the entrants by the games so far. Without `intervals`, `low` and `high` are None.

    The `retired` get no standings, but their games inform the others' ratings.
    """
    referee = Referee(format, sides, games)
    outcomes = {game.id: referee.outcomes(game) for game in games}
    series = gather(games)
    standings: list[Standing] = []
    current = [one for one in series if retired.isdisjoint(one.pairing)]
    warnings = list(_repeat_warnings(current))

    if format == "coop":
        # Means are comparable only over the same partners, and a newcomer never met the retired.
        means = mean_returns(current, outcomes, intervals=intervals)
        standings += _ranked(_records(outcomes, retired), [means], role=None, rated=False)
    else:
        roles = dict(enumerate(side_names(sides))) if format == "roles" else {None: None}
        for side, role in roles.items():
            samples = (
                between_rivals(series, outcomes)
                if side is None
                else within_side(side, series, outcomes)
            )
            groups = rate(samples, intervals=intervals, retired=retired)
            records = _records(outcomes, retired, side)
            standings += _ranked(records, groups, role=role, rated=True)
            warnings += _rating_warnings(records, groups, find_cycle(samples), role)

    idle = set(entrants) - retired - {standing.name for standing in standings}
    standings += _ranked({name: _Tally() for name in idle}, [], role=None, rated=False)
    distinct = len({game.digest for game in games})
    pairings = _pairings(games, referee)
    return Assessment(format, len(games), distinct, voided, standings, pairings, warnings)


@dataclass
class _Tally:
    games: int = 0
    wins: int = 0
    draws: int = 0
    losses: int = 0
    forfeits: int = 0
    totals: list[float] = field(default_factory=list)

    def add(self, own: Sequence[GameOutcome], everyone: Sequence[GameOutcome]) -> None:
        """Count one game, by the best of the sides that the entrant held in it."""
        best = max(own, key=lambda outcome: outcome.paid or 0.0) if own[1:] else own[0]
        scores = [score(best, o) for o in everyone if o.side != best.side and o not in own]
        self.games += 1
        self.forfeits += best.forfeited
        self.totals += [outcome.total for outcome in own if outcome.total is not None]
        if best.forfeited or 0 in scores:
            self.losses += 1
        elif scores and scores.count(1) == len(scores):
            self.wins += 1
        elif scores:
            self.draws += 1


def _records(outcomes: Outcomes, retired: Set[str], side: int | None = None) -> dict[str, _Tally]:
    """By entrant: on one side, or on any."""
    records: dict[str, _Tally] = defaultdict(_Tally)
    for everyone in outcomes.values():
        held: dict[str, list[GameOutcome]] = {}
        for outcome in everyone if side is None else [everyone[side]]:
            held.setdefault(outcome.name, []).append(outcome)
        for name in held.keys() - retired:
            records[name].add(held[name], everyone)
    return records


def _ranked(
    records: dict[str, _Tally], groups: Sequence[Group], *, role: str | None, rated: bool
) -> Iterator[Standing]:
    """Group after group, then those in none. Estimates are ratings if `rated`, or else returns."""

    def standing(
        name: str, estimate: Rating | None, group: int | None, rank: int | None
    ) -> Standing:
        record = records[name]
        return Standing(
            name=name,
            role=role,
            rating=estimate.value if estimate and rated else None,
            low=estimate.low if estimate else None,
            high=estimate.high if estimate else None,
            games=record.games,
            wins=record.wins,
            draws=record.draws,
            losses=record.losses,
            forfeits=record.forfeits,
            mean_return=estimate.value if estimate and not rated else _mean(record.totals),
            group=group,
            rank=rank,
        )

    for number, group in enumerate(groups):
        ranks: dict[tuple[float, int], int] = {}
        order = sorted((-group[name].value, records[name].forfeits, name) for name in group)
        for place, (value, forfeits, name) in enumerate(order, 1):
            # A forfeit is scored the lowest return seen, which may be everybody's.
            rank = ranks.setdefault((value, 0 if rated else forfeits), place)
            yield standing(name, group[name], number, rank)
    for name in sorted(set(records).difference(*groups)):
        yield standing(name, None, None, None)


def _pairings(games: Iterable[Game], referee: Referee) -> list[Pairing]:
    seatings = defaultdict(list)
    for game in games:
        seatings[tuple(game.seats.items())].append(referee.returns(game))
    return [
        Pairing(
            dict(seats),
            len(played),
            {seat: _mean([each[seat] for each in played if seat in each]) for seat, _ in seats},
        )
        for seats, played in sorted(seatings.items())
    ]


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _repeat_warnings(series: Iterable[Series]) -> Iterator[str]:
    repeating = [" with ".join(map(repr, one.pairing)) for one in series if one.repeats]
    if repeating:
        yield (
            f"Every block was identical for {_some(repeating)}. Such a pairing is one block's "
            "worth of evidence, however long it plays. Use --opening-moves N to vary its games."
        )


def _rating_warnings(
    names: Iterable[str], groups: Sequence[Group], ring: Sequence[str], role: str | None
) -> Iterator[str]:
    where = f" as {role}" if role else ""
    apart = [*map(sorted, groups), *([name] for name in sorted(set(names).difference(*groups)))]
    if len(apart) > 1:
        listed = _some([f"({_some([*map(repr, members)])})" for members in apart])
        yield f"No results{where} connect these groups, so they are not compared: {listed}."
    if ring:
        chain = ", who beats ".join(map(repr, [*ring[1:], ring[0]]))
        yield (
            f"Results{where} run in a circle: {ring[0]!r} beats {chain}. "
            "One rating each cannot show that, so read the cross table."
        )


def _some(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def find_cycle(samples: Sequence[Scores]) -> list[str]:
    """The shortest non-transitive cycle (a beats b, b beats c, c beats a) beyond noise, if any."""
    names = sorted({name for sample in samples for name in sample.names})
    if len(names) < 3:
        return []
    leads = [(sample, sample.points - sample.points.swapaxes(1, 2)) for sample in samples]
    lead = pool(names, ((s.names, blocks.sum(axis=0)) for s, blocks in leads))
    variance = pool(names, ((s.names, (blocks**2).sum(axis=0) * ~s.settled) for s, blocks in leads))
    # More entrants have more ways to form a cycle by luck. This keeps that chance near 1%.
    threshold = NormalDist().inv_cdf(1 - min(0.025, 0.3 / len(names)))
    beats = lead > threshold * np.sqrt(variance) + 1e-9
    starts = np.flatnonzero((beats & reach(beats).T).any(axis=1))
    shortest = min((_shortest_cycle(beats, int(start)) for start in starts), key=len, default=[])
    return [names[i] for i in shortest]


def _shortest_cycle(edges: Array, start: int) -> list[int]:
    """The shortest cycle through `start`, which must be on one."""
    paths, seen = deque([[start]]), {start}
    while not edges[(path := paths.popleft())[-1], start]:
        onward = sorted(set(np.flatnonzero(edges[path[-1]]).tolist()) - seen)
        seen.update(onward)
        paths.extend([*path, step] for step in onward)
    return path
