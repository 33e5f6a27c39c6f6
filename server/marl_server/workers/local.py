"""A worker in a process on this machine."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
from typing import Any, Self

from marl import children
from marl.errors import ArenaError
from marl_server.workers.frames import HEADER, frame

_STANDARD_ERROR = 2


class LocalWorker:
    """Runs one call of `process.Host` at a time: `send` it, then `receive` its result."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._busy = False

    @classmethod
    async def start(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=1 << 26)
            process = subprocess.Popen(
                children.python_command("marl_server.workers.process", str(theirs.fileno())),
                env=children.environment(children.python_environment(threads=1)),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=_STANDARD_ERROR,  # What an env prints must not spoil a command's output.
                start_new_session=True,  # Ctrl-C is for the server, which still needs its workers.
            )
        return cls(process, reader, writer)

    @property
    def idle(self) -> bool:
        return not self._busy and self._process.poll() is None

    def send(self, method: str, *arguments: object) -> None:
        self._busy = True
        self._writer.write(frame((method, arguments)))

    async def receive(self) -> Any:
        try:
            header = await self._reader.readexactly(HEADER.size)
            result = pickle.loads(await self._reader.readexactly(*HEADER.unpack(header)))
        except (asyncio.IncompleteReadError, ConnectionError):
            self.kill()
            code = self._process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ArenaError(f"the env's worker process died ({cause})") from None
        self._busy = False
        if isinstance(result, ArenaError):
            raise result
        return result

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with self._process:  # Closes its pipe and waits for it.
            self._writer.close()
