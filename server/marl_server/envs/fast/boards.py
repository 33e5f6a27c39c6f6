"""Tic-tac-toe and connect four: two seats place stones in turn, and the first line wins."""

from collections.abc import Sequence

import numpy as np

from marl.batch import Array
from marl.envs.batched import TimeStep

_WORD = np.dtype("<u8")
_PAYOFF = np.array([[0.0, 1.0, -1.0], [0.0, -1.0, 1.0]])
"""By seat, when nobody has won, when the first seat has, and when the second has."""


class InARow:
    """Implements `Rules` on bitboards. A state is each seat's stones, and the seat that moves next.

    Bits count from the bottom left. Each row has a spare bit, so that no line wraps round the edge.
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
        self._planes = np.stack([bit, bit + 64], -1)

    def begin(self, seeds: Array) -> Array:
        return np.zeros((3, len(seeds)), _WORD)

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        first, second, mover = state
        free = self._targets[np.where(mover, actions[1], actions[0])] & ~(first | second)
        stone = free & -free
        first |= stone * (1 - mover)
        second |= stone * mover
        stones = np.where(mover, second, first)
        won = np.bitwise_and.reduce(stones >> self._shifts).any(axis=0)
        reward = _PAYOFF.take(won * (mover.astype(np.intp) + 1), axis=1)
        mover ^= 1
        return reward, won | ((first | second) == self._full)

    def observe(self, state: Array, seats: Sequence[str]) -> TimeStep:
        """Only the seat that is next has legal actions, even once the game is over."""
        first, second, mover = state
        bits = np.unpackbits(state[:2].T.copy().view(np.uint8), axis=1, bitorder="little")
        planes = bits.view(np.int8).take(self._planes, axis=1)
        swapped = planes.view(np.uint16).byteswap().view(np.int8)  # A seat's own stones come first.
        legal = (~(first | second)[:, None] & self._targets) != 0
        acting = {seats[0]: mover == 0, seats[1]: mover == 1}
        masks = {seat: legal & acts[:, None] for seat, acts in acting.items()}
        observations = {
            seat: {"action_mask": masks[seat].astype(np.int8), "observation": own}
            for seat, own in zip(seats, (planes, swapped), strict=True)
        }
        return TimeStep(observations, masks=masks, acting=acting)


def tictactoe() -> InARow:
    return InARow(rows=3, columns=3, line=3, gravity=False)


def connect_four() -> InARow:
    return InARow(rows=6, columns=7, line=4, gravity=True)
