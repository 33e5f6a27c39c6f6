"""The interface to a worker, local or on Ray, and the framing of its messages.

A message is a length and then a pickle. That is safe here: no client can reach a worker.
"""

import io
import pickle
import struct
from typing import Any, Protocol

import numpy as np

from marl.batch import Array
from marl.errors import LimitError
from marl.rows import Rows, columns
from marl_server.envs.interface import CopiesLostError

HEADER = struct.Struct("<Q")


class WorkerLostError(CopiesLostError):
    """The worker is gone, and its copies with it."""


class NoWorkerError(LimitError):
    """All workers, or all of an env's simulators, are in use."""


class Worker(Protocol):
    """Runs one call of `EnvHost` at a time: `send` it, then `receive` its result."""

    @property
    def idle(self) -> bool:
        """Whether it is alive, and owes no result."""

    def send(self, method: str, *arguments: object) -> None: ...

    async def receive(self, seconds: float) -> Any:
        """The result, if the call takes no longer than this. A worker's own start does not count.

        An `ArenaError` of the call is raised here. These three mean that the worker has been ended:
        `TimeoutError`, with the env's traceback if there is one; `MemoryError`; `WorkerLostError`.
        """

    def kill(self) -> None: ...


def frame(value: object) -> memoryview:
    file = io.BytesIO()
    file.seek(HEADER.size)
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(value)
    HEADER.pack_into(data := file.getbuffer(), 0, len(data) - HEADER.size)
    return data


def _reduce_array(array: Array) -> Any:
    """NumPy's own pickling is several times slower, and a tick has dozens of small arrays."""
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.data))


_REDUCERS = {np.ndarray: _reduce_array, Rows: lambda rows: (Rows, (rows.seat, *columns(rows)))}
