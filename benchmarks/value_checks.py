"""What does checking an env's observations for lossy casts, NaNs and unknown choices cost?

python -m benchmarks.value_checks
"""

import time
from contextlib import closing, nullcontext
from statistics import median
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.speed import machine
from marl_arena.cli import output
from marl_server.envs.catalogue import describe, open_copies
from marl_server.envs.columns import ObservationReader
from marl_server.envs.interface import EnvConfig, EpisodeSchedule, random_actions

ENVS = ("FrozenLake-v1", "CartPole-v1", "classic/tictactoe-v3", "mpe/simple_spread-v4")
COPIES = 16


def _unchecked(reader: ObservationReader, position: int, values: Any, episodes: Any) -> Any:
    return np.array(values, reader._leaves[position].dtype)


def overhead(id: str, spells: int = 100, ticks: int = 20) -> float:
    """The share that the checks add to a worker's step, without any messages.

    Two sets of copies play the same episodes, with and without them, in alternating spells.
    """
    env = describe(config := EnvConfig(id, fast=False))
    schedule = EpisodeSchedule(0, COPIES, np.arange(COPIES))
    with (
        closing(open_copies(config, schedule)) as one,
        closing(open_copies(config, schedule)) as two,
    ):
        results = {copies: copies.start() for copies in (one, two)}
        rngs = {copies: np.random.default_rng(0) for copies in (one, two)}

        def spell(copies: Any, *, checked: bool) -> float:
            seconds = 0.0
            unchecked = mock.patch.object(ObservationReader, "_column", _unchecked)
            with nullcontext() if checked else unchecked:
                for _ in range(ticks):
                    actions = random_actions(env, results[copies], rngs[copies])
                    began = time.perf_counter()
                    results[copies] = copies.step(actions)
                    seconds += time.perf_counter() - began
            return seconds

        pairs = [(one, two), (two, one)] * (spells // 2)
        return median(spell(a, checked=True) / spell(b, checked=False) for a, b in pairs) - 1


def main() -> None:
    output.table(("env", "overhead"), ((id, f"{overhead(id):.1%}") for id in ENVS))
    print(machine.describe())


if __name__ == "__main__":
    main()
