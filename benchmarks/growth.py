"""Does a cost grow faster than its job? Each figure is taken at one and at ten times the size.

python -m benchmarks.growth
"""

import itertools
import json
import queue
import subprocess
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

import marl_arena
from benchmarks import coordinator
from benchmarks.speed import machine
from benchmarks.speed.work.servers import MARL, listening
from marl.agent import LessonRequest
from marl.errors import ArenaError
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl.wire.play import encode_request
from marl_arena.cli import output
from marl_arena.runs import metrics, plots
from marl_arena.runs.run import Run
from marl_client import connect
from marl_client.client import open_connection
from marl_client.services import TournamentClient

_POLL_SECONDS = 0.1
_JOINING_PLAYERS = 300


def game_milliseconds(entrants: int, games: int = 300) -> float:
    """The CPU time of the server and the command for one game of a tic-tac-toe round robin.

    It is the mean over the first `games` after all have joined. Each game is a match of its own.
    """
    all_joined = threading.Event()

    def lowest(observation: Any, mask: Any) -> Any:
        all_joined.wait()
        return mask.argmax()

    def measure(folder: Path, server: psutil.Process) -> float:
        def cpu_seconds() -> float:  # The entrants are threads too, and are left out.
            own = psutil.Process().threads()
            command = next(thread for thread in own if thread.id == command_thread)
            return sum(server.cpu_times()[:2]) + command.user_time + command.system_time

        _wait_until((folder / "tournament.json").exists)
        name = json.loads((folder / "tournament.json").read_text())["name"]
        connection = open_connection(address, None)
        tournament = TournamentClient(connection, name)
        try:
            _wait_until(lambda: any(folder.parent.glob("data/*.sqlite")))
            _wait_until(lambda: all(one.connected for one in tournament.status().entrants))
            before = cpu_seconds()
            all_joined.set()
            _wait_until(lambda: any(tournament.games(after=games - 1)))
            return 1000 * (cpu_seconds() - before) / tournament.status().games
        finally:
            all_joined.set()
            tournament.stop()
            connection.channel.close()

    players = {f"bot{number}": lowest for number in range(entrants)}
    command_thread = threading.get_native_id()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        serve = MARL, "serve", "--listen", "127.0.0.1:0", "--data", f"{scratch}/data"
        with listening(*serve, log=subprocess.DEVNULL) as (address, pid):
            folder = Path(scratch, "cup")
            reading: Future[float] = threads.submit(measure, folder, psutil.Process(pid))
            with suppress(ArenaError):  # It is stopped once the reading is taken.
                marl_arena.tournament(
                    "classic/tictactoe-v3",
                    players,
                    blocks=1,
                    move_time=1000,
                    concurrency=2,
                    out=folder,
                    server=address,
                    progress=False,
                )
            return reading.result()


def joining_milliseconds(players: int) -> float:
    """The server's CPU time per player, from the first Join until all have their first turn."""
    serve = MARL, "serve", "--listen", "127.0.0.1:0", "--env", f"blank={coordinator.__file__}:Blank"
    with listening(*serve, log=subprocess.DEVNULL) as (address, pid), connect(address) as client:
        server, readings = psutil.Process(pid), []
        for _ in range(_JOINING_PLAYERS // players):  # The system counts CPU time in coarse ticks.
            client.create_match("blank", name="crowd", kwargs={"N": players}, copies=16)
            with open_connection(address, None).channel as channel:
                before = sum(server.cpu_times()[:2])
                _seat(MatchServiceStub(channel), players)
                readings.append((sum(server.cpu_times()[:2]) - before) / players)
                client.delete_match("crowd")
    return 1000 * fmean(readings)


def _seat(matches: MatchServiceStub, players: int) -> None:
    ready = pb.PlayRequest(ready=pb.Ready(lessons=encode_request(LessonRequest())))
    streams = []
    for number in range(players):
        requests = queue.SimpleQueue[pb.PlayRequest]()
        streams.append(stream := matches.Play(iter(requests.get, None)))
        requests.put(pb.PlayRequest(join=pb.Join(match="crowd", seats=[f"agent_{number}"])))
        next(stream)
        requests.put(ready)
    assert all(next(stream).HasField("turn") for stream in streams)


def ending_megabytes(steps: int) -> float:
    """The most that is allocated at once to draw a run's pictures, as at its end, and compare it.

    Its metrics are those of tic-tac-toe in 32 copies: four games end in each tick.
    """
    with tempfile.TemporaryDirectory() as folder:
        seats = {"*": "random"}
        marl_arena.train(
            "classic/tictactoe-v3",
            seat=seats,
            steps=320,
            out=folder,
            eval_episodes=0,
            progress=False,
        )
        run = Run.open(Path(folder))
        for seat in run.env.seats:
            ticks = (
                metrics.series(at, seat, "return", [1, 1, 0, -1]) for at in range(352, steps, 32)
            )
            metrics.append(run.metrics, itertools.chain.from_iterable(ticks))
        tracemalloc.start()
        try:
            plots.draw(run)
            marl_arena.compare({"run": folder}, out=Path(folder, "compare.png"))
            return tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()


def _wait_until(condition: Callable[[], bool], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the benchmark has been stuck for {seconds:g} s")
        time.sleep(_POLL_SECONDS)


class Figure(NamedTuple):
    name: str
    measure: Callable[[int], float]
    """The cost at a size."""
    size: int
    unit: str
    """What the size counts."""


FIGURES = [
    Figure("ms of the server's CPU to seat a player", joining_milliseconds, 10, "players"),
    Figure("ms of CPU for a tournament's game", game_milliseconds, 20, "entrants"),
    Figure("MB to draw and compare a run's curves", ending_megabytes, 1_000_000, "steps"),
]


def main() -> None:
    rows = []
    for name, measure, size, unit in FIGURES:
        small, large = measure(size), measure(10 * size)
        sizes = f"{size:,} and {10 * size:,} {unit}"
        rows.append((name, sizes, f"{small:.3g}", f"{large:.3g}", f"{large / small:.2f}"))
    output.table(("cost", "sizes", "at 1x", "at 10x", "ratio"), rows)
    print(machine.describe())


if __name__ == "__main__":
    main()
