"""Lessons, and requests for them, to and from messages."""

from collections.abc import Iterator, Mapping

from marl.agent import Lesson, LessonRequest, Setup
from marl.batch import Array
from marl.errors import InputError
from marl.experience import joint
from marl.experience.feed import Feed, Layout
from marl.experience.table import Sample
from marl.experience.transitions import from_columns
from marl.experience.views import View
from marl.v1 import play_pb2 as pb
from marl.wire.tensors import (
    codes_to_text,
    decode_tensor,
    decode_tensors,
    text_to_codes,
    write_tensor,
)


def encode_request(wanted: LessonRequest, view: View | None = None) -> pb.LessonRequest:
    try:
        table = pb.TeamTable(
            capacity=wanted.capacity,
            warmup=wanted.warmup,
            priority_exponent=wanted.priority_exponent,
            n_step=wanted.n_step,
            gamma=wanted.gamma,
            joint=wanted.joint,
            extras=[pb.Extra(name=name, shape=shape) for name, shape in wanted.extras.items()],
        )
        if view:
            table.view.height, table.view.width = view.size or (0, 0)
            table.view.greyscale, table.view.frames = view.greyscale, view.frames
        return pb.LessonRequest(batch_size=wanted.batch_size, rate=wanted.rate, table=table)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted} is not a valid request: {error}") from None


def decode_layout(table: pb.TeamTable) -> Layout:
    size = (table.view.height, table.view.width)
    view = View(
        size=size if any(size) else None,
        greyscale=table.view.greyscale,
        frames=table.view.frames or 1,
    )
    return Layout(
        n_step=table.n_step or 1,
        gamma=table.gamma if table.n_step > 1 else 1.0,
        joint=table.joint,
        view=None if view == View() else view,
        extras={extra.name: tuple(extra.shape) for extra in table.extras},
    )


def write_lessons(message: pb.Lessons, sample: Sample, count: int) -> None:
    message.count = count
    for name, column in sample.columns.items():
        write_tensor(message.columns[name], text_to_codes(column))
    write_tensor(message.ids, sample.ids)
    if sample.probabilities is not None:
        write_tensor(message.probabilities, sample.probabilities)


class LessonReader:
    def __init__(self, setup: Setup, is_joint: bool) -> None:
        self._own = next(iter(setup.seats.values()))
        everyone = sorted((*setup.seats.values(), *setup.teammates.values()), key=lambda s: s.index)
        self._team = everyone if is_joint else []
        columns = Feed(Layout(joint=is_joint), self._team or [self._own], 0).no_rows()
        self._text = [name for name, column in columns.items() if column.dtype.kind == "U"]

    def read(
        self, message: pb.Lessons, shared: Mapping[str, Mapping[str, Array]]
    ) -> Iterator[tuple[Lesson, Array]]:
        """Each lesson, with its rows' ids."""
        columns, ids = decode_tensors(message.columns), decode_tensor(message.ids)
        columns |= {name: codes_to_text(columns[name]) for name in self._text}
        chances = decode_tensor(message.probabilities) if message.probabilities.data else None
        by_seat = joint.apart(columns, self._team)
        team = {seat.name: from_columns(by_seat[seat.name], seat) for seat in self._team}
        own = team[self._own.name] if team else from_columns(columns, self._own)
        size = len(ids) // message.count
        for start in range(0, len(ids), size):
            part = slice(start, start + size)
            lesson = Lesson(
                transitions=own[part],
                probabilities=None if chances is None else chances[part],
                shared=shared,
                joint={name: transitions[part] for name, transitions in team.items()},
                present={name: its["present"][part] for name, its in by_seat.items()},
            )
            yield lesson, ids[part]
