"""A table: a replay buffer of preallocated columns, first in, first out."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from marl.batch import Array
from marl.errors import InputError, LimitError, OutOfOrderError
from marl.experience.samplers import Prioritised, Sampler, Uniform
from marl.wire.tensors import codes_to_text, text_to_codes

FORMAT_VERSION = 1


class Sample(NamedTuple):
    """Rows drawn from a table, with replacement. The arrays are copies."""

    columns: dict[str, Array]
    ids: Array
    """int64. Each row's insertion number, by which `update_priorities` names it."""
    probabilities: Array | None
    """float64. The chance that a draw had of taking each row; None if the table is uniform."""


class Table:
    """The latest `capacity` rows. Row number i is kept in the slot i % capacity.

    The first `add` fixes the columns, even if it has no rows. Their memory is reserved then, and
    the system supplies it as they fill.
    """

    def __init__(
        self, capacity: int, priority_exponent: float = 0.0, max_bytes: int | None = None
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
        self._max_bytes = max_bytes
        self._columns: dict[str, Array] = {}
        self._sampler: Sampler = Uniform()

    def __len__(self) -> int:
        return min(self.inserted, self.capacity)

    @property
    def row_bytes(self) -> int:
        """The size of one row; 0 until the columns are fixed."""
        return _row_bytes(self._columns)

    def add(self, columns: Mapping[str, Array]) -> None:
        """Copy in rows, evicting the oldest. If they are refused, nothing changes."""
        count = _count_rows(columns)
        if self._columns:
            self._check_fit(columns)
        else:
            self._allocate(columns)
        kept = min(count, self.capacity)
        start = (self.inserted + count - kept) % self.capacity
        before_end = min(kept, self.capacity - start)
        for name, column in self._columns.items():
            rows = columns[name][count - kept :]
            column[start : start + before_end] = rows[:before_end]
            if before_end < kept:
                column[: kept - before_end] = rows[before_end:]
        self._sampler.add(np.arange(start, start + kept) % self.capacity)
        self.inserted += count

    def sample(self, count: int, rng: np.random.Generator) -> Sample:
        if not self.inserted:
            raise OutOfOrderError("the table is empty: add rows before sampling")
        slots, probabilities = self._sampler.draw(count, len(self), rng)
        columns = {name: column.take(slots, axis=0) for name, column in self._columns.items()}
        oldest = self.inserted - len(self)
        return Sample(columns, oldest + (slots - oldest) % self.capacity, probabilities)

    def update_priorities(self, ids: Array, values: Array) -> None:
        """Rows that the table does not hold are ignored. A uniform table ignores them all."""
        check_priorities(ids, values)
        held = (ids >= self.inserted - len(self)) & (ids < self.inserted)
        slots = ids[held].astype(np.int64) % self.capacity
        self._sampler.update(slots, values[held].astype(np.float64))

    def to_bytes(self) -> bytes:
        """A safetensors file of the filled slots. Equal tables give equal bytes."""
        tensors = {f"sampler/{name}": a for name, a in self._sampler.save(len(self)).items()}
        for name, column in self._columns.items():
            tensors[f"columns/{name}"] = text_to_codes(column[: len(self)])
        header: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "capacity": self.capacity,
            "priority_exponent": self.priority_exponent,
            "inserted": self.inserted,
            "text": [name for name, column in self._columns.items() if column.dtype.kind == "U"],
        }
        header["crc32"] = _checksum(header, tensors)
        # One entry, because safetensors writes several in an order that changes.
        return safetensors.numpy.save(tensors, {"table": json.dumps(header)})

    @staticmethod
    def from_bytes(data: bytes, max_bytes: int | None = None) -> "Table":
        """The table that `to_bytes` saved. It gives the same samples."""
        try:
            header, tensors = _read(data)
            table = Table(header["capacity"], header["priority_exponent"], max_bytes)
            columns = _under("columns/", tensors)
            columns |= {name: codes_to_text(columns[name]) for name in header["text"]}
            if columns:
                table.add(columns)
                table._sampler.load(_under("sampler/", tensors))
            filled, table.inserted = table.inserted, int(header["inserted"])
            if filled != len(table):
                raise ValueError(f"it has {filled} rows instead of {len(table)}")
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"the saved table is damaged: {error}") from None
        return table

    def _allocate(self, like: Mapping[str, Array]) -> None:
        for name, array in like.items():
            if array.dtype.kind not in "biufU" or array.dtype.char == "g":
                raise InputError(
                    f"column {name!r} is of dtype {array.dtype}: use numbers, booleans or strings"
                )
        row_bytes = _row_bytes(like) + (Prioritised.ROW_BYTES if self.priority_exponent else 0)
        needs = f"a table of {self.capacity:,} rows needs {_size(self.capacity * row_bytes)}"
        if self._max_bytes is not None and self.capacity * row_bytes > self._max_bytes:
            raise LimitError(
                f"{needs}, over the limit of {_size(self._max_bytes)}. "
                f"A capacity of {self._max_bytes // row_bytes} would fit."
            )
        try:
            columns = {
                name: np.zeros((self.capacity, *array.shape[1:]), array.dtype.newbyteorder("="))
                for name, array in sorted(like.items())
            }
            if self.priority_exponent:
                self._sampler = Prioritised(self.capacity, self.priority_exponent)
        except (MemoryError, ValueError):
            raise LimitError(f"{needs}, which the system refuses. Lower the capacity.") from None
        self._columns = columns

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
    """Refuse what `Table.update_priorities` would."""
    if ids.ndim != 1 or values.shape != ids.shape:
        raise InputError(
            f"priorities need one value for each id, not the shape {values.shape} for {ids.shape}"
        )
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"the ids of rows are integers, not {ids.dtype}")
    if values.dtype.kind not in "biuf":
        raise InputError(f"priorities are numbers, not {values.dtype}")
    if not (good := np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"a priority must be finite and at least 0, not {values[~good][0]}")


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
    if array.dtype.kind == dtype.kind == "U":  # A string's width says little of its length.
        return bool((array.astype(dtype) == array).all())
    return dtype.kind != "U" and np.can_cast(array.dtype, dtype, "safe")


def _row_bytes(columns: Mapping[str, Array]) -> int:
    return sum(array.itemsize * math.prod(array.shape[1:]) for array in columns.values())


def _size(count: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:,} bytes"


def _read(data: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    """A saved table's header and tensors, once they have passed the version and the checksum."""
    tensors = safetensors.numpy.load(data)
    # safetensors gives out the metadata of files only: it is in the JSON that follows a length.
    index = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    header = json.loads(index["__metadata__"]["table"])
    if header["version"] != FORMAT_VERSION:
        raise InputError(
            f"the table was saved in format {header['version']}, "
            f"and this version reads only format {FORMAT_VERSION}"
        )
    if header.pop("crc32") != _checksum(header, tensors):
        raise ValueError("its checksum is wrong")
    return header, tensors


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Array]) -> int:
    crc = zlib.crc32(json.dumps(header).encode())
    for name, array in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).data, crc)
    return crc


def _under(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): a for name, a in tensors.items() if name.startswith(prefix)}
