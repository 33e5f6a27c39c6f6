"""The files in which a server keeps the tables that clients have created."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from marl.errors import ArenaError, InputError
from marl.replay.buffer import Admit, ReplayBuffer
from marl.replay.storage import BufferSnapshot, FileContent, read_header
from marl.system.files import make_folder, replacing, sync, writing

_SUFFIX = ".safetensors"


class TableFiles:
    """A folder with a file for each table. Its methods block on the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, name: str) -> Path:
        return self._folder / f"{name}{_SUFFIX}"

    def names(self) -> Iterator[str]:
        return (
            path.name.removesuffix(_SUFFIX) for path in sorted(self._folder.glob(f"*{_SUFFIX}"))
        )

    def remove_temporaries(self) -> None:
        """Remove the files that a killed server was writing."""
        for temporary in self._folder.glob(f".*{_SUFFIX}.[0-9]*.tmp"):
            with suppress(OSError):
                temporary.unlink()

    def read(self, name: str, admit: Admit) -> tuple[ReplayBuffer, dict[str, Any]]:
        """The table, and the notes that were saved with it."""
        path = self.path(name)
        try:
            with path.open("rb") as file:
                data = FileContent(file)
                return ReplayBuffer.from_bytes(data, admit), read_header(data).get("notes", {})
        except (OSError, InputError) as error:
            why = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            raise ArenaError(
                f"table {name!r} was not loaded from {path}: {why}. "
                "The file is left as it is: move it away to use the name again."
            ) from None

    def write(self, name: str, snapshot: BufferSnapshot) -> None:
        with writing(self.path(name)):
            make_folder(self._folder)
            with replacing(self.path(name)) as file:
                snapshot.write(file)
            sync(self._folder)

    def remove(self, name: str) -> None:
        with writing(self.path(name)), suppress(FileNotFoundError):
            self.path(name).unlink()
            sync(self._folder)
