"""The program that stands between us and a confined bot, outside its sandbox.

It starts the bot within its limits, copies its output to the log, relays its socket to the server,
and ends it if it breaks a limit. Its input is a `GuardConfig` as a line of JSON, and then single
bytes that say whether the bot has a match. When that input closes, as it does however we die, it
ends all of the bot's processes and removes their cgroup.

It is a process, so that a flood never reaches the server's. There is one for each bot, so it
imports nothing of `marl`, which would bring NumPy.
"""

import asyncio
import ctypes
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from marl_arena.launch.cgroups import Cgroup
from marl_arena.launch.relay import SocketRelay

MIB = 1 << 20
TASKS = 256
"""The most processes and threads in a sandbox."""
TEMPORARY, TEMPORARY_BYTES = ("/tmp", "/dev/shm"), 64 * MIB
SOCKET, BREACH = "socket", "breach"
"""Files in `GuardConfig.scratch`: the way to the server, and the limit that the bot broke."""
IDLE, NOT_IDLE, END = b"i", b"n", b"e"
"""On the input. IDLE says that the bot has had no match since the byte before."""
_OUTPUT_BYTES, _OUTPUT_SECONDS = 16 * MIB, 5
_BUSY_THREADS = 4
_LOOK_SECONDS = 0.2
_SPINNING_LOOKS, _RECENT_LOOKS = 2, 5
"""A bot that is found running in so many of so many looks, while it has no match, is paused."""
_PAUSE_SECONDS, _WAKE_SECONDS = 2.0, 0.02
"""A paused bot is woken this often and for this long, to answer the server's pings."""
_PAUSED_CORES = 0.01
_UNTOUCHED_BYTES = 512 * MIB
"""An rlimit also counts memory that is never touched, such as threads' stacks."""
_CHUNK_BYTES, _TAIL_BYTES = 1 << 16, 1000
_PR_SET_CHILD_SUBREAPER = 36

# An rlimit or a full folder leaves no trace but the bot's own complaint.
_NO_MEMORY = rb"MemoryError|bad_alloc|(?i:out of memory|allocate memory|memory allocation)"
_NO_TASKS = rb"can't start new thread|BlockingIOError|(?i:can(no|')t fork|fork: )|native thread"
_NO_SPACE = rb"No space left on device"


@dataclass(frozen=True)
class GuardConfig:
    command: list[str]
    folder: str
    variables: dict[str, str]
    descriptors: list[int]
    """Those that the bot inherits."""
    scratch: str
    memory: int
    cgroups: dict[str, str]
    """As `cgroups.parents` gives them."""
    server: tuple[str, int] | None = None
    """The host and port, for a bot in a sandbox. Of any other, only the memory is limited."""
    tls_ca: str | None = None


class Task(NamedTuple):
    """A thread, or a process's first."""

    id: int
    is_runnable: bool
    resident_bytes: int
    """Its process's, which only the first thread counts."""


def descendants() -> Iterator[Task]:
    """Parents first. psutil would read every process of the machine to find them."""
    page, processes = os.sysconf("SC_PAGE_SIZE"), [own := os.getpid()]
    for pid in processes:
        with suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError, IndexError):
                    processes += map(int, (thread / "children").read_bytes().split())
                    if pid != own:
                        stat = (thread / "stat").read_bytes().rpartition(b")")[2].split()
                        id, resident = int(thread.name), int(stat[21]) * page
                        yield Task(id, stat[0] == b"R", resident if id == pid else 0)


class Guard:
    def __init__(self, config: GuardConfig) -> None:
        self._config, self._cgroup = config, Cgroup(config.cgroups)
        self._isolated = config.server is not None
        self._tail, self._printed, self._printed_since = b"", 0, time.monotonic()
        self._busy = (0, 0)
        """Its runnable threads at the last two looks."""
        self._was_running = deque[bool](maxlen=_RECENT_LOOKS)
        """At each look since it may last have had a match, except while it was paused."""
        self._paused_at: float | None = None

    def run(self) -> int:
        """Returns the bot's exit status, as a shell would give it."""
        # So that a process whose parent has gone is still among our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            self._cgroup.create(self._config.memory, TASKS)
            bot, output = self._start()
            breach = self._watch(bot, output)
            self._cgroup.limit_cores(1)  # Even dying takes time.
            status = -signal.SIGKILL if bot.poll() is None else bot.returncode
            _end_descendants()
            # Not until the pipe's end, which a bot can put off by sending it down a socket.
            while select.select([output], [], [], 0)[0] and self._copy(output):
                pass
            if breach := breach or (self._explain() if status else None):
                Path(self._config.scratch, BREACH).write_text(breach)
                print(f"\n[{breach}]", flush=True)
            return status if status >= 0 else 128 - status
        finally:
            _end_descendants()
            self._cgroup.remove()

    def _start(self) -> tuple[subprocess.Popen[bytes], int]:
        config, (output, sink) = self._config, os.pipe()
        os.chdir(config.scratch)  # A socket's path must be short.
        relay = SocketRelay(SOCKET, config.server, config.tls_ca) if config.server else None
        bot = subprocess.Popen(
            config.command,
            cwd=config.folder,
            env=config.variables,
            pass_fds=config.descriptors,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
            preexec_fn=self._limit,
        )
        for descriptor in (sink, *config.descriptors):
            os.close(descriptor)
        if relay:  # Only now, since `preexec_fn` is not safe among threads.
            threading.Thread(target=asyncio.run, args=(relay.serve(),), daemon=True).start()
        return bot, output

    def _limit(self) -> None:
        """In the bot's process, before it becomes the bot."""
        import resource  # Windows lacks it, and `marl agent` imports this file.

        self._cgroup.join()
        # If the machine runs out of memory, bots go first.
        Path("/proc/self/oom_score_adj").write_text("1000")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if "memory" not in self._config.cgroups:
            with suppress(ValueError):  # Our own limit is lower.
                size = self._config.memory + _UNTOUCHED_BYTES
                resource.setrlimit(resource.RLIMIT_DATA, (size, size))

    def _watch(self, bot: subprocess.Popen[bytes], output: int) -> str | None:
        """Until it exits, our input closes, or it breaks a limit, which is then returned."""
        orders, exit, due = sys.stdin.fileno(), os.pidfd_open(bot.pid), 0.0
        watched = [orders, exit, output]
        while True:
            ready, _, _ = select.select(watched, [], [], _LOOK_SECONDS)
            if output in ready and not self._copy(output):
                watched.remove(output)
            if self._isolated and self._printed > _OUTPUT_BYTES:
                return f"it flooded its output (limit {size(_OUTPUT_BYTES)} in {_OUTPUT_SECONDS} s)"
            is_over = exit in ready or (orders in ready and not self._obey(orders))
            if is_over or time.monotonic() >= due:
                if (breach := self._look()) or is_over:
                    return breach
                _reap_orphans(bot.pid)
                due = time.monotonic() + _LOOK_SECONDS

    def _obey(self, orders: int) -> bool:
        """Whether the bot is to go on."""
        told = os.read(orders, _CHUNK_BYTES)
        if not told or END in told:
            return False
        if NOT_IDLE in told:
            self._was_running.clear()
            self._resume()
        elif sum(self._was_running) >= _SPINNING_LOOKS:
            if self._paused_at and time.monotonic() > self._paused_at + _PAUSE_SECONDS:
                self._resume()
                time.sleep(_WAKE_SECONDS)
            if not self._paused_at and any(t.is_runnable for t in islice(descendants(), TASKS)):
                self._pause()
        return True

    def _pause(self) -> None:
        self._paused_at = time.monotonic()
        _signal_descendants(signal.SIGSTOP)
        self._cgroup.limit_cores(_PAUSED_CORES)  # A bot can arrange to be sent SIGCONT.

    def _resume(self) -> None:
        if self._paused_at:
            self._paused_at = None
            self._cgroup.limit_cores(1)
            _signal_descendants(signal.SIGCONT)

    def _copy(self, output: int) -> bool:
        """Whether there may be more."""
        data, now = os.read(output, _CHUNK_BYTES), time.monotonic()
        if now > self._printed_since + _OUTPUT_SECONDS:
            self._printed, self._printed_since = 0, now
        self._printed += len(data)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        with suppress(OSError):  # A full disk is no fault of the bot's.
            os.write(sys.stdout.fileno(), data)
        return bool(data)

    def _look(self) -> str | None:
        tasks = list(islice(descendants(), TASKS if self._isolated else None))
        is_over = "memory" not in self._config.cgroups and _hold_more(tasks, self._config.memory)
        if is_over or self._cgroup.ran_out_of_memory():
            return self._reasons[_NO_MEMORY]
        if not self._isolated:
            return None
        if len(tasks) == TASKS or self._cgroup.ran_out_of_tasks():
            return self._reasons[_NO_TASKS]
        self._busy = self._busy[1], sum(task.is_runnable for task in tasks)
        if not self._paused_at:
            self._was_running.append(self._busy[1] > 0)
        for task in tasks if min(self._busy) > _BUSY_THREADS else ():
            with suppress(OSError):  # Without a cgroup, each thread would get a whole bot's share.
                os.setpriority(os.PRIO_PROCESS, task.id, 19)
        # The first is bubblewrap, outside. The second is the sandbox's own first process.
        if tasks[2:] and any(_is_full(f"/proc/{tasks[1].id}/root{at}") for at in TEMPORARY):
            return self._reasons[_NO_SPACE]
        return None

    def _explain(self) -> str | None:
        """Why a bot has failed that was not seen to break a limit."""
        if self._cgroup.ran_out_of_memory():  # It may be counted after the process has gone.
            return self._reasons[_NO_MEMORY]
        for complaint in self._reasons if self._isolated else [_NO_MEMORY]:
            if re.search(complaint, self._tail):
                return self._reasons[complaint]
        if min(self._busy) > _BUSY_THREADS:
            return f"it kept {max(self._busy)} threads busy, which share the time of one"
        return None

    @property
    def _reasons(self) -> dict[bytes, str]:
        return {
            _NO_MEMORY: f"it ran out of memory (limit {size(self._config.memory)})",
            _NO_TASKS: f"it started too many processes or threads (limit {TASKS})",
            _NO_SPACE: f"it filled its temporary folder (limit {size(TEMPORARY_BYTES)})",
        }


def size(count: int) -> str:
    return f"{count / MIB:.4g} MiB" if count < 1024 * MIB else f"{count / MIB / 1024:.4g} GiB"


def _hold_more(tasks: list[Task], limit: int) -> bool:
    """A page that processes share counts once. That is slow to find, so it is left until last."""

    def share(task: Task) -> int:
        try:
            usage = Path(f"/proc/{task.id}/smaps_rollup").read_text()
        except OSError as error:  # It may have made itself unreadable, or have ended.
            return task.resident_bytes if isinstance(error, PermissionError) else 0
        return 1024 * sum(map(int, re.findall(r"\nPss: +(\d+)", usage)))

    processes = [task for task in tasks if task.resident_bytes]
    return sum(p.resident_bytes for p in processes) > limit and sum(map(share, processes)) > limit


def _is_full(folder: str) -> bool:
    with suppress(OSError):
        usage = os.statvfs(folder)
        return usage.f_blocks * usage.f_frsize == TEMPORARY_BYTES and not usage.f_bfree
    return False


def _reap_orphans(bot: int) -> None:
    """Outside a sandbox they fall to us. The bot itself is left for its status to be read."""
    peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while (ended := os.waitid(os.P_ALL, 0, peek)) and ended.si_pid != bot:
        os.waitpid(ended.si_pid, 0)


def _signal_descendants(number: int) -> None:
    for task in islice(descendants(), TASKS):
        with suppress(OSError):
            os.kill(task.id, number)


def _end_descendants() -> None:
    """The end of a sandbox's first process is the end of all in it, however fast they fork."""
    with suppress(ChildProcessError):
        while True:
            _signal_descendants(signal.SIGKILL)
            os.wait()


if __name__ == "__main__":
    try:
        sys.exit(Guard(GuardConfig(**json.loads(sys.stdin.readline()))).run())
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"cannot start the bot: {error}")
