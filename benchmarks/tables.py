"""What does a team's table take for an Atari transition, and how quickly is it drawn from?

python -m benchmarks.tables memory [--rows 1000000]
python -m benchmarks.tables drawing

A team's table stores each observation once. `drawing` compares it with a table that has the same
rows whole, in spells that alternate. The server has a process of its own. It needs Linux.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import marl_client
from benchmarks.speed import machine
from benchmarks.speed.work.servers import MARL, listening
from marl import LessonRequest, View
from marl.agent import RandomAgent
from marl.replay.buffer import ReplayBuffer
from marl.system.memory import keep_freed_memory
from marl_arena.cli import output
from marl_client.client import open_connection
from marl_client.services import MatchClient

MOST_BYTES = 8 * 2**30 / 1e6
MOST_FOR_A_CHECKPOINT = 0.1
MOST_SLOWDOWN = 0.15
_COPIED_ROWS = 500


class Screen(gymnasium.Env):
    """Atari's frames once they are shrunk, in episodes as long as a random player's at Pong."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(800, 1000)
        self.frame = self.np_random.integers(256, size=(84, 84), dtype=np.uint8)
        return self.frame, {}

    def step(self, action):
        self.left -= 1
        self.frame = self.frame + 1
        return self.frame, 0.0, self.left == 0, False, {}


class Case(NamedTuple):
    env: str
    seats: int
    copies: int
    view: View | None
    rows: int
    batch_size: int
    n_step: int = 1


ATARI = Case("screen", 1, 64, View(frames=4), 20_000, 32)
CASES = {
    "4 floats": Case("CartPole-v1", 1, 1024, None, 100_000, 256),
    "18 floats": Case("mpe/simple_spread-v4", 3, 1024, None, 1_000_000, 256),
    "4 frames of 84 × 84": ATARI,
    "the same, n_step=8": ATARI._replace(n_step=8),
}


class Server:
    def __init__(self, address: str, pid: int) -> None:
        connection, self._pid = open_connection(address, None), pid
        self.client, self.matches = marl_client.Client(connection), MatchClient(connection)

    def fill(self, case: Case, name: str) -> marl_client.tables.Table:
        """Play a match that gives its table a fifth more rows than it holds."""

        class Player(RandomAgent):
            lessons, view = LessonRequest(rate=0, capacity=case.rows, n_step=case.n_step), case.view

        steps = int(1.2 * case.rows / case.seats)
        self.client.create_match(case.env, name=name, copies=case.copies, steps=steps)
        self.client.play(Player, name)
        return self.client.table(f"{name}/{self.matches.get(name).seats[0]}")

    def memory(self, name: str) -> int:
        found = re.search(rf"{name}:\s*(\d+) kB", Path(f"/proc/{self._pid}/status").read_text())
        assert found
        return 1024 * int(found[1])


@contextmanager
def serving() -> Iterator[Server]:
    flags = "--listen", "127.0.0.1:0", "--env", f"screen={__file__}:Screen"
    with listening(MARL, "serve", *flags, log=subprocess.DEVNULL) as started:
        server = Server(*started)
        with server.client:
            yield server


class Memory(NamedTuple):
    """In bytes."""

    table: int
    """What the full table adds to the server's resident memory."""
    checkpoint: int
    """What the server's peak adds to that, once a checkpoint has been taken and sent."""
    file: int


def memory(server: Server, rows: int) -> Memory:
    server.fill(ATARI._replace(rows=500), "first")  # Pays for what is allocated only once.
    before = server.memory("VmRSS")
    server.fill(ATARI._replace(rows=rows), "memory")
    full = server.memory("VmRSS")
    file = sum(len(chunk.data) for chunk in server.matches.snapshot("memory"))
    return Memory(full - before, server.memory("VmHWM") - full, file)


class Drawing(NamedTuple):
    """Seconds for a batch."""

    whole: float
    once: float
    slowdown: float
    """The median over the pairs of spells."""


def drawing(server: Server, case: Case, spells: int, seconds: float) -> dict[str, Drawing]:
    once = server.fill(case, "once")
    whole, rng = server.client.create_table("whole", case.rows), np.random.default_rng(0)
    chunks = server.matches.snapshot("once")
    buffer = ReplayBuffer.from_bytes(b"".join(c.data for c in chunks if "tables/" in c.path))
    whole_buffer = ReplayBuffer(case.rows)
    while whole_buffer.inserted < buffer.inserted:
        whole.remember(rows := buffer.sample(_COPIED_ROWS, rng).columns)
        whole_buffer.add(rows)

    def by_client(table: marl_client.tables.Table) -> float:
        with closing(table.batches(case.batch_size)) as batches:
            for _ in range(2):  # The first is asked for by itself.
                next(batches)
            return _seconds_each(partial(next, batches), seconds)

    def in_server(table: ReplayBuffer) -> float:
        return _seconds_each(partial(table.sample, case.batch_size, rng), seconds / 4)

    results = {
        "a client, with `batches`": _compare(by_client, whole, once, spells),
        "the server's own part": _compare(in_server, whole_buffer, buffer, spells),
    }
    whole.delete()
    server.matches.delete("once")
    return results


def _compare(measure: Callable[[Any], float], whole: object, once: object, spells: int) -> Drawing:
    pairs = [(measure(whole), measure(once)) for _ in range(spells)]
    slowdown = median(after / before for before, after in pairs) - 1
    return Drawing(median(p[0] for p in pairs), median(p[1] for p in pairs), slowdown)


def _seconds_each(draw: Callable[[], object], seconds: float) -> float:
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds or not count:
        draw()
        count += 1
    return elapsed / count


def show_memory(server: Server, rows: int) -> bool:
    """Returns whether the targets are met."""
    table, checkpoint, file = memory(server, rows)
    sizes = {"the table": table, "a checkpoint adds": checkpoint, "the checkpoint's files": file}
    cells = [(name, f"{n / 2**30:.3f}", f"{n / rows:,.0f}") for name, n in sizes.items()]
    output.table((f"{rows:,} Atari transitions", "GiB", "bytes a transition"), cells)
    return table / rows <= MOST_BYTES and checkpoint <= MOST_FOR_A_CHECKPOINT * table


def show_drawing(server: Server) -> bool:
    """Returns whether a client's draws meet the target."""
    cells, met = [], True
    for name, case in CASES.items():
        results = drawing(server, case, spells=40, seconds=0.15)
        met &= next(iter(results.values())).slowdown <= MOST_SLOWDOWN
        cells += [
            (
                name,
                case.batch_size,
                who,
                f"{1e6 * whole:,.0f}",
                f"{1e6 * once:,.0f}",
                f"{more:+.0%}",
            )
            for who, (whole, once, more) in results.items()
        ]
    output.table(("observation", "batch", "time of", "whole, µs", "once, µs", "change"), cells)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("case", choices=["memory", "drawing"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="for `memory`")
    asked = parser.parse_args()
    keep_freed_memory()  # As the server does.
    with serving() as server:
        met = show_memory(server, asked.rows) if asked.case == "memory" else show_drawing(server)
    print(machine.describe())
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
