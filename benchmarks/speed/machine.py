"""The hardware and the versions that figures were measured with."""

import platform
import re
from importlib import metadata
from pathlib import Path

import psutil

from marl.system.processes import cores

_PACKAGES = (
    "marl-arena",
    "numpy",
    "torch",
    "grpcio",
    "gymnasium",
    "pettingzoo",
    "mpe2",
    "dm-env-rpc",
    "stable-baselines3",
    "supersuit",
    "torchrl",
)


def describe() -> str:
    versions = [
        f"{name} {package.version}"
        for name in _PACKAGES
        for package in list(metadata.distributions(name=name))[:1]
    ]
    return (
        f"Hardware: {_processor()}, {cores()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}.\n"
        f"Versions: Python {platform.python_version()}, {', '.join(versions)}."
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()
