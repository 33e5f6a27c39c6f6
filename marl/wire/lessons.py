"""Lessons, and requests for them, to and from messages."""

from collections.abc import Iterator

from marl.agent import LessonRequest
from marl.batch import Array
from marl.description import Seat
from marl.errors import InputError
from marl.experience.table import Sample
from marl.experience.transitions import Transitions, empty, from_columns, to_columns
from marl.v1 import play_pb2 as pb
from marl.wire.tensors import (
    codes_to_text,
    decode_tensor,
    decode_tensors,
    text_to_codes,
    write_tensor,
)


def encode_request(wanted: LessonRequest) -> pb.LessonRequest:
    try:
        table = pb.TeamTable(
            capacity=wanted.capacity,
            warmup=wanted.warmup,
            priority_exponent=wanted.priority_exponent,
            extras=[pb.Extra(name=name, shape=shape) for name, shape in wanted.extras.items()],
        )
        return pb.LessonRequest(batch_size=wanted.batch_size, rate=wanted.rate, table=table)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted} is not a valid request: {error}") from None


def write_lessons(message: pb.Lessons, sample: Sample, count: int) -> None:
    message.count = count
    for name, column in sample.columns.items():
        write_tensor(message.columns[name], text_to_codes(column))
    write_tensor(message.ids, sample.ids)
    if sample.probabilities is not None:
        write_tensor(message.probabilities, sample.probabilities)


class LessonReader:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        columns = to_columns(empty(seat), seat)
        self._text = [name for name, column in columns.items() if column.dtype.kind == "U"]

    def read(self, message: pb.Lessons) -> Iterator[tuple[Transitions, Array, Array | None]]:
        """Each lesson's transitions, ids and probabilities."""
        columns = decode_tensors(message.columns)
        columns |= {name: codes_to_text(columns[name]) for name in self._text}
        transitions, ids = from_columns(columns, self._seat), decode_tensor(message.ids)
        chances = decode_tensor(message.probabilities) if message.probabilities.data else None
        size = len(ids) // message.count
        for start in range(0, len(ids), size):
            part = slice(start, start + size)
            yield transitions[part], ids[part], None if chances is None else chances[part]
