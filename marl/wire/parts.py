"""Splits large messages and files into parts, and joins them. See `Part` in tensor.proto."""

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from marl.errors import InputError, LimitError
from marl.replay.storage import Content
from marl.v1.match_pb2 import FileChunk
from marl.v1.tensor_pb2 import Part
from marl.wire import handles

PART_BYTES = 1 << 20
MESSAGE_BYTES = (1 << 31) - 1  # The most that protobuf can parse.
_EMPTY_PART_BYTES = 1024  # Empty parts count too, so that their number is bounded.
M = TypeVar("M", bound=Message)

SOCKET_KEY = "marl-socket"
"""The metadata with which a `Play` call moves its messages to a socket of a private server's."""
LENGTH = struct.Struct("<I")
"""Comes before each message on such a socket."""


def serialise(message: Message) -> Iterator[bytes]:
    """The message or, if it is large, each of its parts. Its type must have a `part` field."""
    pieces = handles.serialise(message)
    left = sum(map(len, pieces))
    if left <= PART_BYTES:
        yield b"".join(pieces)
        return
    number = message.DESCRIPTOR.fields_by_name["part"].number
    for data in _recut(pieces):
        left -= sum(map(len, data))
        # By hand, since protobuf would copy the data twice more.
        part = handles.delimited(Part.DATA_FIELD_NUMBER, data)
        yield b"".join(handles.delimited(number, [*part, Part(last=not left).SerializeToString()]))


def split(message: M) -> Iterator[M]:
    """As `serialise`, for a stub that takes messages."""
    return map(message.FromString, serialise(message))


def _recut(pieces: list[handles.Buffer]) -> Iterator[list[handles.Buffer]]:
    """The same bytes, `PART_BYTES` at a time."""
    gathered: list[handles.Buffer] = []
    room = PART_BYTES
    for data in pieces:
        piece = memoryview(data)
        while len(piece) >= room:
            yield [*gathered, piece[:room]]
            gathered, room, piece = [], PART_BYTES, piece[room:]
        gathered.append(piece)
        room -= len(piece)
    if room < PART_BYTES:
        yield gathered


class Joiner(Generic[M]):
    """Turns the messages of one stream back into whole ones."""

    def __init__(self, check: Callable[[int], None] = lambda size: None) -> None:
        """`check` may refuse a message that has grown to so many bytes."""
        self._check = check
        self._data = bytearray()
        self._size = 0

    def add(self, message: M, held: list[memoryview] | None = None) -> M | None:
        """The whole message, or None while parts of it are still to come.

        Given `held`, large fields are handles, which are valid while that list is kept.
        """
        if not message.HasField("part"):
            if self._size:
                raise InputError("a message came between the parts of another")
            return message
        part = message.part  # type: ignore[attr-defined]
        self._size += len(data := part.data) or _EMPTY_PART_BYTES
        self._check(self._size)
        if self._size > MESSAGE_BYTES:
            raise LimitError(f"a message in parts is over {MESSAGE_BYTES} bytes")
        self._data += data
        if not part.last:
            return None
        whole, self._data, self._size = memoryview(self._data), bytearray(), 0
        try:
            if held is None:
                return message.FromString(whole)  # type: ignore[arg-type]
            return handles.parse(type(message), whole, held)
        except DecodeError:
            raise InputError(f"the parts do not make a {type(message).__name__}") from None


def to_chunks(files: Mapping[str, Content]) -> Iterator[FileChunk]:
    for path, data in files.items():
        for start in range(0, len(data) or 1, PART_BYTES):
            yield FileChunk(path=path, data=bytes(data[start : start + PART_BYTES]))
