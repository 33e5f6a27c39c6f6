"""All that a tournament's games say, in the shape of `marl tournament --json`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from marl.ratings.blocks import Series, gather
from marl.ratings.circles import circle
from marl.ratings.comparisons import Outcomes, between_rivals, within_side
from marl.ratings.crossplay import mean_returns
from marl.ratings.games import Format, Game
from marl.ratings.ladder import Estimate, Group, rate
from marl.ratings.outcomes import Outcome, Referee, Sides, score, side_names

_MOST_NAMED = 5


@dataclass(frozen=True)
class Standing:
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
    """Of its side's summed return."""
    group: int | None = None
    """Standings can be compared only if they have the same role and group. None if unranked."""


@dataclass(frozen=True)
class Pairing:
    """The games of one seating."""

    seats: dict[str, str]
    games: int
    returns: dict[str, float | None]
    """Each seat's mean."""


@dataclass(frozen=True)
class Assessment:
    format: Format
    games: int
    distinct_games: int
    voided: int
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
) -> Assessment:
    """Rank the entrants by the games so far. Without `intervals`, `low` and `high` are None."""
    referee = Referee(format, sides, games)
    outcomes = {game.id: referee.outcomes(game) for game in games}
    series = gather(games)
    standings: list[Standing] = []
    warnings = list(_repeat_warnings(series))

    if format == "coop":
        means = mean_returns(series, outcomes, intervals=intervals)
        standings += _ranked(_records(outcomes), [means], role=None, rated=False)
    else:
        roles = dict(enumerate(side_names(sides))) if format == "roles" else {None: None}
        for side, role in roles.items():
            samples = (
                between_rivals(series, outcomes)
                if side is None
                else within_side(side, series, outcomes)
            )
            groups, records = rate(samples, intervals=intervals), _records(outcomes, side)
            standings += _ranked(records, groups, role=role, rated=True)
            warnings += _rating_warnings(records, groups, circle(samples), role)

    idle = set(entrants) - {standing.name for standing in standings}
    standings += _ranked({name: _Record() for name in idle}, [], role=None, rated=False)
    distinct = len({game.digest for game in games})
    pairings = _pairings(games, referee)
    return Assessment(format, len(games), distinct, voided, standings, pairings, warnings)


@dataclass
class _Record:
    games: int = 0
    wins: int = 0
    draws: int = 0
    losses: int = 0
    forfeits: int = 0
    totals: list[float] = field(default_factory=list)

    def add(self, own: Sequence[Outcome], everyone: Sequence[Outcome]) -> None:
        """Count one game, by the best of the sides that the entrant held in it."""
        best = max(own, key=lambda outcome: outcome.total or 0.0) if own[1:] else own[0]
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


def _records(outcomes: Outcomes, side: int | None = None) -> dict[str, _Record]:
    """By entrant: on one side, or on any."""
    records: dict[str, _Record] = defaultdict(_Record)
    for everyone in outcomes.values():
        held: dict[str, list[Outcome]] = {}
        for outcome in everyone if side is None else [everyone[side]]:
            held.setdefault(outcome.name, []).append(outcome)
        for name, own in held.items():
            records[name].add(own, everyone)
    return records


def _ranked(
    records: dict[str, _Record], groups: Sequence[Group], *, role: str | None, rated: bool
) -> Iterator[Standing]:
    """Group after group, then those in none. Estimates are ratings if `rated`, or else returns."""

    def standing(name: str, estimate: Estimate | None, group: int | None) -> Standing:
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
        )

    for number, group in enumerate(groups):
        for name in sorted(
            group, key=lambda name: (-group[name].value, records[name].forfeits, name)
        ):
            yield standing(name, group[name], number)
    for name in sorted(set(records).difference(*groups)):
        yield standing(name, None, None)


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
