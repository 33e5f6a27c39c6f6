"""Starts an agent in its own process, finds out why it stopped, and ends it."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import psutil

from marl.agent import Agent, Setup
from marl.errors import ArenaError, InputError
from marl.learners.common.devices import GPUClaim
from marl.system import processes
from marl.system.processes import Reaper, environment, python_command, python_environment
from marl.system.references import users_traceback
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch import guard
from marl_arena.launch.sandbox import GuardedProcess, Sandbox
from marl_client.client import open_stream
from marl_client.connection import Connection
from marl_client.play import play
from marl_server.sessions.sockets import LocalSockets

_LOG_BYTES = 4 << 20


class ProcessState(NamedTuple):
    code: int | None = None
    """Its exit status, which is negative for a signal. None while it runs."""
    stopped: bool = False
    error: str | None = None
    """The exception that it has reported, if any."""


class Process(ABC):
    """A running agent: on this machine, on a Ray cluster, or on a thread."""

    def __init__(self, who: str, log: Path) -> None:
        self.who, self._log = who, log

    @abstractmethod
    def state(self) -> ProcessState: ...

    @abstractmethod
    def exited(self, within: float = 0.0) -> bool: ...

    @abstractmethod
    def kill(self) -> None:
        """End it and whatever it started."""

    def breach(self) -> str | None:
        """Once it has ended, the limit that it broke: "it ran out of memory (limit 1 GiB)"."""
        return None

    def set_idle(self, is_idle: bool) -> None:  # noqa: B027
        """Say whether it has had no match since the last call. If so, a sandbox may pause it."""

    def trim_log(self) -> None:
        """Cut the middle out of a log that has grown large, so that no agent can fill the disk."""
        if self._log.exists() and self._log.stat().st_size > _LOG_BYTES:
            with self._log.open("a+b") as log:
                log.seek(-_LOG_BYTES // 64, os.SEEK_END)
                tail = log.read(_LOG_BYTES // 64)
                log.truncate(_LOG_BYTES // 4)
                log.write(b"\n[the log was cut here]\n" + tail)

    def failure(self) -> ArenaError | None:
        """What went wrong, if the process has exited with an error."""
        return self.cause() if self.state().code else None

    def cause(self) -> ArenaError:
        """Why the process has exited, for when it should not have."""
        who, (code, _, error) = self.who, self.state()
        if breach := self.breach():
            return ArenaError(f"{who}: {breach}")
        if error is not None:
            return (InputError if code == 2 else ArenaError)(f"{who}: {error}")
        how = f"died ({signal.strsignal(-code)})" if code and code < 0 else f"exited with {code}"
        tail = last_lines(self._log, 10, within_bytes=2_000)
        said = f". Its log {self._log} ends:\n" + "\n".join(tail) if tail else ", and said nothing"
        return ArenaError(f"{who} {how} before the match ended{said}")


class AgentProcess(Process):
    """A child process. Its log is named after `name`, or else after its first seat."""

    def __init__(
        self,
        spec: AgentSpec,
        server: str,
        ticket: str,
        logs: Path,
        *,
        threads: int,
        name: str | None = None,
        tls_ca: Path | None = None,
        sockets: LocalSockets | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        """`threads` is its share of the cores.

        `sockets` are those of the server, if it runs in this process.
        """
        processes.require_posix("starting an agent's process")
        processes.allow_many_files()
        super().__init__(spec.label, log_of(logs, name or spec.seats[0]))
        logs.mkdir(parents=True, exist_ok=True)
        self._owned, inherited = contextlib.ExitStack(), []
        scratch = Path(self._owned.enter_context(tempfile.TemporaryDirectory(prefix="marl-")))
        self._failure, self._breach_file = scratch / "failure", scratch / guard.BREACH
        self._breach: str | None = None
        variables = {"MARL_SERVER": server, "MARL_TICKET": ticket}
        if tls_ca:
            variables["MARL_TLS_CA"] = str(tls_ca)
        if spec.agent.kind == "command":
            command, folder = shlex.split(spec.agent.target), spec.agent.folder
            variables["MARL_DEVICE"] = "cpu" if spec.device == "auto" else spec.device
        else:
            arguments: dict[str, object] = {
                "agent": asdict(spec.agent),
                # From a sandbox only its log gets out.
                "failure": os.devnull if sandbox and sandbox.isolated else str(self._failure),
                "pythonpath": os.environ.get("PYTHONPATH", ""),
            }
            arguments |= {"settings": spec.settings, "device": spec.device, "trusted": spec.trusted}
            if sockets:
                key, theirs = self._owned.enter_context(sockets.pair())
                arguments["socket"], inherited = {"key": key, "fd": theirs.fileno()}, [theirs]
            command = python_command("marl_arena.launch.agent_main", _as_json(arguments))
            folder = None
            variables |= python_environment(threads)
            if spec.agent.kind == "learner":  # Or NumPy's threads would spin against torch's.
                variables["OPENBLAS_NUM_THREADS"] = "1"
        descriptors = [each.fileno() for each in inherited]
        with self._log.open("ab") as log:
            try:
                self._process: subprocess.Popen[bytes] = (
                    sandbox.start(spec.agent, command, folder, variables, descriptors, log, scratch)
                    if sandbox
                    else subprocess.Popen(
                        command,
                        cwd=folder,
                        env=environment(variables),
                        pass_fds=descriptors,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,  # Ctrl-C is for us: the agent still has to save.
                    )
                )
            except OSError as error:
                raise InputError(f"cannot start {spec.agent.text}: {error.strerror}") from None
            finally:
                for each in inherited:
                    each.close()
        self._reaper = self._process if sandbox else Reaper(self._process)
        self._gpu = GPUClaim()  # At once, before any other player is ready to choose.
        self._gpu.reserve(spec.device)

    def exited(self, within: float = 0.0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.returncode is not None

    def state(self) -> ProcessState:
        code, stopped = self._process.poll(), False
        if code is None:
            # A program that has changed its user may not be asked.
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        error = self._failure.read_text(errors="replace") if self._failure.exists() else None
        return ProcessState(code, stopped, error)

    def set_idle(self, is_idle: bool) -> None:
        if isinstance(self._process, GuardedProcess):
            self._process.tell(guard.IDLE if is_idle else guard.NOT_IDLE)

    def breach(self) -> str | None:
        if self._breach_file.exists():
            self._breach = self._breach_file.read_text()
        return self._breach

    def kill(self) -> None:
        """An empty log is removed."""
        self._reaper.kill()
        self.breach()  # While its file is there.
        self._gpu.release()
        self._owned.close()
        with contextlib.suppress(FileNotFoundError):
            if not self._log.stat().st_size:
                self._log.unlink()


class AgentThread(Process):
    """A function or class of the calling program, which plays on a thread."""

    def __init__(
        self, build: Callable[[Setup], Agent], connection: Connection, ticket: str, log: Path
    ) -> None:
        def run() -> None:
            try:
                stream, join = open_stream(connection, None, [], ticket)
                play(stream, join, build, device="cpu", settings={}, about={})
            except ArenaError:
                pass  # The server has already recorded the cause.
            except BaseException as error:
                log.parent.mkdir(parents=True, exist_ok=True)
                with log.open("a", encoding="utf-8", errors="replace") as file:
                    print(users_traceback(error), file=file)

        super().__init__(log.stem, log)
        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def state(self) -> ProcessState:
        return ProcessState(0 if self.exited() else None)

    def exited(self, within: float = 0.0) -> bool:
        self._thread.join(within)
        return not self._thread.is_alive()

    def kill(self) -> None:
        """A thread cannot be killed. It ends by itself when it next reads its stream."""


def _as_json(arguments: object) -> str:
    try:
        return json.dumps(arguments)
    except TypeError as error:
        raise InputError(f"an agent's settings must be plain data: {error}") from None


def log_of(logs: Path, name: str) -> Path:
    """An agent's log file. Any name gives a safe file name, and no two give the same."""
    safe = re.sub(r"[^\w@-]|^-", "_", name, flags=re.ASCII)[:100]
    mark = "" if safe == name else "." + hashlib.sha256(name.encode()).hexdigest()[:8]
    return logs / f"{safe}{mark}.log"


def last_lines(log: Path, count: int, *, within_bytes: int) -> list[str]:
    """The end of a log. A log that was empty may have been removed."""
    if not log.exists():
        return []
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - within_bytes))
        return file.read().decode(errors="replace").splitlines()[-count:]
