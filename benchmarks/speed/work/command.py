"""How long the `marl` command takes to answer."""

import os
import re
import subprocess
from time import perf_counter

from benchmarks.speed.work.servers import MARL


def help_seconds() -> float:
    """From launch to exit, after a first launch that lists the imports and warms the caches."""
    if re.search(r"\| +torch$", _help(PYTHONPROFILEIMPORTTIME="1"), re.MULTILINE):
        raise RuntimeError("marl --help imports torch")
    began = perf_counter()
    _help()
    return perf_counter() - began


def _help(**variables: str) -> str:
    """What `marl --help` writes to standard error."""
    return subprocess.run(
        [MARL, "--help"], env=os.environ | variables, check=True, capture_output=True, text=True
    ).stderr
