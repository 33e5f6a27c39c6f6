"""Frame stacks, which hold their frames side by side along the last axis, oldest first."""

import numpy as np

from marl.batch import Array
from marl.rows import Rows


def push(frames: Array, latest: Array, rows: Rows) -> Array:
    """Each row's frame after those of its copy's `latest` stack, which acting rows then replace.

    An episode's first frame fills the stack.
    """
    width = frames.shape[-1]
    stacks = np.concatenate([latest[rows.copy, ..., width:], frames], axis=-1)
    first = rows.move == 0
    stacks[first] = np.tile(frames[first], latest.shape[-1] // max(width, 1))
    latest[rows.copy[rows.acts]] = stacks[rows.acts]
    return stacks


def unstack(stacks: Array, frames: int) -> Array:
    """From [rows, ..., frames × width] to [rows × frames, ..., width]."""
    if frames == 1:
        return stacks
    rows, *middle, last = stacks.shape
    split = stacks.reshape(rows, *middle, frames, last // frames)
    return np.moveaxis(split, -2, 1).reshape(rows * frames, *middle, last // frames)


def restack(frames: Array, n: int) -> Array:
    """The inverse of `unstack`."""
    if n == 1:
        return frames
    rows, *middle, width = frames.shape
    split = frames.reshape(rows // n, n, *middle, width)
    return np.moveaxis(split, 1, -2).reshape(rows // n, *middle, n * width)


def stack_pair(frames: Array, entries: Array) -> Array:
    """For `entries` [rows, 2 × n] into `frames`, the two stacks [2, rows, ..., n × width]."""
    rows, n = len(entries), entries.shape[1] // 2
    if n == 1:
        return frames.take(entries.T, axis=0)
    stacks = restack(frames.take(entries.reshape(rows, 2, n).swapaxes(0, 1).ravel(), axis=0), n)
    return stacks.reshape(2, rows, *stacks.shape[1:])
