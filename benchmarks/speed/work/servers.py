"""Running a server in another process."""

import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MARL = str(Path(sysconfig.get_path("scripts"), "marl"))


@contextmanager
def listening(*command: str, log: int | None = None) -> Iterator[tuple[str, int]]:
    """The address and the pid of a command that prints `listening on HOST:PORT` when ready."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
        try:
            ready = next(line for line in server.stdout or () if line.startswith("listening on"))
            yield ready.split()[-1], server.pid
        finally:
            server.terminate()
