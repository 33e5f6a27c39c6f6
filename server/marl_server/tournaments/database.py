"""An SQLite file with checksums, which SQLite itself lacks.

Each row has a checksum of its table, rowid and values. The table `checksums` has the number of each
table's rows and the XOR of their checksums, so a row cannot vanish, and one for the schema. Any
table or column that a migration adds is covered.
"""

import hashlib
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from marl.errors import ArenaError, InputError
from marl.system.files import make_folder

Row: TypeAlias = dict[str, Any]
"""By column, with the `rowid`. A NULL is left out, as is a column that the file's format lacks."""
Migration: TypeAlias = Sequence[str]
"""The statements that lead from one format to the next. The first creates the tables."""

_FIRST_WITH_CHECKSUMS = 2
_FULL_BYTES = 1 << 16
_TOTALS = (
    "CREATE TABLE checksums (name TEXT NOT NULL, count INTEGER NOT NULL, xor INTEGER NOT NULL)"
)
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_TOOBIG")


class StoreError(ArenaError):
    """The store cannot be read or written, as when the disk is full."""


class UnreadableStoreError(StoreError, InputError):
    """The file is damaged, or of a newer format, or is something else."""


class Database:
    """Reading never changes the file. The first write creates it, or migrates an older format."""

    def __init__(self, path: Path | None, migrations: Sequence[Migration]) -> None:
        """Without a path it is in memory."""
        self._path, self._name = path, path or "the tournament's store"
        self._migrations = migrations
        self._writer: sqlite3.Connection | None = None

    @contextmanager
    def reading(self) -> Iterator["Transaction"]:
        """Whatever fails to parse in the block is reported as damage."""
        with self._errors(), ExitStack() as stack:
            db = self._writer or stack.enter_context(closing(self._reader()))
            yield stack.enter_context(self._begin(db, "BEGIN"))

    @contextmanager
    def writing(self) -> Iterator["Transaction"]:
        """All of the block is written, with the migration if one is due, or nothing is."""
        try:
            with self._errors():
                self._writer = self._writer or self._open_writer()
                with self._begin(self._writer, "BEGIN IMMEDIATE") as transaction:
                    transaction.migrate(self._migrations)
                    yield transaction
                    transaction.save_totals()
        except StoreError:
            self.close()
            raise

    def sync(self) -> None:
        """Move what is written from the log into the file, and onto the disk, if there is room."""
        if self._writer:
            with suppress(sqlite3.OperationalError):
                self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        """Close the file, until the next write. A database in memory is kept."""
        if self._writer and self._path:
            self._writer.close()
            self._writer = None

    def _reader(self) -> sqlite3.Connection:
        if not self._path:
            return sqlite3.connect(":memory:", isolation_level=None)
        # With `mode=ro` alone, SQLite would create or rewrite the log's files beside it.
        if not Path(f"{self._path}-wal").exists():
            return self._connect("immutable=1")
        return self._connect(f"mode=ro&readonly_shm={Path(f'{self._path}-shm').exists():d}")

    def _open_writer(self) -> sqlite3.Connection:
        if not self._path:
            return self._reader()
        if not self._path.exists():
            make_folder(self._path.parent)
            self._path.touch(mode=0o600)  # It holds the tickets and the seed.
        db = self._connect("mode=rw")
        try:
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        except BaseException:
            db.close()
            raise
        return db

    def _connect(self, options: str) -> sqlite3.Connection:
        assert self._path
        uri = f"{self._path.absolute().as_uri()}?{options}"
        return sqlite3.connect(uri, uri=True, isolation_level=None)

    @contextmanager
    def _begin(self, db: sqlite3.Connection, statement: str) -> Iterator["Transaction"]:
        with db:
            db.execute(statement)
            transaction = Transaction(db)
            if (found := transaction.version) > (known := len(self._migrations)):
                raise UnreadableStoreError(
                    f"{self._name} has format {found}, and this version reads {known}"
                )
            yield transaction

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            # Python's own complaints, as of text that is not UTF-8, have no code.
            code = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
            if isinstance(error, sqlite3.Error) and code.startswith(_DAMAGE):
                raise UnreadableStoreError(f"{self._name} is damaged: {error}") from None
            raise StoreError(f"cannot use {self._name}: {self._cause(error)}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UnreadableStoreError(f"{self._name} is damaged: {cause}") from None

    def _cause(self, error: Exception) -> str:
        """SQLite reports some writes to a full disk as I/O errors."""
        if self._path:
            with suppress(OSError):
                if "full" in str(error) or shutil.disk_usage(self._path.parent).free < _FULL_BYTES:
                    return "the disk is full"
        return str(error)


class Transaction:
    """Reads rows and checks them, and writes rows with their checksums. Damage is a ValueError."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.version: int = db.execute("PRAGMA user_version").fetchone()[0]
        self._changed: dict[str, tuple[int, int]] = {}

    def tables(self) -> list[str]:
        return [name for name, _ in self._schema() if name != "checksums"]

    def check_structure(self) -> None:
        """Check all but the rows, which are checked as they are read."""
        if not self._has_checksums and len(self._schema()) > len(self.tables()):
            raise ValueError(f"it has checksums, which format {self.version} had not")
        if self._has_checksums and self._total("sqlite_master") != self._schema_total():
            raise ValueError("its schema does not match its checksum")
        (finding,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
        if finding != "ok":
            raise ValueError(finding.splitlines()[-1])

    def rows(self, table: str) -> Iterator[Row]:
        """All of them, oldest first. Only by reading to the end is a missing one noticed."""
        count = xor = 0
        for row in self._select(table, "ORDER BY rowid"):
            count, xor = count + 1, xor ^ self._verify(table, row)
            yield row
        if self._has_checksums and (count, xor) != (total := self._total(table)):
            if count != total[0]:
                raise ValueError(f"its table {table} has {count} rows, and should have {total[0]}")
            raise ValueError(f"its table {table} does not match its checksum")

    def row(self, table: str, rowid: int) -> Row:
        for row in self._select(table, "WHERE rowid = ?", rowid):
            self._verify(table, row)
            return row
        raise ValueError(f"row {rowid} of its table {table} is missing")

    def insert(self, table: str, **values: object) -> int:
        """Returns the rowid."""
        columns, marks = ", ".join(values), ", ".join("?" * len(values))
        statement = f"INSERT INTO {table} ({columns}) VALUES ({marks})"
        rowid = self._db.execute(statement, [*values.values()]).lastrowid
        assert rowid
        self._seal(table, rowid)
        return rowid

    def update(self, table: str, rowid: int, **values: object) -> None:
        self._count(table, -1, self.row(table, rowid)["checksum"])
        columns = ", ".join(f"{column} = ?" for column in values)
        self._db.execute(f"UPDATE {table} SET {columns} WHERE rowid = ?", [*values.values(), rowid])
        self._seal(table, rowid)

    def delete(self, table: str, rowid: int) -> None:
        self._count(table, -1, self.row(table, rowid)["checksum"])
        self._db.execute(f"DELETE FROM {table} WHERE rowid = ?", [rowid])

    def migrate(self, migrations: Sequence[Migration]) -> None:
        """Run those that the file lacks, and compute all its checksums anew."""
        if self.version == len(migrations):
            return
        self.check_structure()  # Or damage would get a checksum of its own.
        for table in self.tables():
            sum(1 for _ in self.rows(table))
        for migration in migrations[self.version :]:
            for statement in migration:
                self._db.execute(statement)
        self.version = len(migrations)
        self._db.execute(f"PRAGMA user_version = {self.version}")
        self._db.execute("DROP TABLE IF EXISTS checksums")
        self._db.execute(_TOTALS)
        for table in self.tables():
            if "checksum" not in _columns(self._db.execute(f"SELECT * FROM {table} LIMIT 0")):
                self._db.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
            self._db.execute("INSERT INTO checksums VALUES (?, 0, 0)", [table])
            for (rowid,) in self._db.execute(f"SELECT rowid FROM {table}").fetchall():
                self._seal(table, rowid)
        total = self._schema_total()
        self._db.execute("INSERT INTO checksums VALUES ('sqlite_master', ?, ?)", total)

    def save_totals(self) -> None:
        statement = "UPDATE checksums SET count = ?, xor = ? WHERE name = ?"
        self._db.executemany(statement, [(*total, name) for name, total in self._changed.items()])

    @property
    def _has_checksums(self) -> bool:
        return self.version >= _FIRST_WITH_CHECKSUMS

    def _select(self, table: str, clause: str, *values: object) -> Iterator[Row]:
        cursor = self._db.execute(f"SELECT rowid AS rowid, * FROM {table} {clause}", values)
        columns = _columns(cursor)
        for cells in cursor:
            yield {
                name: cell for name, cell in zip(columns, cells, strict=True) if cell is not None
            }

    def _verify(self, table: str, row: Row) -> int:
        if not self._has_checksums:
            return 0
        if (checksum := _row_checksum(table, row)) != row.get("checksum"):
            raise ValueError(f"row {row['rowid']} of its table {table} does not match its checksum")
        return checksum

    def _seal(self, table: str, rowid: int) -> None:
        """The row is read back, since SQLite fills in defaults and converts types."""
        (row,) = self._select(table, "WHERE rowid = ?", rowid)
        checksum = _row_checksum(table, row)
        self._db.execute(f"UPDATE {table} SET checksum = ? WHERE rowid = ?", (checksum, rowid))
        self._count(table, 1, checksum)

    def _count(self, table: str, rows: int, checksum: int) -> None:
        count, xor = self._total(table)
        self._changed[table] = count + rows, xor ^ checksum

    def _total(self, name: str) -> tuple[int, int]:
        query = "SELECT count, xor FROM checksums WHERE name = ?"
        if not (total := self._changed.get(name) or self._db.execute(query, [name]).fetchone()):
            raise ValueError(f"the checksum of its table {name} is missing")
        return total[0], total[1]

    def _schema(self) -> list[tuple[str, str]]:
        query = (
            "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        )
        return sorted(self._db.execute(query))

    def _schema_total(self) -> tuple[int, int]:
        return len(schema := self._schema()), _checksum(schema)


def _columns(cursor: sqlite3.Cursor) -> list[str]:
    return [column[0] for column in cursor.description]


def _row_checksum(table: str, row: Mapping[str, object]) -> int:
    return _checksum([table, *sorted(item for item in row.items() if item[0] != "checksum")])


def _checksum(values: Iterable[object]) -> int:
    """64 bits, as SQLite's integers have. Unlike `repr`, `ascii` is the same in every Python."""
    digest = hashlib.sha256(ascii(list(values)).encode()).digest()
    return int.from_bytes(digest[:8], signed=True)
