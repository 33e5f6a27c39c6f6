"""A replay buffer's file: safetensors, with a version and a checksum.

The library keeps a whole file in memory, and holds the GIL while it works. A buffer may fill half
the machine and is always in use, so it is written here in pieces, and read without a copy.
"""

import io
import json
import threading
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from marl.batch import Array
from marl.errors import InputError

FORMAT_VERSION = 1
_PIECE_BYTES = 4 << 20
_LENGTH_BYTES = 8
_DTYPES: dict[str, np.dtype[Any]] = {"BOOL": np.dtype(bool)} | {
    f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in map(np.dtype, "bhiqBHIQefd")
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class BufferSnapshot:
    """A copy-on-write snapshot of tensors, which one thread writes while another changes them."""

    def __init__(self, header: Mapping[str, Any], tensors: Mapping[str, Array]) -> None:
        self._header = {"version": FORMAT_VERSION, **header}
        self._tensors = dict(sorted(tensors.items()))
        self._lock = threading.Lock()
        self._unwritten: dict[tuple[str, int], Array] = {}
        """Views of the tensors, by name and number; or copies, where those have changed since."""
        for name, tensor in self._tensors.items():
            data = tensor.reshape(-1).view(np.uint8)
            for number, start in enumerate(range(0, len(data), _PIECE_BYTES)):
                self._unwritten[name, number] = data[start : start + _PIECE_BYTES]

    def preserve(self, name: str, start: int, stop: int) -> None:
        """Call it before these rows of a tensor are changed."""
        tensor = self._tensors.get(name)  # None if the column is newer than this snapshot.
        if tensor is None or start >= (stop := min(stop, len(tensor))):
            return
        row = tensor[:1].nbytes
        with self._lock:
            for number in range(start * row // _PIECE_BYTES, _pieces(stop * row)):
                piece = self._unwritten.get((name, number))
                if piece is not None and not piece.flags.owndata:
                    self._unwritten[name, number] = piece.copy()

    def write(self, file: IO[bytes]) -> None:
        """Call it once. The index is at the start, but is written last: it has the checksum."""
        index, room = self._index(), self._head_room()
        crc = zlib.crc32(json.dumps(self._header).encode())
        for name, tensor in self._tensors.items():
            file.seek(_LENGTH_BYTES + room + index[name]["data_offsets"][0])
            crc = zlib.crc32(_label(name, tensor), crc)
            for number in range(_pieces(tensor.nbytes)):
                with self._lock:
                    piece = self._unwritten.pop((name, number)).copy().data
                crc = zlib.crc32(piece, crc)
                file.write(piece)
        file.seek(0)
        file.write(room.to_bytes(_LENGTH_BYTES, "little") + self._head(crc).ljust(room))

    def to_bytes(self) -> bytes:
        """What `write` writes. The memory is reserved first, as growing it would hold the GIL."""
        body = sum(tensor.nbytes for tensor in self._tensors.values())
        self.write(file := io.BytesIO(bytes(_LENGTH_BYTES + self._head_room() + body)))
        return file.getvalue()

    def _head_room(self) -> int:
        return len(self._head(2**32 - 1))

    def _head(self, crc: int) -> bytes:
        metadata = {"table": json.dumps({**self._header, "crc32": crc})}
        text = json.dumps({"__metadata__": metadata, **self._index()}).encode()
        return text + b" " * (-len(text) % 8)

    def _index(self) -> dict[str, dict[str, Any]]:
        """The widest dtypes come first, which keeps every tensor aligned."""
        index, at = {}, 0
        for name, tensor in sorted(self._tensors.items(), key=lambda item: -item[1].itemsize):
            span = at, (at := at + tensor.nbytes)
            dtype = _NAMES[tensor.dtype]
            index[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
        return index


def read_header(data: bytes | memoryview) -> dict[str, Any]:
    """The header that `BufferSnapshot` was given. Only `read` verifies the checksum."""
    header: dict[str, Any] = json.loads(_split(data)[0]["__metadata__"]["table"])
    if header["version"] != FORMAT_VERSION:
        raise InputError(
            f"the table was saved in format {header['version']}, "
            f"and this version reads only format {FORMAT_VERSION}"
        )
    return header


def read(data: bytes | memoryview) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header, and views of the tensors. Damage is a LookupError, TypeError or ValueError."""
    header, (index, body) = read_header(data), _split(data)
    expected, tensors = header.pop("crc32"), {}
    crc = zlib.crc32(json.dumps(header).encode())
    for name in sorted(index.keys() - {"__metadata__"}):
        start, stop = index[name]["data_offsets"]
        if stop > len(body):
            raise ValueError("it is cut short")
        flat = np.frombuffer(body[start:stop], _DTYPES[index[name]["dtype"]])
        tensors[name] = flat.reshape(index[name]["shape"])
        crc = zlib.crc32(body[start:stop], zlib.crc32(_label(name, tensors[name]), crc))
    if crc != expected:
        raise ValueError("its checksum is wrong")
    return header, tensors


def _split(data: bytes | memoryview) -> tuple[Any, memoryview]:
    view = memoryview(data)
    end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
    if end > len(view):
        raise ValueError("it is cut short, or is not a table")
    return json.loads(bytes(view[_LENGTH_BYTES:end])), view[end:]


def _label(name: str, tensor: Array) -> bytes:
    return f"{name} {tensor.dtype} {tensor.shape}".encode()


def _pieces(size: int) -> int:
    return -(-size // _PIECE_BYTES)
