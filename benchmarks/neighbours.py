"""Does one client's large work hold up the others, and how much memory does it take?

python -m benchmarks.neighbours [tournament | stalls] [--megabytes 100]

Each reading has a server of its own, in another process. A stall is the time between two turns of
its event loop, which a task that sleeps for a millisecond at a time measures.
"""

import argparse
import asyncio
import multiprocessing
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

import marl_arena
import marl_client
import marl_server
from benchmarks.speed import machine
from marl.agent import Agent, Lesson, LessonRequest, RandomAgent, Report
from marl_arena.cli import output
from marl_client.client import open_connection
from marl_client.services import MatchClient
from marl_server.server import _loop

LARGE_ROW, SMALL_ROW = 28_000, 20
MOVE_SECONDS = 0.1
_BOTS = Path(__file__).parents[1] / "examples/bots"
_NAP_SECONDS = 0.001
_TRANSITION_BYTES = 41  # All but its observations.


class Reading(NamedTuple):
    stall: float
    """The longest, in seconds."""
    memory: int
    """The server's peak, in bytes, beyond what it held before."""


class Server(NamedTuple):
    address: str
    pipe: Connection

    def measure(self, work: Callable[[], object]) -> Reading:
        self.pipe.send("begin")
        self.pipe.recv()
        work()
        self.pipe.send("end")
        return Reading(*self.pipe.recv())


@contextmanager
def watched_server(**limits: object) -> Iterator[Server]:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    with tempfile.TemporaryDirectory() as data:
        process = spawn.Process(target=_serve, args=(theirs, data, limits))
        process.start()
        try:
            yield Server(ours.recv(), ours)
        finally:
            process.kill()
            process.join()


def _serve(pipe: Connection, data: str, limits: dict[str, object]) -> None:
    longest = 0.0

    async def watch() -> None:
        nonlocal longest
        while True:
            began = time.perf_counter()
            await asyncio.sleep(_NAP_SECONDS)
            longest = max(longest, time.perf_counter() - began - _NAP_SECONDS)

    server = marl_server.serve(envs={"wide": f"{__file__}:Wide"}, data=data, limits=limits)
    asyncio.run_coroutine_threadsafe(watch(), _loop())
    pipe.send(server.address)
    while pipe.recv():
        before, longest = _memory("VmRSS"), 0.0
        pipe.send("begun")
        pipe.recv()
        pipe.send((longest, _memory("VmHWM") - before))


def _memory(name: str) -> int:
    """From Linux's own account. `ru_maxrss` would begin at the parent's peak."""
    found = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


class Wide(gymnasium.Env):
    """An observation and the next make a row of about `row` bytes."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, row):
        self.observation_space = gymnasium.spaces.Box(0, 255, (row // 2,), np.uint8)

    def reset(self, *, seed=None, options=None):
        return np.ones(self.observation_space.shape, np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def _rows(size: int, row: int) -> dict[str, np.ndarray]:
    return {"x": np.ones((max(1, size // row), row), np.uint8)}


def _filled(client: marl_client.Client, size: int, row: int, exponent: float = 0.6):
    """A full table. It is filled a little at a time, so that the server has had no peak yet."""
    table = client.create_table("t", size // row, priority_exponent=exponent)
    while len(table) < table.capacity:
        table.remember(_rows(1 << 19, row))
    return table


def draw(size: int, row: int, exponent: float = 0.6) -> Reading:
    with watched_server() as server, marl_client.connect(server.address) as client:
        table = _filled(client, size, row, exponent)
        return server.measure(lambda: table.sample(size // row))


def insert(size: int, row: int) -> Reading:
    with watched_server() as server, marl_client.connect(server.address) as client:
        table = _filled(client, size, row)
        return server.measure(lambda: table.remember(_rows(size, row)))


def prioritise(size: int) -> Reading:
    with watched_server() as server, marl_client.connect(server.address) as client:
        table = _filled(client, size, SMALL_ROW)
        ids = np.random.default_rng(0).permutation(table.capacity)
        return server.measure(lambda: table.update_priorities(ids, ids % 7))


def save(size: int) -> Reading:
    """The table is saved to the data folder again and again, while a writer overwrites it."""

    def overwrite() -> None:
        for _ in range(3 * size >> 19):
            table.remember(_rows(1 << 19, SMALL_ROW))

    with watched_server(save_seconds=0.2) as server, marl_client.connect(server.address) as client:
        table = _filled(client, size, SMALL_ROW)
        return server.measure(overwrite)


def lessons(size: int, row: int) -> Reading:
    """Every turn has a lesson of this size, and every answer its priorities."""

    class Greedy(RandomAgent):
        lessons = LessonRequest(
            batch_size=size // (row + _TRANSITION_BYTES),
            capacity=10,
            warmup=0,
            priority_exponent=0.6,
        )

        def learn(self, lesson: Lesson) -> Report:
            return Report(priorities=np.ones(len(lesson.transitions)))

    with watched_server() as server, marl_client.connect(server.address) as client:
        client.create_match("wide", name="m", kwargs={"row": row}, steps=3)
        return server.measure(lambda: client.play(Greedy, "m"))


def checkpoint(size: int, *, of_table: bool) -> Reading:
    """A snapshot is fetched, its match deleted, and another made from it."""

    class Heavy(RandomAgent):
        lessons = LessonRequest(rate=0, capacity=size // LARGE_ROW if of_table else 1)

        def save(self) -> dict[str, bytes]:
            return {} if of_table else {"weights": bytes(size)}

    def restore() -> None:
        files: dict[str, bytearray] = {}
        for chunk in matches.snapshot("m"):
            files.setdefault(chunk.path, bytearray()).extend(chunk.data)
        matches.delete("m")
        matches.restore({path: bytes(data) for path, data in files.items()}, "again")

    with watched_server() as server:
        connection = open_connection(server.address, None)
        with marl_client.Client(connection) as client:
            matches, steps = MatchClient(connection), size // LARGE_ROW if of_table else 1
            kwargs = {"row": 2 * LARGE_ROW}  # The table keeps only one of a row's two observations.
            client.create_match("wide", name="m", kwargs=kwargs, copies=16, steps=steps)
            play: Callable[[], Agent] = partial(client.play, Heavy, "m")
            if of_table:
                play()
            return server.measure(restore if of_table else lambda: (play(), restore()))


CASES: dict[str, Callable[[int], Reading]] = {
    "a batch of large rows, uniform": partial(draw, row=LARGE_ROW, exponent=0),
    "a batch of large rows": partial(draw, row=LARGE_ROW),
    "a batch of small rows": partial(draw, row=SMALL_ROW),
    "adding large rows": partial(insert, row=LARGE_ROW),
    "adding small rows": partial(insert, row=SMALL_ROW),
    "new priorities for small rows": prioritise,
    "lessons of large rows": partial(lessons, row=LARGE_ROW),
    "lessons of small rows": partial(lessons, row=SMALL_ROW),
    "saving a table that is being overwritten": save,
    "a snapshot and a restore of a table": partial(checkpoint, of_table=True),
    "a snapshot and a restore of a player's state": partial(checkpoint, of_table=False),
}


class Contest(NamedTuple):
    games: int
    forfeits: int
    batches: int
    """That the neighbour drew meanwhile."""
    stall: float


def contest(size: int, row: int, blocks: int) -> Contest:
    """Two bots play tic-tac-toe on the clock, with no reserve, while a neighbour draws batches."""
    bots = {"perfect": _BOTS / "tictactoe_perfect.py", "lowest": _BOTS / "lowest.py"}
    over, results = threading.Event(), []

    def keep_drawing() -> int:
        batches = 0
        while not over.is_set():
            table.sample(size // row)
            batches += 1
        return batches

    def play(blocks: int) -> None:
        clock = {"move_time": MOVE_SECONDS, "reserve": 0}
        with tempfile.TemporaryDirectory() as out:
            options = {"blocks": blocks, "seed": 0, "server": server.address, "out": out}
            options |= {"replays": 0}
            results.append(marl_arena.tournament("classic/tictactoe-v3", bots, **clock, **options))

    with (
        watched_server() as server,
        marl_client.connect(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        table = _filled(client, size, row)
        drawing = pool.submit(keep_drawing)
        try:
            stall, _ = server.measure(lambda: play(blocks))
        finally:
            over.set()
        forfeits = sum(entrant.forfeits for entrant in results[0].standings)
        return Contest(results[0].games, forfeits, drawing.result(), stall)


def show_stalls(size: int) -> None:
    readings = {name: case(size) for name, case in CASES.items()}
    rows = [
        (name, f"{1000 * stall:,.0f}", f"{memory / 1e6:,.0f}")
        for name, (stall, memory) in readings.items()
    ]
    output.table((f"{size / 1e6:,.0f} MB as", "longest stall, ms", "more memory, MB"), rows)


def show_tournaments(size: int, blocks: int) -> bool:
    """Returns whether nobody forfeited."""
    contests = {row: contest(size, row, blocks) for row in (LARGE_ROW, SMALL_ROW)}
    rows = [(f"{row:,}", *one[:3], f"{1000 * one.stall:,.0f}") for row, one in contests.items()]
    output.table(("bytes a row", "games", "forfeits", "batches", "longest stall, ms"), rows)
    return not any(one.forfeits for one in contests.values())


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neighbours", description=__doc__)
    parser.add_argument("case", nargs="?", choices=["tournament", "stalls"], default="tournament")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--blocks", type=int, default=500, help="of each tournament")
    return parser.parse_args()


def main() -> int:
    asked = _parse()
    size, met = asked.megabytes * 10**6, True
    if asked.case == "stalls":
        show_stalls(size)
    else:
        met = show_tournaments(size, asked.blocks)
    print(machine.describe())
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
