"""The replay buffer, which the protocol calls a table: a ring of preallocated columns."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from marl.batch import Array, codes_to_text, text_to_codes
from marl.errors import InputError, LimitError, OutOfOrderError
from marl.replay.samplers import PrioritisedSampler, Sampler, UniformSampler, chunks
from marl.replay.storage import BufferSnapshot, Content, TensorReader

Admit: TypeAlias = Callable[[int, int], None]
"""Called with the capacity and the bytes per row before allocating. Raises to refuse them."""

_COLUMNS, _SAMPLER = "columns/", "sampler/"


class ReplaySample(NamedTuple):
    """Rows drawn from a table, with replacement. The arrays are copies."""

    columns: dict[str, Array]
    ids: Array
    """int64. Each row's insertion number, by which `update_priorities` names it."""
    probabilities: Array | None
    """float64. Each row's sampling probability; None if sampling is uniform."""


class ReplayBuffer:
    """The latest `capacity` rows. Row number i is kept in the slot i % capacity.

    The first `add` fixes the columns, even if it has no rows. Their memory is reserved then, and
    the system supplies it as they fill.
    """

    def __init__(
        self, capacity: int, priority_exponent: float = 0.0, admit: Admit | None = None
    ) -> None:
        if not 0 < capacity < 2**63:
            raise InputError(f"a table's capacity must be from 1 to 2**63 - 1, not {capacity}")
        if not 0 <= priority_exponent < math.inf:
            raise InputError(
                f"priority_exponent must be finite and at least 0, not {priority_exponent}"
            )
        self.capacity = int(capacity)
        self.priority_exponent = float(priority_exponent)
        self.inserted = 0
        """All the rows ever added, and so the next row's id."""
        self.changes = 0
        """Rises whenever rows or priorities are given."""
        self.row_bytes = 0
        """The size of one row; 0 until the columns are fixed."""
        self.full_bytes = 0
        """The memory that it takes when it is full; 0 until the columns are fixed."""
        self._admit = admit
        self._snapshot: BufferSnapshot | None = None
        self._columns: dict[str, Array] = {}
        self._sampler: Sampler = UniformSampler()

    def __len__(self) -> int:
        return min(self.inserted, self.capacity)

    def drawn_bytes(self, count: int) -> int:
        """The size of a sample of so many rows, with its ids and probabilities."""
        return count * (self.row_bytes + (16 if self.priority_exponent else 8))

    def prepare(self, columns: Mapping[str, Array]) -> int:
        """Check rows as `add` does, and fix the columns if these are the first. Counts the rows."""
        count = _count_rows(columns)
        if self._columns:
            self._check_fit(columns)
        else:
            self._allocate(columns)
        return count

    def add(self, columns: Mapping[str, Array]) -> None:
        """Copy in rows, evicting the oldest. If they are refused, nothing changes."""
        count = self.prepare(columns)
        kept = min(count, self.capacity)
        start = (self.inserted + count - kept) % self.capacity
        before_end = min(kept, self.capacity - start)
        self._write(columns, count - kept, start, start + before_end)
        if before_end < kept:
            self._write(columns, count - kept + before_end, 0, kept - before_end)
        self.inserted += count
        self.changes += 1

    def sample(self, count: int, rng: np.random.Generator) -> ReplaySample:
        if not self.inserted:
            raise OutOfOrderError("the table is empty: add rows before sampling")
        slots, probabilities = self._sampler.draw(count, len(self), rng)
        columns = {name: column.take(slots, axis=0) for name, column in self._columns.items()}
        if oldest := self.inserted - len(self):  # The slots become the ids, in place.
            slots -= oldest
            slots %= self.capacity
            slots += oldest
        return ReplaySample(columns, slots, probabilities)

    def update_priorities(self, ids: Array, values: Array) -> None:
        """Rows that the table does not hold are ignored. A uniform table ignores them all."""
        check_priorities(ids, values)
        if not self.priority_exponent:
            return
        if snapshot := self._snapshot:
            snapshot.preserve(f"{_SAMPLER}weights", 0, self.capacity)
        for some in chunks(len(ids)):
            held = (ids[some] >= self.inserted - len(self)) & (ids[some] < self.inserted)
            slots = ids[some][held].astype(np.int64) % self.capacity
            self._sampler.update(slots, values[some][held].astype(np.float64))
        self.changes += 1

    def to_bytes(self) -> bytes:
        """A safetensors file of the filled slots. Equal tables give equal bytes."""
        return self._take_snapshot({}).to_bytes()

    @contextmanager
    def snapshot(self, notes: Mapping[str, Any] | None = None) -> Iterator[BufferSnapshot]:
        """A snapshot that another thread can write out while this one goes on adding rows.

        Only one may be open. Meanwhile a change may block until the writing has caught up. The
        `notes` are plain data, for the file's header.
        """
        self._snapshot = snapshot = self._take_snapshot({"notes": notes} if notes else {})
        try:
            yield snapshot
        finally:
            self._snapshot = None
            snapshot.close()

    @staticmethod
    def from_bytes(data: Content, admit: Admit | None = None) -> "ReplayBuffer":
        """Load a saved buffer. It gives the same samples as the original."""
        try:
            file = TensorReader(data)
            file.verify()
            header = file.header()
            table = ReplayBuffer(header["capacity"], header["priority_exponent"], admit)
            table.inserted = int(header["inserted"])
            table._load(file, header["text"])
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"the saved table is damaged: {error}") from None
        return table

    def _load(self, file: TensorReader, text: list[str]) -> None:
        like = {
            name.removeprefix(_COLUMNS): np.zeros((0, *file.shape(name)[1:]), file.dtype(name))
            for name in file.names
            if name.startswith(_COLUMNS)
        }
        like |= {name: codes_to_text(like[name]) for name in text}
        if like:
            self._allocate(like)
            for name, column in self._columns.items():
                file.read_into(_COLUMNS + name, text_to_codes(column[: len(self)]))
            self._sampler.load(file, _SAMPLER, len(self))
        elif self.inserted:
            raise ValueError("it has rows, but no columns")

    def _write(self, columns: Mapping[str, Array], first: int, start: int, stop: int) -> None:
        """Fill these slots with the rows from `first` on."""
        if snapshot := self._snapshot:
            for name in (*(_COLUMNS + name for name in columns), f"{_SAMPLER}weights"):
                snapshot.preserve(name, start, stop)
        for name, column in self._columns.items():
            column[start:stop] = columns[name][first : first + stop - start]
        self._sampler.add(start, stop)

    def _take_snapshot(self, more: Mapping[str, Any]) -> BufferSnapshot:
        tensors = {_SAMPLER + name: array for name, array in self._sampler.save(len(self)).items()}
        for name, column in self._columns.items():
            tensors[_COLUMNS + name] = text_to_codes(column[: len(self)])
        header = {
            "capacity": self.capacity,
            "priority_exponent": self.priority_exponent,
            "inserted": self.inserted,
            "text": [name for name, column in self._columns.items() if column.dtype.kind == "U"],
        }
        return BufferSnapshot({**header, **more}, tensors)

    def _allocate(self, like: Mapping[str, Array]) -> None:
        for name, array in like.items():
            if array.dtype.kind not in "biufU" or array.dtype.char == "g":
                raise InputError(
                    f"column {name!r} is of dtype {array.dtype}: use numbers, booleans or strings"
                )
        row_bytes = _row_bytes(like) + (
            PrioritisedSampler.ROW_BYTES if self.priority_exponent else 0
        )
        if self._admit:
            self._admit(self.capacity, row_bytes)
        try:
            columns = {
                name: np.zeros((self.capacity, *array.shape[1:]), array.dtype.newbyteorder("="))
                for name, array in sorted(like.items())
            }
            if self.priority_exponent:
                self._sampler = PrioritisedSampler(self.capacity, self.priority_exponent)
        except (MemoryError, ValueError):
            raise LimitError(
                f"a table of {self.capacity:,} rows needs {self.capacity * row_bytes:,} bytes, "
                "which the system refuses. Lower the capacity."
            ) from None
        self._columns = columns
        self.row_bytes, self.full_bytes = _row_bytes(like), self.capacity * row_bytes

    def _check_fit(self, columns: Mapping[str, Array]) -> None:
        if columns.keys() != self._columns.keys():
            raise InputError(
                f"the table has the columns {list(self._columns)}, not {sorted(columns)}"
            )
        for name, column in self._columns.items():
            given = columns[name]
            if given.shape[1:] != column.shape[1:]:
                raise InputError(
                    f"column {name!r} has rows of shape {column.shape[1:]}, not {given.shape[1:]}"
                )
            if given.dtype != column.dtype and not _is_lossless(given, column.dtype):
                raise InputError(
                    f"column {name!r} is {column.dtype}, which cannot hold {given.dtype} without "
                    "loss. Cast it first."
                )


def check_priorities(ids: Array, values: Array) -> None:
    """Raise InputError unless these are valid arguments for `update_priorities`."""
    if ids.ndim != 1 or values.shape != ids.shape:
        raise InputError(
            f"priorities need one value for each id, not the shape {values.shape} for {ids.shape}"
        )
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"the ids of rows are integers, not {ids.dtype}")
    if values.dtype.kind not in "biuf":
        raise InputError(f"priorities are numbers, not {values.dtype}")
    for extreme in (values.min(initial=0), values.max(initial=0)):
        if not 0 <= extreme < math.inf:
            raise InputError(f"a priority must be finite and at least 0, not {extreme}")


def _count_rows(columns: Mapping[str, Array]) -> int:
    if not columns:
        raise InputError("rows need at least one column")
    for name, array in columns.items():
        if not array.ndim:
            raise InputError(f"column {name!r} is a scalar: give it a first dimension of rows")
    counts = {name: len(array) for name, array in columns.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"the columns have unequal numbers of rows: {counts}")
    return max(counts.values())


def _is_lossless(array: Array, dtype: np.dtype[Any]) -> bool:
    if array.dtype.kind == dtype.kind == "U":  # A wider string dtype will do if the values fit.
        return bool((array.astype(dtype) == array).all())
    return dtype.kind != "U" and np.can_cast(array.dtype, dtype, "safe")


def _row_bytes(columns: Mapping[str, Array]) -> int:
    return sum(array.itemsize * math.prod(array.shape[1:]) for array in columns.values())
