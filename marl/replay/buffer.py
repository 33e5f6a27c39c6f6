"""The replay buffer, which the protocol calls a table: a ring of preallocated columns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from marl.batch import Array
from marl.errors import InputError, LimitError, OutOfOrderError
from marl.replay.columns import Columns, Packing
from marl.replay.pools import ObservationPool, PoolLayout
from marl.replay.samplers import PrioritisedSampler, Sampler, UniformSampler, chunks
from marl.replay.sequences import PREVIOUS, Window
from marl.replay.storage import BufferSnapshot, Content, TensorReader

Admit: TypeAlias = Callable[[int, int], None]
"""Called with the capacity and the bytes per row before allocating. Raises to refuse them."""

_SAMPLER = "sampler/"


class ReplaySample(NamedTuple):
    """Rows or sequences drawn from a table, with replacement. The arrays are copies."""

    columns: dict[str, Array]
    ids: Array
    """int64. Each draw's insertion number, by which `update_priorities` names it."""
    probabilities: Array | None
    """float64. Each draw's sampling probability; None if sampling is uniform."""
    valid: Array | None = None
    """bool [sequences, steps]: which of the columns' rows are not padding. None for single rows."""


class ReplayBuffer:
    """The latest `capacity` rows. Row number i is kept in the slot i % capacity.

    The first `add` fixes the columns, even if it has no rows. Their memory is reserved then, and
    the system supplies it as they fill. `packing` changes what rows take, and not what is drawn.
    """

    def __init__(
        self,
        capacity: int,
        priority_exponent: float = 0.0,
        admit: Admit | None = None,
        packing: Packing | None = None,
    ) -> None:
        if not 0 < capacity < 2**63:
            raise InputError(f"a table's capacity must be from 1 to 2**63 - 1, not {capacity}")
        if not 0 <= priority_exponent < math.inf:
            raise InputError(
                f"priority_exponent must be finite and at least 0, not {priority_exponent}"
            )
        self.capacity = int(capacity)
        self.priority_exponent = float(priority_exponent)
        self.admit = admit
        """Asked when the columns are fixed, and again whenever a pool must grow."""
        self.inserted = 0
        """All the rows ever added, and so the next row's id."""
        self.changes = 0
        """Rises whenever rows or priorities are given."""
        self._packing = packing or Packing()
        self._columns = Columns({}, self.capacity, Packing())
        self._snapshot: BufferSnapshot | None = None
        self._sampler: Sampler = UniformSampler()

    def __len__(self) -> int:
        return min(self.inserted, self.capacity)

    @property
    def packing(self) -> Packing:
        return self._columns.packing

    @property
    def pools(self) -> Mapping[str, ObservationPool]:
        """By `PoolLayout.name`."""
        return self._columns.pools

    @property
    def row_bytes(self) -> int:
        """The size of one row as it is given and drawn; 0 until the columns are fixed."""
        return self._columns.row_bytes

    @property
    def full_bytes(self) -> int:
        """The memory that it takes when it is full; 0 until the columns are fixed."""
        return self.capacity * self._kept_bytes(self._columns) if self._columns else 0

    def drawn_bytes(self, count: int, window: Window | None = None) -> int:
        """The size of a sample of so many rows or sequences, with its ids and probabilities."""
        rows = window.steps * (self.row_bytes + 1) if window else self.row_bytes
        return count * (rows + (16 if self.priority_exponent else 8))

    def swept_entries(self, rows: int) -> int:
        """How many entries may have to be looked at, to make room in the pools for so many rows."""
        widths = ((pool, 2 * pool.layout.frames) for pool in self.pools.values())
        return sum(len(self) * width for pool, width in widths if pool.room < rows * width)

    def prepare(self, columns: Mapping[str, Array]) -> int:
        """Check rows as `add` does, and fix the columns if these are the first. Counts the rows."""
        count = _count_rows(columns)
        if self._columns:
            self._columns.check(columns)
        else:
            self._allocate(Columns(columns, self.capacity, self._packing))
        return count

    def add(self, columns: Mapping[str, Array]) -> None:
        """Copy in rows, evicting the oldest. If they are refused, nothing changes."""
        count = self.prepare(columns)
        kept = min(count, self.capacity)
        rows = {name: column[count - kept :] for name, column in columns.items()}
        for name, pool in self.pools.items():
            self.make_room(name, kept * 2 * pool.layout.frames, lasting=True)
            rows[name] = pool.pack(rows, self._snapshot)
        if self._columns.links:
            rows[PREVIOUS] = np.zeros(kept, np.int64)
        self.append(rows, count)

    def make_room(self, name: str, count: int, *, lasting: bool = False) -> None:
        """Make room for so many entries in a pool. This frees those neither in a row nor pinned."""
        admit = partial(self._admit, self._columns)
        self._columns.make_room(name, count, len(self), admit, lasting=lasting)

    def put(self, name: str, frames: Sequence[Array]) -> Array:
        """Store frames in a pool that has room for them, and return their entries."""
        return self.pools[name].put(frames, self._snapshot)

    def append(self, rows: Mapping[str, Array], count: int) -> None:
        """Add so many packed rows, unchecked. Only the last `capacity` of them need be given."""
        kept = min(count, self.capacity)
        first = len(next(iter(rows.values()))) - kept
        start = (self.inserted + count - kept) % self.capacity
        before_end = min(kept, self.capacity - start)
        self._write(rows, first, start, start + before_end)
        if before_end < kept:
            self._write(rows, first + before_end, 0, kept - before_end)
        self.inserted += count
        self.changes += 1
        self._link_latest(kept)

    def sample(
        self, count: int, rng: np.random.Generator, window: Window | None = None
    ) -> ReplaySample:
        """So many rows or, given a window, a sequence around each. Its padding is zeros."""
        if not self.inserted:
            raise OutOfOrderError("the table is empty: add rows before sampling")
        slots, probabilities = self._sampler.draw(count, len(self), rng)
        if window is None:
            return ReplaySample(self._columns.read(slots), self._to_ids(slots), probabilities)
        assert self._columns.links
        ids = self._to_ids(slots)
        steps, valid = self._columns.links.around(ids, window, self.inserted - len(self))
        columns = self._columns.read(steps.ravel() % self.capacity, ~valid.ravel())
        return ReplaySample(columns, ids, probabilities, valid)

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
        """A safetensors file of the filled slots. Equal histories give equal bytes."""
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
            table._load(file)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"the saved table is damaged: {error}") from None
        return table

    def pool(self, layouts: tuple[PoolLayout, ...]) -> None:
        """Give pools to a table that has none, as a file of version 1 has. Its rows stay."""
        self._columns = self._columns.pooled(layouts, len(self))

    def _load(self, file: TensorReader) -> None:
        if columns := Columns.of_file(file, self.capacity):
            self._allocate(columns)
            columns.load(file, len(self))
            self._sampler.load(file, _SAMPLER, len(self))
            self._link_latest(len(self))
        elif self.inserted:
            raise ValueError("it has rows, but no columns")

    def _write(self, rows: Mapping[str, Array], first: int, start: int, stop: int) -> None:
        """Fill these slots with the rows from `first` on."""
        if snapshot := self._snapshot:
            snapshot.preserve(f"{_SAMPLER}weights", start, stop)
        self._columns.write(start, stop, rows, first, snapshot)
        self._sampler.add(start, stop)

    def _link_latest(self, count: int) -> None:
        if links := self._columns.links:
            for some in chunks(count):
                ids = np.arange(some.start, some.stop) + (self.inserted - count)
                links.add(ids, self.inserted - len(self))

    def _to_ids(self, slots: Array) -> Array:
        """In place."""
        if oldest := self.inserted - len(self):
            slots -= oldest
            slots %= self.capacity
            slots += oldest
        return slots

    def _take_snapshot(self, more: Mapping[str, Any]) -> BufferSnapshot:
        fields, tensors = self._columns.save(len(self))
        tensors |= {_SAMPLER + name: array for name, array in self._sampler.save(len(self)).items()}
        header = {
            "capacity": self.capacity,
            "priority_exponent": self.priority_exponent,
            "inserted": self.inserted,
        }
        return BufferSnapshot({**header, **fields, **more}, tensors)

    def _allocate(self, columns: Columns) -> None:
        self._admit(columns)
        try:
            columns.reserve()
            if self.priority_exponent:
                self._sampler = PrioritisedSampler(self.capacity, self.priority_exponent)
        except (MemoryError, OSError, OverflowError, ValueError):
            size = self.capacity * self._kept_bytes(columns)
            raise LimitError(
                f"a table of {self.capacity:,} rows needs {size:,} bytes, "
                "which the system refuses. Lower the capacity."
            ) from None
        self._columns = columns

    def _admit(self, columns: Columns) -> None:
        if self.admit:
            self.admit(self.capacity, self._kept_bytes(columns))

    def _kept_bytes(self, columns: Columns) -> int:
        return columns.kept_bytes + (PrioritisedSampler.ROW_BYTES if self.priority_exponent else 0)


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
