"""A real disk that can be filled: a small tmpfs, in a mount namespace of its own."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.e2e.commands import MARL, Command, run


class Disk:
    def __init__(self, path, holder):
        self.path = path
        """Where the commands of `command` have it."""
        self.outside = Path(f"/proc/{holder}/root{path}")
        """Where the test has it."""
        self._enter = ("--target", holder, "--user", "--mount", "--preserve-credentials")

    def command(self, *arguments):
        return Command(*self._enter, MARL, *arguments, program="nsenter")

    def fill(self):
        with contextlib.suppress(OSError), (self.outside / "filler").open("ab", 0) as file:
            while True:
                file.write(bytes(1 << 16))

    def make_read_only(self):
        remount = ("mount", "-o", "remount,ro,bind", self.path)
        assert run(*self._enter, *remount, program="nsenter").status == 0

    def make_room(self):
        (self.outside / "filler").unlink()


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    script = 'command -v nsenter && mount -t tmpfs -o size=8m none "$0" && echo mounted && read _'
    words = ["sh", "-c", 'exec unshare --map-root-user --mount sh -c "$@"', "-", script, path]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if b"mounted\n" not in holder.stdout:
            pytest.skip("a small disk needs unshare, nsenter and the right to make namespaces")
        yield Disk(path, holder.pid)
