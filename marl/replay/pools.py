"""Stores each observation once, however many rows hold it as an observation, next or stacked."""

import math
import mmap
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from marl.batch import Array, text_to_codes
from marl.replay.frames import stack_pair, unstack
from marl.replay.samplers import chunks
from marl.replay.storage import BufferSnapshot, TensorReader, as_bytes

PREFIX = "pools/"
"""Begins the names of a pool's tensors in a table's file."""

_PACKED_BYTES, _PACKED_FRAMES = 16 << 20, 1 << 13
_HUGE_PAGES_BYTES = 4 << 20
_MAP_NORESERVE = 0x4000  # Linux's. Python names it from 3.13 on.


class PoolLayout(NamedTuple):
    """The columns whose values are kept together. Each has a twin, as `next_name` gives it."""

    columns: tuple[str, ...]
    frames: int = 1
    """How many entries a value stacks along its last axis."""

    @property
    def name(self) -> str:
        """Of the column that the table keeps in their place.

        It is [rows, 2 × frames]: the entries of the value, and then those of the next.
        """
        return f"{self.columns[0]}.entries"


def next_name(column: str) -> str:
    """As in "next_mask", and "2/next_mask" in a joint table."""
    return re.sub(r"^(\d+/)?", r"\1next_", column)


class ObservationPool:
    """Numbered entries, each one frame of an observation. Entry 0 is all zeros.

    When it runs out of room, `sweep` frees the entries that no row names any more. It is counted
    as having an entry for each row, and a sixteenth more for the last observations of episodes.
    """

    def __init__(self, layout: PoolLayout, like: Mapping[str, Array], capacity: int) -> None:
        """`like` has the dtypes and shapes of the table's columns. No memory is reserved yet."""
        self.layout, self._capacity = layout, capacity
        self._twins = [(name, next_name(name)) for name in layout.columns]
        self._arrays = [unstack(like[name][:0], layout.frames) for name in layout.columns]
        self.entry_bytes = sum(a.itemsize * math.prod(a.shape[1:]) for a in self._arrays)
        self.dtype = np.dtype(np.int32 if capacity * layout.frames < 2**27 else np.int64)
        """Of the table's column of entries."""
        self.counted = capacity + capacity // 16
        """The entries that count towards the table's memory."""
        self.most = 2 * layout.frames * capacity
        """The entries that its rows would name if they shared none."""
        self.pinned: Sequence[Array] = ()
        """The entries of transitions that are on their way into the table."""
        self._used = self._size = 1
        self._free = np.zeros(0, np.int64)

    @property
    def room(self) -> int:
        """How many entries can be put before the next sweep."""
        return len(self._free) + self._size - self._used

    def reserve(self, entries: int = 0) -> None:
        """Reserve address space for so many entries, and for the most that the rows can name."""
        count = 2 * (max(entries, self.counted) + self.layout.frames * self._capacity)
        arrays = [_reserved((count, *array.shape[1:]), array.dtype) for array in self._arrays]
        for new, old in zip(arrays, self._arrays, strict=True):
            new[: min(self._used, len(old))] = old[: self._used]
        self._arrays = arrays

    def mark(self, rows: Array) -> Array:
        """Which entries these rows name."""
        named = np.zeros(self._used, bool)
        for some in chunks(len(rows)):
            named[rows[some]] = True
        return named

    def needed(self, named: Array, more: int) -> int:
        """What `counted` must be for these entries and `more`, with room to keep sweeps rare."""
        wanted = int(np.count_nonzero(named[1:])) + more + self._capacity // 32
        return max(self.counted, min(wanted, self.most))

    def sweep(self, named: Array, count: int, *, lasting: bool) -> None:
        """Free the entries that are neither named nor pinned, and make room for `count` more."""
        named[0] = True
        in_rows = np.count_nonzero(named)
        for entries in self.pinned:
            named[entries] = True
        self._free = np.flatnonzero(~named)
        pinned = int(np.count_nonzero(named) - in_rows)
        # Lasting entries are counted, unless they take the place of rows that are yet to go.
        uncounted = max(0, int(in_rows) - 1 + count - self.counted) if lasting else count
        self._size = max(self._used, 1 + self.counted + pinned + uncounted)
        if self._size > len(self._arrays[0]):  # Only if it is small beside one tick's rows.
            self.reserve(self._size)

    def put(self, frames: Sequence[Array], snapshot: BufferSnapshot | None) -> Array:
        """Store a batch, given as one array for each column, and return its entries."""
        count = len(frames[0])
        entries, self._free = self._free[:count], self._free[count:]
        if snapshot and len(entries):
            for name in self.layout.columns:
                snapshot.preserve(PREFIX + name, int(entries[0]), int(entries[-1]) + 1)
        if unused := count - len(entries):
            entries = np.concatenate([entries, np.arange(self._used, self._used + unused)])
            self._used += unused
        for array, values in zip(self._arrays, frames, strict=True):
            array[entries] = values.reshape(count, *array.shape[1:])
        return entries

    def holds(self, entries: Array, frames: Sequence[Array]) -> Array:
        """Which of these entries have exactly these bytes."""
        stored = [array.take(entries, axis=0) for array in self._arrays]
        same: Array = _keys(stored) == _keys(frames)
        return same

    def pack(self, columns: Mapping[str, Array], snapshot: BufferSnapshot | None) -> Array:
        """Store rows that come whole, and return their entries. Equal frames nearby share one."""
        count, width = len(columns[self.layout.columns[0]]), 2 * self.layout.frames
        step = max(1, min(_PACKED_BYTES // max(1, self.entry_bytes), _PACKED_FRAMES) // width)
        entries = np.empty((count, width), np.int64)
        for start in range(0, count, step):
            rows, frames = slice(start, start + step), []
            for twins, array in zip(self._twins, self._arrays, strict=True):
                both = np.stack([columns[name][rows] for name in twins], 1, dtype=array.dtype)
                both = both.reshape(2 * len(both), *both.shape[2:])
                frames.append(unstack(both, self.layout.frames))
            _, firsts, which = np.unique(_keys(frames), return_index=True, return_inverse=True)
            distinct = self.put([array[firsts] for array in frames], snapshot)
            entries[rows] = distinct[which].reshape(-1, width)
        return entries

    def gather(self, entries: Array, columns: dict[str, Array]) -> None:
        """Add to `columns` the values that rows with these entries hold."""
        for (name, twin), array in zip(self._twins, self._arrays, strict=True):
            both = stack_pair(array, entries)
            columns[name], columns[twin] = both[0], both[1]

    def tensors(self) -> dict[str, Array]:
        """Views of the entries that have been used, by their names in a file."""
        pairs = zip(self.layout.columns, self._arrays, strict=True)
        return {PREFIX + name: array[: self._used] for name, array in pairs}

    def load(self, file: TensorReader, rows: Array) -> None:
        """Read what `tensors` gave. `rows` are the entries that the table names."""
        used = file.shape(PREFIX + self.layout.columns[0])[0]
        if not 0 <= rows.min(initial=0) <= rows.max(initial=0) < used:
            raise ValueError(f"{self.layout.name} names an entry that is not there")
        if used > len(self._arrays[0]):
            self.reserve(used)
        self._used = self._size = used
        for name, tensor in self.tensors().items():
            file.read_into(name, text_to_codes(tensor))


def _keys(frames: Sequence[Array]) -> Array:
    """Each entry's bytes as one value, by which NaNs are equal and 0.0 and -0.0 are not."""
    count = len(frames[0])
    parts = [as_bytes(array).reshape(count, array[:1].nbytes) for array in frames]
    joined = np.concatenate([*parts, np.zeros((count, 1), np.uint8)], axis=1)  # Never 0 wide.
    return joined.view(f"V{joined.shape[1]}")[:, 0]


def _reserved(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Zeros that take memory only where they are written.

    Most of a pool's never are, and Linux refuses `np.zeros` more than the machine has.
    """
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or size < _HUGE_PAGES_BYTES:
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with suppress(OSError):  # As NumPy does. A kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)
