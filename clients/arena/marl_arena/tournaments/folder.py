"""A tournament's folder, and what it takes to find the tournament on a server again."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from marl.errors import InputError, NotFoundError, TakenError
from marl.system.files import make_folder, writing
from marl_arena.runs.files import reading_json, write_json
from marl_arena.runs.run import Run

VERSION = 1
PRIVATE_NAME = "tournament"
_FILE = "tournament.json"
_RESULTS = (_FILE, f"{PRIVATE_NAME}.sqlite", "report.html", "results.json", "games.csv")
MANIFESTS = "entrants.json"
_OUTPUTS = (*_RESULTS, MANIFESTS, "standings.csv", "tickets.csv")
LOGS, PAGES, SUBMISSIONS = "logs", "report", "submissions"


@dataclass(frozen=True)
class TournamentFile:
    """The contents of tournament.json."""

    name: str
    """Its name on the server: `PRIVATE_NAME` on a private one, whose store is in the folder."""
    env: str
    kwargs: dict[str, Any]
    factory: str | None
    format: str
    trust: bool
    sandbox: bool = False
    memory: int | None = None
    """The bytes that each local entrant may take."""
    handed_in: list[str] = field(default_factory=list)
    """The folders that `--entrants` has named, which a sandbox hides."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each bot in those that was refused is no entrant, by the name that it would have."""

    def write(self, folder: Path) -> None:
        write_json(folder / _FILE, VERSION, asdict(self))

    def watch_command(self, server: str = "") -> str:
        """What draws one of its games from inside its folder, but for the `--game`."""
        flags = " --trust" * bool(self.factory) + f" --server {server}" * (
            self.name != PRIVATE_NAME
        )
        return f"marl watch .{flags}"

    @contextmanager
    def written(self, folder: Path) -> Iterator[None]:
        """Write it into a folder that holds no tournament, and take it back if the block fails."""
        _require_unused(folder)
        self.write(folder)
        try:
            yield
        except BaseException:
            (folder / _FILE).unlink()
            raise

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / _FILE).is_file():
            raise NotFoundError(f"{folder} is not a tournament: it has no {_FILE}")
        with reading_json(folder / _FILE, VERSION) as fields:
            return cls(**fields)


def new_folder(out: str | os.PathLike[str] | None, env: str) -> Path:
    """A folder for a new tournament: `out`, which must not hold one, or a new one in runs/."""
    if out is None:
        return Run.new_path(None, f"tournament-{env.rpartition('/')[2]}")
    folder = Path(out).expanduser()
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a tournament needs a folder")
    _require_unused(folder)
    return folder


@contextmanager
def writable(folder: Path) -> Iterator[None]:
    """Make the folder, or refuse one that cannot take the results. New ones are not left empty."""
    new: list[Path] = []
    try:
        with writing(folder):
            new += [path for path in (folder, *folder.parents) if not path.exists()]
            make_folder(folder)
            tempfile.TemporaryFile(dir=folder).close()
        for path in (folder / name for name in _OUTPUTS):
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
        for path in (folder / name for name in (LOGS, PAGES)):
            if path.exists():
                with writing(path):
                    tempfile.TemporaryFile(dir=path).close()
        yield
    finally:
        for path in new:
            with suppress(OSError):
                path.rmdir()


def resumed_folder(path: str | os.PathLike[str]) -> Path:
    if ((folder := Path(path).expanduser()) / "ladder.json").exists():
        raise InputError(
            f"{folder} is a ladder. Go on with `marl ladder serve ... --out {folder}`."
        )
    return folder


def is_output(path: Path, folder: Path) -> bool:
    """Whether a tournament in `folder` writes this file. Both paths must be resolved."""
    name = path.relative_to(folder).parts[0] if folder in path.parents else ""
    return name in (LOGS, PAGES) or name.startswith(_OUTPUTS)


def _require_unused(folder: Path) -> None:
    if any((folder / name).exists() for name in _RESULTS):
        raise TakenError(f"{folder} already holds a tournament. Use --resume, or another --out.")
