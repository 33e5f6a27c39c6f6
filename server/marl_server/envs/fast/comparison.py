"""Compares a fast form with an untested version of its upstream env, on a few random episodes."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from marl import batch
from marl.description import EnvDescription
from marl.errors import ArenaError
from marl_server.envs.interface import EnvCopies, EpisodeSchedule, StepResult, random_actions

SCHEDULE = EpisodeSchedule(seed=0, stride=3, first=np.arange(3), episodes=6)
_MOST_TICKS = 60
_COMPARED = ("episode", "observation", "mask", "reward", "terminated", "truncated", "state")


def first_difference(env: EnvDescription, fast: EnvCopies, upstream: EnvCopies) -> str | None:
    """Both must follow `SCHEDULE`. They are given the same actions."""
    rng = np.random.default_rng(0)
    with closing(upstream):
        try:
            ours, theirs = fast.start(), upstream.start()
            for tick in range(_MOST_TICKS):
                for what in _differences(ours, theirs):
                    return f"{what} differs after {tick} steps"
                if not (actions := random_actions(env, theirs, rng)):
                    break
                ours, theirs = fast.step(actions), upstream.step(actions)
        except (ArenaError, LookupError, ValueError) as error:
            return f"stepping them together fails: {str(error).splitlines()[-1]}"
    return None


def _differences(ours: StepResult, theirs: StepResult) -> Iterator[str]:
    if ours.rows.keys() != theirs.rows.keys():
        yield "whose turn it is"
    for seat, rows in ours.rows.items():
        for name in _COMPARED:
            one, other = (list(batch.arrays(getattr(r, name))) for r in (rows, theirs.rows[seat]))
            if len(one) != len(other) or not all(map(_same, one, other)):
                yield f"{seat}'s {name}"


def _same(one: batch.Array, other: batch.Array) -> bool:
    """Another NumPy or CPU may round the last bits differently."""
    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and np.allclose(one, other, rtol=1e-6, atol=1e-9)
