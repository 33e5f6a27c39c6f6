"""The sequential probability ratio test (SPRT), which stops a duel once its result is clear."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from marl.ratings.comparisons import head_to_head
from marl.ratings.elo import ELO
from marl.ratings.games import Game, Referee, Sides, gather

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


def sequential_test(
    games: Sequence[Game], sides: Sides, first: str, elo0: float, elo1: float
) -> Verdict:
    """Does `first` lead its one rival by `elo0` (H0) or by `elo1` (H1), in normalised Elo?"""
    referee = Referee("duel", sides, games)

    def lead(block: Iterable[Game]) -> float:
        results = (result for game in block for result in head_to_head(referee.outcomes(game)))
        return sum(score - 0.5 for name, _, score in results if name == first)

    leads, blocks = [], 0
    for series in gather(games):
        blocks += len(_complete(series.blocks.values()))
        leads += [lead(block) for block in _complete(series.evidence.values())]
    llr = log_likelihood_ratio(leads, elo0, elo1)
    decision: Literal["H0", "H1"] | None = (
        "H1" if llr >= _BOUND else "H0" if llr <= -_BOUND else None
    )
    return Verdict(llr, -_BOUND, _BOUND, blocks, decision)


def log_likelihood_ratio(leads: Sequence[float], elo0: float, elo1: float) -> float:
    """To second order, from the points above an even score in each block of two games.

    Normalised Elo is a mean over a standard deviation. Both it and the results are restated as a
    mean over a root mean square, which stays finite when every block is won.
    """
    size = math.sqrt(math.fsum(lead**2 for lead in leads) * len(leads))
    seen = math.fsum(leads) / size if size else 0.0
    h0, h1 = (
        t / math.hypot(1, t) for t in (elo * math.sqrt(2) / (2 * ELO) for elo in (elo0, elo1))
    )
    return len(leads) / 2 * ((seen - h0) ** 2 - (seen - h1) ** 2) + 0.0


def _complete(blocks: Iterable[list[Game]]) -> list[list[Game]]:
    return [block for block in blocks if len(block) == block[0].block_size]
