"""Both ends of a helper process that must not outlive the one that started it."""

import os
import signal
import sys
import threading
from collections.abc import Mapping


def python_command(module: str, *arguments: str) -> list[str]:
    """A new interpreter, since a fork hangs in gRPC and a spawn runs the user's script again."""
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Ours, without our secrets."""
    secrets = ("MARL_TOKEN", "MARL_TICKET")
    return {name: value for name, value in os.environ.items() if name not in secrets} | dict(extra)


def python_environment(threads: int) -> dict[str, str]:
    """What makes a Python child import as we do, and keep to its share of the cores."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
    }


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def die_with_parent() -> None:
    """In a child that leads its own session: end the session when the pipe on its input closes."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
