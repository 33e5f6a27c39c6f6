"""What a tick costs the one server that coordinates it, and the load at which that is full.

python -m benchmarks.coordinator playing | training | saturation [--ray ADDRESS]

The server runs in this process, so this process's CPU time is the server's. Envs are stepped in
workers, and the players are threads of another process.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import marl_client
import marl_server
from benchmarks.speed import machine
from marl.agent import Agent, LessonRequest
from marl_arena.cli import output
from marl_client.client import open_connection
from marl_client.services import MatchClient

_BATCH = 256
_POLL_SECONDS = 0.05
_CORES = sorted(os.sched_getaffinity(0))


class Blank(ParallelEnv):
    """Rows like simple_spread's, whose size does not grow with the number of seats."""

    def __init__(self, N):
        self.possible_agents = [f"agent_{number}" for number in range(N)]
        self.metadata = {"sides": [self.possible_agents]}

    def observation_space(self, agent):
        return Box(-1, 1, (18,), np.float32)

    def action_space(self, agent):
        return Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents, self._left = self.possible_agents, 25
        return self._each(np.zeros(18, np.float32)), self._each({})

    def step(self, actions):
        self._left -= 1
        self.agents = self.possible_agents if self._left else []
        columns = np.zeros(18, np.float32), 0.0, False, not self._left, {}
        return tuple(map(self._each, columns))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


class Still(Agent):
    """Costs as little as an agent can. In training it asks for a lesson in every turn."""

    def __init__(self, setup):
        super().__init__(setup)
        if setup.training:
            self.lessons = LessonRequest(batch_size=_BATCH, rate=1 / setup.copies, warmup=1)

    def act(self, rows):
        return np.zeros(len(rows), np.int64)


class Load(NamedTuple):
    players: int
    """In each match, with a seat each."""
    copies: int
    workers: int = 1
    matches: int = 1
    env: str = "blank"
    training: bool = False

    @property
    def rows(self) -> int:
        """That act, in one tick."""
        return self.players * self.copies


class Reading(NamedTuple):
    ticks: float
    """A second, over all matches."""
    server: float
    """The cores that it took."""
    others: float
    """The cores that the players and the local workers took."""

    @property
    def microseconds(self) -> float:
        """Of the server's, for one tick."""
        return 1e6 * self.server / self.ticks


GRID = [Load(players, copies) for players in (1, 4, 16) for copies in (1, 64, 512)]
GRID += [Load(1, 64, workers=2), Load(4, 64, workers=4)]


def measure(address: str, load: Load, seconds: float) -> Reading:
    with _playing(address, load) as matches:

        def totals() -> np.ndarray:
            ticks = sum(match.steps for match in matches.all()) / load.copies
            others = sum(sum(child.cpu_times()[:2]) for child in family)
            return np.array([ticks, time.process_time(), others, time.perf_counter()])

        family = psutil.Process().children(recursive=True)
        own, *rest = _CORES  # The server has one to itself, as it would on a cluster.
        _pin(family, rest or [own])
        _pin([psutil.Process()], [own])
        before = totals()
        time.sleep(seconds)
        *spent, elapsed = totals() - before
        _pin([psutil.Process(), *family], _CORES)
    return Reading(*(amount / elapsed for amount in spent))


@contextmanager
def _playing(address: str, load: Load) -> Iterator[MatchClient]:
    names = [f"match{number}" for number in range(load.matches)]
    settings = {"copies": load.copies, "workers": load.workers, "training": load.training}
    connection = open_connection(address, None)
    with marl_client.Client(connection) as client:
        for name in names:
            client.create_match(load.env, name=name, kwargs={"N": load.players}, **settings)
        program = "import sys, benchmarks.coordinator as it; it.play(*sys.argv[1:])"
        command = [sys.executable, "-c", program, address, str(load.players), *names]
        with subprocess.Popen(command) as players:
            try:
                matches = MatchClient(connection)
                while min(match.steps for match in matches.all()) < 3 * load.copies:
                    if players.poll() is not None:
                        raise RuntimeError("the players have failed")
                    time.sleep(_POLL_SECONDS)
                yield matches
            finally:
                players.kill()
        for name in names:
            client.delete_match(name)


def play(address: str, players: str, *matches: str) -> None:
    """Each player has a connection of its own, as it would in a process of its own."""
    seats = [(match, f"agent_{number}") for match in matches for number in range(int(players))]
    with ThreadPoolExecutor(len(seats)) as pool:
        list(pool.map(lambda seat: marl_client.connect(address).play(Still, *seat), seats))


def _pin(processes: Sequence[psutil.Process], cores: Sequence[int]) -> None:
    for thread in (thread for process in processes for thread in process.threads()):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def fit(loads: Sequence[Load], microseconds: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """The cost of a tick, a worker, a player and a row; and each reading as those would have it.

    It is relative errors that are made least, or the largest load would decide alone.
    """
    from scipy.optimize import nnls  # Slow to import, and the players and workers never need it.

    terms = np.array([(1, load.workers, load.players, load.rows) for load in loads], float)
    costs, _ = nnls(terms / np.array(microseconds)[:, None], np.ones(len(loads)))
    return costs, terms @ costs


def show_costs(address: str, seconds: float, *, training: bool) -> None:
    loads = [load._replace(training=training) for load in GRID]
    measured = [measure(address, load, seconds).microseconds for load in loads]
    costs, fitted = fit(loads, measured)
    rows = [
        (load.players, load.rows, load.workers, f"{reading:,.0f}", f"{line:,.0f}")
        for load, reading, line in zip(loads, measured, fitted, strict=True)
    ]
    output.table(("players", "rows", "workers", "µs a tick", "fitted"), rows)
    print("µs: {:.0f} a tick, {:.0f} a worker, {:.0f} a player, {:.3f} a row".format(*costs))


def show_saturation(address: str, seconds: float) -> None:
    """More and more matches of simple_spread, whose fast form leaves the workers little to do."""
    rows = []
    for training in (False, True):
        for matches in (1, 2, 4, 8):
            load = Load(3, 16, matches=matches, env="mpe/simple_spread-v4", training=training)
            ticks, server, others = reading = measure(address, load, seconds)
            figures = (f"{each:,.0f}" for each in (ticks, ticks * load.rows, reading.microseconds))
            work = "training" if training else "playing"
            rows.append((work, matches, *figures, f"{server:.0%}", f"{others:.0%}"))
    output.table(("work", "matches", "ticks/s", "rows/s", "µs a tick", "server", "others"), rows)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["playing", "training", "saturation"])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each reading")
    parser.add_argument("--ray", metavar="ADDRESS", help="a cluster whose nodes have this file")
    return parser.parse_args()


def main() -> None:
    asked = _parse()
    with marl_server.serve(envs={"blank": f"{__file__}:Blank"}, ray=asked.ray) as server:
        if asked.case == "saturation":
            show_saturation(server.address, asked.seconds)
        else:
            show_costs(server.address, asked.seconds, training=asked.case == "training")
    print(machine.describe())


if __name__ == "__main__":
    main()
