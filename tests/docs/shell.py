"""A user's terminals, in a folder that is like a clone, with only `programs.py` on the path."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess

from tests.docs.forks import launcher
from tests.docs.programs import PROGRAMS
from tests.e2e.commands import ROOT, wait_until

_BASH = (shutil.which("bash"), "-e", "-o", "pipefail")
_KEEP_STATE = """{ export -p; printf 'cd %q\\n' "$PWD"; } > "$BASH_ENV" """


def commands(script):
    """Its whole commands, as a terminal would take them: a loop is one."""
    command = ""
    for line in script.splitlines(keepends=True):
        command += line
        check = subprocess.run([*_BASH, "-n"], input=command, text=True, capture_output=True)
        if not (check.stderr or line.endswith("\\\n")):
            yield command
            command = ""
    assert not command, f"the command is not complete: {command}"


class Job:
    def __init__(self, command, script, log, **options):
        self.command, self._log = command, log
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.process = subprocess.Popen(
                [*_BASH, "-c", script], process_group=0, **streams, **options
            )

    def __str__(self):
        return f"$ {self.command}\n{self.output}"

    @property
    def output(self):
        return self._log.read_text("utf-8")

    @property
    def over(self):
        return self.process.poll() is not None

    def expect(self, pattern):
        """Wait until it has printed this."""
        wait_until(lambda: self.over or re.search(pattern, self.output, re.M))
        found = re.search(pattern, self.output, re.M)
        assert found, f"no {pattern!r} in:\n{self}"
        return found

    def kill(self):
        if not self.over:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Shell(contextlib.ExitStack):
    """Its end kills the jobs that are left."""

    def __init__(self, home, forks, default_address):
        super().__init__()
        self.folder, self._logs = home / "clone", (home / f"{n}.log" for n in itertools.count())
        (programs := self.folder / ".venv/bin").mkdir(parents=True)
        for name in PROGRAMS:
            script = f'#!/bin/sh\nexec {shlex.join(launcher(forks, name))} "$@"\n'
            (programs / name).write_text(script)
            (programs / name).chmod(0o755)
        (programs / "bwrap").symlink_to(shutil.which("bwrap") or "none")  # For `--sandbox`.
        shutil.copytree(ROOT / "examples", self.folder / "examples")
        (self.folder / "clients").symlink_to(ROOT / "clients")
        (self.folder / "node_modules").mkdir()  # As after `npm install clients/node`.
        (self.folder / "node_modules/marl-arena-client").symlink_to(ROOT / "clients/node")
        self._variables = os.environ | {
            "PATH": str(programs),
            "BASH_ENV": str(home / "state.sh"),
            "DEFAULT_ADDRESS": default_address,
            "OMP_NUM_THREADS": "1",
        }

    def start(self, command, *, alone=False):
        """What it exports and where it moves hold for later ones, unless it is `alone`."""
        script = command.strip() if alone else f"{command}\n{_KEEP_STATE}"
        job = Job(command, script, next(self._logs), cwd=self.folder, env=self._variables)
        self.callback(job.kill)
        return job
