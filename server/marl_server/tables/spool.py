"""Temporary files, in which snapshots wait on disk instead of in memory."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from marl.errors import ArenaError
from marl.replay.storage import FileContent

_MEMORY_BYTES = 1 << 20


class Spool(FileContent):
    """A file without a name, which goes when this object does. A small one stays in memory."""

    def __init__(self, folder: Path | None) -> None:
        """Without a `folder` it is in the system's for temporary files."""
        self._folder = str(folder) if folder else None
        super().__init__(tempfile.SpooledTemporaryFile(_MEMORY_BYTES, dir=self._folder))  # noqa: SIM115
        weakref.finalize(self, _discard, self._file).atexit = False

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        try:
            yield self._file
            self._file.flush()
        except OSError as error:
            where = self._folder or "its folder for temporary files (TMPDIR)"
            raise ArenaError(
                f"the server cannot write a snapshot to {where}: {error.strerror or error}"
            ) from None

    def append(self, data: bytes) -> None:
        with self.writing() as file:
            file.write(data)


def _discard(file: IO[bytes]) -> None:
    """Freeing a large file takes a while, and its last user may well be the event loop."""

    def close() -> None:
        with suppress(OSError):  # What a full disk refused is still in the buffer.
            file.close()

    if file.name is None:
        close()
    else:
        threading.Thread(target=close, daemon=True).start()
