"""The server's tables, by name: those that clients create, and those that matches lend."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from marl.batch import Array
from marl.errors import InputError, NotFoundError, OutOfOrderError, TakenError, suggestion
from marl.experience.table import Table
from marl_server.limits import Limits

WRITERS = 4096
"""How many writers each table remembers. The one that has been silent longest is forgotten."""

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


@dataclass
class _Entry:
    table: Table
    lent: bool
    sequences: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """The last write of each writer, the most recent writer last."""


class Tables:
    """Every table that clients can reach. Use it from one thread."""

    def __init__(self, limits: Limits) -> None:
        self.max_bytes: int = limits.table_bytes
        """The most that one table may take."""
        self._entries: dict[str, _Entry] = {}

    def create(self, name: str, capacity: int, priority_exponent: float = 0.0) -> Table:
        _check_name("a table's name", name)
        table = Table(capacity, priority_exponent, self.max_bytes)
        self._enter(name, _Entry(table, lent=False))
        return table

    def get(self, name: str) -> Table:
        return self._entry(name).table

    def list(self) -> dict[str, Table]:
        """The tables by name, oldest first."""
        return {name: entry.table for name, entry in self._entries.items()}

    def delete(self, name: str) -> None:
        if self._entry(name).lent:
            raise OutOfOrderError(f"table {name!r} belongs to a match, and is deleted with it")
        del self._entries[name]

    def remember(self, name: str, columns: Mapping[str, Array], writer: str, sequence: int) -> None:
        """Add rows, unless this writer already has with this sequence number or a later one."""
        entry = self._entry(name)
        if not writer:
            entry.table.add(columns)
            return
        _check_name("a writer's id", writer)
        if sequence > entry.sequences.get(writer, -1):
            entry.table.add(columns)
            entry.sequences[writer] = sequence
        entry.sequences.move_to_end(writer)
        if len(entry.sequences) > WRITERS:
            entry.sequences.popitem(last=False)

    def adopt(self, name: str, table: Table) -> None:
        """Open a team's table to clients. A "/" in the name keeps it apart from theirs."""
        self._enter(name, _Entry(table, lent=True))

    def release(self, name: str) -> None:
        """Undo `adopt`, if it was done."""
        if name in self._entries and self._entries[name].lent:
            del self._entries[name]

    def _enter(self, name: str, entry: _Entry) -> None:
        if name in self._entries:
            raise TakenError(f"table {name!r} already exists: open it, or delete it first")
        self._entries[name] = entry

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise NotFoundError(f"no table {name[:200]!r}.{suggestion(name[:200], self._entries)}")
        return self._entries[name]


def _check_name(what: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{what} has 1 to 100 letters, digits, '_', '-' and '.', unlike {name[:200]!r}"
        )
