"""The files in which a server keeps its training matches, so that they outlast it.

Each is a zip, which has a checksum for every member: a snapshot's files, and these.

    recovery.json   the match's status, and where its results stand
    results/N       a serialised entry that its reader has yet to get
"""

import asyncio
import json
import secrets
import shutil
import threading
import time
import zipfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf import json_format

from marl.errors import ArenaError, InputError
from marl.replay.storage import Content
from marl.system.files import make_folder, replacing, sync, writing
from marl.v1 import match_pb2 as pb
from marl.wire.parts import PART_BYTES
from marl_server.matches.results import SavedResults
from marl_server.matches.snapshots import Snapshot
from marl_server.tables.spool import Spool

VERSION = 1
_RECOVERY = "recovery.json"


@dataclass
class StoredMatch:
    snapshot: Snapshot
    status: pb.Match
    results: SavedResults
    has_played: bool
    """Whether its unfinished episodes have begun, and so have rows in the tables."""

    def void_open_episodes(self) -> None:
        """Playing them again would put their first moves in the tables twice."""
        snapshot, settings = self.snapshot, self.snapshot.settings
        if self.has_played and not self.status.HasField("end"):
            is_open = snapshot.unfinished < (settings.episodes or np.inf)
            snapshot.unfinished += is_open * settings.copies
            snapshot.voided += int(is_open.sum())
            self.status.void_reason = "the server was restarted"


class MatchFile:
    def __init__(self, path: Path, period: float) -> None:
        self.path, self._period = path, period
        self._due = time.monotonic() + period
        self._writing, self._writes, self._is_removed = threading.Lock(), 0, False

    @property
    def name(self) -> str:
        """Its match's."""
        return self.path.stem.rpartition(".")[0]

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    async def write(self, capture: Callable[[], Awaitable[StoredMatch]]) -> None:
        """If that takes long, the next is put off, so that the match plays half of the time."""
        began = time.monotonic()
        try:
            stored = await capture()
            self._writes += 1
            await asyncio.to_thread(self._write, stored, self._writes)
        finally:
            self._due = began + max(self._period, 2 * (time.monotonic() - began))

    def read(self, spool: Callable[[], Spool]) -> StoredMatch:
        """It blocks on the disk."""
        files: dict[str, Content] = {}
        try:
            with zipfile.ZipFile(self.path) as archive:
                for name in archive.namelist():
                    files[name] = content = spool()
                    with archive.open(name) as member, content.writing() as file:
                        shutil.copyfileobj(member, file, PART_BYTES)
            return _decode(files)
        except OSError as error:
            raise InputError(f"it cannot be read: {error.strerror or error}") from None
        except ArenaError:
            raise
        except Exception as error:  # One bit can ask zipfile for a password, or a decompressor.
            raise InputError(f"it is damaged: {error}") from None

    def remove(self) -> None:
        """It is gone at once. Freeing its space can take a while, so a thread does that."""
        self._is_removed, trash = True, self.path.with_name(f".{self.path.name}.deleted")
        with suppress(OSError):
            self.path.rename(trash)
            threading.Thread(target=trash.unlink, args=(True,), daemon=True).start()

    def _write(self, stored: StoredMatch, number: int) -> None:
        with self._writing, writing(self.path):  # A write goes on when its caller is cancelled.
            if self._is_removed or number < self._writes:
                return
            make_folder(self.path.parent)
            with replacing(self.path, secret=True) as file, zipfile.ZipFile(file, "w") as archive:
                for name, content in _encode(stored).items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        for start in range(0, len(content), PART_BYTES):
                            member.write(content[start : start + PART_BYTES])
            if self._is_removed:
                self.path.unlink(missing_ok=True)
            sync(self.path.parent)


class MatchStore:
    """A folder of `MatchFile`s."""

    def __init__(self, folder: Path, period: float) -> None:
        self._folder, self._period = folder, period

    def new(self, name: str) -> MatchFile:
        """Its name is its own, since an earlier match of this name may still be being written."""
        return MatchFile(self._folder / f"{name}.{secrets.token_hex(4)}.zip", self._period)

    def files(self) -> Iterator[MatchFile]:
        """Oldest first. What a killed server was writing or deleting is removed."""
        for left_over in self._folder.glob(".*.zip.*"):
            with suppress(OSError):
                left_over.unlink()
        for path in sorted(self._folder.glob("*.zip"), key=lambda path: path.stat().st_mtime):
            yield MatchFile(path, self._period)


def _encode(stored: StoredMatch) -> dict[str, Content]:
    epoch, first, unread, restarts = stored.results
    recovery = {
        "version": VERSION,
        "status": json_format.MessageToDict(stored.status, preserving_proto_field_name=True),
        "has_played": stored.has_played,
        "results": {"epoch": epoch, "first": first, "unread": len(unread), "restarts": restarts},
    }
    results = {f"results/{number}": entry for number, entry in enumerate(unread)}
    files = stored.snapshot.to_files() | results
    recovery["files"] = list(files)
    return {_RECOVERY: json.dumps(recovery).encode(), **files}


def _decode(files: dict[str, Content]) -> StoredMatch:
    recovery = json.loads(bytes(files[_RECOVERY][:]))
    if (found := recovery["version"]) != VERSION:
        raise InputError(f"it has format {found!r}, and this server reads {VERSION}")
    if list(files) != [_RECOVERY, *recovery["files"]]:  # A zip's own list has no checksum.
        raise ValueError("it lacks some of its files")
    results = recovery["results"]
    unread = [bytes(files[f"results/{number}"][:]) for number in range(results["unread"])]
    restarts = {int(epoch): (at, step) for epoch, (at, step) in results["restarts"].items()}
    return StoredMatch(
        Snapshot.from_files(files),
        json_format.ParseDict(recovery["status"], pb.Match()),
        SavedResults(results["epoch"], results["first"], unread, restarts),
        recovery["has_played"],
    )
