"""A snapshot's files as chunks."""

from collections.abc import Iterator, Mapping

from marl.v1.match_pb2 import FileChunk
from marl.wire.parts import PART_BYTES


def to_chunks(files: Mapping[str, bytes]) -> Iterator[FileChunk]:
    for path, data in files.items():
        for start in range(0, len(data) or 1, PART_BYTES):
            yield FileChunk(path=path, data=data[start : start + PART_BYTES])
