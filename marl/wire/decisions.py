"""An agent's decision for one seat, to and from its `Actions` message."""

import numpy as np

from marl import batch, spaces
from marl.actions import ActionError, conform
from marl.agent import Decision
from marl.description import Seat
from marl.errors import InputError
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.spaces import decode_batch, write_batch
from marl.wire.tensors import decode_tensors, write_tensor


def write_decision(message: pb.Actions, decision: Decision, seat: Seat) -> None:
    """Write the actions as they were given: judging them is for `decode_decision`."""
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
    space = seat.action_space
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
