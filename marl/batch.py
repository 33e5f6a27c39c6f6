"""Batches: many values of one space, held as arrays that have a row per value.

A batch of a Dict space is a dict of batches, and one of a Tuple space a tuple of them. A batch of
any other space is one array; for Text, an array of strings. None stands for an absent column, and
passes through every function here.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from marl.errors import InputError

Array: TypeAlias = NDArray[Any]
Batch: TypeAlias = Any  # Array | dict[str, Batch] | tuple[Batch, ...] | None
Index: TypeAlias = Array | slice


def apply(function: Callable[..., Any], first: Batch, *others: Batch) -> Batch:
    """Call `function` on the corresponding arrays of batches that nest alike."""
    if isinstance(first, dict):
        return {key: apply(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(apply(function, *parts) for parts in zip(first, *others, strict=True))
    return None if first is None else function(first, *others)


def take(batch: Batch, index: Index) -> Batch:
    if type(batch) is not np.ndarray:
        if type(batch) is dict:
            return {key: take(part, index) for key, part in batch.items()}
        return None if batch is None else apply(lambda array: array[index], batch)
    if batch.ndim > 1 and type(index) is np.ndarray and index.dtype.kind == "i":
        return batch.take(index, axis=0)  # Several times quicker than indexing, for short rows.
    return batch[index]


def put(batch: Batch, index: Index, values: Batch) -> None:
    apply(lambda array, value: array.__setitem__(index, value), batch, values)


def concatenate(batches: Sequence[Batch]) -> Batch:
    return apply(lambda *arrays: np.concatenate(arrays), *batches)


def arrays(batch: Batch) -> Iterator[Array]:
    if isinstance(batch, dict | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            yield from arrays(part)
    elif batch is not None:
        yield batch


def text_to_codes(array: Array) -> Array:
    """Strings as their code points, in one more dimension. Other arrays are returned unchanged."""
    if array.dtype.kind != "U":
        return array
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")[..., None].view(np.uint32)


def codes_to_text(array: Array) -> Array:
    """The inverse of `text_to_codes`, for an array that is known to hold text."""
    if array.dtype.kind not in "iu" or array.ndim < 2 or not array.shape[-1]:
        raise InputError(f"text needs integers [rows, length], not {array.dtype} {array.shape}")
    codes = array.astype(np.uint32, order="C")
    if (codes != array).any() or (codes > 0x10FFFF).any():
        raise InputError("text holds a number that is not a Unicode code point")
    return codes.view((np.str_, array.shape[-1]))[..., 0]
