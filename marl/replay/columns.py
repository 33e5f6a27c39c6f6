"""A replay buffer's columns: what they accept, how they are kept, and their part of its file."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from marl import batch
from marl.batch import Array, codes_to_text, text_to_codes
from marl.errors import InputError, LimitError
from marl.replay import pools
from marl.replay.frames import restack
from marl.replay.pools import ObservationPool, PoolLayout, next_name
from marl.replay.samplers import CHUNK_ROWS, chunks
from marl.replay.sequences import PREVIOUS, Links
from marl.replay.storage import FORMAT_VERSION, BufferSnapshot, TensorReader

_PREFIX = "columns/"
_FIELD_BYTES, _SMALL_ROW_BYTES = 32, 1024


class Packing(NamedTuple):
    """How a team's table keeps its rows. By default a table keeps its columns as they are given."""

    pools: tuple[PoolLayout, ...] = ()
    """The columns that are stored once, and gathered when they are drawn."""
    linked: bool = False
    """Whether each row names the one before it in its trajectory, which sequences need."""


class Columns:
    """An array for each column, with a slot for each row.

    Rows are given and drawn whole. They are kept packed: a pool's columns give way to one of its
    entries, and a linked table has `PREVIOUS` too.
    """

    def __init__(self, like: Mapping[str, Array], capacity: int, packing: Packing) -> None:
        """`like` has their dtypes and shapes. They have no memory until `reserve` is called."""
        for name, array in like.items():
            if array.dtype.kind not in "biufU" or array.dtype.char == "g":
                raise InputError(
                    f"column {name!r} is of dtype {array.dtype}: use numbers, booleans or strings"
                )
        self.packing, self._capacity = packing, capacity
        self._like = {name: _zeros(0, array) for name, array in sorted(like.items())}
        self.row_bytes = _row_bytes(self._like)
        """Of a whole row."""
        self.pools = {p.name: ObservationPool(p, self._like, capacity) for p in packing.pools}
        self.links: Links | None = None
        self._arrays = dict(self._like)
        for name, pool in self.pools.items():
            for column in pool.layout.columns:
                del self._arrays[column], self._arrays[next_name(column)]
            self._arrays[name] = np.zeros((0, 2 * pool.layout.frames), pool.dtype)
        # Finding a pool's entry is one more cache miss for each row. That is won back by keeping
        # the small columns side by side, as the fields of one array of records.
        small = [name for name, like in self._arrays.items() if self.pools and _is_small(like)]
        self._fields = {name: f"f{i}" for i, name in enumerate(small)}
        formats = [(self._arrays[name].dtype, self._arrays[name].shape[1:]) for name in small]
        self._records = np.zeros(0, {"names": list(self._fields.values()), "formats": formats})
        self._others = [name for name in self._arrays if name not in self._fields]
        self._slot_bytes = _row_bytes(self._arrays) + packing.linked * Links.ROW_BYTES
        if packing.linked:
            self._arrays[PREVIOUS] = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._like)

    @property
    def kept_bytes(self) -> int:
        """What a row takes, with its share of the pools."""
        pooled = sum(pool.counted * pool.entry_bytes for pool in self.pools.values())
        return self._slot_bytes + -(-pooled // self._capacity)

    def reserve(self) -> None:
        self._records = np.zeros(self._capacity, self._records.dtype)
        for name, like in self._arrays.items():
            field = self._fields.get(name)
            self._arrays[name] = self._records[field] if field else _zeros(self._capacity, like)
        for pool in self.pools.values():
            pool.reserve()
        if self.packing.linked:
            self.links = Links(self._arrays[PREVIOUS])

    def check(self, columns: Mapping[str, Array]) -> None:
        """Raise unless these whole rows fit."""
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

    def make_room(
        self, name: str, count: int, filled: int, admit: Callable[[], None], *, lasting: bool
    ) -> None:
        """Make room for so many entries in a pool. `admit` may refuse a higher `kept_bytes`.

        Entries that are not `lasting` are on their way in, and count only once rows name them.
        """
        if (pool := self.pools[name]).room >= count:
            return
        named = pool.mark(self._arrays[name][:filled])
        before, pool.counted = pool.counted, pool.needed(named, count * lasting)
        if pool.counted > before:
            try:
                admit()
            except LimitError:
                self._refuse(pool, before, admit)
        pool.sweep(named, count, lasting=lasting)

    def _refuse(self, pool: ObservationPool, counted: int, admit: Callable[[], None]) -> None:
        """With the most that it could take, so that the capacity which is advised will do."""
        pool.counted = pool.most
        try:
            admit()
        except LimitError as error:
            raise LimitError(f"with the last observations of its episodes, {error}") from None
        finally:
            pool.counted = counted

    def write(
        self,
        start: int,
        stop: int,
        rows: Mapping[str, Array],
        first: int,
        snapshot: BufferSnapshot | None,
    ) -> None:
        """Fill these slots with the packed rows from `first` on."""
        for name, array in self._arrays.items():
            if snapshot:
                snapshot.preserve(_PREFIX + name, start, stop)
            array[start:stop] = rows[name][first : first + stop - start]

    def read(self, slots: Array, padding: Array | None = None) -> dict[str, Array]:
        """Whole rows. Where `padding` is true they are zeros."""
        if not self.pools or self.row_bytes > _SMALL_ROW_BYTES or len(slots) <= CHUNK_ROWS:
            return self._read(slots, padding)
        # The records and entries of many small rows would take as much again as the rows.
        columns = {name: _zeros(len(slots), like) for name, like in self._like.items()}
        for some in chunks(len(slots)):
            batch.put(columns, some, self._read(slots[some], batch.take(padding, some)))
        return columns

    def _read(self, slots: Array, padding: Array | None) -> dict[str, Array]:
        columns = {name: self._arrays[name].take(slots, axis=0) for name in self._others}
        if self._fields:
            records = self._records.take(slots)
            for name, field in self._fields.items():
                columns[name] = records[field].copy()
        if padding is not None:
            padded = np.flatnonzero(padding)
            for column in columns.values():
                column[padded] = np.zeros((), column.dtype)
        for name, pool in self.pools.items():
            pool.gather(columns.pop(name), columns)
        return columns

    def pooled(self, layouts: tuple[PoolLayout, ...], filled: int) -> "Columns":
        """A copy with pools, of columns that are kept as they were given."""
        new = Columns(self._like, self._capacity, Packing(layouts))
        new.reserve()
        for name in new._arrays.keys() - new.pools.keys():
            new._arrays[name][:filled] = self._arrays[name][:filled]
        for name, pool in new.pools.items():
            for some in chunks(filled):
                count = (some.stop - some.start) * 2 * pool.layout.frames
                new.make_room(name, count, some.start, lambda: None, lasting=False)
                rows = {column: array[some] for column, array in self._arrays.items()}
                new._arrays[name][some] = pool.pack(rows, None)
        return new

    def save(self, filled: int) -> tuple[dict[str, Any], dict[str, Array]]:
        """Fields for a file's header, and views for its tensors."""
        tensors = {_PREFIX + name: array[:filled] for name, array in self._arrays.items()}
        for pool in self.pools.values():
            tensors |= pool.tensors()
        text = [name.partition("/")[2] for name, t in tensors.items() if t.dtype.kind == "U"]
        header: dict[str, Any] = {"text": text}
        if self.packing != Packing():
            saved = [{**p.layout._asdict(), "counted": p.counted} for p in self.pools.values()]
            header |= {"version": FORMAT_VERSION, "pools": saved, "linked": self.packing.linked}
        return header, {name: text_to_codes(tensor) for name, tensor in tensors.items()}

    @classmethod
    def of_file(cls, file: TensorReader, capacity: int) -> Self:
        """Those that the file has, still to be reserved and loaded."""
        header = file.header()
        like = {
            name.partition("/")[2]: np.zeros((0, *file.shape(name)[1:]), file.dtype(name))
            for name in file.names
            if name.startswith((_PREFIX, pools.PREFIX))
        }
        like |= {name: codes_to_text(like[name]) for name in header["text"]}
        saved, linked = header.get("pools", []), header.get("linked", False)
        layouts = tuple(PoolLayout(tuple(pool["columns"]), pool["frames"]) for pool in saved)
        for name in [layout.name for layout in layouts] + [PREVIOUS] * linked:
            del like[name]
        for layout in layouts:
            for name in layout.columns:
                like[name] = like[next_name(name)] = restack(like[name], layout.frames)
        columns = cls(like, capacity, Packing(layouts, linked))
        for pool, fields in zip(columns.pools.values(), saved, strict=True):
            pool.counted = max(pool.counted, int(fields["counted"]))
        return columns

    def load(self, file: TensorReader, filled: int) -> None:
        for name, array in self._arrays.items():
            file.read_into(_PREFIX + name, text_to_codes(array[:filled]))
        for name, pool in self.pools.items():
            pool.load(file, self._arrays[name][:filled])


def _is_small(like: Array) -> bool:
    return like.dtype.kind != "U" and 0 < _row_bytes({"": like}) <= _FIELD_BYTES


def _is_lossless(array: Array, dtype: np.dtype[Any]) -> bool:
    if array.dtype.kind == dtype.kind == "U":  # A wider string dtype will do if the values fit.
        return bool((array.astype(dtype) == array).all())
    return dtype.kind != "U" and np.can_cast(array.dtype, dtype, "safe")


def _zeros(rows: int, like: Array) -> Array:
    return np.zeros((rows, *like.shape[1:]), like.dtype.newbyteorder("="))


def _row_bytes(columns: Mapping[str, Array]) -> int:
    return sum(array.itemsize * math.prod(array.shape[1:]) for array in columns.values())
