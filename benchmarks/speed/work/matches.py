"""Our matches, with a random agent in a process of its own for each seat."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

import marl_arena
import marl_server

_EPISODES_PER_COPY = 6
_POLL_SECONDS = 0.02


def steps(env_id: str, **options: Any) -> float:
    """Steps a second, from the first tick to the last."""
    played = marl_arena.evaluate(env_id, seat={"*": "random"}, seed=0, progress=False, **options)
    return played.steps / played.seconds


def shared_steps(env_id: str, **options: Any) -> float:
    """The same on a shared server, which its agents reach over gRPC alone."""
    with marl_server.serve() as server:
        return steps(env_id, server=server.address, **options)


def megabytes(env_id: str, copies: int) -> float:
    """Peak memory beyond that of one copy, whose interpreters would hide how the rest grows."""
    one = _peak_bytes(env_id, 1)
    return (_peak_bytes(env_id, copies) - one) / 1e6


def _peak_bytes(env_id: str, copies: int) -> int:
    peak = 0
    with ThreadPoolExecutor() as pool:
        # One worker at any size, since another would add a whole interpreter.
        match = pool.submit(
            steps, env_id, copies=copies, episodes=_EPISODES_PER_COPY * copies, workers=1
        )
        while not match.done():
            peak = max(peak, _resident_bytes())
            time.sleep(_POLL_SECONDS)
    match.result()
    return peak


def _resident_bytes() -> int:
    """Of the server, which is in this process, its workers and the agents."""
    server, total = psutil.Process(), 0
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
