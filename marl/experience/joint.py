"""The columns of a joint table: one row per step, with all the team's seats side by side."""

from collections.abc import Mapping, Sequence

import numpy as np

from marl.batch import Array
from marl.description import Seat


def side_by_side(columns: Mapping[int, Mapping[str, Array]]) -> dict[str, Array]:
    """A tick's columns, by `Seat.index`, lined up by copy. An absent seat's are zeros."""
    copies = np.unique(np.concatenate([own["copy"] for own in columns.values()]))
    joint = {}
    for index, own in columns.items():
        present = joint[f"{index}/present"] = np.isin(copies, own["copy"])
        for name, values in own.items():
            column = np.zeros((len(copies), *values.shape[1:]), values.dtype)
            column[present] = values
            joint[f"{index}/{name}"] = column
    return joint


def apart(joint: Mapping[str, Array], seats: Sequence[Seat]) -> dict[str, dict[str, Array]]:
    """Each seat's columns, with `present` among them, by the seat's name."""
    return {
        seat.name: {
            name.partition("/")[2]: column
            for name, column in joint.items()
            if name.startswith(f"{seat.index}/")
        }
        for seat in seats
    }
