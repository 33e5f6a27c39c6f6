"""Frame stacks, which hold their frames side by side along the last axis, oldest first."""

import math

import numpy as np

from marl.batch import Array
from marl.rows import Rows

_CACHED_BYTES = 2 << 20
_WORD_BYTES = (2, 4, 8)
_NARROW = 4


def push(frames: Array, latest: Array, rows: Rows) -> Array:
    """Each row's frame after those of its copy's `latest` stack, which acting rows then replace.

    An episode's first frame fills the stack.
    """
    width = frames.shape[-1]
    stacks = latest.take(rows.copy, axis=0)
    # Moving all the values at once is far quicker. Those that land in another pixel are replaced.
    values = stacks.reshape(-1)
    values[: max(0, len(values) - width)] = values[width:]
    stacks[..., latest.shape[-1] - width :] = frames
    if (first := rows.move == 0).any():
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
    *middle, width = frames.shape[1:]
    if math.prod(middle) == 1:  # Vectors lie one after another as they are.
        taken = frames.take(entries.reshape(rows, 2, n).swapaxes(0, 1), axis=0)
        return taken.reshape(2, rows, *middle, n * width)
    both = np.empty((2, rows, *middle, n * width), frames.dtype)
    in_words = n * width * frames.itemsize in _WORD_BYTES and both.size
    step = max(1, _CACHED_BYTES // max(1, both[0, :1].nbytes))
    for start in range(0, rows, step):
        some = slice(start, start + step)
        (_interleave_words if in_words else _interleave)(frames, entries[some].T, both[:, some])
    return both


def _interleave(frames: Array, entries: Array, both: Array) -> None:
    n, width = len(entries) // 2, frames.shape[-1]
    for i, some in enumerate(entries):
        target, frame = both[i // n, ..., i % n * width :][..., :width], frames.take(some, axis=0)
        # NumPy's inner loop is along the last axis, which is slow if that is short.
        for part in range(width) if width <= _NARROW else [slice(None)]:
            target[..., part] = frame[..., part]


def _interleave_words(frames: Array, entries: Array, both: Array) -> None:
    """Where a pixel of a stack is one machine word, as with four grey frames.

    Copying every fourth byte has no vector instructions. Widening to words and OR have, and a
    shift by whole bytes is only an offset. That is twice as quick.
    """
    n, size = len(entries) // 2, frames.shape[-1] * frames.itemsize
    word, pixels = np.dtype(f"<u{n * size}"), frames.view(f"<u{size}")

    def merge(stack: Array, words: Array, position: int) -> None:
        stack.view(np.uint8)[position * size :] |= words.view(np.uint8)[: -position * size]

    def fill(stack: Array, entries: Array) -> None:
        stack[:] = pixels.take(entries[0], axis=0).ravel()
        for position, some in enumerate(entries[1:], 1):
            merge(stack, pixels.take(some, axis=0).ravel().astype(word), position)

    stack, next_stack = (each.view(word).ravel() for each in both)
    if np.array_equal(entries[1:n], entries[n:-1]):  # As it is unless a row spans several moves.
        fill(next_stack, entries[1:n])
        fill(stack, entries[:1])
        merge(stack, next_stack, 1)
        merge(next_stack, pixels.take(entries[-1], axis=0).ravel().astype(word), n - 1)
    else:
        fill(stack, entries[:n])
        fill(next_stack, entries[n:])
