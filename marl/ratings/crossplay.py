"""Cooperation: each entrant's mean return over its partners, of whom it is one itself."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from marl.batch import Array
from marl.ratings.blocks import Series
from marl.ratings.comparisons import Outcomes
from marl.ratings.ladder import Estimate, Group


def mean_returns(series: Iterable[Series], outcomes: Outcomes, *, intervals: bool) -> Group:
    """Every partner weighs the same, however many games it took to seat the two fairly."""
    by_name: dict[str, list[Array]] = defaultdict(list)
    for one in series:
        for name in dict.fromkeys(one.pairing):
            blocks = [
                [
                    outcome.total
                    for game in games
                    for outcome in outcomes[game.id]
                    if outcome.name == name and outcome.total is not None
                ]
                for games in one.evidence.values()
            ]
            if means := [fmean(totals) for totals in blocks if totals]:
                by_name[name].append(np.array(means))
    if not by_name:
        return {}
    spread = _variance(np.concatenate([blocks for each in by_name.values() for blocks in each]))
    group = {}
    for name, partners in by_name.items():
        mean = fmean(fmean(blocks) for blocks in partners)
        if intervals and spread:
            margin = _margin(partners, spread)
            group[name] = Estimate(mean, mean - margin, mean + margin)
        else:
            group[name] = Estimate(mean)
    return group


def _margin(partners: Sequence[Array], spread: float) -> float:
    """Half of Welch's 95% interval for the mean of the partners' means, each over its blocks.

    Blocks that all return the same show no variance, which does not prove that there is none.
    They are given that of one block among them which varies as the whole tournament does.
    """
    from scipy.special import stdtrit  # Slow to import, and live standings never need it.

    counts = np.array([len(blocks) for blocks in partners])
    variances = (
        np.array([_variance(blocks) or spread / len(blocks) for blocks in partners]) / counts
    )
    shares = variances / variances.sum()
    freedom = 1 / (shares**2 / (counts - 1).clip(1)).sum()
    return float(stdtrit(freedom, 0.975) * np.sqrt(variances.sum()) / len(partners))


def _variance(values: Array) -> float:
    return float(values.var(ddof=1)) if np.ptp(values) else 0.0
