"""Results that no single scale can explain: a beats b, b beats c, and c beats a."""

from collections import deque
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from marl.batch import Array
from marl.ratings.comparisons import Sample
from marl.ratings.elo import reach
from marl.ratings.ladder import pool


def circle(samples: Sequence[Sample]) -> list[str]:
    """The fewest entrants who each beat the next beyond noise, and the last the first; or none."""
    names = sorted({name for sample in samples for name in sample.names})
    if len(names) < 3:
        return []
    leads = [(sample, sample.points - sample.points.swapaxes(1, 2)) for sample in samples]
    lead = pool(names, ((s.names, blocks.sum(axis=0)) for s, blocks in leads))
    variance = pool(names, ((s.names, (blocks**2).sum(axis=0) * ~s.settled) for s, blocks in leads))
    # More entrants have more ways to form a circle by luck. This keeps that chance near 1%.
    threshold = NormalDist().inv_cdf(1 - min(0.025, 0.3 / len(names)))
    beats = lead > threshold * np.sqrt(variance) + 1e-9
    starts = np.flatnonzero((beats & reach(beats).T).any(axis=1))
    shortest = min((_way_back(beats, int(start)) for start in starts), key=len, default=[])
    return [names[i] for i in shortest]


def _way_back(edges: Array, start: int) -> list[int]:
    """The shortest round trip from `start`, which must have one."""
    paths, seen = deque([[start]]), {start}
    while not edges[(path := paths.popleft())[-1], start]:
        onward = sorted(set(np.flatnonzero(edges[path[-1]]).tolist()) - seen)
        seen.update(onward)
        paths.extend([*path, step] for step in onward)
    return path
