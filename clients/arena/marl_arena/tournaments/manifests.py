"""Knows an entrant by the hashes of its files, so that an edited bot is not taken for the old one.

A bot may write beside itself. So a file that changes while the bot plays, and is not code, is the
bot's own from then on, and is watched no longer.
"""

import ast
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from os.path import relpath
from pathlib import Path

from marl.errors import InputError
from marl.v1 import tournament_pb2 as pb
from marl_arena.agents import names, submissions
from marl_arena.agents.names import AgentName
from marl_arena.runs.files import reading_json, write_json
from marl_arena.runs.run import Run
from marl_arena.tournaments.folder import MANIFESTS, is_output

_VERSION = 1
_CODE = (".py", ".sh", ".pl", ".rb", ".lua", ".js", ".mjs", ".cjs", ".jar", ".class", ".so")


@dataclass
class Manifest:
    sha256: str
    """The entrant's, as the store has it."""
    files: dict[str, str]
    """The SHA-256 of each file that is watched."""
    own: list[str] = field(default_factory=list)
    """The files that the bot writes."""


@dataclass(frozen=True)
class Changes:
    edited: list[str] = field(default_factory=list)
    """Files that were changed or removed: it is another bot now."""
    added: list[str] = field(default_factory=list)
    """New files, which it may not use, or may have written in another game."""
    gone: bool = False
    """Whether a command finds none of its files, as when it is given in another folder."""
    unknown: bool = False
    """Whether it was entered with no hash, by version 0.1."""


class Manifests:
    """The contents of a tournament's entrants.json. Only `save` changes the file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._known = folder.resolve(), dict[str, Manifest]()
        if (folder / MANIFESTS).is_file():
            with reading_json(folder / MANIFESTS, _VERSION) as fields:
                self._known = {name: Manifest(**m) for name, m in fields["entrants"].items()}

    def enter(self, name: str, agent: AgentName, sha256: str = "") -> str:
        """Note a new bot's files, and return its hash. That is empty if it has no files."""
        files = self._hashes(agent)
        if not (sha256 := sha256 or self._digest(agent, files)):
            self._known.pop(name, None)
        else:
            self._known[name] = Manifest(sha256, files)
        return sha256

    def compare(self, entrant: pb.Entrant, agent: AgentName) -> Changes:
        """What has changed since it last played. Added files are watched from now on."""
        files, known = self._hashes(agent), self._known.get(entrant.name)
        sha256 = self._digest(agent, files)
        if known and known.files and files and entrant.sha256 in ("", known.sha256):
            added = sorted(files.keys() - known.files.keys() - set(known.own))
            edited = [path for path, hash in known.files.items() if files.get(path) != hash]
            known.files |= {path: files[path] for path in added}
            return Changes(edited, added)
        if (before := entrant.sha256 or (known.sha256 if known else "")) not in ("", sha256):
            return Changes(edited=["its files"]) if sha256 else Changes(gone=True)
        self.enter(entrant.name, agent)
        return Changes(unknown=bool(sha256 and not before))

    def settle(self, name: str, agent: AgentName, *, may_write: bool) -> list[str]:
        """Call it once the bot has played. Returns the files that were edited meanwhile."""
        if not (known := self._known.get(name)) or agent.kind in ("run", "model"):
            return []
        files, paths, edited = self._hashes(agent), self._files(agent), []
        for path in sorted((files.keys() | known.files.keys()) - set(known.own)):
            if files.get(path) == known.files.get(path):
                continue
            if may_write and not (path in known.files and _is_code(paths.get(path, Path(path)))):
                known.own.append(path)
                known.files.pop(path, None)
            elif path in known.files:
                edited.append(path)
        return edited

    def save(self, entrants: Iterable[str]) -> None:
        kept = {name: asdict(self._known[name]) for name in entrants if name in self._known}
        if kept or (self._folder / MANIFESTS).exists():
            write_json(self._folder / MANIFESTS, _VERSION, {"entrants": kept})

    @staticmethod
    def _digest(agent: AgentName, files: dict[str, str]) -> str:
        return submissions.sha256_of(agent) or (submissions.digest(files) if files else "")

    def _hashes(self, agent: AgentName) -> dict[str, str]:
        if agent.kind == "run":
            return self._run_hashes(agent)
        hashes = {}
        for name, path in self._files(agent).items():
            with suppress(OSError), path.open("rb") as file:  # The bot cannot read it either.
                hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return hashes

    def _run_hashes(self, agent: AgentName) -> dict[str, str]:
        """Of the weights alone, since an old checkpoint is cut down to those, and of its code."""
        checkpoint, hashes = Run.checkpoint_named_by(agent.text), {}
        for number, saved in enumerate(checkpoint.agents):
            for name, data in checkpoint.state(saved).items():
                hashes[f"players/{number}/{name}"] = hashlib.sha256(data).hexdigest()
            for code in saved.code:
                with suppress(InputError):  # Only the seats that are played need theirs.
                    hashes |= self._hashes(names.parse(code))
        return hashes

    def _files(self, agent: AgentName) -> dict[str, Path]:
        """By names that do not depend on where the bot is kept."""
        if submissions.sha256_of(agent):
            return {}  # A copy, which nobody edits.
        if agent.folder == agent.text:
            folder = Path(agent.text)
            found = {relpath(path, folder): path for path in submissions.walk(folder)}
        else:
            found = {
                relpath(path, source.parent): path
                for source in (at.parent.resolve() / at.name for at in names.files_of(agent))
                for path in _with_helpers(source, package=agent.kind == "code")
            }
        return {
            name: path
            for name, path in found.items()
            if path.is_file()
            and not is_output(path.resolve(), self._folder)
            and (_is_code(path) or not _is_scratch(name, path))
        }


def _is_code(path: Path) -> bool:
    return path.suffix in _CODE or os.access(path, os.X_OK)


def _is_scratch(name: str, path: Path) -> bool:
    """An empty file may be where the shell will put the command's output."""
    return name.endswith((".log", ".tmp")) or "cache" in name.lower() or not path.stat().st_size


def _with_helpers(source: Path, *, package: bool) -> set[Path]:
    """A file and, if it is Python, the modules beside it that it imports and the files it names.

    The rest of its folder may be anybody's.
    """
    if source.is_dir():
        return set(submissions.walk(source)) if package else set()
    found, pending = {source}, [source]
    while pending:
        if (path := pending.pop()).suffix == ".py":
            pending += (new := set(_mentioned(path, source.parent)) - found)
            found |= new
    return found


def _mentioned(module: Path, home: Path) -> Iterator[Path]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(module.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return  # It will forfeit, and its log will say why.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module(home, alias.name)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from _module(home, node.module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            with suppress(OSError):  # Most strings are no file's name, and some are too long.
                if (path := home / node.value.lstrip("/")).is_file():
                    yield path.parent.resolve() / path.name


def _module(home: Path, name: str) -> Iterator[Path]:
    top = home / name.partition(".")[0]
    if (file := top.with_suffix(".py")).is_file():
        yield file
    elif top.is_dir():
        yield from (path for path in submissions.walk(top) if path.suffix == ".py")
