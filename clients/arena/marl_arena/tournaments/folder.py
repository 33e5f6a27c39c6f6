"""A tournament's folder, and what it takes to find the tournament on a server again."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from marl.errors import InputError, NotFoundError, TakenError
from marl_arena.runs.files import reading_json, write_json
from marl_arena.runs.run import Run

VERSION = 1
PRIVATE_NAME = "tournament"
_FILE = "tournament.json"
_RESULTS = (_FILE, f"{PRIVATE_NAME}.sqlite", "report.html", "results.json", "games.csv")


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

    def write(self, folder: Path) -> None:
        write_json(folder / _FILE, VERSION, asdict(self))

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
    if any((folder / name).exists() for name in _RESULTS):
        raise TakenError(f"{folder} already holds a tournament. Use --resume, or another --out.")
    return folder
