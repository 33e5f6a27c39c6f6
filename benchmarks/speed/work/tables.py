"""Our tables, on a server in another process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import psutil

import marl_client
from benchmarks.speed.work.experience import BATCH_SIZE, chunks
from benchmarks.speed.work.servers import MARL, listening
from benchmarks.speed.work.timing import per_second

_WARM_UP_ROWS = 10_000


def batches(rows: int, seconds: float) -> float:
    """Batches a second."""
    with _server() as (client, _):
        _fill(client, "memory", rows)
        with closing(client.table("memory").batches(BATCH_SIZE)) as stream:
            return per_second((1 for _ in stream), seconds)


def megabytes(rows: int) -> float:
    """What a full table adds to the server's resident memory."""
    with _server() as (client, server):
        _fill(client, "first", _WARM_UP_ROWS)  # Pays for what the server allocates only once.
        before = server.memory_info().rss
        _fill(client, "memory", rows)
        return (server.memory_info().rss - before) / 1e6


@contextmanager
def _server() -> Iterator[tuple[marl_client.Client, psutil.Process]]:
    with (
        listening(MARL, "serve", "--listen", "127.0.0.1:0") as (address, pid),
        marl_client.connect(address) as client,
    ):
        yield client, psutil.Process(pid)


def _fill(client: marl_client.Client, name: str, rows: int) -> None:
    table = client.create_table(name, capacity=rows)
    for chunk in chunks(rows):
        table.remember(chunk)
