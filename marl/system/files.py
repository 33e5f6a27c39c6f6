"""Atomic, durable file writes, and folder locks."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from marl.errors import ArenaError, InputError, TakenError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into an error that names the path. A full disk is not an InputError."""
    try:
        yield
    except OSError as error:
        raise _cannot_write(path, error) from None


@contextmanager
def replacing(path: Path, *, secret: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` once the block has written all of it."""
    temporary = path.parent / f".{path.name}.{os.getpid()}.tmp"
    with writing(path):
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        descriptor = os.open(temporary, flags, 0o600 if secret else 0o666)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            _flush(descriptor)
        temporary.replace(path)
    except OSError as error:
        if error.errno not in _DISK_FAULTS:  # The block may do more than write.
            raise
        raise _cannot_write(path, error) from None
    finally:
        temporary.unlink(missing_ok=True)


def _cannot_write(path: Path, error: OSError) -> ArenaError:
    kind = ArenaError if error.errno in _DISK_FAULTS else InputError
    return kind(f"cannot write {path}: {error.strerror or error}")


def make_folder(path: Path) -> None:
    """Create a folder and its parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Make what has been written to a file, or renamed in a folder, outlast a power cut."""
    if sys.platform != "win32":  # It opens no folder, and flushes only through a writer.
        with _opened(path) as descriptor:
            _flush(descriptor)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # Its fsync stops at the drive's cache.
        import fcntl

        with suppress(OSError):  # A network's file system has no such call.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Keep other commands and servers out. The lock ends with the process, however that ends."""
    if sys.platform == "win32":  # Only `marl agent` writes there, and only to a new folder.
        yield folder
        return
    import fcntl

    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TakenError(f"another command is writing {folder}. Stop it, or wait.") from None
        yield folder


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
