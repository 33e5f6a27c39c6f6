"""The replay buffer, which the protocol calls a table: a ring of preallocated columns."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from marl.batch import Array, codes_to_text, text_to_codes
from marl.errors import InputError, LimitError, OutOfOrderError
from marl.replay import pools
from marl.replay.frames import restack
from marl.replay.pools import ObservationPool, PoolLayout, next_name
from marl.replay.samplers import PrioritisedSampler, Sampler, UniformSampler, chunks
from marl.replay.sequences import PREVIOUS, Links, Window
from marl.replay.storage import FORMAT_VERSION, BufferSnapshot, Content, TensorReader

Admit: TypeAlias = Callable[[int, int], None]
"""Called with the capacity and the bytes per row before allocating. Raises to refuse them."""

_COLUMNS, _SAMPLER = "columns/", "sampler/"


class Packing(NamedTuple):
    """How a team's table keeps its rows. By default a table keeps its columns as they are given."""

    pools: tuple[PoolLayout, ...] = ()
    """The columns that are stored once, and gathered when they are drawn."""
    linked: bool = False
    """Whether each row names the one before it in its trajectory, which sequences need."""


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
    the system supplies it as they fill.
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
        self.packing = packing or Packing()
        self.admit = admit
        """Asked when the columns are fixed, and again whenever a pool must grow."""
        self.inserted = 0
        """All the rows ever added, and so the next row's id."""
        self.changes = 0
        """Rises whenever rows or priorities are given."""
        self.row_bytes = 0
        """The size of one row as it is given and drawn; 0 until the columns are fixed."""
        self.pools: dict[str, ObservationPool] = {}
        """By `PoolLayout.name`."""
        self._like: dict[str, Array] = {}  # The columns as they are given and drawn, empty.
        self._columns: dict[str, Array] = {}  # As they are kept.
        self._slot_bytes = 0
        self._links: Links | None = None
        self._snapshot: BufferSnapshot | None = None
        self._sampler: Sampler = UniformSampler()

    def __len__(self) -> int:
        return min(self.inserted, self.capacity)

    @property
    def full_bytes(self) -> int:
        """The memory that it takes when it is full; 0 until the columns are fixed."""
        return self.capacity * self._kept_row_bytes()

    def drawn_bytes(self, count: int, window: Window | None = None) -> int:
        """The size of a sample of so many rows or sequences, with its ids and probabilities."""
        rows = window.steps * (self.row_bytes + 1) if window else self.row_bytes
        return count * (rows + (16 if self.priority_exponent else 8))

    def sweep_bytes(self, rows: int) -> int:
        """What may have to be read to make room for so many rows."""
        short = (n for n, pool in self.pools.items() if pool.room < 2 * pool.layout.frames * rows)
        return sum(self._columns[name][: len(self)].nbytes for name in short)

    def prepare(self, columns: Mapping[str, Array]) -> int:
        """Check rows as `add` does, and fix the columns if these are the first. Counts the rows."""
        count = _count_rows(columns)
        if self._like:
            self._check_fit(columns)
        else:
            self._allocate(columns)
        return count

    def add(self, columns: Mapping[str, Array]) -> None:
        """Copy in rows, evicting the oldest. If they are refused, nothing changes."""
        count, kept = self.prepare(columns), dict(columns)
        for name, pool in self.pools.items():
            width = 2 * pool.layout.frames
            self._make_room(pool, count * width, lasting=min(count, self.capacity) * width)
            kept[name] = pool.pack(columns, self._snapshot)
        if self._links:
            kept[PREVIOUS] = np.zeros(count, np.int64)
        self.append(kept, count)

    def make_room(self, name: str, count: int) -> None:
        """Make room for so many entries in a pool. This frees those neither in a row nor pinned."""
        self._make_room(self.pools[name], count, lasting=0)

    def put(self, name: str, frames: Sequence[Array]) -> Array:
        """Store frames in a pool that has room for them, and return their entries."""
        return self.pools[name].put(frames, self._snapshot)

    def append(self, columns: Mapping[str, Array], count: int) -> None:
        """Add rows that are packed already, unchecked."""
        kept = min(count, self.capacity)
        start = (self.inserted + count - kept) % self.capacity
        before_end = min(kept, self.capacity - start)
        self._write(columns, count - kept, start, start + before_end)
        if before_end < kept:
            self._write(columns, count - kept + before_end, 0, kept - before_end)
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
        columns, valid = {} if window else self._take(slots), None
        ids = slots  # They become the ids in place.
        if oldest := self.inserted - len(self):
            ids -= oldest
            ids %= self.capacity
            ids += oldest
        if window:
            assert self._links
            steps, valid = self._links.around(ids, window, oldest)
            columns, padding = self._take(steps.ravel() % self.capacity), np.flatnonzero(~valid)
            for column in columns.values():
                column[padding] = np.zeros((), column.dtype)
        for name, pool in self.pools.items():
            pool.gather(columns.pop(name), columns)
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
            saved = header.get("pools", [])
            layouts = tuple(PoolLayout(tuple(pool["columns"]), pool["frames"]) for pool in saved)
            packing = Packing(layouts, header.get("linked", False))
            table = ReplayBuffer(header["capacity"], header["priority_exponent"], admit, packing)
            table.inserted = int(header["inserted"])
            table._load(file, header["text"], [int(pool["counted"]) for pool in saved])
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"the saved table is damaged: {error}") from None
        return table

    def pooled(self, layouts: tuple[PoolLayout, ...]) -> "ReplayBuffer":
        """A table without pools, as files of version 1 hold, with them. It replaces this one."""
        new = copy.copy(self)
        new.packing, new.admit, new._snapshot = Packing(layouts), None, None
        new._columns = {
            name: self._columns[name] if name in self._columns else _zeros(self.capacity, like)
            for name, like in new._lay_out(self._like).items()
        }
        for name, pool in new.pools.items():
            pool.reserve()
            for some in chunks(len(self)):
                new.make_room(name, (some.stop - some.start) * 2 * pool.layout.frames)
                rows = {name: column[some] for name, column in self._columns.items()}
                new._columns[name][some] = pool.pack(rows, None)
        new.admit = self.admit
        return new

    def _take(self, slots: Array) -> dict[str, Array]:
        columns = {name: column.take(slots, axis=0) for name, column in self._columns.items()}
        if self._links:
            del columns[PREVIOUS]
        return columns

    def _make_room(self, pool: ObservationPool, count: int, lasting: int) -> None:
        """Of the entries, `lasting` count towards the table's memory at once."""
        if pool.room >= count:
            return
        named = pool.mark(self._columns[pool.layout.name][: len(self)])
        before, pool.counted = pool.counted, pool.needed(named, lasting)
        try:
            if self.admit and pool.counted > before:
                self.admit(self.capacity, self._kept_row_bytes())
        except LimitError as error:
            pool.counted = before
            raise LimitError(f"with the last observation of each episode, {error}") from None
        pool.sweep(named, count)

    def _link_latest(self, count: int) -> None:
        for some in chunks(count) if self._links else ():
            assert self._links
            ids = np.arange(some.start, some.stop) + (self.inserted - count)
            self._links.add(ids, self.inserted - len(self))

    def _load(self, file: TensorReader, text: list[str], counted: list[int]) -> None:
        like = {
            name.partition("/")[2]: np.zeros((0, *file.shape(name)[1:]), file.dtype(name))
            for name in file.names
            if name.startswith((_COLUMNS, pools.PREFIX))
        }
        like |= {name: codes_to_text(like[name]) for name in text}
        for layout in self.packing.pools:
            del like[layout.name]
            for name in layout.columns:
                like[name] = like[next_name(name)] = restack(like[name], layout.frames)
        if self.packing.linked:
            del like[PREVIOUS]
        if not like:
            if self.inserted:
                raise ValueError("it has rows, but no columns")
            return
        self._allocate(like, counted)
        for name, column in self._columns.items():
            file.read_into(_COLUMNS + name, text_to_codes(column[: len(self)]))
        for name, pool in self.pools.items():
            pool.load(file, self._columns[name][: len(self)])
        self._sampler.load(file, _SAMPLER, len(self))
        self._link_latest(len(self))

    def _write(self, columns: Mapping[str, Array], first: int, start: int, stop: int) -> None:
        """Fill these slots with the rows from `first` on."""
        if snapshot := self._snapshot:
            for name in (*(_COLUMNS + name for name in self._columns), f"{_SAMPLER}weights"):
                snapshot.preserve(name, start, stop)
        for name, column in self._columns.items():
            column[start:stop] = columns[name][first : first + stop - start]
        self._sampler.add(start, stop)

    def _take_snapshot(self, more: Mapping[str, Any]) -> BufferSnapshot:
        tensors = {_SAMPLER + name: array for name, array in self._sampler.save(len(self)).items()}
        for name, column in self._columns.items():
            tensors[_COLUMNS + name] = text_to_codes(column[: len(self)])
        texts = (name for name, like in self._like.items() if like.dtype.kind == "U")
        for pool in self.pools.values():
            tensors |= pool.tensors()
        header = {
            "capacity": self.capacity,
            "priority_exponent": self.priority_exponent,
            "inserted": self.inserted,
            "text": [n for n in texts if n in self._columns or pools.PREFIX + n in tensors],
        }
        if self.packing != Packing():
            saved = [{**p.layout._asdict(), "counted": p.counted} for p in self.pools.values()]
            header |= {"version": FORMAT_VERSION, "pools": saved, "linked": self.packing.linked}
        return BufferSnapshot({**header, **more}, tensors)

    def _allocate(self, like: Mapping[str, Array], counted: Sequence[int] = ()) -> None:
        for name, array in like.items():
            if array.dtype.kind not in "biufU" or array.dtype.char == "g":
                raise InputError(
                    f"column {name!r} is of dtype {array.dtype}: use numbers, booleans or strings"
                )
        new = copy.copy(self)  # So that nothing changes if it is refused.
        kept = new._lay_out({name: _zeros(0, array) for name, array in sorted(like.items())})
        for pool, count in zip(new.pools.values(), counted, strict=False):
            pool.counted = max(pool.counted, count)
        if self.admit:
            self.admit(self.capacity, new._kept_row_bytes())
        try:
            new._columns = {name: _zeros(self.capacity, array) for name, array in kept.items()}
            for pool in new.pools.values():
                pool.reserve()
            if self.packing.linked:
                new._links = Links(new._columns[PREVIOUS])
            if self.priority_exponent:
                new._sampler = PrioritisedSampler(self.capacity, self.priority_exponent)
        except (MemoryError, OSError, OverflowError, ValueError):
            raise LimitError(
                f"a table of {self.capacity:,} rows needs {new.full_bytes:,} bytes, "
                "which the system refuses. Lower the capacity."
            ) from None
        vars(self).update(vars(new))

    def _lay_out(self, like: dict[str, Array]) -> dict[str, Array]:
        """Take these for the columns, and return those that are kept, empty. Reserves nothing."""
        kept = dict(like)
        self.pools = {p.name: ObservationPool(p, like, self.capacity) for p in self.packing.pools}
        for layout in self.packing.pools:
            for name in layout.columns:
                del kept[name], kept[next_name(name)]
            kept[layout.name] = np.zeros((0, 2 * layout.frames), np.int64)
        self._like, self.row_bytes, self._slot_bytes = like, _row_bytes(like), _row_bytes(kept)
        if self.priority_exponent:
            self._slot_bytes += PrioritisedSampler.ROW_BYTES
        if self.packing.linked:
            kept[PREVIOUS] = np.zeros(0, np.int64)
            self._slot_bytes += Links.ROW_BYTES
        return kept

    def _kept_row_bytes(self) -> int:
        pooled = sum(pool.counted * pool.entry_bytes for pool in self.pools.values())
        return self._slot_bytes + -(-pooled // self.capacity)

    def _check_fit(self, columns: Mapping[str, Array]) -> None:
        if columns.keys() != self._like.keys():
            raise InputError(f"the table has the columns {list(self._like)}, not {sorted(columns)}")
        for name, column in self._like.items():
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


def _zeros(rows: int, like: Array) -> Array:
    return np.zeros((rows, *like.shape[1:]), like.dtype.newbyteorder("="))


def _row_bytes(columns: Mapping[str, Array]) -> int:
    return sum(array.itemsize * math.prod(array.shape[1:]) for array in columns.values())
