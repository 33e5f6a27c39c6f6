"""`stdio:COMMAND`: a program that reads a line of JSON for each move, and writes its action."""

import json
import math
import shlex
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from marl import spaces
from marl.actions import ActionError
from marl.agent import Agent, Setup
from marl.batch import Batch
from marl.errors import ArenaError, InputError
from marl.rows import Rows
from marl.system.processes import Reaper, environment
from marl_client.agents import stack_actions
from marl_client.names import AgentName

_LINE_BYTES, _NUMBER_BYTES = 1 << 20, 32
_START_SECONDS, _EXIT_SECONDS, _ASLEEP_SECONDS = 5.0, 1.0, 60.0
_LOOK_SECONDS, _START_LOOK_SECONDS = 0.1, 0.005
_FLUSH = (
    "End each answer with a newline, and flush it: `fflush(stdout)` in C, `$| = 1` in Perl, "
    "`print(action, flush=True)` in Python"
)


class StdioAgent(Agent):
    """Starts the program for one match, and asks it for each row's action."""

    def __init__(self, name: AgentName, setup: Setup) -> None:
        super().__init__(setup)
        self._program = StdioProgram(name, setup.seed)
        self.close = weakref.finalize(self, self._program.close)
        """Ends the program."""

    def act(self, rows: Rows) -> Batch:
        seat, actions = self.setup.seats[rows.seat], []
        numbers = sum(math.prod(leaf.shape) for leaf in spaces.leaves(seat.action_space))
        for row, observation in enumerate(spaces.unstack(seat.observation_space, rows.observation)):
            fields = {
                "seat": rows.seat,
                "episode": rows.episode[row],
                "move": rows.move[row],
                "observation": observation,
                "mask": None if rows.mask is None else rows.mask[row],
                "reward": rows.reward[row],
            }
            line = json.dumps(fields, default=_plain)
            answer = self._program.ask(line, _LINE_BYTES + _NUMBER_BYTES * numbers)
            actions.append(_read_action(answer, rows.seat))
        return stack_actions(seat, actions)


def _plain(array: Any) -> Any:
    return array.tolist()


def _read_action(answer: bytes, seat: str) -> Any:
    with suppress(ValueError, RecursionError):
        if (action := json.loads(answer)) is not None:
            return action
    shown = answer.decode(errors="replace").strip()[:80]
    raise ActionError(
        f"seat {seat}: the program answered {shown!r}, which is not an action in JSON, such as 3 "
        "or [0.5, -1]. Print anything else to standard error."
    )


class StdioProgram:
    """The process. A thread ends it once it is plain that no answer can come."""

    def __init__(self, name: AgentName, seed: int) -> None:
        command = shlex.split(name.target)
        try:
            self._process = subprocess.Popen(
                command,
                cwd=name.folder,
                env=environment({"MARL_SEED": str(seed)}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"cannot start {Path(command[0]).name}: {error.strerror}. A script's first line "
                "must be #! and an interpreter that is installed, with no carriage return."
            ) from None
        self._kill = self._process.kill if sys.platform == "win32" else Reaper(self._process).kill
        self._asked_at: float | None = None
        self._stuck: str | None = None
        self._closed = threading.Event()
        self._await_start()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def ask(self, line: str, most_bytes: int) -> bytes:
        assert self._process.stdin and self._process.stdout
        self._asked_at = time.monotonic()
        with suppress(OSError):  # If it has gone, that shows when we read.
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
        answer: bytes = self._process.stdout.readline(most_bytes)
        self._asked_at = None
        if answer.endswith(b"\n") and not self._stuck:
            return answer
        if len(answer) == most_bytes:
            raise ActionError(
                f"the program flooded its output: {most_bytes:,} bytes came with no newline"
            )
        raise ArenaError(f"the program {self._stuck or self._ending()}")

    def close(self) -> None:
        """Its input ends, and it has a moment to exit by itself."""
        assert self._process.stdin and self._process.stdout
        self._closed.set()
        with suppress(OSError):
            self._process.stdin.close()
        self._process.stdout.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._kill()

    def _await_start(self) -> None:
        """Until it has nothing to do, so that its loading is not on the first move's clock."""
        deadline, before = time.monotonic() + _START_SECONDS, None
        while time.monotonic() < deadline:
            now = _waits(self._process.pid)
            if now == before and all(wait for wait, _ in now):
                return
            before = now
            time.sleep(_START_LOOK_SECONDS)

    def _watch(self) -> None:
        before, since = None, 0.0
        while not self._closed.wait(_LOOK_SECONDS):
            if not (asked_at := self._asked_at):
                continue
            if self._process.poll() is not None:  # A child of its own may still hold the pipe.
                self._kill()
                return
            if (now := (asked_at, waits := _waits(self._process.pid))) != before:
                before, since = now, time.monotonic()
            elif stuck := _diagnose([wait for wait, _ in waits], time.monotonic() - since):
                self._stuck = stuck
                self._kill()
                return

    def _ending(self) -> str:
        try:
            code = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its standard output"
        how = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        return f"{how} before it answered" + (code == 0) * ". It must read lines until none come"


def _diagnose(waits: list[str], seconds: float) -> str | None:
    """Why no answer can come from a program whose threads have not run for so long."""
    if not (waits and all(waits)):
        return None
    if all(wait.endswith(("pipe_read", "pipe_write", "do_wait")) for wait in waits):
        if any(wait.endswith("pipe_write") for wait in waits):
            return "flooded its output, and does not read its input. It must answer each line once"
        return f"waits for more input, but its answer has not come. {_FLUSH}"
    if seconds >= _ASLEEP_SECONDS:
        return f"has neither answered nor run for {_ASLEEP_SECONDS:g} s. {_FLUSH}"
    return None


def _waits(pid: int) -> list[tuple[str, str]]:
    """For each thread of a process and its descendants: what it waits in, and how often it has.

    The first is the kernel's function, and is empty while it runs. Only Linux tells any of this.
    """
    found = []
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):
            status = (thread / "status").read_text(errors="replace")
            if "State:\tZ" not in status:
                wait = (thread / "wchan").read_text() if "State:\tS" in status else ""
                found.append((wait, status.partition("voluntary_ctxt_switches")[2]))
            for child in (thread / "children").read_text().split():
                found += _waits(int(child))
    return found
