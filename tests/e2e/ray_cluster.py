"""Two Ray nodes, each with a GPU that is only declared, in a network of nothing but loopback.

Ray contacts outside addresses unless it is kept from them. So no test imports it: whatever does is
a process in that network.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.e2e.commands import MARL, ROOT, Command

ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}
# The nodes see an empty folder in place of the desk, as they would on other machines.
SETUP = 'ip link set lo up && mount -t tmpfs none "$0" && exec "$@"'


class Cluster:
    def __init__(self, home, as_user):
        self.desk, self.temporary = home / "desk", home / "tmp"
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self._variables = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "CUDA_"))},
            **ON_LOOPBACK,
            "HOME": str(home),
            "MPLCONFIGDIR": os.environ.get("MPLCONFIGDIR", str(Path.home() / ".cache/matplotlib")),
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "OMP_NUM_THREADS": "1",
        }
        self._holder = subprocess.Popen(
            [*_isolated(as_user, self.desk), sys.executable, "-P", ROOT / "tests/e2e/ray_nodes.py"],
            env=self._variables | {"TMPDIR": str(self.temporary)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
        )
        user = ["--user", "--preserve-credentials"] if as_user else []
        self._enter = ["--target", self._holder.pid, "--net", *user]

    def order(self, order):
        """`whole` brings up the second node if it is not up, and `lose` kills it."""
        print(order, file=self._holder.stdin, flush=True)
        answer = json.loads(self._holder.stdout.readline())
        self.address, self._raylets = answer["address"], answer["raylets"]

    def start(self, *arguments, program=MARL, **variables):
        """A command in the cluster's network, at the desk."""
        options = {"cwd": self.desk, "env": self._variables | variables}
        return Command(*self._enter, program, *arguments, program="nsenter", **options)

    def run(self, *arguments, **options):
        with self.start(*arguments, **options) as command:
            return command.result()

    def processes(self, mark):
        """For each node by its id, the head first: those whose command line has the mark."""
        return {
            node: [p for p in psutil.Process(pid).children(recursive=True) if mark in _line(p)]
            for node, pid in self._raylets.items()
        }

    def close(self):
        self._holder.communicate()


@contextlib.contextmanager
def two_nodes():
    if not find_spec("ray"):
        pytest.skip("the extra `ray` is not installed")
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"Ray needs a network namespace, and there is no {missing[0]} to make one")
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as short:  # It holds Unix sockets.
        home = Path(short)
        (home / "desk").mkdir()
        (home / "tmp").mkdir()
        for as_user in (False, True):
            trial = subprocess.run(
                [*_isolated(as_user, home / "desk"), "true"], capture_output=True
            )
            if not trial.returncode:
                break
        else:
            pytest.skip(f"Ray needs a network namespace, and none can be made: {trial.stderr}")
        with contextlib.closing(Cluster(home, as_user)) as cluster:
            yield cluster


def _isolated(as_user, desk):
    return ["unshare", "--net", "--mount", *["--map-root-user"] * as_user, "sh", "-c", SETUP, desk]


def _line(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
