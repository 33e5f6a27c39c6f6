"""Rows to and from messages."""

import json
from typing import Any

import numpy as np

from marl.description import Seat
from marl.rows import Rows
from marl.spaces import Space
from marl.v1 import play_pb2 as pb
from marl.wire.spaces import decode_batch, write_batch
from marl.wire.tensors import decode_tensor, write_tensor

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
