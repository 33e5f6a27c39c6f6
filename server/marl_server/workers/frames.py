"""How calls and results travel between the server and a local worker: a length, then a pickle.

That is safe here: their socket pair has no address that a client could reach.
"""

import io
import pickle
import struct
from typing import Any

import numpy as np

from marl.batch import Array
from marl.rows import Rows, columns

HEADER = struct.Struct("<Q")
OUT_OF_MEMORY = 112
"""The exit status of a worker that has reached its cap."""


def frame(value: object) -> memoryview:
    file = io.BytesIO()
    file.seek(HEADER.size)
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(value)
    HEADER.pack_into(data := file.getbuffer(), 0, len(data) - HEADER.size)
    return data


def _reduce_array(array: Array) -> Any:
    """NumPy's own way takes several times as long, and a tick has dozens of small arrays."""
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.data))


_REDUCERS = {np.ndarray: _reduce_array, Rows: lambda rows: (Rows, (rows.seat, *columns(rows)))}
