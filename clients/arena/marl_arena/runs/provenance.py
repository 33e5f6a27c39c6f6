"""What made a run: the versions and the hardware, from its start and from each change of them.

Versions are read from the packages' metadata, so neither torch nor an env is imported.
"""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path

import gymnasium
import psutil

from marl.envs.families import family_of
from marl.system.processes import cores
from marl_arena.runs.files import reading_json, write_json

VERSION = 1
FILE = "provenance.json"
_PACKAGES = ("marl-arena", "torch", "numpy", "gymnasium", "pettingzoo")
_DISTRIBUTIONS = {"pyspiel": "open-spiel"}  # The other libraries of envs are named as imported.


@dataclass(frozen=True)
class Hardware:
    system: str
    processor: str
    cores: int
    """Those that the command could use."""
    memory: int
    """In bytes."""
    gpus: list[str]
    """NVIDIA's."""


@dataclass(frozen=True)
class Provenance:
    """Of the machine that ran the command."""

    step: int
    """From which it holds."""
    versions: dict[str, str]
    hardware: Hardware
    omp_num_threads: str | None
    """If it was set. The number of threads changes a learner's rounding."""
    local: bool
    """False with a shared server or on Ray, whose versions and hardware may be others."""


def read(run: Path) -> list[Provenance]:
    """In order. A run of the first release has none."""
    if not (run / FILE).exists():
        return []
    with reading_json(run / FILE, VERSION) as fields:
        return [
            Provenance(
                int(each["step"]),
                dict(each["versions"]),
                Hardware(**each["hardware"]),
                each["omp_num_threads"],
                bool(each["local"]),
            )
            for each in fields["history"]
        ]


def write(run: Path, history: Sequence[Provenance]) -> None:
    write_json(run / FILE, VERSION, {"history": [*map(asdict, history)]})


def record(run: Path, step: int, env: str, factory: str | None, local: bool) -> None:
    """Note that this machine trains the run from `step` on, unless that changes nothing."""
    threads = os.environ.get("OMP_NUM_THREADS")
    now = Provenance(step, _versions(env, factory), hardware(), threads, local)
    history = [each for each in read(run) if each.step < step]
    is_new = not history or replace(history[-1], step=step) != now
    write(run, history + [now] * is_new)


def hardware() -> Hardware:
    return Hardware(
        system=f"{platform.system()} {platform.release()}",
        processor=_processor(),
        cores=cores(),
        memory=psutil.virtual_memory().total,
        gpus=_gpus(),
    )


def _processor() -> str:
    """Its model, where Linux tells it, or else its architecture."""
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def _gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.splitlines()


def _versions(env: str, factory: str | None) -> dict[str, str]:
    places = list(sys.path)
    if (family := family_of(env)) and (python := family.own_python):
        places += map(str, python.parents[1].glob("lib/*/site-packages"))
    names = [*_PACKAGES, *(_own_packages(factory) if factory else _upstream_packages(env))]
    versions = {"python": platform.python_version()}
    for name in (_DISTRIBUTIONS.get(name, name).lower().replace("_", "-") for name in names):
        for package in metadata.distributions(name=name, path=places):
            versions.setdefault(name, package.version)
    return versions


def _own_packages(factory: str) -> Sequence[str]:
    """Those that provide the module in MODULE:FACTORY."""
    module = factory.partition(":")[0]
    if module == "cmd" or module.endswith(".py"):
        return []
    return metadata.packages_distributions().get(module.partition(".")[0], [])


def _upstream_packages(env: str) -> Iterator[str]:
    """The library that has the env, and the engines that it runs on."""
    import pettingzoo  # Agent processes never need these.

    from marl_server.envs import facts

    registries = (gymnasium.registry, pettingzoo.aec_registry, pettingzoo.parallel_registry)
    if family := family_of(env):
        yield family.library
    elif env.startswith("mpe/"):
        yield "mpe2"
    elif sources := [str(known[env].entry_point) for known in registries if env in known]:
        yield re.split("[.:]", sources[0])[0]
        yield from facts.modules_of(sources[0])
    elif added := [package.module for package in facts.PACKAGES if env.startswith(package.prefix)]:
        yield from added
    elif re.search(r"-v[04]$", env):  # Its older ids have no prefix.
        yield "ale_py"
