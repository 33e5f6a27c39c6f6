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
    h0, h1 = (
        t / math.hypot(1, t) for t in (elo * math.sqrt(2) / (2 * ELO) for elo in (elo0, elo1))
    )
    return blocks / 2 * ((seen - h0) ** 2 - (seen - h1) ** 2) + 0.0
