"""Checks a folder, zip or file that was handed in, and unpacks it under the hash of its files.

The same files have the same hash however they were packed. An error is for their author, and
names no path of the host's.
"""

import atexit
import codecs
import hashlib
import io
import json
import os
import posixpath
import re
import shutil
import stat
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePosixPath, PureWindowsPath

from marl.errors import InputError, LimitError, NotFoundError
from marl.system.files import make_folder, sync, writing
from marl_arena.console import listed
from marl_client.names import AgentName, parse_bot

MOST_BYTES = 100 << 20
"""Of a zip, and of the files once they are unpacked."""
MOST_FILES = 2_000

_MOST_ZIP_ENTRIES = 50_000  # With folders, and what is left out.
_LONGEST_PATH = 255
_SCRATCH_PREFIX = "marl-unpacked-"
_PROGRAMS = ("run", "play")
_ENTRY_POINTS = ("bot.py", *_PROGRAMS)
_CLUTTER = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini", ".git", ".idea", ".vscode"}
_CLUTTER |= {"__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_FOREIGN = {"pyvenv.cfg", "tournament.json"}
"""A folder that holds one of these is a virtual environment or a tournament."""
_EXECUTABLE = (b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
"""How scripts begin, and the programs of Linux and macOS."""
_TOO_MANY = f"it has more than {MOST_FILES:,} files"
_TOO_LARGE = f"it is larger than {MOST_BYTES >> 20} MiB"


@dataclass(frozen=True)
class Submission:
    sha256: str
    folder: Path
    """Holds `bot.py`, or an executable `play` or `run`."""


@dataclass(frozen=True)
class _Entry:
    """A file in a folder or a zip. The contents of a link are its target."""

    path: str
    mode: int
    size: int
    read: Callable[[], bytes]


def unpack(source: Path, store: Path) -> Submission:
    """Copy it to `store`/SHA256, whole or not at all. Raises InputError if it is refused."""
    files = read(source)
    sha256 = digest({path: hashlib.sha256(data).hexdigest() for path, data in files.items()})
    if not (folder := store / sha256).is_dir():
        _write(files, folder)
    return Submission(sha256, folder)


def read(source: Path) -> dict[str, bytes]:
    """The files that `unpack` would write, by their paths."""
    try:
        return _runnable(_files(_checked(_entries(source))))
    except OSError as error:
        name = Path(os.fsdecode(error.filename or source)).name
        raise InputError(f"cannot read {name!r}: {error.strerror}") from None


def pack(source: Path) -> bytes:
    """A zip of the files that `unpack` would write, which unpacks to the same hash."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path, data in read(source).items():
            archive.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def digest(hashes: Mapping[str, str]) -> str:
    """The SHA-256 of a bot, from those of its files by their paths."""
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def needs_unpacking(text: str) -> bool:
    """Whether an agent's name is that of a zip, or of a bot's folder that cannot run as it is."""
    if not text or text.startswith(("cmd:", "stdio:")):
        return False
    path = Path(text).expanduser()
    if not path.is_dir():
        return path.suffix.lower() == ".zip"
    if (path / "bot.py").is_file():
        return False
    if programs := [path / name for name in _PROGRAMS if (path / name).is_file()]:
        return not any(map(_can_run, programs))
    inner = list(islice((each for each in path.iterdir() if not is_clutter(each)), 2))
    return len(inner) == 1 and any((inner[0] / name).is_file() for name in _ENTRY_POINTS)


def unpacked_agent(source: str | Path) -> AgentName:
    """The bot, to be run from a copy that lasts as long as this process."""
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise NotFoundError(f"no file or folder {os.fspath(source)!r}")
    try:
        agent = parse_bot(str(unpack(path, _scratch()).folder))
    except InputError as error:
        raise type(error)(f"{path.name!r} is refused: {error}") from None
    if agent is None:
        raise InputError(f"programs cannot be run in {_scratch()}. Set TMPDIR to another folder.")
    return replace(agent, text=str(path))


def sha256_of(agent: AgentName) -> str:
    """The hash of an agent from `unpacked_agent`. Empty for any other."""
    folder = Path(agent.folder or "")
    return folder.name if folder.parent.name.startswith(_SCRATCH_PREFIX) else ""


def walk(folder: Path) -> Iterator[Path]:
    """A bot's files and links, without the clutter."""
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            if is_clutter(path):
                continue
            if path.is_symlink() or not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
                yield path
            else:
                pending.append(path)


def is_clutter(path: Path) -> bool:
    """Whether a tool or a system has left it there."""
    return _names_clutter(path.name) or any(os.path.lexists(path / name) for name in _FOREIGN)


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix=_SCRATCH_PREFIX)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _can_run(program: Path) -> bool:
    if not os.access(program, os.R_OK):
        return True  # No copy can be made either.
    with program.open("rb") as file:
        start = file.readline(_LONGEST_PATH)
    return os.access(program, os.X_OK) and start == _mended(program.name, start)


def _names_clutter(name: str) -> bool:
    return name in _CLUTTER or name.startswith("._")


def _entries(source: Path) -> list[_Entry]:
    paths = (
        list(islice(walk(source), MOST_FILES + 1))
        if source.is_dir()
        else [Path(os.path.realpath(source))]
    )
    if len(paths) == 1 and _is_zip(paths[0]):
        return _tidied(_zipped(paths[0]))
    if source.is_dir():
        if len(paths) > MOST_FILES:
            raise LimitError(_TOO_MANY)
        return _tidied([_on_disk(path, path.relative_to(source).as_posix()) for path in paths])
    return [_on_disk(paths[0], source.name)]


def _on_disk(path: Path, name: str) -> _Entry:
    status = path.lstat()
    contents = partial(os.readlink, bytes(path)) if path.is_symlink() else path.read_bytes
    return _Entry(_plain(name), status.st_mode, status.st_size, contents)


def _is_zip(path: Path) -> bool:
    if not stat.S_ISREG(path.lstat().st_mode):
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".zip" or file.read(4) == b"PK\x03\x04"


def _zipped(path: Path) -> list[_Entry]:
    if path.stat().st_size > MOST_BYTES:
        raise LimitError(_TOO_LARGE)
    data = path.read_bytes()
    if data.count(b"PK\x01\x02") > _MOST_ZIP_ENTRIES:  # Listing millions would take a minute.
        raise LimitError(_TOO_MANY)
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError("it is not a zip, or is damaged or cut short. Zip it again.") from None
    return [
        _Entry(_plain(_spelt(i)), i.external_attr >> 16, i.file_size, partial(_inflate, archive, i))
        for i in archive.infolist()
        if not i.filename.endswith(("/", "\\"))
    ]


def _tidied(entries: list[_Entry]) -> list[_Entry]:
    """Without what `is_clutter`."""
    places = (posixpath.split(entry.path) for entry in entries)
    foreign = tuple(f"{folder}/" for folder, name in places if name in _FOREIGN)[:MOST_FILES]
    return [
        entry
        for entry in entries
        if not (entry.path.startswith(foreign) or any(map(_names_clutter, entry.path.split("/"))))
    ]


def _spelt(info: zipfile.ZipInfo) -> str:
    if not info.flag_bits & 0x800:  # macOS writes UTF-8, and does not say so.
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename


def _inflate(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    if info.flag_bits & 1:
        raise InputError("it is encrypted. Zip it again, without a password.")
    # Python bounds what the other methods unpack only afterwards.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError("it is compressed in an unusual way. Zip it again, with Deflate.")
    try:
        with archive.open(info) as file:
            return file.read(info.file_size + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError):
        raise InputError(f"{info.filename!r} in it is damaged. Zip it again.") from None


def _plain(name: str) -> str:
    """A path within the bot's folder, as every system would spell it."""
    if len(os.fsencode(name)) > _LONGEST_PATH:
        raise LimitError(f"the path {name[:40]!r}... is longer than {_LONGEST_PATH} bytes")
    if not name.isascii() and "\ufffd" in os.fsencode(name).decode(errors="replace"):
        raise InputError(f"the name {name!r} is not UTF-8. Rename it.")
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not path.parts:
        raise InputError(f"the path {name!r} leads out of the bot's folder")
    return unicodedata.normalize("NFC", path.as_posix())


def _checked(entries: Collection[_Entry]) -> list[_Entry]:
    """Plain files that are within the limits. A link to one of them becomes a copy of it."""
    if len(entries) > MOST_FILES:
        raise LimitError(_TOO_MANY)
    folders = {str(folder) for entry in entries for folder in PurePosixPath(entry.path).parents}
    by_path: dict[str, _Entry] = {}
    for entry in entries:
        if entry.path in folders or by_path.setdefault(entry.path, entry) is not entry:
            raise InputError(f"it has {entry.path!r} twice")
    files = [_followed(entry, by_path) for entry in entries]
    if sum(file.size for file in files) > MOST_BYTES:
        largest = max(files, key=lambda file: file.size)
        raise LimitError(f"{_TOO_LARGE} unpacked: {largest.path!r} has {largest.size:,} bytes")
    return files


def _followed(entry: _Entry, entries: Mapping[str, _Entry]) -> _Entry:
    target: _Entry | None = entry
    if stat.S_ISLNK(entry.mode) and entry.size <= _LONGEST_PATH:
        named = posixpath.join(posixpath.dirname(entry.path), os.fsdecode(entry.read()))
        target = entries.get(posixpath.normpath(named))
    if target is None or stat.S_ISLNK(target.mode):
        raise InputError(f"{entry.path!r} is a link to none of its files. Put the file there.")
    if stat.S_IFMT(target.mode) not in (0, stat.S_IFREG):
        raise InputError(f"{entry.path!r} is not a plain file that can be read")
    return replace(target, path=entry.path)


def _files(entries: list[_Entry]) -> dict[str, bytes]:
    if len(entries) == 1 and posixpath.basename(entries[0].path) not in _ENTRY_POINTS:
        return _lone_file(entries[0])
    root = _root([entry.path for entry in entries])
    inside = (entry for entry in entries if entry.path.startswith(root))
    return {e.path.removeprefix(root): _mended(e.path, e.read()) for e in inside}


def _root(paths: Collection[str]) -> str:
    """What the paths in the bot's own folder begin with."""
    found = {posixpath.dirname(p) for p in paths if posixpath.basename(p) in _ENTRY_POINTS}
    if not found:
        raise _no_bot(paths)
    depth = min(len(PurePosixPath(folder).parts) for folder in found)
    first, *others = sorted(f for f in found if len(PurePosixPath(f).parts) == depth)
    if others:
        raise InputError(f"it has several bots: in {_quoted([first, *others])}. Hand in one.")
    return first and f"{first}/"


def _lone_file(entry: _Entry) -> dict[str, bytes]:
    """A bot that is one file may have any name."""
    data = _mended(entry.path, entry.read())
    if data.startswith(_EXECUTABLE) and b"def act(" not in data:
        return {"play": data}
    if entry.path.lower().endswith(".py"):
        return {"bot.py": data}
    if entry.path.lower().endswith((".rar", ".7z", ".tar", ".gz", ".tgz")):
        raise InputError("only a zip can be unpacked. Zip it instead.")
    raise _no_bot([entry.path])


def _no_bot(paths: Collection[str]) -> InputError:
    has = f"has only {_quoted(sorted(paths))}" if paths else "is empty"
    return InputError(f"it needs a bot.py or a program named play, and {has}")


def _quoted(names: Iterable[str]) -> str:
    return listed([repr(name) for name in names])


def _mended(path: str, data: bytes) -> bytes:
    """A script without a BOM, and with LF for the CRLF or CR that ends its first line.

    Any other file is left as it is.
    """
    text = data.removeprefix(codecs.BOM_UTF8)
    if not (text.startswith(b"#!") or path.endswith(".sh")):
        return data
    end = re.search(rb"\r\n?|\n", text)
    return text.replace(end[0], b"\n") if end else text


def _runnable(files: dict[str, bytes]) -> dict[str, bytes]:
    name = next(name for name in _ENTRY_POINTS if name in files)
    if files[name].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{name} is saved as UTF-16. Save it as UTF-8.")
    if name in _PROGRAMS and files[name].startswith(b"MZ"):
        raise InputError(f"{name} is a program for Windows. Build it for the host's system.")
    if name in _PROGRAMS and not files[name].startswith(_EXECUTABLE):
        raise InputError(f"{name} is no program. A script's first line is like #!/bin/sh.")
    return files


def _write(files: Mapping[str, bytes], folder: Path) -> None:
    with writing(folder.parent):
        make_folder(folder.parent)
        folder.parent.chmod(0o700)  # The bots' authors may have accounts on this machine.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            new = Path(scratch, folder.name)
            for name, data in files.items():
                (path := new / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                path.chmod(0o755 if data.startswith(_EXECUTABLE) else 0o644)
            for path in (*new.rglob("*"), new):
                sync(path)
            try:
                new.rename(folder)
            except OSError:
                if not folder.is_dir():  # Or else the same files were handed in meanwhile.
                    raise
        sync(folder.parent)
