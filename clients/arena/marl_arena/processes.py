"""Starting an agent in a process of its own, finding out why it stopped, and ending it."""

import contextlib
import json
import re
import shlex
import signal
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path

from marl import children
from marl.errors import ArenaError, InputError
from marl_arena.lineup import Entry

_LOG_LINES = 10
# Ends a process group when its own input closes, which happens however we die. It works from
# outside, so it needs no help from the agent: that may be any program, in any state.
_REAPER = ("/bin/sh", "-c", 'read -r _; kill -s KILL -- "-$0"')


class AgentProcess:
    def __init__(
        self, entry: Entry, server: str, ticket: str, logs: Path, *, rank: int, threads: int
    ) -> None:
        """`rank` spreads learners over the GPUs, and `threads` is its share of the cores."""
        self.entry = entry
        self._scratch = tempfile.TemporaryDirectory(prefix="marl-")
        self._failure = Path(self._scratch.name, "failure")
        variables = {"MARL_SERVER": server, "MARL_TICKET": ticket}
        if entry.agent.kind == "command":
            command, folder = shlex.split(entry.agent.target), entry.agent.folder
        else:
            orders = asdict(entry) | {"rank": rank, "failure": str(self._failure)}
            command, folder = children.python_command("marl_arena.player", _as_json(orders)), None
            variables |= children.python_environment(threads)
        logs.mkdir(parents=True, exist_ok=True)
        self._log = logs / f"{_file_name(entry.seats[0])}.log"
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
        self._reaper = subprocess.Popen(
            [*_REAPER, str(self._process.pid)],
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def exited(self, within: float = 0.0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.returncode is not None

    def failure(self) -> ArenaError | None:
        """What went wrong, if the process has exited with an error."""
        return self.cause() if self._process.poll() else None

    def cause(self) -> ArenaError:
        """Why the process has exited, for when it should not have."""
        who = f"{self.entry.agent.text} in {', '.join(self.entry.seats)}"
        code = self._process.poll()
        if self._failure.exists():
            return (InputError if code == 2 else ArenaError)(f"{who}: {self._failure.read_text()}")
        how = f"died ({signal.strsignal(-code)})" if code and code < 0 else f"exited with {code}"
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 2000))
            tail = log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        said = f". Its log {self._log} ends:\n" + "\n".join(tail) if tail else ", and said nothing"
        return ArenaError(f"{who} {how} before the match ended{said}")

    def kill(self) -> None:
        """End it and whatever it started. An empty log is removed."""
        self._reaper.communicate()
        self._process.kill()  # In case something has killed the reaper.
        self._process.wait()
        self._scratch.cleanup()
        with contextlib.suppress(FileNotFoundError):
            if not self._log.stat().st_size:
                self._log.unlink()


def _as_json(orders: object) -> str:
    try:
        return json.dumps(orders)
    except TypeError as error:
        raise InputError(f"an agent's settings must be plain data: {error}") from None


def _file_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)[:100]
