"""Starting an agent in a process of its own, finding out why it stopped, and ending it."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from marl import children
from marl.errors import ArenaError, InputError
from marl_arena.lineup import Entry

_LOG_LINES = 10
_LOG_BYTES = 4 << 20


class State(NamedTuple):
    code: int | None = None
    """Its exit status, which is negative for a signal. None while it runs."""
    stopped: bool = False
    said: str | None = None
    """The error of its own that it has reported."""


class Process(ABC):
    """An agent's, wherever it runs. Its log is named after `name`, or else after its first seat."""

    def __init__(self, entry: Entry, logs: Path, name: str | None = None) -> None:
        self.entry, self.who = entry, f"{entry.agent.text} in {', '.join(entry.seats)}"
        logs.mkdir(parents=True, exist_ok=True)
        self._log = log_of(logs, name or entry.seats[0])

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def exited(self, within: float = 0.0) -> bool: ...

    @abstractmethod
    def kill(self) -> None:
        """End it and whatever it started."""

    def failure(self) -> ArenaError | None:
        """What went wrong, if the process has exited with an error."""
        return self.cause() if self.state().code else None

    def is_stopped(self) -> bool:
        return self.state().stopped

    def was_killed(self) -> bool:
        return (self.state().code or 0) < 0

    def said_why(self) -> bool:
        """Whether it has reported an error of its own, which a new process would only repeat."""
        return self.state().said is not None

    def cause(self) -> ArenaError:
        """Why the process has exited, for when it should not have."""
        who, (code, _, said) = self.who, self.state()
        if said is not None:
            return (InputError if code == 2 else ArenaError)(f"{who}: {said}")
        how = f"died ({signal.strsignal(-code)})" if code and code < 0 else f"exited with {code}"
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 2000))
            tail = log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        said = f". Its log {self._log} ends:\n" + "\n".join(tail) if tail else ", and said nothing"
        return ArenaError(f"{who} {how} before the match ended{said}")


class AgentProcess(Process):
    """On this machine."""

    def __init__(
        self,
        entry: Entry,
        server: str,
        ticket: str,
        logs: Path,
        *,
        rank: int,
        threads: int,
        name: str | None = None,
        tls_ca: Path | None = None,
    ) -> None:
        """`rank` spreads learners over the GPUs, and `threads` is its share of the cores."""
        super().__init__(entry, logs, name)
        self._scratch = tempfile.TemporaryDirectory(prefix="marl-")
        self._failure = Path(self._scratch.name, "failure")
        variables = {"MARL_SERVER": server, "MARL_TICKET": ticket}
        if tls_ca:
            variables["MARL_TLS_CA"] = str(tls_ca)
        if entry.agent.kind == "command":
            command, folder = shlex.split(entry.agent.target), entry.agent.folder
        else:
            orders = asdict(entry) | {"rank": rank, "failure": str(self._failure)}
            command, folder = children.python_command("marl_arena.player", _as_json(orders)), None
            variables |= children.python_environment(threads)
        with self._log.open("ab") as log:
            try:
                self._process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=children.environment(variables),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for us: the agent still has to save.
                )
            except OSError as error:
                raise InputError(f"cannot start {entry.agent.text}: {error.strerror}") from None
        self._reaper = children.Reaper(self._process)

    def exited(self, within: float = 0.0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.returncode is not None

    def state(self) -> State:
        code, stopped = self._process.poll(), False
        with contextlib.suppress(ChildProcessError):
            how = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            stopped = code is None and os.waitid(os.P_PID, self._process.pid, how) is not None
        said = self._failure.read_text(errors="replace") if self._failure.exists() else None
        return State(code, stopped, said)

    def trim_log(self) -> None:
        """Cut the middle out of a log that has grown large, so that no agent can fill the disk."""
        with contextlib.suppress(FileNotFoundError), self._log.open("a+b") as log:
            if log.seek(0, os.SEEK_END) > _LOG_BYTES:
                log.seek(-_LOG_BYTES // 64, os.SEEK_END)
                tail = log.read(_LOG_BYTES // 64)
                log.truncate(_LOG_BYTES // 4)
                log.write(b"\n[the log was cut here]\n" + tail)

    def kill(self) -> None:
        """An empty log is removed."""
        self._reaper.kill()
        self._scratch.cleanup()
        with contextlib.suppress(FileNotFoundError):
            if not self._log.stat().st_size:
                self._log.unlink()


def _as_json(orders: object) -> str:
    try:
        return json.dumps(orders)
    except TypeError as error:
        raise InputError(f"an agent's settings must be plain data: {error}") from None


def log_of(logs: Path, name: str) -> Path:
    """A name that is not safe as a file's is made so, and stays unlike every other."""
    safe = re.sub(r"[^\w@-]|^-", "_", name, flags=re.ASCII)[:100]
    mark = "" if safe == name else "." + hashlib.sha256(name.encode()).hexdigest()[:8]
    return logs / f"{safe}{mark}.log"
