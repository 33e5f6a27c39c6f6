"""Confines a bot: bubblewrap decides what it can see, and a guard's process keeps its limits."""

import functools
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Self

from marl.errors import InputError, UnsupportedError
from marl.system import addresses
from marl.system.processes import environment, python_command, python_environment
from marl_arena.agents.lineup import AgentSpec
from marl_arena.agents.names import AgentName, files_of, module_files
from marl_arena.launch import cgroups, guard
from marl_arena.launch.guard import MIB, GuardConfig
from marl_arena.launch.server import OperatorConnection

_MEMORY, _LEAST_MEMORY = 1024 * MIB, 64 * MIB
_SOCKET = "/run/marl.socket"
_VARIABLES = {
    "MARL_SERVER": f"unix:{_SOCKET}",
    "HOME": "/tmp",
    "USER": "bot",
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
}
_PATH = (str(Path(sys.executable).parent), "/usr/local/bin", "/usr/bin", "/bin", "/usr/games")
_SYSTEM = (
    *("usr", "bin", "sbin", "lib", "lib32", "lib64", "sys/devices/system/cpu"),
    # Of /etc, only what loads a library or starts an interpreter.
    *("etc/ld.so.*", "etc/alternatives", "etc/localtime", "etc/java*", "etc/mono", "etc/R"),
)
_READ_ONLY_DEVICES = (
    *("unshare", "--map-root-user", "--mount"),
    *("sh", "-c", 'mount -n -o remount,bind,ro /dev && exec "$@"', "-"),
)
"""Runs a command so. Root's bot owns /dev/null, and could change its mode for the whole machine."""
_ENTRY_POINTS = ("bot.py", "run", "play")
_PACKAGES = ("marl", "marl_client", "marl_server", "marl_arena")
_REMEDY = (
    "It needs Linux with bubblewrap 0.8 or later (`apt install bubblewrap`), and user namespaces, "
    "which Docker and Ubuntu forbid by default. docs/sandbox.md says how to allow them."
)


def parse_size(text: str | int) -> int:
    """The bytes in `512M`, `1.5GB` or `2GiB`. All the units are powers of 1,024."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", str(text).lower())):
        raise InputError(f"{text!r} is not a size. Write one as 512M or 2G.")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """How bots are confined. Making one raises if this machine cannot do that."""

    memory: int = _MEMORY
    """The bytes for each bot, with all of its processes."""
    isolated: bool = True
    """If not, only a bot's memory is limited."""
    hidden: frozenset[Path] = frozenset()
    """What no bot sees, wherever it lies. A bot's own files may lie within."""
    entered: frozenset[Path] = frozenset()
    """The files of all bots, of which each sees its own."""
    cgroups: Mapping[str, str] = field(default_factory=lambda: _cgroups())

    def __post_init__(self) -> None:
        if not _LEAST_MEMORY <= self.memory < 2**62:
            raise InputError(
                f"a bot cannot have {self.memory:,} bytes of memory. "
                f"Give {guard.size(_LEAST_MEMORY)} or more, with its unit, as in 512M."
            )
        if self.isolated:
            _require_bubblewrap(shutil.which("bwrap"))

    @classmethod
    def of(cls, isolated: bool, memory: str | int | None) -> Self | None:
        """What `--sandbox` and `--memory` ask for, if anything."""
        if memory is None:
            return cls() if isolated else None
        return cls(memory=parse_size(memory), isolated=isolated)

    @property
    def warning(self) -> str | None:
        if "memory" in self.cgroups:
            return None
        return (
            "No cgroup can be made here, so rlimits keep the bots' limits. They stop a mistake, "
            "but a bot that is written to get round them can take all the machine's memory. With "
            "systemd, start the command with `systemd-run --user --scope -p Delegate=yes`."
        )

    def around(
        self, connection: OperatorConnection, folder: Path, specs: Iterable[AgentSpec]
    ) -> Self:
        """For bots that play on this server: it hides its secrets, the folder, and their files."""
        if not self.isolated:
            return self
        if not connection.token:
            raise InputError(
                "a server without a token would take a bot for its operator, so a sandbox needs "
                "one. Drop --insecure, or give a shared server --token-file."
            )
        hidden, entered = {*self.hidden, folder, *connection.secrets}, set(self.entered)
        for spec in specs:
            if spec.device not in ("cpu", "auto"):
                raise InputError(f"a sandbox has no GPU, so it cannot have --device {spec.device}")
            # One may name an interpreter or an engine that others start too.
            entered.update(at for at in files_of(spec.agent) if str(at.parent) not in _PATH)
            entered.update([Path(spec.agent.folder)] if spec.agent.folder else [])
        return replace(self, hidden=_real(hidden), entered=_real(entered))

    def start(
        self,
        agent: AgentName,
        command: Sequence[str],
        folder: str | None,
        variables: Mapping[str, str],
        descriptors: list[int],
        log: IO[bytes],
        scratch: Path,
    ) -> "GuardedProcess":
        """`variables` name the server and the ticket. `scratch` is a private folder."""
        folder = folder or str(Path.cwd())
        config = GuardConfig(
            command=list(command),
            folder=folder,
            variables=environment(variables),
            descriptors=descriptors,
            scratch=str(scratch),
            memory=self.memory,
            cgroups={n: at for n, at in self.cgroups.items() if self.isolated or n == "memory"},
        )
        if self.isolated:
            host, port = addresses.split(variables["MARL_SERVER"])
            own, path = self._own_files(agent)
            shown = [*_system(), *_python(), *own]
            view = _view(shown, self._hidden_from(own), Path(folder).resolve())
            view += ["--ro-bind", str(scratch / guard.SOCKET), _SOCKET]
            inside = {
                "PATH": os.pathsep.join(path),
                "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
                **{name: value for name, value in variables.items() if name != "MARL_TLS_CA"},
                **_VARIABLES,
            }
            config = replace(
                config,
                command=_bubblewrap(view, command),
                variables=inside,  # For bubblewrap too, since a bot can read its variables.
                server=(host.strip("[]"), port),
                tls_ca=variables.get("MARL_TLS_CA"),
            )
        return GuardedProcess(config, log)

    def _own_files(self, agent: AgentName) -> tuple[list[Path], list[str]]:
        """What it sees beyond the system, and its PATH."""
        own, path = files_of(agent), list(_PATH)
        for program in agent.words[:1]:
            # A command's words may not reach into what is hidden, unless we are in that ourselves.
            closed = [at for at in self.hidden if not Path.cwd().is_relative_to(at)]
            own = [at for at in own if not any(map(at.resolve().is_relative_to, closed))]
            if not shutil.which(program, path=os.pathsep.join(path)):
                own.append(found := Path(shutil.which(program) or program).absolute())
                path.append(str(found.parent))
        for whole in _real(own) & (self.hidden | _private_folders()):
            raise InputError(f"a sandbox hides {whole}, so give {agent.text} a folder of its own")
        return own, path

    def _hidden_from(self, own: Iterable[Path]) -> set[Path]:
        # A folder keeps its bot.py, even if that file has also been entered by itself.
        needed = {at / name for at in _real(own) for name in _ENTRY_POINTS}
        needed |= _real(map(Path, _PATH))
        return {Path.cwd(), *_private_folders(), *self.entered} - needed | self.hidden


class GuardedProcess(subprocess.Popen[bytes]):
    """The guard of a bot. It exits as the bot does, and only once all of its processes are gone."""

    def __init__(self, config: GuardConfig, log: IO[bytes]) -> None:
        super().__init__(
            python_command(guard.__name__),
            env=environment(python_environment(threads=1)),
            pass_fds=config.descriptors,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        self.tell(json.dumps(asdict(config)).encode() + b"\n")

    def tell(self, message: bytes) -> None:
        assert self.stdin
        with suppress(BrokenPipeError):
            self.stdin.write(message)
            self.stdin.flush()

    def kill(self) -> None:
        """End the bot, and wait for that."""
        assert self.stdin
        if not self.stdin.closed:
            with suppress(BrokenPipeError), self.stdin:
                self.stdin.write(guard.END)  # A fork of ours may hold the pipe open.
        self.wait()


def _cgroups() -> Mapping[str, str]:
    if sys.platform != "linux":
        raise UnsupportedError("a sandbox and a limit on a bot's memory need Linux")
    return cgroups.parents()


@functools.cache
def _require_bubblewrap(program: str | None) -> None:
    why = "bwrap is not on PATH"
    if program:
        command = _bubblewrap(_view([*_system(), *_python()], (), Path("/")), ["true"])
        variables = {"PATH": os.pathsep.join(_PATH)}
        trial = subprocess.run(command, env=variables, capture_output=True, text=True)
        if not trial.returncode:
            return
        why = trial.stderr.strip()
    raise UnsupportedError(f"no sandbox can be made here: {why}. {_REMEDY}")


def _bubblewrap(view: Sequence[str], command: Sequence[str]) -> list[str]:
    words = [str(Path(shutil.which("bwrap") or "bwrap").absolute())]
    words += ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    words += ["--die-with-parent", "--new-session", "--hostname", "sandbox"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for temporary in guard.TEMPORARY:
        words += ["--size", str(guard.TEMPORARY_BYTES), "--tmpfs", temporary]
    words += view
    for mounted in ("/proc", "/dev", "/"):
        words += ["--remount-ro", mounted]
    # Set inside, where it counts only the sandbox's processes, and not all of the user's.
    words += ["--", "prlimit", f"--nproc={guard.TASKS}", "--", *command]
    return [*_READ_ONLY_DEVICES, *words] if os.getuid() == 0 else words


def _view(shown: Sequence[Path], hidden: Iterable[Path], folder: Path) -> list[str]:
    """Bubblewrap's arguments. A file is seen if the nearest of these paths above it is shown.

    Only real paths are mounted, so that nothing that is hidden can be seen under another name.
    """
    rules = dict.fromkeys(hidden, False) | dict.fromkeys(_real(shown), True)

    def is_within_shown(path: Path) -> bool:
        return next((rules[above] for above in path.parents if above in rules), False)

    words, sealing = list[str](), list[str]()
    for path in sorted(filter(os.path.exists, rules)):
        if rules[path] == is_within_shown(path):
            continue
        if rules[path] or not path.is_dir():
            words += ["--ro-bind", str(path) if rules[path] else os.devnull, str(path)]
        else:
            words += ["--tmpfs", str(path)]
            sealing += ["--remount-ro", str(path)]
    for link in sorted({link for path in shown if path.exists() for link in _links(path)}):
        if not is_within_shown(link):
            words += ["--symlink", str(link.readlink()), str(link)]
    return [*words, "--dir", str(folder), "--chdir", str(folder), *sealing]


def _links(path: Path) -> Iterator[Path]:
    """The symbolic links on the way to a file."""
    for step in (path, *path.parents):
        if step.is_symlink():
            yield (link := step.parent.resolve() / step.name)
            yield from _links(link.parent / link.readlink())


def _system() -> list[Path]:
    return [path for pattern in _SYSTEM for path in Path("/").glob(pattern)]


def _python() -> list[Path]:
    """The interpreter and what is installed, but not the project around a venv or a checkout."""
    prefixes, parts = (sys.prefix, sys.base_prefix), ("bin", "lib", "lib64", "pyvenv.cfg")
    sites = [at for at in (*sys.path, *site.getsitepackages()) if at.endswith("-packages")]
    return [
        *(Path(at).absolute() for at in (sys.executable, *sites)),
        *(Path(prefix, part) for prefix in prefixes for part in parts),
        *(path for package in _PACKAGES for path in module_files(package)),
    ]


def _private_folders() -> frozenset[Path]:
    return _real([Path.home(), Path(tempfile.gettempdir())])


def _real(paths: Iterable[Path]) -> frozenset[Path]:
    return frozenset(path.resolve() for path in paths)
