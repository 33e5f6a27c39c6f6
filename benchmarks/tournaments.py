"""How fast tournaments are played, and whether a crowded one charges an honest entrant.

python -m benchmarks.tournaments
"""

import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import OperationalError, connect
from typing import Any

import marl_arena
from marl.system.processes import cores
from marl_arena.cli import output

BOTS = Path(__file__).parents[1] / "examples/bots"
TICTACTOE = {"perfect": BOTS / "tictactoe_perfect.py", "lowest": BOTS / "lowest.py"}
CLASS = 30


@dataclass(frozen=True)
class Reading:
    games: int
    forfeits: int
    seconds: float
    """All that the call took."""
    rate: float
    """Games a second, from when the first were stored until the last were."""


def measure(env: str, entrants: dict[str, Any], **options: Any) -> Reading:
    first_seen: dict[int, float] = {}
    over = threading.Event()

    def watch(store: Path) -> None:
        while not over.wait(0.02):
            if games := _stored(store):
                first_seen.setdefault(games, time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        watcher = threading.Thread(target=watch, args=[Path(folder, "tournament.sqlite")])
        watcher.start()
        began = time.perf_counter()
        try:
            result = marl_arena.tournament(env, entrants, out=folder, seed=0, replays=0, **options)
        finally:
            over.set()
            watcher.join()
        seconds = time.perf_counter() - began
    first, last = min(first_seen), max(first_seen)
    rate = (last - first) / (first_seen[last] - first_seen[first])
    return Reading(result.games, sum(one.forfeits for one in result.standings), seconds, rate)


def _stored(store: Path) -> int:
    try:
        with closing(connect(f"{store.as_uri()}?mode=ro", uri=True)) as database:
            return database.execute("SELECT max(id) FROM games").fetchone()[0] or 0
    except OperationalError:  # It is not there yet.
        return 0


def cases() -> Iterator[tuple[str, Reading, int]]:
    """Each with the least games a second that it is to reach."""
    env = "classic/tictactoe-v3"
    yield "tic-tac-toe, on the clock", measure(env, TICTACTOE, blocks=300), 50
    unclocked = measure(env, TICTACTOE, blocks=5000, move_time=0, copies=256)
    yield "tic-tac-toe, no clock, 256 copies", unclocked, 1000
    kinds = itertools.cycle([BOTS / "connect_four_blocker.py", BOTS / "lowest.py", "random"])
    students = {f"student{number}": next(kinds) for number in range(CLASS)}
    crowded = measure("classic/connect_four-v3", students, blocks=1)
    yield f"connect four, {CLASS} entrants", crowded, 0


def main() -> int:
    rows, all_met = [], True
    for name, reading, least in cases():
        met = reading.rate >= least and not reading.forfeits
        target = f"{least:,} games/s" if least else "no forfeit"
        figures = f"{reading.games:,}", f"{reading.seconds:.1f}", f"{reading.rate:,.0f}"
        rows.append((name, *figures, reading.forfeits, target, "met" if met else "MISSED"))
        all_met &= met
    print(f"on {cores()} cores; games/s leaves out the start-up")
    output.table(("case", "games", "seconds", "games/s", "forfeits", "target", ""), rows)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
