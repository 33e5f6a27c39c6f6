"""The server's tables, by name: those that clients create, and those of matches' teams."""

import asyncio
import contextlib
import logging
import re
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from marl.batch import Array
from marl.errors import (
    ArenaError,
    InputError,
    NotFoundError,
    OutOfOrderError,
    TakenError,
    suggestion,
)
from marl.replay.buffer import ReplayBuffer
from marl_server.limits import Limits
from marl_server.tables.budgets import MemoryBudget, TransitBudget
from marl_server.tables.files import TableFiles
from marl_server.tables.spool import Spool
from marl_server.tables.table import Table

WRITERS = 4096
"""How many writers each table remembers. The one that has been silent longest is forgotten."""

log = logging.getLogger(__name__)
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


@dataclass
class _Entry:
    table: Table
    match: str | None = None
    """The match that owns it."""
    sequences: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """The last write of each writer, the most recent writer last."""
    created: int = field(default_factory=time.time_ns)
    saved: int | None = None
    """The table's count of changes, as it is in its file."""
    file_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def is_new(self, writer: str, sequence: int) -> bool:
        return not writer or sequence > self.sequences.get(writer, -1)

    def add(self, columns: Mapping[str, Array], writer: str, sequence: int) -> None:
        """Call it through `Table.use`, so that a save has both the rows and their sequence."""
        if self.is_new(writer, sequence):
            self.table.buffer.add(columns)
            if writer:
                self.sequences[writer] = sequence
        if writer:
            self.sequences.move_to_end(writer)
        if len(self.sequences) > WRITERS:
            self.sequences.popitem(last=False)

    def notes(self) -> dict[str, object]:
        return {"created": self.created, "writers": dict(self.sequences)}


class TableRegistry:
    """Every table that clients can reach. Use it from one event loop."""

    def __init__(self, limits: Limits, spool_folder: Path | None = None) -> None:
        self.transit = TransitBudget(limits)
        self._limits, self._spool_folder = limits, spool_folder
        self._entries: dict[str, _Entry] = {}
        self._files: TableFiles | None = None
        self._unloaded: dict[str, str] = {}  # Why each of these files was refused.
        self._naming, self._closing = asyncio.Lock(), asyncio.Event()
        self._saver: asyncio.Task[None] | None = None

    async def open(self, folder: Path) -> None:
        """Load the tables in a folder, and from now on keep there all that clients create."""
        self._files = files = TableFiles(folder)
        await asyncio.to_thread(self._load, files)
        self._saver = asyncio.create_task(self._keep_saving())

    async def close(self) -> None:
        """Save what has changed. Raises if any table could not be, once all have been tried."""
        if self._saver and not self._closing.is_set():
            self._closing.set()
            await self._saver
            if errors := await self._save_changed():
                raise errors[0]

    async def create(
        self, name: str, capacity: int, priority_exponent: float = 0.0, writer: str = ""
    ) -> Table:
        """If this writer has created the table already, it is returned."""
        _check_name("a table's name", name)
        entry = _Entry(Table(ReplayBuffer(capacity, priority_exponent, self._admit)))
        if writer:
            _check_name("a writer's id", writer)
            entry.sequences[writer] = -1
        # Shielded, since the file would be written even though the client has gone.
        return await asyncio.shield(self._add(name, entry, writer))

    def get(self, name: str) -> Table:
        return self._entry(name).table

    def list(self) -> dict[str, ReplayBuffer]:
        """The tables by name, oldest first."""
        return {name: entry.table.buffer for name, entry in self._entries.items()}

    async def delete(self, name: str) -> None:
        if (entry := self._entry(name)).match is not None:
            raise OutOfOrderError(f"table {name!r} belongs to a match, and is deleted with it")
        await asyncio.shield(self._remove(name, entry))

    async def remember(
        self, name: str, columns: Mapping[str, Array], writer: str, sequence: int
    ) -> Table:
        """Add rows, unless this writer already has with this sequence number or a later one."""
        entry = self._entry(name)
        if writer:
            _check_name("a writer's id", writer)
        # The first rows claim the table's memory, and the budget belongs to the event loop.
        rows = entry.table.buffer.prepare(columns) if entry.is_new(writer, sequence) else 0
        add = partial(entry.add, columns, writer, sequence)
        await entry.table.add(add, rows, entry.table.cost_of_whole(rows))
        return entry.table

    def spool(self) -> Spool:
        """A temporary file for a part of a snapshot."""
        return Spool(self._spool_folder)

    def budget(self, match: str = "") -> MemoryBudget:
        """The budget for new tables. This match's own are not counted, as they are replaced."""
        others = (entry for entry in self._entries.values() if entry.match != match)
        return MemoryBudget(self._limits, sum(entry.table.buffer.full_bytes for entry in others))

    def publish(self, match: str, tables: Mapping[str, Table]) -> None:
        """Open a match's tables to clients, as MATCH/SEAT, replacing any that it had."""
        self._entries = {name: e for name, e in self._entries.items() if e.match != match}
        self._entries |= {f"{match}/{seat}": _Entry(table, match) for seat, table in tables.items()}
        for seat, table in tables.items():
            table.buffer.admit = partial(self._admit_growth, f"{match}/{seat}")

    def _admit(self, capacity: int, row_bytes: int) -> None:
        self.budget()(capacity, row_bytes)

    def _admit_growth(self, name: str, capacity: int, row_bytes: int) -> None:
        """A thread may call it, so the entries are copied in one step."""
        others = (entry for other, entry in self._entries.copy().items() if other != name)
        taken = sum(entry.table.buffer.full_bytes for entry in others)
        MemoryBudget(self._limits, taken)(capacity, row_bytes)

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            self._refuse_unloaded(name)
            raise NotFoundError(f"no table {name[:200]!r}.{suggestion(name[:200], self._entries)}")
        return self._entries[name]

    def _refuse_unloaded(self, name: str) -> None:
        if self._files and name in self._unloaded and self._files.path(name).exists():
            raise ArenaError(self._unloaded[name])
        self._unloaded.pop(name, None)

    async def _add(self, name: str, entry: _Entry, writer: str) -> Table:
        async with self._naming:
            self._refuse_unloaded(name)
            if name not in self._entries:
                await self._save(name, entry)
                self._entries[name] = entry
            elif writer not in self._entries[name].sequences:
                raise TakenError(f"table {name!r} already exists: open it, or delete it first")
            return self._entries[name].table

    async def _remove(self, name: str, entry: _Entry) -> None:
        async with entry.file_lock:
            if self._entries.get(name) is entry:
                if self._files:
                    await asyncio.to_thread(self._files.remove, name)
                del self._entries[name]

    def _load(self, files: TableFiles) -> None:
        files.remove_temporaries()
        for name in files.names():
            try:
                table, notes = files.read(name, self._admit)
            except ArenaError as error:
                log.error("%s", error)
                self._unloaded[name] = str(error)
            else:
                sequences, created = OrderedDict(notes.get("writers", ())), notes.get("created", 0)
                self._entries[name] = _Entry(Table(table), None, sequences, created, table.changes)
        self._entries = dict(sorted(self._entries.items(), key=lambda item: item[1].created))

    async def _keep_saving(self) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), self._limits.save_seconds)
            if not self._closing.is_set():
                await self._save_changed()

    async def _save_changed(self) -> tuple[ArenaError, ...]:
        errors = []
        for name in [name for name, entry in self._entries.items() if entry.match is None]:
            try:
                if entry := self._entries.get(name):
                    async with entry.file_lock:
                        changed = entry.saved != entry.table.buffer.changes
                        if changed and self._entries.get(name) is entry:
                            await self._save(name, entry)
            except ArenaError as error:
                errors.append(ArenaError(f"the changes to table {name!r} are not saved: {error}"))
                log.error("%s", errors[-1])
        return tuple(errors)

    async def _save(self, name: str, entry: _Entry) -> None:
        if self._files:
            changes = entry.table.buffer.changes
            await entry.table.save(partial(self._files.write, name), entry.notes)
            entry.saved = changes


def _check_name(what: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{what} has 1 to 100 letters, digits, '_', '-' and '.', unlike {name[:200]!r}"
        )
