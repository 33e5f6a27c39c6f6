"""A worker in a process on this machine."""

import asyncio
import pickle
import signal
import socket
import subprocess
import time
from typing import Any, Self

from marl.errors import ArenaError
from marl.system.memory import OUT_OF_MEMORY
from marl.system.processes import Reaper, environment, python_command, python_environment
from marl_server.sessions.timers import timeout
from marl_server.workers.worker import HEADER, WorkerLostError, frame

_STANDARD_ERROR = 2
_START_SECONDS = 120.0
_TRACEBACK_SECONDS = 1.0


class LocalWorker:
    """Implements `Worker`."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._reaper = Reaper(process)
        self._started = self._busy = self._killed = False
        self._called_at = 0.0
        self._header = b""  # Kept here, since a read may be cancelled before its body.

    @classmethod
    async def start(cls, memory: int) -> Self:
        """`memory` is the most bytes that it may take."""
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)  # Whatever `setdefaulttimeout` has been given.
            reader, writer = await asyncio.open_connection(sock=ours, limit=1 << 26)
            arguments = str(theirs.fileno()), str(int(memory))
            process = subprocess.Popen(
                python_command("marl_server.workers.host", *arguments),
                env=environment(python_environment(threads=1)),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,  # What an env prints must not spoil a command's output.
                start_new_session=True,  # Ctrl-C is for the server, which still needs its workers.
            )
        return cls(process, reader, writer)

    @property
    def idle(self) -> bool:
        return not self._busy and self._process.poll() is None

    def send(self, method: str, *arguments: object) -> None:
        self._busy, self._called_at = True, time.monotonic()
        if not self._writer.is_closing():  # Then it has died, as `receive` will say.
            self._writer.write(frame((method, arguments)))

    async def receive(self, seconds: float) -> Any:
        if self._killed:
            raise WorkerLostError("the env's worker process was ended")
        try:
            if not self._started:
                await self._read(_START_SECONDS)
                self._started, self._called_at = True, time.monotonic()
            result = await self._read(self._called_at + seconds - time.monotonic())
        except TimeoutError:
            raise TimeoutError(await self._interrupt()) from None
        self._busy = False
        if isinstance(result, ArenaError):
            raise result
        return result

    def kill(self) -> None:
        self._killed = True
        self._reaper.kill()
        self._writer.close()

    async def _read(self, seconds: float) -> Any:
        try:
            async with timeout(seconds):
                self._header = self._header or await self._reader.readexactly(HEADER.size)
                body = await self._reader.readexactly(*HEADER.unpack(self._header))
        except (asyncio.IncompleteReadError, ConnectionError):
            self.kill()
            if (code := self._process.returncode) == OUT_OF_MEMORY:
                raise MemoryError from None
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerLostError(f"the env's worker process died ({cause})") from None
        self._header = b""
        return pickle.loads(body)

    async def _interrupt(self) -> str:
        """Kill the worker, and return the traceback of where it hung, if it can give one."""
        self._process.send_signal(signal.SIGINT)
        try:
            where = await self._read(_TRACEBACK_SECONDS)
        except (TimeoutError, MemoryError, WorkerLostError):
            return ""
        finally:
            self.kill()
        return str(where) if isinstance(where, ArenaError) else ""
