"""Handles, which let a message hold large data without protobuf copying it.

Protobuf copies a `bytes` field when it is set, read, serialised and parsed, and holds the GIL each
time. So in the server's messages a large field holds a short random handle instead. The data takes
its place as the message is sent, and leaves it before the message is parsed. A handle is valid in
this process, for as long as somebody keeps the memoryview that it stands for.
"""

import secrets
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from google.protobuf.message import DecodeError, Message

Buffer: TypeAlias = bytes | memoryview
M = TypeVar("M", bound=Message)

LEAST_BYTES = 1 << 14
"""Smaller data is quicker to copy."""

_PREFIX = b"marl handle "
_HANDLE_BYTES = len(_PREFIX) + 16
_MOST_FIELDS = 10_000  # That are searched for large data. Python takes a microsecond or two each.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_views: WeakValueDictionary[bytes, memoryview] = WeakValueDictionary()


def refer(data: Buffer) -> bytes:
    """What to put in a `bytes` field: a handle for a memoryview, which the caller must keep."""
    if isinstance(data, bytes):
        return data
    _views[handle := _PREFIX + secrets.token_bytes(16)] = data
    return handle


def resolve(field: bytes) -> Buffer:
    """The data that a `bytes` field stands for."""
    return _views.get(field, field) if len(field) == _HANDLE_BYTES else field


def serialise(message: Message) -> list[Buffer]:
    """The message's bytes, in pieces. It is one piece unless the message has handles."""
    data = message.SerializeToString()
    if not (_views and _PREFIX in data):
        return [data]

    def expand(field: memoryview) -> Buffer:
        return resolve(bytes(field)) if len(field) == _HANDLE_BYTES else field

    return _Rewriter(expand, _HANDLE_BYTES, len(data)).rewrite(memoryview(data), message.DESCRIPTOR)


def parse(kind: type[M], data: memoryview, held: list[memoryview]) -> M:
    """A message with handles to the large fields in `data`. They are valid while `held` is kept."""

    def contract(field: memoryview) -> bytes:
        held.append(field)
        return refer(field)

    pieces = _Rewriter(contract, LEAST_BYTES, _MOST_FIELDS).rewrite(data, kind.DESCRIPTOR)
    return kind.FromString(b"".join(pieces))


def delimited(number: int, pieces: list[Buffer]) -> list[Buffer]:
    """The serialised field of this number that holds these bytes."""
    return [_varint(number << 3 | _DELIMITED), _varint(sum(map(len, pieces))), *pieces]


class _Rewriter:
    """Replaces the `bytes` fields of a serialised message, at any depth, without copying it."""

    def __init__(self, replace: Callable[[memoryview], Buffer], least: int, most: int) -> None:
        """Fields of under `least` bytes stay as they are, and so do all after the first `most`."""
        self._replace, self._least, self._left = replace, least, most

    def rewrite(self, data: memoryview, descriptor: Any) -> list[Buffer]:
        pieces: list[Buffer] = []
        done = at = 0
        while at < len(data) and self._left:
            self._left -= 1
            tag, after_tag = _read_varint(data, at)
            if tag & 7 in _FIXED_BYTES:
                at = after_tag + _FIXED_BYTES[tag & 7]
                continue
            if tag & 7 not in (_VARINT, _DELIMITED):
                break  # Protobuf will judge the rest.
            size, at = _read_varint(data, after_tag)
            if tag & 7 == _VARINT:
                continue
            body, at = data[at : at + size], at + size
            field = descriptor.fields_by_number.get(tag >> 3)
            if field and len(body) == size >= self._least:
                if field.type == field.TYPE_MESSAGE:
                    new = self.rewrite(body, field.message_type)
                else:
                    new = [self._replace(body) if field.type == field.TYPE_BYTES else body]
                pieces += data[done:after_tag], _varint(sum(map(len, new))), *new
                done = at
        return [*pieces, data[done:]]


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where the next thing begins."""
    number = 0
    for place, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise DecodeError("a number is cut short")


def _varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
