"""A replay buffer's file: safetensors, with a version and a checksum.

The library keeps a whole file in memory, and holds the GIL while it works. A buffer may fill half
the machine and is always in use, so it is written and read here, a piece at a time.
"""

import io
import json
import math
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, Protocol

import numpy as np

from marl.batch import Array
from marl.errors import InputError

FORMAT_VERSION = 2
"""The newest. It adds pools and links, and a file that has neither is still written as 1."""
METADATA = "__metadata__"
"""The one name that a tensor in a file cannot have."""

_PIECE_BYTES = 1 << 18
_LENGTH_BYTES = 8
_COPIED_SHARE, _LEAST_COPIED_BYTES = 1 / 20, 4 << 20
_DTYPES: dict[str, np.dtype[Any]] = {"BOOL": np.dtype(bool)} | {
    f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in map(np.dtype, "bhiqBHIQefd")
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Content(Protocol):
    """A file's bytes, which need not be in memory until they are sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes | memoryview: ...


class FileContent:
    """Implements `Content` for an open file. Its methods block on the disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._seeking = file, threading.Lock()

    def __len__(self) -> int:
        with self._seeking:
            return self._file.seek(0, os.SEEK_END)

    def __getitem__(self, span: slice, /) -> bytes:
        start, stop, _ = span.indices(len(self))
        with self._seeking:
            self._file.seek(start)
            return self._file.read(max(0, stop - start))


class BufferSnapshot:
    """A copy-on-write snapshot of tensors, which one thread writes while another changes them."""

    def __init__(self, header: Mapping[str, Any], tensors: Mapping[str, Array]) -> None:
        self._header = {"version": 1, **header}
        self._tensors = dict(sorted(tensors.items()))
        self._bytes = sum(tensor.nbytes for tensor in tensors.values())
        self._progress = threading.Condition()
        self._next = dict.fromkeys(tensors, 0)  # The first piece that is still to be written.
        self._copies: dict[tuple[str, int], Array] = {}
        self._room = max(_COPIED_SHARE * self._bytes, _LEAST_COPIED_BYTES)
        self._closed = False

    def preserve(self, name: str, start: int, stop: int) -> None:
        """Call it before these rows of a tensor are changed.

        Once the copies are a twentieth of the tensors, it blocks until `write` has caught up.
        """
        tensor = self._tensors.get(name)  # None if the column is newer than this snapshot.
        if tensor is None or start >= (stop := min(stop, len(tensor))):
            return
        row = tensor[:1].nbytes
        for number in range(start * row // _PIECE_BYTES, _pieces(stop * row)):
            with self._progress:
                while self._needs(name, number) and self._room <= 0:
                    self._progress.wait()
                if self._needs(name, number):
                    self._copies[name, number] = copy = self._piece(name, number).copy()
                    self._room -= copy.nbytes

    def write(self, file: IO[bytes]) -> None:
        """Call it once. The index is at the start, but is written last: it has the checksum."""
        index, room = self._index(), self._head_room()
        crc = zlib.crc32(json.dumps(self._header).encode())
        for name, tensor in self._tensors.items():
            file.seek(_LENGTH_BYTES + room + index[name]["data_offsets"][0])
            crc = zlib.crc32(_label(name, tensor.dtype, tensor.shape), crc)
            for number in range(_pieces(tensor.nbytes)):
                piece = self._take(name, number).data
                crc = zlib.crc32(piece, crc)
                file.write(piece)
        file.seek(0)
        file.write(room.to_bytes(_LENGTH_BYTES, "little") + self._head(crc).ljust(room))

    def close(self) -> None:
        """Preserve nothing more: the file has been written, or never will be."""
        with self._progress:
            self._closed = True
            self._progress.notify_all()

    def to_bytes(self) -> bytes:
        """What `write` writes. The memory is reserved first, as growing it would hold the GIL."""
        self.write(file := io.BytesIO(bytes(_LENGTH_BYTES + self._head_room() + self._bytes)))
        return file.getvalue()

    def _needs(self, name: str, number: int) -> bool:
        return not (self._closed or number < self._next[name] or (name, number) in self._copies)

    def _take(self, name: str, number: int) -> Array:
        with self._progress:
            self._next[name] = number + 1
            self._progress.notify_all()
            if (copy := self._copies.pop((name, number), None)) is None:
                return self._piece(name, number).copy()
            self._room += copy.nbytes
            return copy

    def _piece(self, name: str, number: int) -> Array:
        """Only the rows that it covers are flattened, since a tensor may be strided."""
        tensor, start = np.atleast_1d(self._tensors[name]), number * _PIECE_BYTES
        row = tensor[:1].nbytes
        rows = tensor[start // row : (start + _PIECE_BYTES - 1) // row + 1]
        return as_bytes(rows)[start % row :][:_PIECE_BYTES]

    def _head_room(self) -> int:
        return len(self._head(2**32 - 1))

    def _head(self, crc: int) -> bytes:
        metadata = {"table": json.dumps({**self._header, "crc32": crc})}
        text = json.dumps({METADATA: metadata, **self._index()}).encode()
        return text + b" " * (-len(text) % 8)

    def _index(self) -> dict[str, dict[str, Any]]:
        """The widest dtypes come first, which keeps every tensor aligned."""
        index, at = {}, 0
        for name, tensor in sorted(self._tensors.items(), key=lambda item: -item[1].itemsize):
            span = at, (at := at + tensor.nbytes)
            dtype = _NAMES[tensor.dtype]
            index[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
        return index


class TensorReader:
    """Reads a safetensors file. Damage is a LookupError, TypeError or ValueError."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._body = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        if self._body > len(content):
            raise ValueError("it is cut short, or is not a table")
        self._index = dict(json.loads(bytes(content[_LENGTH_BYTES : self._body])))
        self._metadata = self._index.pop(METADATA, {})
        self.names = sorted(self._index)

    def header(self) -> dict[str, Any]:
        """The header that `BufferSnapshot` was given, unverified."""
        header: dict[str, Any] = json.loads(self._metadata["table"])
        if header["version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"the table was saved in format {header['version']}, "
                f"and this version reads formats up to {FORMAT_VERSION}"
            )
        return header

    def verify(self) -> None:
        header = self.header()
        expected = header.pop("crc32")
        crc = zlib.crc32(json.dumps(header).encode())
        for name in self.names:
            crc = zlib.crc32(_label(name, self.dtype(name), self.shape(name)), crc)
            for piece in self._pieces(name, _PIECE_BYTES):
                crc = zlib.crc32(piece, crc)
        if crc != expected:
            raise ValueError("its checksum is wrong")

    def dtype(self, name: str) -> np.dtype[Any]:
        return _DTYPES[self._index[name]["dtype"]]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._index[name]["shape"])

    def read(self, name: str) -> Array:
        self._span(name)  # Before its shape is believed.
        self.read_into(name, tensor := np.empty(self.shape(name), self.dtype(name)))
        return tensor

    def read_into(self, name: str, tensor: Array) -> None:
        if (tensor.dtype, tensor.shape) != (self.dtype(name), self.shape(name)):
            raise ValueError(f"{name} is not {tensor.dtype} {tensor.shape}")
        if not tensor.flags.c_contiguous:  # Its pieces are whole rows.
            rows = max(1, _PIECE_BYTES // tensor[:1].nbytes)
            for number, piece in enumerate(self._pieces(name, rows * tensor[:1].nbytes)):
                values = np.frombuffer(piece, tensor.dtype).reshape(-1, *tensor.shape[1:])
                tensor[number * rows :][:rows] = values
            return
        data = as_bytes(tensor)
        for number, piece in enumerate(self._pieces(name, _PIECE_BYTES)):
            data[number * _PIECE_BYTES :][: len(piece)] = np.frombuffer(piece, np.uint8)

    def _pieces(self, name: str, size: int) -> Iterator[bytes | memoryview]:
        start, stop = self._span(name)
        for at in range(start, stop, size):
            yield self._content[at : min(at + size, stop)]

    def _span(self, name: str) -> tuple[int, int]:
        start, stop = (self._body + offset for offset in self._index[name]["data_offsets"])
        if stop > len(self._content):
            raise ValueError("it is cut short")
        size = math.prod(self.shape(name)) * self.dtype(name).itemsize
        if start < self._body or stop - start != size:
            raise ValueError(f"the bytes of {name} do not fit its shape")
        return start, stop


def read_header(content: Content) -> dict[str, Any]:
    return TensorReader(content).header()


def as_bytes(array: Array) -> Array:
    """A flat uint8 view of a contiguous array, and a copy of any other."""
    return array.ravel().view(np.uint8)


def _label(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{name} {dtype} {shape}".encode()


def _pieces(size: int) -> int:
    return -(-size // _PIECE_BYTES)
