"""The messages of play.proto: rows, actions, lessons and requests for lessons."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from marl import batch, spaces
from marl.actions import ActionError, binding, conform
from marl.agent import Decision, Lesson, LessonRequest, Setup
from marl.batch import Array, codes_to_text, text_to_codes
from marl.description import Seat
from marl.errors import InputError
from marl.replay.adder import TableLayout, no_rows, split_columns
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
            sequence_length=wanted.sequence_length,
            burn_in=wanted.burn_in,
            state=wanted.state,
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
        sequence_length=table.sequence_length,
        burn_in=table.burn_in,
        state=table.state,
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
    if sample.valid is not None:
        assert isinstance(message, pb.Lessons)
        write_tensor(message.valid, sample.valid, held)


class LessonReader:
    """Splits a `Lessons` message into minibatches."""

    def __init__(self, setup: Setup, wanted: LessonRequest) -> None:
        self._own = next(iter(setup.seats.values()))
        everyone = sorted((*setup.seats.values(), *setup.teammates.values()), key=lambda s: s.index)
        self._team = everyone if wanted.joint else []
        self._state_space = setup.state_space if wanted.state else None
        layout = TableLayout(joint=wanted.joint, state=wanted.state)
        columns = no_rows(layout, self._team or [self._own], self._state_space)
        self._text = [name for name, column in columns.items() if column.dtype.kind == "U"]

    def read(
        self, message: pb.Lessons, shared: Mapping[str, Mapping[str, Array]]
    ) -> Iterator[tuple[Lesson, Array]]:
        """Each lesson, with the ids of its rows or sequences."""
        columns, ids = decode_tensors(message.columns), decode_tensor(message.ids)
        columns |= {name: codes_to_text(columns[name]) for name in self._text}
        chances = decode_tensor(message.probabilities) if message.probabilities.data else None
        by_seat = split_columns(columns, self._team)
        team = {seat.name: from_columns(by_seat[seat.name], seat) for seat in self._team}
        own = team[self._own.name] if team else from_columns(columns, self._own)
        if (space := self._state_space) is not None:
            state, next_state = (
                spaces.nest(space, (columns[name + leaf.path] for leaf in spaces.leaves(space)))
                for name in ("state", "next_state")
            )
            own = replace(own, state=state, next_state=next_state)
        valid = decode_tensor(message.valid) if message.HasField("valid") else None
        size, steps = len(ids) // message.count, len(own) // len(ids)
        for start in range(0, len(ids), size):
            draws, rows = slice(start, start + size), slice(start * steps, (start + size) * steps)
            lesson = Lesson(
                transitions=own[rows],
                probabilities=None if chances is None else chances[draws],
                shared=shared,
                joint={name: transitions[rows] for name, transitions in team.items()},
                present={
                    name: own_columns["present"][rows] for name, own_columns in by_seat.items()
                },
                valid=None if valid is None else valid[draws],
            )
            yield lesson, ids[draws]
