"""Child processes that never outlive their parent, and deferred handling of Ctrl-C."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from marl.errors import InputError, NotFoundError, UnsupportedError

_OPEN_FILES = 10_240  # The most that every macOS allows.


def require_posix(what: str) -> None:
    """Our children need process groups, signals and inherited sockets, which Windows lacks."""
    if sys.platform == "win32":
        raise UnsupportedError(
            f"{what} needs Linux or macOS; on Windows, use WSL. "
            "`marl agent` and `python -m marl_client` can join a server from here."
        )


def allow_many_files() -> None:
    """Raise the limit on open files. macOS's is 256, and each worker or player takes several."""
    import resource

    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if ceiling == resource.RLIM_INFINITY else min(_OPEN_FILES, ceiling)
    if allowed != resource.RLIM_INFINITY and allowed < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))


def python_command(module: str, *arguments: str) -> list[str]:
    """A new interpreter, since a fork hangs in gRPC and a spawn runs the user's script again."""
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


def split_command(text: str) -> list[str]:
    """The words of `cmd:COMMAND` or `stdio:COMMAND`, whose program must exist."""
    try:
        program, *arguments = shlex.split(text.partition(":")[2])
    except ValueError:
        raise InputError(f"{text!r} has no command, or a quote that is not closed") from None
    if not shutil.which(program):
        raise NotFoundError(f"no program {program!r} is on PATH, or it is not executable")
    return [program, *arguments]


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """This process's environment variables without its credentials, plus `extra`."""
    ours = ("MARL_TOKEN", "MARL_TICKET", "MARL_TLS_CA")
    return {name: value for name, value in os.environ.items() if name not in ours} | dict(extra)


def python_environment(threads: int) -> dict[str, str]:
    """Variables that give a Python child our import path and a number of threads."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
    }


def cores() -> int:
    """The cores that this process may use. Only Linux can say that they are fewer than all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Reaper:
    """Ends a child that leads its own session, and all that it started, however we die.

    It is a shell that waits for its input to close. It works from outside, so it needs no help from
    the child: that may be any program, in any state.
    """

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; kill -s KILL -- "-$0"', str(child.pid)],
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def kill(self) -> None:
        """Kill the child's process group now, and wait for the child."""
        if self._shell.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._shell.kill()
            self._shell.communicate()
        self._child.wait()


def die_with_parent() -> None:
    """In a child that leads its own session: end the session when the pipe on its input closes."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first SIGINT or SIGTERM sets the event, and interrupts when the block ends.

    A second interrupts at once. Off the main thread, where no signal arrives, this does nothing.
    """
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    on_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    before = {number: signal.signal(number, handle) for number in signals}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
