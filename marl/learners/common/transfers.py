"""Copies between the host and a learner's device.

A copy to a CUDA GPU is made from pinned memory, so the host does not wait for it. A copy back waits
for all the GPU's work, so it is put off until it is needed.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from marl import batch
from marl.batch import Array, Batch

Device: TypeAlias = str | torch.device

_ALIGNMENT = 64


def tensor(array: Array, device: Device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy on the device.

    Even on a CPU: the array may be read-only, and BLAS rounds differently at other alignments.
    """
    own = torch.tensor(np.ascontiguousarray(array), dtype=dtype)
    if (kind := _kind(device)) == "cpu":
        return own
    return own.pin_memory().to(device, non_blocking=True) if kind == "cuda" else own.to(device)


def send(columns: Batch, device: Device) -> Batch:
    """Nested arrays as tensors on the device, in one copy. Floats become float32."""
    if _kind(device) == "cpu":
        return batch.apply(_on_cpu, columns)
    sent = iter(packed([_narrowed(array) for array in batch.arrays(columns)], device))
    return batch.apply(lambda _: next(sent), columns)


def packed(arrays: Sequence[Array], device: Device) -> list[Tensor]:
    """The arrays on the device, as views of one buffer."""
    *starts, size = accumulate((a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays), initial=0)

    def views(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[start : start + array.nbytes].view(getattr(torch, array.dtype.name))
            for start, array in zip(starts, arrays, strict=True)
        ]

    is_cuda = _kind(device) == "cuda"
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=is_cuda)
    for view, array in zip(views(staged), arrays, strict=True):
        view.numpy().reshape(array.shape)[...] = array
    sent = views(staged.to(device, non_blocking=is_cuda))
    return [view.view(array.shape) for view, array in zip(sent, arrays, strict=True)]


def select(columns: Batch, rows: Tensor) -> Batch:
    """These rows of nested tensors."""
    return batch.apply(lambda column: column.index_select(0, rows), columns)


def padded(values: Tensor, found: Tensor | None, rows: int) -> Tensor:
    """[rows, width], with the values in the rows that were `found` and zeros in the others.

    None stands for all the rows.
    """
    if found is None:
        return values
    return values.new_zeros(rows, values.shape[1]).index_copy_(0, found, values)


def _kind(device: Device) -> str:
    return device.partition(":")[0] if isinstance(device, str) else device.type


def _on_cpu(array: Array) -> Tensor:
    return torch.tensor(np.ascontiguousarray(_narrowed(array)))


def _narrowed(array: Array) -> Array:
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
