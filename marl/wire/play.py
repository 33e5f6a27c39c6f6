"""The messages of play.proto: rows, actions, lessons and requests for lessons."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from marl import batch, spaces
from marl.actions import ActionError, binding, conform
from marl.agent import Decision, Lesson, LessonRequest, Setup
from marl.batch import Array, codes_to_text, text_to_codes
from marl.description import Seat
from marl.errors import InputError
from marl.replay.adder import TableLayout, TransitionAdder, split_columns
from marl.replay.buffer import ReplaySample
from marl.replay.preprocessing import View
from marl.replay.transitions import from_columns
from marl.rows import Rows
from marl.spaces import Space
from marl.v1 import play_pb2 as pb
from marl.v1.replay_pb2 import SampleResponse
from marl.wire.spaces import decode_batch, write_batch
from marl.wire.tensors import decode_tensor, decode_tensors, write_tensor

_PLAIN: dict[str, np.dtype[Any]] = {
    "copy": np.dtype("<i4"),
    "episode": np.dtype("<i8"),
    "move": np.dtype("<i4"),
    "reward": np.dtype("<f8"),
    "terminated": np.dtype(bool),
    "truncated": np.dtype(bool),
    "void": np.dtype(bool),
    "acts": np.dtype(bool),
}


def write_rows(message: pb.Rows, rows: Rows, seat: Seat, state_space: Space | None) -> None:
    message.seat = rows.seat
    for name, dtype in _PLAIN.items():
        setattr(message, name, np.asarray(getattr(rows, name), dtype).tobytes())
    write_batch(message.observation, seat.observation_space, rows.observation)
    if rows.mask is not None:
        write_tensor(message.mask, rows.mask)
    if rows.info is not None:
        message.info_json.extend(map(json.dumps, rows.info))
    if state_space is not None:
        write_batch(message.state, state_space, rows.state)


def decode_rows(message: pb.Rows, seat: Seat, state_space: Space | None) -> Rows:
    return Rows(
        seat=seat.name,
        observation=decode_batch(message.observation, seat.observation_space),
        mask=decode_tensor(message.mask) if seat.masked else None,
        info=np.array([*map(json.loads, message.info_json)], object) if message.info_json else None,
        state=None if state_space is None else decode_batch(message.state, state_space),
        **{n: np.frombuffer(bytearray(getattr(message, n)), dtype) for n, dtype in _PLAIN.items()},
    )


def write_decision(message: pb.Actions, decision: Decision, seat: Seat) -> None:
    """Write the actions unchecked. The server validates them in `decode_decision`."""
    message.seat = seat.name
    try:
        write_batch(message.action, seat.action_space, decision.actions)
    except (InputError, LookupError, TypeError, ValueError, RuntimeError) as error:
        given = " ".join(repr(decision.actions).split())[:80]
        space = spaces.brief(seat.action_space)
        raise ActionError(f"seat {seat.name}: {given} does not hold actions of {space}") from error
    for name, values in decision.extras.items():
        write_tensor(message.extras[name], np.asarray(values, np.float32))
    if decision.resign is not None:
        message.resign.extend(np.flatnonzero(decision.resign).tolist())


def decode_decision(message: pb.Actions, seat: Seat, rows: Rows) -> Decision:
    """The decision for these acting rows, with its actions as the env will receive them."""
    space, rows = seat.action_space, binding(seat, rows)
    try:
        given = decode_batch(message.action, space)
        extras = decode_tensors(message.extras) if message.extras else {}
    except InputError as error:
        raise ActionError(f"seat {seat.name}: {error}") from None
    for name, values in extras.items():
        if values.shape[:1] != (len(rows),):
            raise ActionError(
                f"seat {seat.name}: the extra {name!r} has the shape {values.shape}, "
                f"but there are {len(rows)} rows"
            )
    if not message.resign:
        return Decision(conform(space, given, rows), extras)

    if max(message.resign) >= len(rows):
        raise ActionError(f"seat {seat.name}: row {max(message.resign)} of {len(rows)} resigns")
    if any(array.shape[:1] != (len(rows),) for array in batch.arrays(given)):
        raise ActionError(f"seat {seat.name}: each row needs an action, even one that resigns")
    resign = np.isin(np.arange(len(rows)), message.resign)
    actions = spaces.zeros(space, len(rows))
    if not resign.all():
        batch.put(actions, ~resign, conform(space, batch.take(given, ~resign), rows[~resign]))
    return Decision(actions, extras, resign)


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


def decode_layout(table: pb.TeamTable) -> TableLayout:
    size = (table.view.height, table.view.width)
    view = View(
        size=size if any(size) else None,
        greyscale=table.view.greyscale,
        frames=table.view.frames or 1,
    )
    return TableLayout(
        n_step=table.n_step or 1,
        gamma=table.gamma if table.n_step > 1 else 1.0,
        joint=table.joint,
        view=None if view == View() else view,
        extras={extra.name: tuple(extra.shape) for extra in table.extras},
    )


def write_lessons(
    message: pb.Lessons | SampleResponse,
    sample: ReplaySample,
    count: int,
    held: list[memoryview] | None = None,
) -> None:
    """`held` is as in `write_tensor`."""
    message.count = count
    for name, column in sample.columns.items():
        write_tensor(message.columns[name], text_to_codes(column), held)
    write_tensor(message.ids, sample.ids, held)
    if sample.probabilities is not None:
        write_tensor(message.probabilities, sample.probabilities, held)


class LessonReader:
    """Splits a `Lessons` message into minibatches."""

    def __init__(self, setup: Setup, is_joint: bool) -> None:
        self._own = next(iter(setup.seats.values()))
        everyone = sorted((*setup.seats.values(), *setup.teammates.values()), key=lambda s: s.index)
        self._team = everyone if is_joint else []
        columns = TransitionAdder(
            TableLayout(joint=is_joint), self._team or [self._own], 0
        ).no_rows()
        self._text = [name for name, column in columns.items() if column.dtype.kind == "U"]

    def read(
        self, message: pb.Lessons, shared: Mapping[str, Mapping[str, Array]]
    ) -> Iterator[tuple[Lesson, Array]]:
        """Each lesson, with its rows' ids."""
        columns, ids = decode_tensors(message.columns), decode_tensor(message.ids)
        columns |= {name: codes_to_text(columns[name]) for name in self._text}
        chances = decode_tensor(message.probabilities) if message.probabilities.data else None
        by_seat = split_columns(columns, self._team)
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
                present={
                    name: own_columns["present"][part] for name, own_columns in by_seat.items()
                },
            )
            yield lesson, ids[part]
