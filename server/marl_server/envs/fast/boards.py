"""Tic-tac-toe and connect four: two seats place stones in turn, and the first line wins."""

import math
from collections.abc import Sequence

import numpy as np

from marl.batch import Array
from marl.envs.batched import TimeStep

_WORD = np.dtype("<u8")
_ONE, _SEATS = np.uint64(1), np.array([[0], [1]], _WORD)
_PAYOFF = np.array([[0.0, 1.0, -1.0], [0.0, -1.0, 1.0]])
"""By seat, when nobody has won, when the first seat has, and when the second has."""


class InARow:
    """Implements `Rules` on bitboards. A state is each seat's stones, and the seat that moves next.

    Bits count from the bottom left. Each row has a spare bit, so that no line wraps round the edge.
    Then come two words for each seat, whose bits are its observation.
    """

    truncates_when_terminal = False
    time_limit: int | None = None

    def __init__(self, rows: int, columns: int, line: int, gravity: bool) -> None:
        width = columns + 1
        bit = np.arange(rows)[::-1, None] * width + np.arange(columns)
        cells = np.uint64(1) << bit.astype(_WORD)
        self._full = cells.sum()
        # An action takes the lowest free cell among its targets: a whole column, or just one.
        self._targets = cells.sum(axis=0) if gravity else cells.ravel()
        directions = [1, width - 1, width, width + 1]
        self._shifts = np.outer(range(line), directions).astype(_WORD)[..., None]
        # What a stone adds to those words, by its seat and bit. A seat sees its own stones first.
        self._shape, marks = (rows, columns, 2), np.zeros((2, 64, 2, 128), np.uint8)
        for owner, seat in np.ndindex(2, 2):
            marks[owner, bit.ravel(), seat, 2 * np.arange(bit.size) + (owner != seat)] = 1
        self._marks = np.packbits(marks, -1).view(_WORD).reshape(128, 4).T.copy()

    def begin(self, seeds: Array) -> Array:
        return np.zeros((7, len(seeds)), _WORD)

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        first, second, mover = state[0], state[1], state[2]
        is_second = mover == 1
        free = self._targets[np.where(is_second, actions[1], actions[0])] & ~(first | second)
        stone = free & -free
        seat = mover.view(np.int64)
        first |= stone * ~is_second
        second |= stone * is_second
        state[3:] |= self._marks.take(np.bitwise_count(stone - _ONE) + (seat << 6), 1)
        stones = np.where(is_second, second, first)
        won = np.logical_or.reduce(np.bitwise_and.reduce(stones >> self._shifts))
        reward = _PAYOFF.take(won * (seat + 1), axis=1)
        mover ^= _ONE
        return reward, won | ((first | second) == self._full)

    def observe(self, state: Array, seats: Sequence[str]) -> TimeStep:
        """Only the seat that is next has legal actions, even once the game is over."""
        first, second, mover = state[0], state[1], state[2]
        words = state[3:].reshape(2, 2, -1).transpose(0, 2, 1).copy().view(np.uint8)
        bits = np.unpackbits(words, axis=2, count=math.prod(self._shape))
        planes = bits.view(np.int8).reshape(2, -1, *self._shape)
        acting = mover == _SEATS
        legal = (~(first | second) & self._targets[:, None]) != 0
        masks = np.ascontiguousarray((legal & acting[:, None]).transpose(0, 2, 1))
        observations, by_seat, acts = {}, {}, {}
        for index, seat in enumerate(seats):
            by_seat[seat], acts[seat] = masks[index], acting[index]
            observations[seat] = {
                "action_mask": masks[index].view(np.int8),
                "observation": planes[index],
            }
        return TimeStep(observations, masks=by_seat, acting=acts)


def tictactoe() -> InARow:
    return InARow(rows=3, columns=3, line=3, gravity=False)


def connect_four() -> InARow:
    return InARow(rows=6, columns=7, line=4, gravity=True)
