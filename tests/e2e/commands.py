"""Running `marl` as a terminal does, and seeing what it leaves behind."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

ROOT = Path(__file__).parents[2]
MARL = Path(sys.executable).with_name("marl")
BOTS = ROOT / "tests/e2e/bots.py"
COUNTER = f"{ROOT}/tests/toy_envs.py:Counter"
SPREAD = ("mpe/simple_spread-v4", "--kw", "N=2", "--kw", "continuous_actions=true")
QUICK = ("--set", "warmup=64", "--set", "batch_size=16", "--set", "hidden=[8]")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def listening(*flags, limits="", **options):
    """A `marl serve` on a free port, which is ready. It hosts the toy `counter`."""
    flags = ("--listen", "127.0.0.1:0", "--env", f"counter={COUNTER}", *flags)
    server = Command("serve", *flags, env=os.environ | {"MARL_LIMITS": limits}, **options)
    line = server.stdout.readline()
    assert line.startswith("listening on 127.0.0.1:"), server.result().err
    server.address = line.split()[-1]
    return server


class Command(subprocess.Popen):
    """A foreground job, with a process group of its own. The end of a `with` block kills it."""

    def __init__(self, *arguments, program=MARL, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        super().__init__([program, *map(str, arguments)], process_group=0, **pipes | options)

    def result(self):
        out, err = self.communicate()
        return Result(self.returncode, out, err)

    def stop(self, number):
        """Signal the group. Returns once the command and all that it had started are gone."""
        family = psutil.Process(self.pid).children(recursive=True)
        assert family
        os.killpg(self.pid, number)
        result = self.result()
        wait_until(lambda: not any(map(alive, family)))
        return result

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


def run(*arguments, **options):
    with Command(*arguments, **options) as command:
        return command.result()


def built(path, command="make clients"):
    """A client's file, quoted. Without it the test is skipped or, in CI, fails."""
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{os.path.relpath(path, ROOT)} is not built: run '{command}'")
    return shlex.quote(str(path))


def wait_until(condition):
    """For what gives no notice, such as a file that appears."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def link(command):
    """The next link that a command prints."""
    return next(filter(None, (re.search(r'http://[^\s"]+', line) for line in command.stderr)))[0]
