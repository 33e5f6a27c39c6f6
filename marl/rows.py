"""Rows: one seat's observations and rewards in many copies of an env, stored as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter

import numpy as np

from marl import batch
from marl.batch import Array, Batch, Index


@dataclass(slots=True)
class Rows:
    """One seat's rows, ordered by copy and then by episode. Every column has an entry per row.

    A seat gets a row when it must act, and one final row when its episode ends.
    """

    seat: str
    copy: Array
    """int32. Which copy of the env."""
    episode: Array
    """int64. Copy c of N plays the episodes c, c + N, c + 2N and so on."""
    move: Array
    """int32. How many rows the seat had earlier in the episode."""
    observation: Batch
    """An array; for a Dict or Tuple space, a dict or tuple of them."""
    mask: Array | None
    """bool [rows, actions]: which actions are legal. None if the env has no masks."""
    reward: Array
    """float64. All that the seat earned since its previous row."""
    terminated: Array
    truncated: Array
    void: Array
    """The episode cannot finish, so the seat's last action has no outcome."""
    acts: Array
    """The row needs an action. One that does not is final."""
    info: Array | None = None
    """The env's info dicts, if the match grants them."""
    state: Batch = None
    """The env's global state, if the match grants it."""

    def __len__(self) -> int:
        return len(self.copy)

    def __getitem__(self, index: Index) -> "Rows":
        """Some of the rows, by a slice, a boolean array or an array of positions."""
        if isinstance(index, np.ndarray) and index.shape == self.acts.shape and index.dtype == bool:
            index = index.nonzero()[0]  # Once, and not for each column.
        return Rows(self.seat, *(batch.take(column, index) for column in columns(self)))

    def acting(self) -> "Rows":
        return self if np.count_nonzero(self.acts) == len(self.acts) else self[self.acts]


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return Rows(parts[0].seat, *batch.concatenate([columns(part) for part in parts]))


def merge(parts: Sequence[Rows]) -> Rows:
    """Concatenate, and restore the order of rows."""
    rows = concatenate(parts)
    return rows[np.lexsort((rows.move, rows.episode, rows.copy))]


def without(rows: Rows, episodes: Sequence[int]) -> Rows:
    return rows[~np.isin(rows.episode, episodes)]


columns = attrgetter(*(field.name for field in fields(Rows)[1:]))
"""Gets every field of a `Rows` except `seat`, in order."""
