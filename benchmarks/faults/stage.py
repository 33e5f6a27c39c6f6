"""A server, its players and the relays between them, as processes that can be made to fail."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.speed.work.servers import MARL
from marl_arena.checks.client_under_test import Relay

TOYS = Path(__file__).with_name("toys.py")
PATIENCE_SECONDS = 2.0
"""Of a move's clock and of a worker's step. The longest freezes outlast it."""


class Player:
    """A bot's process, which reaches the server through a relay of its own."""

    def __init__(self, bot: str, ticket: str, port: int, log: Path) -> None:
        self.relay, self._log = Relay(port), log
        flags = ("--server", self.relay.address, "--ticket", ticket)
        self._command = (sys.executable, "-m", "marl_client", f"{TOYS}:{bot}", *flags)
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.process = psutil.Popen(self._command, stdout=log, stderr=log)

    def close(self) -> None:
        kill(self.process)
        self.relay.close()


class Server:
    """A `marl serve` with a data folder, which always comes back at the same address."""

    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address, self._folder = f"127.0.0.1:{self.port}", folder
        self.start()

    def start(self) -> None:
        flags = ("--listen", self.address, "--data", self._folder / "data")
        limits = {"MARL_LIMITS": f"save_seconds=0.5,step_seconds={PATIENCE_SECONDS}"}
        with (self._folder / "server.log").open("ab") as log:
            self.process = psutil.Popen(
                [MARL, "serve", *flags, "--env", f"march={TOYS}:March"],
                env=os.environ | limits,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with self.process.stdout as output:
            if not output.readline().startswith(b"listening"):
                raise RuntimeError(f"the server did not start: see {log.name}")

    def workers(self) -> list[psutil.Process]:
        """Oldest first."""
        found = []
        for child in self.process.children():
            with suppress(psutil.Error):
                found += [child] * ("marl_server.workers.host" in child.cmdline())
        return sorted(found, key=lambda child: child.pid)

    def close(self) -> None:
        kill(self.process)


def kill(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()
    if isinstance(process, psutil.Popen):
        process.wait()


def freeze(process: psutil.Process, seconds: float) -> None:
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        time.sleep(seconds)
        process.resume()
