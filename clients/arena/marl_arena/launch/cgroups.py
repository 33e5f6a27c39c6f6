"""Linux's control groups, of either version, with which the kernel limits a bot's processes.

The guard imports this, so it uses only the standard library.
"""

import functools
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_CONTROLLERS = ("memory", "pids", "cpu")
_PERIOD = 100_000
"""In microseconds. A bot with one core may run for this long in each."""


@functools.cache
def parents(proc: Path = Path("/proc/self")) -> dict[str, str]:
    """For each controller that we may use, this process's cgroup, beneath which we make others."""
    lines = (line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines())
    paths = {name: Path(path) for _, names, path in lines for name in names.split(",")}
    found: dict[str, str] = {}
    for mount in (proc / "mountinfo").read_text().splitlines():
        _, _, _, root, point, *_, kind, _, options = mount.split(" ")
        names = {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, [])
        for name in {*_CONTROLLERS, ""}.intersection(names):
            # We may lack the right, or be outside the part that is mounted.
            with suppress(OSError, ValueError):
                if os.access(own := point / paths[name].relative_to(root), os.W_OK):
                    found |= dict.fromkeys([name] if name else _delegate(own), str(own))
    return found


def _delegate(own: Path) -> list[str]:
    """In version 2: let the cgroup's children use its controllers, and return those.

    A cgroup that does so can hold no process. So if it holds only ours, they move to a child.
    """
    offered = [c for c in _CONTROLLERS if c in (own / "cgroup.controllers").read_text().split()]
    enabled = (own / "cgroup.subtree_control").read_text().split()
    if missing := [name for name in offered if name not in enabled]:
        import psutil

        members = set(map(int, (own / "cgroup.procs").read_text().split()))
        if members - {os.getpid(), *(each.pid for each in psutil.Process().children(True))}:
            return []
        (own / "host").mkdir(exist_ok=True)
        for pid in members:
            (own / "host/cgroup.procs").write_text(str(pid))
        (own / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in missing))
    return offered


class Cgroup:
    """One bot's cgroup. In version 1 that is a folder for each controller."""

    def __init__(self, parents: Mapping[str, str]) -> None:
        name = f"marl-{secrets.token_hex(6)}"
        self._folders = {controller: Path(at, name) for controller, at in parents.items()}

    def create(self, memory: int, tasks: int) -> None:
        # The files of both versions, of which the kernel makes its own. Swap comes after memory.
        limits: dict[str, object] = {
            "memory.max": memory,
            "memory.swap.max": 0,
            "memory.limit_in_bytes": memory,
            "memory.memsw.limit_in_bytes": memory,
            "pids.max": tasks,
        }
        for folder in self._folders.values():
            folder.mkdir(exist_ok=True)
        for name, value in limits.items():
            if file := self._file(name):
                file.write_text(str(value))
        self.limit_cores(1)

    def limit_cores(self, cores: float) -> None:
        quota = round(cores * _PERIOD)
        if file := self._file("cpu.max"):
            file.write_text(f"{quota} {_PERIOD}")
        if file := self._file("cpu.cfs_quota_us"):
            try:
                file.write_text(str(quota))
            except OSError:  # We have less than that ourselves.
                file.write_text("-1")

    def join(self) -> None:
        for folder in set(self._folders.values()):
            (folder / "cgroup.procs").write_text("0")

    def ran_out_of_memory(self) -> bool:
        return self._counted("memory.events", "oom_kill") or self._counted(
            "memory.oom_control", "oom_kill"
        )

    def ran_out_of_tasks(self) -> bool:
        return self._counted("pids.events", "max")

    def remove(self) -> None:
        """Its processes must have ended."""
        for folder in self._folders.values():
            with suppress(OSError):
                folder.rmdir()

    def _counted(self, name: str, event: str) -> bool:
        lines = file.read_text().splitlines() if (file := self._file(name)) else []
        return dict(map(str.split, lines)).get(event, "0") != "0"

    def _file(self, name: str) -> Path | None:
        folder = self._folders.get(name.partition(".")[0])
        return folder / name if folder and (folder / name).exists() else None
