"""Splits large messages and files into parts, and joins them. See `Part` in tensor.proto."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from marl.errors import InputError, LimitError
from marl.v1.match_pb2 import FileChunk

PART_BYTES = 1 << 20
MESSAGE_BYTES = (1 << 31) - 1  # The most that protobuf can parse.
_EMPTY_PART_BYTES = 1024  # Empty parts count too, so that their number is bounded.
M = TypeVar("M", bound=Message)


def split(message: M) -> Iterator[M]:
    """The message itself or, if it is large, its parts. Its type must have a `part` field."""
    data = message.SerializeToString()
    if len(data) <= PART_BYTES:
        yield message
        return
    for start in range(0, len(data), PART_BYTES):
        piece: Any = type(message)()
        piece.part.data = data[start : start + PART_BYTES]
        piece.part.last = start + PART_BYTES >= len(data)
        yield piece


class Joiner(Generic[M]):
    """Turns the messages of one stream back into whole ones."""

    def __init__(self, check: Callable[[int], None] = lambda size: None) -> None:
        """`check` may refuse a message that has grown to so many bytes."""
        self._check = check
        self._pieces: list[bytes] = []
        self._size = 0

    def add(self, message: M) -> M | None:
        """The whole message, or None while parts of it are still to come."""
        if not message.HasField("part"):
            if self._pieces:
                raise InputError("a message came between the parts of another")
            return message
        part = message.part  # type: ignore[attr-defined]
        self._pieces.append(data := part.data)
        self._size += len(data) or _EMPTY_PART_BYTES
        self._check(self._size)
        if self._size > MESSAGE_BYTES:
            raise LimitError(f"a message in parts is over {MESSAGE_BYTES} bytes")
        if not part.last:
            return None
        whole, self._pieces, self._size = b"".join(self._pieces), [], 0
        try:
            return type(message).FromString(whole)
        except DecodeError:
            raise InputError(f"the parts do not make a {type(message).__name__}") from None


def to_chunks(files: Mapping[str, bytes]) -> Iterator[FileChunk]:
    for path, data in files.items():
        for start in range(0, len(data) or 1, PART_BYTES):
            yield FileChunk(path=path, data=data[start : start + PART_BYTES])
