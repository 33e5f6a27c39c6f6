"""The sequential probability ratio test (SPRT), which stops a duel once its result is clear."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from marl.ratings.comparisons import head_to_head
from marl.ratings.elo import ELO
from marl.ratings.games import Game, Referee, Sides

_ERROR_RATE = 0.05
_BOUND = math.log((1 - _ERROR_RATE) / _ERROR_RATE)


@dataclass(frozen=True)
class Verdict:
    """The state of a sequential probability ratio test. It ends outside `lower` to `upper`."""

    llr: float
    """The log-likelihood ratio of H1 to H0."""
    lower: float
    upper: float
    blocks: int
    """The complete blocks so far."""
    decision: Literal["H0", "H1"] | None


class SequentialTest:
    """Does `first` lead its one rival by `elo0` (H0) or by `elo1` (H1), in normalised Elo?

    Games are added in any order, and each costs the same however many came before it.
    """

    def __init__(self, sides: Sides, first: str, elo0: float, elo1: float) -> None:
        self._referee, self._first, self._elos = Referee("duel", sides, []), first, (elo0, elo1)
        self._blocks = defaultdict[int, list[Game]](list)
        self._leads = Counter[float]()
        self._earliest: int | None = None
        """The lowest number of a complete block."""
        self._digests: set[str] = set()

    def add(self, games: Iterable[Game]) -> None:
        for game in games:
            (block := self._blocks[game.block]).append(game)
            self._digests.add(game.digest)
            if len(block) == game.block_size:
                self._leads[self._lead(block)] += 1
                if self._earliest is None or game.block < self._earliest:
                    self._earliest = game.block

    def verdict(self) -> Verdict:
        leads = self._leads
        if self._earliest is not None:
            block = self._blocks[self._earliest]
            # As for `Series.repeats`: a pairing that only repeats one block weighs one block.
            forfeited = all(game.forfeits for game in block)
            if not forfeited and self._digests == {game.digest for game in block}:
                leads = Counter([self._lead(block)])
        llr = log_likelihood_ratio(leads, *self._elos)
        decision: Literal["H0", "H1"] | None = (
            "H1" if llr >= _BOUND else "H0" if llr <= -_BOUND else None
        )
        return Verdict(llr, -_BOUND, _BOUND, self._leads.total(), decision)

    def _lead(self, block: Iterable[Game]) -> float:
        results = (r for game in block for r in head_to_head(self._referee.outcomes(game)))
        return sum(score - 0.5 for name, _, score in results if name == self._first)


def sequential_test(
    games: Iterable[Game], sides: Sides, first: str, elo0: float, elo1: float
) -> Verdict:
    """The verdict of a `SequentialTest` on these games."""
    test = SequentialTest(sides, first, elo0, elo1)
    test.add(games)
    return test.verdict()


def log_likelihood_ratio(leads: Counter[float], elo0: float, elo1: float) -> float:
    """To second order, from how many blocks of two games had each lead over an even score.

    Normalised Elo is a mean over a standard deviation. Both it and the results are restated as a
    mean over a root mean square, which stays finite when every block is won.
    """
    blocks = leads.total()
    size = math.sqrt(math.fsum(count * lead**2 for lead, count in leads.items()) * blocks)
    seen = math.fsum(count * lead for lead, count in leads.items()) / size if size else 0.0
    return blocks / 2 * ((seen - _mean_lead(elo0)) ** 2 - (seen - _mean_lead(elo1)) ** 2) + 0.0


def expected_blocks(elo0: float, elo1: float) -> int:
    """The test's mean length if either hypothesis is true, by Wald's approximation."""
    return math.ceil(2 * (1 - 2 * _ERROR_RATE) * _BOUND / _variance(elo0, elo1))


def chance_undecided(elo0: float, elo1: float, blocks: int) -> float:
    """How likely the test is to be undecided after `blocks`, if either hypothesis is true.

    The ratio moves as a Brownian motion whose drift is half its variance. This is the series for
    the chance that it is still between the bounds.
    """
    spread = _variance(elo0, elo1) * blocks
    rates = {odd: (1 + (odd * math.pi / _BOUND) ** 2) / 8 for odd in range(1, 400, 2)}
    terms = (
        (-1) ** (odd // 2) * odd / rate * math.exp(-rate * max(spread, 0.01))
        for odd, rate in rates.items()
    )
    return min(1.0, math.cosh(_BOUND / 2) * math.pi / (2 * _BOUND**2) * math.fsum(terms))


def _variance(elo0: float, elo1: float) -> float:
    """Of what one block adds to the log-likelihood ratio. It is never quite 0."""
    return max((_mean_lead(elo1) - _mean_lead(elo0)) ** 2, 1e-30)


def _mean_lead(elo: float) -> float:
    """A block's mean lead over its root mean square, at this normalised Elo."""
    t = elo * math.sqrt(2) / (2 * ELO)
    return t / math.hypot(1, t)
