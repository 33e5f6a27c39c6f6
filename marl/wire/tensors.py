"""Arrays to and from `Tensor` messages."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.internal.containers import MessageMap

from marl.batch import Array
from marl.errors import InputError
from marl.replay.storage import as_bytes
from marl.v1 import tensor_pb2 as pb
from marl.wire import handles

_DTYPES = {
    code: np.dtype(name.removeprefix("DTYPE_").lower()).newbyteorder("<")
    for name, code in pb.Dtype.items()
    if code != pb.DTYPE_UNSPECIFIED
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def encode_dtype(dtype: np.dtype[Any]) -> pb.Dtype.ValueType:
    code = _CODES.get(dtype) or _CODES.get(dtype.newbyteorder("<"))
    if code is None:
        raise InputError(f"an array of dtype {dtype} cannot be sent: use numbers or booleans")
    return code


def decode_dtype(code: pb.Dtype.ValueType) -> np.dtype[Any]:
    if code not in _DTYPES:
        raise InputError(f"a tensor has the unknown dtype {code}")
    return _DTYPES[code]


def write_tensor(tensor: pb.Tensor, array: Array, held: list[memoryview] | None = None) -> None:
    """Fill a message in place, which avoids a copy of the data.

    Given `held`, a large array is not copied at all: the message gets a handle, which is valid
    while that list is kept.
    """
    tensor.dtype = code = encode_dtype(array.dtype)
    tensor.shape.extend(array.shape)
    array = array.astype(_DTYPES[code], copy=False)
    if held is None or array.nbytes < handles.LEAST_BYTES:
        tensor.data = array.tobytes()
    else:
        held.append(view := as_bytes(array).data)
        tensor.data = handles.refer(view)


def encode_tensor(array: Array) -> pb.Tensor:
    tensor = pb.Tensor()
    write_tensor(tensor, array)
    return tensor


def decode_tensor(tensor: pb.Tensor) -> Array:
    """A writable array. If the tensor has a handle, it shares that memory."""
    dtype, shape, given = decode_dtype(tensor.dtype), tensor.shape[:], handles.resolve(tensor.data)
    data = bytearray(given) if isinstance(given, bytes) else given
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise InputError(f"a {dtype} tensor of shape {shape} needs {size} bytes, not {len(data)}")
    try:
        return np.ndarray(shape, dtype, data)
    except ValueError as error:
        raise InputError(f"a tensor cannot have the shape {shape}: {error}") from None


def write_tensors(
    tensors: MessageMap[str, pb.Tensor],
    arrays: Mapping[str, Array],
    held: list[memoryview] | None = None,
) -> None:
    for name, array in arrays.items():
        write_tensor(tensors[name], array, held)


def decode_tensors(tensors: Mapping[str, pb.Tensor]) -> dict[str, Array]:
    """In order of name, since a protobuf map's own order differs between processes."""
    return {name: decode_tensor(tensors[name]) for name in sorted(tensors)}
