"""Does a crowded server serve everyone, and keep its size while matches come and go?

25 lanes each create a match of 20 players, delete it in mid-play, and create the next. Meanwhile
one client asks for endless batches, and reads none.
"""

import argparse
import itertools
import multiprocessing
import statistics
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any

import numpy as np
import psutil

import marl_client
from benchmarks.speed import machine
from benchmarks.speed.work.servers import MARL, listening
from marl.agent import RandomAgent
from marl.v1.replay_pb2 import SampleRequest
from marl.v1.replay_pb2_grpc import ReplayServiceStub
from marl_client.play import EndedEarlyError

LANES, SEATS, PROCESSES = 25, 20, 5
TURNS = 30
"""After which a match is deleted."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crowd", description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    minutes = parser.parse_args().minutes
    spawn = multiprocessing.get_context("spawn")
    turns, matches = (spawn.RawArray("q", size) for size in (LANES * SEATS, LANES))

    with (
        listening(MARL, "serve", "--listen", "127.0.0.1:0", log=subprocess.DEVNULL) as (
            address,
            pid,
        ),
        marl_client.connect(address) as client,
    ):
        stalled = _stall(client)
        crowd = [
            spawn.Process(target=_lanes, args=(address, first, turns, matches), daemon=True)
            for first in range(PROCESSES)
        ]
        for process in crowd:
            process.start()
        print("minute  server MB  matches so far  turns of a player: least, median, most")
        for minute in range(1, minutes + 1):
            before, sizes = np.array(turns), []
            for _ in range(60):
                time.sleep(1)
                sizes.append(psutil.Process(pid).memory_info().rss / 1e6)
            least, median, most = np.quantile(np.array(turns) - before, (0, 0.5, 1))
            print(
                f"{minute:6}  {statistics.median(sizes):9.1f}  {sum(matches):14}  "
                f"{least:.0f}, {median:.0f}, {most:.0f}",
                flush=True,
            )
        print(f"the stalled reader's stream is {'open' if stalled.is_active() else 'closed'}")
        for process in crowd:
            process.kill()
    print(machine.describe())


def _stall(client: marl_client.Client) -> Any:
    client.create_table("stalled", 1000).remember({"x": np.zeros((1000, 1000), np.uint8)})
    request = SampleRequest(name="stalled", batch_size=256, count=2**62)
    return ReplayServiceStub(client._connection.channel).Sample(request)


def _lanes(address: str, first: int, turns: Any, matches: Any) -> None:
    lanes = [
        threading.Thread(target=_lane, args=(address, lane, turns, matches))
        for lane in range(first, LANES, PROCESSES)
    ]
    for lane in lanes:
        lane.start()
    for lane in lanes:
        lane.join()


def _lane(address: str, lane: int, turns: Any, matches: Any) -> None:
    enough = threading.Event()

    class Counting(RandomAgent):
        def act(self, rows: Any) -> Any:
            turns[lane * SEATS + self.setup.seat.index] += 1
            if self.step >= TURNS:
                enough.set()
            return super().act(rows)

    def play(name: str, seat: int) -> None:
        with marl_client.connect(address) as own, suppress(EndedEarlyError):
            own.play(Counting, name, f"agent_{seat}")

    with marl_client.connect(address) as client:
        for name in (f"lane{lane}-{count}" for count in itertools.count()):
            client.create_match("mpe/simple_spread-v4", name=name, kwargs={"N": SEATS})
            players = [threading.Thread(target=play, args=(name, seat)) for seat in range(SEATS)]
            for player in players:
                player.start()
            enough.wait()
            client.delete_match(name)
            for player in players:
                player.join()
            enough.clear()
            matches[lane] += 1


if __name__ == "__main__":
    main()
